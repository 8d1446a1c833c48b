"""The estimated intensity scale is continuous in the values and in the fraction of retroreflectors."""

import numpy as np
import pytest

from lidarpan.io.columns import compute_intensity_scale, estimate_intensity_scale
from lidarpan.io.scans import read_scan
from tests.support.point_cloud_files import write_las

UNIT_VALUES = np.random.default_rng(0).uniform(0, 1, 5000).astype(np.float32)


def compute_max_step_ratio(scales):
    return np.exp(abs(np.diff(np.log(scales))).max())


def test_scale_changes_little_when_values_grow_by_two_percent():
    scales = [estimate_intensity_scale(UNIT_VALUES * gain) for gain in 1.02 ** np.arange(400)]
    assert scales[0] == 1 and scales[230] == 255 and compute_max_step_ratio(scales) < 1.06


@pytest.mark.parametrize("full_scale", [1, 200, 1000])
def test_scale_changes_little_with_one_more_retroreflector(full_scale):
    scales = [estimate_intensity_scale(np.append(UNIT_VALUES, [40] * count) * full_scale) for count in range(30, 90)]
    assert compute_max_step_ratio(scales) < 1.06


@pytest.mark.parametrize("training_max", [1, 100, 255, 4096, 65535])
def test_training_scale_applies_to_similar_data_and_fades_out_continuously(training_max):
    scales = compute_intensity_scale(0.5 * 1.01 ** np.arange(1300), training_max)
    assert compute_max_step_ratio(scales) < 1.15
    for fraction in (0.15, 0.5, 1.5):
        assert compute_intensity_scale(np.float64(fraction * training_max), training_max) == pytest.approx(training_max)
    assert compute_intensity_scale(np.float64(0.9), training_max) == pytest.approx(1)


def test_las_scale_is_continuous_up_to_16_bits(tmp_path):
    rows = np.column_stack([UNIT_VALUES[:900].reshape(-1, 3) * 20, UNIT_VALUES[:300]])
    paths = (write_las(tmp_path / "a.las", rows, intensity_max=7000 * 1.05**step) for step in range(22))
    means = [read_scan(path).points[:, 3].mean() for path in paths]
    assert compute_max_step_ratio(means) < 1.12 and means[0] > 3 * means[-1]
