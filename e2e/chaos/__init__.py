"""A fleet of real processes under load, and the faults that it must serve through."""

# The longest wait for an answer, or for the fleet to mend. A starved machine can take minutes.
PATIENCE_S = 240
