"""Starts the real things that the end-to-end tests run against."""
