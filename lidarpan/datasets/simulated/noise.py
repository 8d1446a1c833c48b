"""Stateless random numbers and noise for compiled code, so that results do not depend on the order of ray casting."""

import numpy as np

from lidarpan_ops.jit import jit


@jit()
def hash_to_uniforms(key: int) -> tuple[float, float, float, float]:
    """Return four uniform values in (0, 1) from the SplitMix64 hash of `key`."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    word = np.int64(bits ^ (bits >> np.uint64(31)))
    return (
        ((word & 0xFFFF) + 0.5) / 65536,
        ((word >> 16 & 0xFFFF) + 0.5) / 65536,
        ((word >> 32 & 0xFFFF) + 0.5) / 65536,
        ((word >> 48 & 0xFFFF) + 0.5) / 65536,
    )


@jit()
def approximate_sine(cycles: float) -> float:
    """Return a piecewise parabolic approximation of a sine with period 1 at `cycles`."""
    phase = cycles - np.floor(cycles) - 0.5
    return 16 * phase * (abs(phase) - 0.5)


@jit()
def sample_smooth_noise(x: float, y: float) -> float:
    """Return a smooth noise field in [-1, 1], with a feature size of about 1, at (`x`, `y`)."""
    return 0.5 * (
        approximate_sine(0.43 * x + 0.19 * y)
        + approximate_sine(0.37 * y - 0.23 * x + 0.3) * approximate_sine(0.29 * x + 0.11 * y + 0.6)
    )
