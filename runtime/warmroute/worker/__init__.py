"""Serves one engine to any number of frontends."""
