"""Optimizers: `(init, update)` pairs, the built-in ones, and the ways to join them."""
