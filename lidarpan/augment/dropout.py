"""Sweep, beam and point dropout, and intensity jitter, which simulate other sensors."""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lidarpan.augment.objects import compute_nonempty_box_mask
from lidarpan.structures import IGNORE, Sample
from lidarpan_ops.jit import jit

_ELEVATION_BINS = 2048
"""The bins cover slopes from -1 to 1, about 0.056° each."""
_MIN_BEAM_COUNT = 16
_INTENSITY_LEVELS = 4096


@jit()
def _compute_elevation_bins(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the elevation bin of each of `points`, and the bin histogram of the newest sweep."""
    bins = np.empty(len(points), np.uint16)
    counts = np.zeros(_ELEVATION_BINS, np.int64)
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        slope = z / math.sqrt(x * x + y * y + np.float32(1e-12))
        bins[index] = min(max((slope + 1) * (_ELEVATION_BINS // 2), 0), _ELEVATION_BINS - 1)
        if points[index, 4] == 0:
            counts[bins[index]] += 1
    return bins, counts


def _find_peaks(counts: np.ndarray, radius: int, min_fraction: float) -> np.ndarray:
    """Return the bins whose `counts` are the maximum within `radius` and exceed `min_fraction` of the global
    maximum.
    """
    local_maxima = sliding_window_view(np.pad(counts, radius), 2 * radius + 1).max(axis=1)
    return np.flatnonzero((counts == local_maxima) & (counts > min_fraction * counts.max()))


def estimate_beam_indices(points: np.ndarray) -> np.ndarray:
    """Estimate the (N,) beam index of (N, 5) `points` in the laser frame, counted from the bottom.

    A point's beam is the nearest peak in the elevation histogram of the newest sweep.
    """
    bins, counts = _compute_elevation_bins(points)
    # The small linear ramp breaks ties between neighboring bins.
    smoothed_counts = np.convolve(counts, [1, 2, 3, 2, 1], "same") * (1 + 1e-9 * np.arange(_ELEVATION_BINS))
    # Motion correction splits a beam into several peaks, so estimate the beam spacing from the strongest peaks.
    peak_spacings = np.diff(_find_peaks(smoothed_counts, 3, 0.3))
    peaks = _find_peaks(smoothed_counts, int(0.6 * np.median(peak_spacings)) if len(peak_spacings) else 3, 0.05)
    return np.searchsorted((peaks[1:] + peaks[:-1]) / 2, np.arange(_ELEVATION_BINS)).astype(np.int16).take(bins)


def sample_beam_mask(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw from `rng` an (N,) keep mask of every second or fourth beam of (N, 5) `points`, leaving about 16 beams or
    more.
    """
    beam_indices = estimate_beam_indices(points)
    strides = [stride for stride in (2, 4) if beam_indices.max(initial=0) + 1 >= 0.85 * _MIN_BEAM_COUNT * stride] or [1]
    stride = int(rng.choice(strides))
    return beam_indices & (stride - 1) == int(rng.integers(stride))


def sample_sweep_mask(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw from `rng` an (N,) keep mask of (N, 5) `points`.

    It keeps only the newest sweep with probability 0.5, and otherwise the sweeps up to a random time lag.
    """
    time_lag = points[:, 4]
    return time_lag <= (0 if rng.random() < 0.5 else rng.random() * time_lag.max(initial=0))


def sample_point_mask(point_count: int, drop_probability: float, rng: np.random.Generator) -> np.ndarray:
    """Draw from `rng` a (`point_count`,) keep mask whose entries are False with `drop_probability`."""
    return rng.integers(1 << 16, size=point_count, dtype=np.uint16) >= int(drop_probability * 0xFFFF)


def ignore_empty_boxes(sample: Sample) -> Sample:
    """Return `sample` with the label IGNORE on boxes that contain no point."""
    if sample.boxes is None:
        return sample
    has_points = compute_nonempty_box_mask(sample.boxes.geometry, sample.points)
    return replace(sample, boxes=replace(sample.boxes, label=np.where(has_points, sample.boxes.label, IGNORE)))


@jit()
def _apply_intensity_table(points: np.ndarray, table: np.ndarray) -> None:
    for index in range(len(points)):
        level = points[index, 3] * _INTENSITY_LEVELS + 0.5
        points[index, 3] = table[np.uint64(min(level, _INTENSITY_LEVELS) if level > 0 else 0)]


def adjust_intensity(points: np.ndarray, gain: float, gamma: float) -> None:
    """Set the intensity of (N, 5) `points` to min(`gain` * intensity ** `gamma`, 1), in place."""
    _apply_intensity_table(
        points, np.minimum(gain * np.linspace(0, 1, _INTENSITY_LEVELS + 1, dtype=np.float32) ** gamma, 1)
    )
