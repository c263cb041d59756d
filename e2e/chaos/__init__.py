"""A fleet of real processes under load, and the faults that it must serve through."""
