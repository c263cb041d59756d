"""Measures traffic: in virtual time through the real router, or in `live` on an engine or a server."""
