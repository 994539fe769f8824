"""Ranks, sharded tensors, and how ranks agree on things."""
