"""Test a policy in milliseconds: no model, no disk and no torch."""

from functrain.testing.laws import BrokenLaw, check_laws
from functrain.testing.simulation import Simulation, simulate

__all__ = ["BrokenLaw", "Simulation", "check_laws", "simulate"]
