"""The Waymo reader against waymo-open-dataset, on generated frames of the real top laser's size."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from lidarpan.datasets import caching
from lidarpan.datasets.opening import DataSettings, open_dataset
from tests.support.synthetic_waymo import generate_segment, write_v1_segment

WAYMO_PYTHON = Path(__file__).resolve().parents[2] / ".venv-waymo" / "bin" / "python"

pytestmark = pytest.mark.skipif(not WAYMO_PYTHON.exists(), reason="`make oracles` sets up waymo-open-dataset")


@pytest.fixture(scope="module")
def official_output(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("waymo")
    record = write_v1_segment(output_directory, "1_2", *generate_segment(0, 2, top=(64, 2650), side=(20, 60)))
    subprocess.run([WAYMO_PYTHON, Path(__file__).with_name("waymo_frames.py"), record, output_directory], check=True)
    return output_directory


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_reader_matches_official_package(official_output, version, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path)
    reader = open_dataset(DataSettings(sources=[official_output / version]), "train").reader
    assert len(reader) == 2
    for index in range(2):
        expected = np.load(official_output / f"{index}.npz")
        actual = reader.keyframe(index)
        boxes = reader.annotations(index)
        # The package works in float32.
        np.testing.assert_allclose(actual.points[:, :3], expected["points"][:, 3:], atol=1e-4, rtol=0)
        np.testing.assert_allclose(actual.points[:, 3], np.tanh(expected["points"][:, 1]), atol=1e-6)
        columns = [boxes.geometry, boxes.type, boxes.difficulty, boxes.points, np.nan_to_num(boxes.speed)]
        np.testing.assert_array_equal(np.column_stack(columns), expected["boxes"])
        assert (actual.labels is not None) == ("labels" in expected) == (index == 1)
        if index == 1:
            np.testing.assert_array_equal(actual.labels[actual.laser == 1], expected["labels"])
