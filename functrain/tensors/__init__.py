"""Batches, wrapped modules, optimizers' groups, random streams and weighing by counts."""
