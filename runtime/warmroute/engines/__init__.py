"""What turns prompt tokens into new tokens."""
