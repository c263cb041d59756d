"""A simulated engine: a real block cache and scheduler, with a model of time in place of weights."""
