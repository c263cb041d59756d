"""How frontends learn which workers exist."""
