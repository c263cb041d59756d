"""`warmroute simulate`. Every `--help` imports `flags`, so that and this file must stay light."""
