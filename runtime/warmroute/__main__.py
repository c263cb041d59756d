from warmroute.cli.main import main

# vLLM spawns its engine process, which imports this module again.
if __name__ == "__main__":
    main()
