"""Simulated streets: a procedurally generated dataset that needs no download."""

from lidarpan.datasets.simulated.dataset import SimulatedStreets, SimulatorSettings

__all__ = ["SimulatedStreets", "SimulatorSettings"]
