"""Replays traffic in virtual time, through the real router and the simulated engine."""
