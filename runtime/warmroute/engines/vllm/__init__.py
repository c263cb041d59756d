"""Everything that touches vLLM. `config.py` names the release that has been tested."""
