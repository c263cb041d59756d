"""LLM serving with KV-aware routing. Every module is private: docs/reference.md names the public surface."""

__version__ = "0.2.0"
