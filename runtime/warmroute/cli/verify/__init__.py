"""`warmroute verify`, which checks a running endpoint as a client sees it. Start at `command.py`."""
