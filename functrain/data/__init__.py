"""`Feed`: the batch for a state."""
