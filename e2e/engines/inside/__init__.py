"""Tests that import vLLM and transformers. test_real_engines.py runs them with the Python that has those."""
