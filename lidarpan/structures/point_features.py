"""The columns of a point array: x, y, z, intensity and time lag, then named features."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from lidarpan.errors import InputError

BASE_COLUMNS = ("x", "y", "z", "intensity", "time_lag")


def _validate_feature_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name in BASE_COLUMNS:
            raise ValueError(f"every point has '{name}' already. List only further features, such as elongation.")
        if names.count(name) > 1:
            raise ValueError(f"'{name}' is listed twice.")
    return names


FeatureNames = Annotated[tuple[str, ...], AfterValidator(_validate_feature_names)]
"""The names of the columns that follow `BASE_COLUMNS`, such as elongation, red or a painted class score."""


def find_feature_columns(available: Sequence[str], requested: Sequence[str], source: object) -> list[int]:
    """Return the column of each `requested` feature in points that have the `available` features.

    A missing feature raises an `InputError` that names `source`.
    """
    for name in requested:
        if name not in available:
            raise InputError(
                f"the points have no feature '{name}'; they have: {', '.join([*BASE_COLUMNS, *available])}. "
                "Provide it, or use a model that was trained without it (data.point_features).",
                source=source,
            )
    return [len(BASE_COLUMNS) + available.index(name) for name in requested]


def select_feature_columns(
    points: np.ndarray, available: Sequence[str], requested: Sequence[str], source: object
) -> np.ndarray:
    """Return the base columns of (N, 5 + K) `points`, which have the `available` features, then those `requested`.

    A missing feature raises an `InputError` that names `source`.
    """
    return points.take([*range(len(BASE_COLUMNS)), *find_feature_columns(available, requested, source)], axis=1)
