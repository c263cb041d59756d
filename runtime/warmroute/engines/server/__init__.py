"""A `vllm serve` that is already running, as an engine. Nothing here imports vLLM. Tested with vLLM 0.36.0."""
