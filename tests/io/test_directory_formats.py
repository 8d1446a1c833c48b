import numpy as np
import pytest

from lidarpan.datasets.official.scoring import score_saved
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.errors import InputError
from lidarpan.io.results import write_result
from lidarpan.io.scans import scan_name
from lidarpan.structures import Boxes, Prediction
from tests.support.point_cloud_files import UTM_OFFSET, WRITERS, generate_cloud, write_cloud


def create_dataset(root, names, offset):
    """Write a dataset in which each frame has a box centered on point 10, the only point of class car."""
    points = np.add(generate_cloud(), [*offset, 0])
    for directory in ("points", "labels"):
        (root / directory).mkdir()
    (root / "classes.txt").write_text("road\ncar\n")
    for name in names:
        label_path = root / "labels" / scan_name(write_cloud(root / "points", name, points)).replace(".", "")
        label_path.with_suffix(".txt").write_text("{:.3f} {:.3f} {:.3f} 4 2 1.5 0.3 car\n".format(*points[10, :3]))
        np.save(label_path, np.arange(len(points)) // 10 * (np.arange(len(points)) == 10))
    return lambda split, **keys: open_dataset(DataSettings(sources=[{"path": str(root), **keys}]), split)


@pytest.mark.parametrize("offset", [np.zeros(3), UTM_OFFSET])
def test_all_formats_yield_same_sample(tmp_path, offset):
    names = [name for name in WRITERS if name != "ascii.ply"]  # which would be a second frame named ascii
    dataset = create_dataset(tmp_path, names, offset)
    (tmp_path / "points" / "timestamps.txt").write_text("0.1\n")
    samples = [sample for split in ("train", "val") for sample in dataset(split)]
    assert len(samples) == len(names)
    classes = dataset("val").info.taxonomy.classes
    for sample in samples:
        np.testing.assert_allclose(sample.points[:, :3], samples[0].points[:, :3], atol=1e-4)
        assert np.flatnonzero(sample.semantic == classes.index("car")).tolist() == [10]
        np.testing.assert_allclose(
            sample.boxes.center + np.array(sample.origin or 0), generate_cloud()[10:11, :3] + offset, rtol=0, atol=1e-4
        )
        assert sample.boxes.geometry.dtype == np.float32
        np.testing.assert_allclose(sample.boxes.center, sample.points[10:11, :3], atol=1e-4)


def test_survey_scans_use_configured_sensor(tmp_path):
    dataset = create_dataset(tmp_path, ["new.las", "bare.xyz"], UTM_OFFSET)("val", sensor={"height": 5})
    sample = dataset[0]
    assert dataset.info.sensor.carrier == (0, 0)
    assert np.quantile(sample.points[:, 2], 0.1) == pytest.approx(-5, abs=0.1)
    np.testing.assert_allclose(sample.boxes.center, sample.points[10:11, :3], atol=1e-4)
    (tmp_path / "labels" / f"{sample.name}.txt").write_text("3 2 -1 4 2 1.5 0 car\n")
    with pytest.raises(InputError, match="no box is near its scan"):
        dataset[0]


def test_results_in_survey_coordinates_match_ground_truth(tmp_path):
    dataset = create_dataset(tmp_path, ["new.las", "bare.xyz"], UTM_OFFSET)("val")
    boxes = Boxes(
        np.array([[*generate_cloud()[10, :3] + UTM_OFFSET, 4, 2, 1.5, 0.3]]), np.array([0]), np.float32([0.9])
    )
    write_result(Prediction(dataset.info.taxonomy, boxes), tmp_path / "out", dataset[0].name)
    scores = score_saved(DataSettings(sources=[str(tmp_path)]), "val", tmp_path / "out").compute()
    assert scores["detection/mAP"] == pytest.approx(1)
