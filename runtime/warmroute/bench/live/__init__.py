"""Load in real time, on an engine in this process or on a server."""
