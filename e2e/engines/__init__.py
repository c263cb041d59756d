"""Real vLLM and transformers, on the CPU."""
