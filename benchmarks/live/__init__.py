"""Benchmarks on real processes. They stand on the end-to-end tests' harness, so like it they have no types."""
