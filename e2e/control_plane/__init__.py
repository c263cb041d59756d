"""The chart, the CRD and the operator against a real API server, with no node."""
