"""Heuristics that infer the number and meaning of a point array's columns when there is no header."""

import math
from typing import Any

import numpy as np

from lidarpan.errors import InputError
from lidarpan.structures.scan import IntensityEstimate

COLUMN_COUNTS = (3, 4, 5, 6, 7)
_WIDE_COLUMN_COUNTS = (8, 9, 10, 12, 14, 15, 16, 18, 20, 24)
"""Multiples of `COLUMN_COUNTS`. Such a file also has the period of the smaller count."""
_BLOCK_SIZE = 5040  # divisible by every candidate column count
_SCORE_THRESHOLD = 40.0  # unstructured values exceed this with probability below 1e-4
_INTENSITY_SUBSAMPLE_SIZE = 2048


def subsample_values(values: np.ndarray) -> np.ndarray:
    """Return about 50,000 of the flat `values`, in evenly spaced blocks that stay aligned for all `COLUMN_COUNTS`."""
    block_count = len(values) // _BLOCK_SIZE
    if block_count < 20:
        return np.array(values)
    return np.array(values[: block_count * _BLOCK_SIZE].reshape(block_count, _BLOCK_SIZE)[:: block_count // 10]).ravel()


def _sum_blocks(values: np.ndarray, block_size: int) -> np.ndarray:
    """Return the (`block_size`,) sum of the consecutive blocks of the flat `values`; the last may be partial."""
    full_size = len(values) // block_size * block_size
    sums = values[:full_size].reshape(-1, block_size).sum(axis=0)
    sums[: len(values) - full_size] += values[full_size:]
    return sums


def _score_column_counts(values: np.ndarray, column_counts: tuple[int, ...], block_size: int) -> dict[int, float]:
    """Return the score of the finite, flat `values` for each of `column_counts`, which all divide `block_size`."""
    scores = dict.fromkeys(column_counts, 0.0)
    for feature in ((values < 0).astype(np.float64), np.log(np.abs(values, dtype=np.float64).clip(1e-2, 1e3))):
        if len(feature) >= max(COLUMN_COUNTS) and (std := feature.std()) > 1e-6:
            block_sums = _sum_blocks((feature - feature.mean()) / std, block_size)
            for column_count in scores:
                column_sums = block_sums.reshape(-1, column_count).sum(axis=0)
                scores[column_count] += (column_sums @ column_sums) / max(len(feature) / column_count, 1)
    return scores


def infer_prime_column_count(values: np.ndarray) -> int | None:
    """Return the prime column count from 11 of the flat, contiguous `values`, which `infer_column_count` cannot see."""
    values = np.nan_to_num(values[: 4 * _BLOCK_SIZE], posinf=0, neginf=0)
    for column_count in (11, 13, 17, 19, 23, 29, 31):
        if (
            _score_column_counts(values, (column_count,), column_count)[column_count]
            > _SCORE_THRESHOLD + 5 * column_count
        ):
            return column_count
    return None


def infer_column_count(values: np.ndarray) -> int | None:
    """Infer the number of columns per point of the flat `values`; return None if the evidence is insufficient.

    With the correct count, columns differ in sign and magnitude; with a wrong one, all have the same distribution. This
    holds for any point order. A count's score is the chi-squared statistic of those differences.
    """
    values = np.where(np.isfinite(values), values, 0)
    scores = _score_column_counts(values, COLUMN_COUNTS + _WIDE_COLUMN_COUNTS, _BLOCK_SIZE)
    best_count = max(COLUMN_COUNTS, key=scores.__getitem__)
    if scores[3] > 0.7 * scores[best_count]:  # a period of 3 is also a period of 6
        best_count = 3
    coprime_score = max(scores[column_count] for column_count in COLUMN_COUNTS if np.gcd(column_count, best_count) == 1)
    if scores[best_count] <= max(_SCORE_THRESHOLD, 3 * coprime_score):
        return None
    for wide_count in _WIDE_COLUMN_COUNTS:
        is_better = scores[wide_count] > 1.5 * scores[best_count] + _SCORE_THRESHOLD
        if wide_count % best_count == 0 and is_better and not _has_empty_returns(values, wide_count, best_count):
            best_count = wide_count
    return best_count


def _has_empty_returns(values: np.ndarray, wide_count: int, narrow_count: int) -> bool:
    """Return whether rows of `wide_count` `values` are rather points of `narrow_count`, of which some have no return.

    A dual-return sensor leaves every second point mostly zero.
    """
    points = values[: len(values) // wide_count * wide_count].reshape(-1, wide_count // narrow_count, narrow_count)
    nonzero_counts = np.count_nonzero(points[:, :, :3], axis=2)
    return bool(np.isin(nonzero_counts, (0, 3)).mean() > 0.98 and (nonzero_counts == 0).mean(axis=0).max() > 0.3)


def has_plausible_coordinates(values: np.ndarray, column_count: int) -> bool:
    """Return whether the first three of every `column_count` `values` are plausible coordinates.

    Other data decodes to extremely large or small floats.
    """
    if len(values) > 64 and values.any() and not values[::2].any():  # the low halves of round float64 numbers
        return False
    magnitudes = np.abs(np.concatenate([values[axis::column_count] for axis in range(3)]))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    huge_count = np.count_nonzero(magnitudes > 1e9)
    tiny_count = np.count_nonzero(magnitudes < 1e-3)
    return bool(huge_count <= 0.02 * len(magnitudes) and tiny_count <= 0.6 * len(magnitudes))


def compute_intensity_level(descending: Any, ranks: Any, positive_count: Any) -> Any:
    """Return the 99th percentile of `positive_count` positive intensities, or 0 if there are none.

    `descending` (K,) holds at least the largest 12% in descending order, and `ranks` is 0 to K - 1; both are arrays or
    both are tensors. The result is at most twice the 98th percentile, four times the 97th and so on, so that it does
    not jump when the fraction of retroreflectors crosses 1%.
    """
    percentile_rank = (positive_count - 1).clip(min=0) // 100
    depth = 100 * (ranks - percentile_rank) / positive_count.clip(min=1)
    is_excluded = (depth < 0) | (depth > 10) | (descending <= 0)
    return (descending * 2 ** depth.clip(0, 10) + 1e30 * is_excluded).min() * (positive_count > 0)


def compute_intensity_scale(level: Any, training_max: float | None = None) -> Any:
    """Return the raw intensity that maps to 1, as a continuous function of `level`, a NumPy scalar or a tensor.

    The scale is 1 up to a level of 2, 255 from 16 to 255, and the level itself above that. `training_max`, the scale of
    a model's training data, replaces it for the levels that data of that scale has.
    """
    scale = (level.clip(2, 16) / 16) ** math.log(255, 8) * level.clip(min=255)
    if training_max is None:
        return scale
    min_level = min(training_max / 16, 255)
    weight = (level / min_level - 1).clip(0, 1) * (2 - level / (2 * training_max)).clip(0, 1)
    return scale ** (1 - weight) * training_max**weight


def _measure_intensity_level(intensity: np.ndarray) -> np.float64:
    descending = np.sort(intensity[(intensity > 0) & (intensity < np.inf)])[::-1]
    largest = descending[: len(descending) // 8 + 1].astype(np.float64)
    if not len(largest):
        return np.float64(0)
    return compute_intensity_level(largest, np.arange(len(largest)), np.int64(len(descending)))


def estimate_intensity(intensity: np.ndarray) -> IntensityEstimate:
    """Return the level and the scale of (N,) raw `intensity`, by the rule of `compute_intensity_scale`."""
    level = _measure_intensity_level(intensity[:: len(intensity) // _INTENSITY_SUBSAMPLE_SIZE | 1])
    if not (0 < level < 1.5 or 24 < level < 200):  # within these ranges, sampling error cannot change the scale
        level = _measure_intensity_level(intensity)
    return IntensityEstimate(float(np.float32(compute_intensity_scale(level))), float(level))


def estimate_intensity_scale(intensity: np.ndarray) -> float:
    """Return the value of (N,) raw `intensity` that maps to 1."""
    return estimate_intensity(intensity).scale


def is_time_lag(column: np.ndarray) -> bool:
    """Return whether the finite (N,) `column` holds sweep time lags: from 0 to at most 5 s, in steps of 35 ms or more.

    Ring and return numbers are integers, and per-point or per-packet timestamps have much smaller steps.
    """
    if column.min() != 0 or column.max() > 5:
        return False
    unique_lags = np.unique(np.append(column[0], column[1:][column[1:] != column[:-1]]))  # sweeps are mostly contiguous
    return bool((unique_lags % 1).any() and np.diff(unique_lags).min() >= 0.035)


def _is_integral(column: np.ndarray) -> bool:
    return not (column != np.floor(column))[np.isfinite(column)].any()


@np.errstate(invalid="ignore", over="ignore")
def is_row_index(column: np.ndarray, next_column: np.ndarray) -> bool:
    """Return whether the first `column` is a row index, as pandas and survey tools write, possibly with gaps.

    A non-integer `next_column` counts as evidence.
    """
    steps = np.diff(column)
    if len(column) < 2 or not (column[0] >= 0 and (steps > 0).all() and _is_integral(column)):
        return False
    indicators = len(column) > 9, column[0] <= 1 and (steps == 1).all(), not _is_integral(next_column)
    return sum(map(bool, indicators)) >= 2


@np.errstate(invalid="ignore", over="ignore")
def is_timestamp(column: np.ndarray, next_column: np.ndarray) -> bool:
    """Return whether the first `column` holds timestamps.

    It must be non-decreasing, and start at an epoch time or span far less than `next_column`, unlike a sorted x would.
    """
    if len(column) < 10 or not (np.diff(column) >= 0).all():
        return False
    return bool(column[0] > 1e8 or 0 < column[-1] - column[0] < np.ptp(np.nan_to_num(next_column)) / 20)


def _subsample_columns(columns: list[np.ndarray]) -> np.ndarray:
    return np.nan_to_num(np.array([column[:: len(column) // 2000 + 1] for column in columns], np.float64))


@np.errstate(invalid="ignore", over="ignore")
def _may_be_color_or_normal(columns: list[np.ndarray]) -> bool:
    triples = _subsample_columns(columns)
    norms = np.linalg.norm(triples, axis=0)
    if ((abs(norms - 1) < 0.02) | (norms == 0)).all() or ((triples >= 0) & (triples <= 1)).all():
        return True
    return bool(_is_integral(triples) and triples.min() >= 0 and triples.max() <= 255)


@np.errstate(invalid="ignore", divide="ignore")
def _is_color_or_normal(columns: list[np.ndarray]) -> bool:
    """Return whether three `columns` are normals or the channels of a color, and not three unrelated attributes.

    Channels are correlated or have similar maxima, unlike an intensity, a ring number and a class.
    """
    if len(columns) < 3 or not _may_be_color_or_normal(columns):
        return False
    triples = _subsample_columns(columns)
    maxima = triples.max(axis=1)
    is_normal = np.isin(np.linalg.norm(triples, axis=0).round(1), (0, 1)).all()
    if is_normal or not np.ptp(triples[0]) or maxima.min() > 0.6 * maxima.max():
        return True
    return bool(np.corrcoef(triples).min() > 0.5)


def select_intensity_column(columns: list[np.ndarray], has_count_header: bool, source: object) -> list[np.ndarray]:
    """Return a list with the intensity among three or more unnamed `columns` after x, y and z; empty if there is none.

    `has_count_header` means that the file starts with the point count, as Leica's .pts does, which has intensity first.
    Raises an `InputError` naming `source` if the columns have several readings.
    """
    if has_count_header and len(columns) == 4 and _may_be_color_or_normal(columns[1:]):
        return [columns[0] + 2048 * bool((columns[0] < 0).any())]  # its range is -2048 to 2047
    if not _may_be_color_or_normal(columns[:3]):
        return columns[:1]
    if len(columns) == 4 and _is_color_or_normal(columns[:3]):
        if not _may_be_color_or_normal(columns[1:]):
            return columns[3:]
        if (columns[3] == 255).all():  # an opaque alpha channel
            return []
    if all(_is_color_or_normal(columns[start : start + 3]) for start in range(0, len(columns), 3)):
        return []
    raise InputError(
        f"the {len(columns)} unnamed columns after x, y and z may be colors or include the intensity. "
        "Add a line that names every column, such as: x y z intensity r g b.",
        source=source,
    )
