"""Everything that touches vLLM. Tested with vLLM 0.33.0."""
