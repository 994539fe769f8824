"""Test policies without a model."""
