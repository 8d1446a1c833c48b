"""Other sensors' data in the KITTI layouts, and the intensity scale of a whole dataset."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from lidarpan.datasets.kitti.calibration import Calibration
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic

WRITERS = [synthetic.write_kitti, synthetic.write_kitti_tracking, synthetic.write_semantickitti]


def rewrite_scans(root, convert):
    for path in root.rglob("*.bin"):
        convert(np.fromfile(path, "<f4").reshape(-1, 4)).astype("<f4").tofile(path)


def write_camera_dataset(root, azimuth=0.0, projection="700 0 620 0 0 700 180 0 0 0 1 0"):
    """Write one car with yaw 0.4, 18 m in front of a camera that faces `azimuth`. Return the car's center."""
    lidar_from_view = Rotation.from_euler("z", azimuth).as_matrix()
    camera_from_lidar = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]) @ lidar_from_view.T
    center = lidar_from_view @ [18, 1, -0.95]
    heading = camera_from_lidar @ [np.cos(0.4), np.sin(0.4), 0]
    values = [1.5, 1.8, 4.4, *camera_from_lidar @ (center - [0, 0, 0.75]), np.arctan2(-heading[2], heading[0])]
    extrinsics = " ".join(map(str, np.column_stack([camera_from_lidar, np.zeros(3)]).ravel()))
    synthetic.write_file(
        root / "training/velodyne/000000.bin", synthetic.generate_scan(0, synthetic.EGO_FROM_VELODYNE).points
    )
    synthetic.write_file(root / "training/label_2/000000.txt", f"Car 0 0 0 5 5 9 9 {' '.join(map(str, values))}")
    synthetic.write_file(
        root / "training/calib/000000.txt",
        f"P2: {projection}\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: {extrinsics}",
    )
    return center


@pytest.mark.parametrize("write_dataset", WRITERS)
@pytest.mark.parametrize("extra_column_count", [1, 2, 4])
def test_column_count_and_intensity_scale_are_detected(dataset_factory, tmp_path, write_dataset, extra_column_count):
    expected = dataset_factory(write_dataset(tmp_path))[1].points
    rewrite_scans(
        tmp_path, lambda rows: np.column_stack([rows * [1, 1, 1, 255], np.full((len(rows), extra_column_count), 7)])
    )
    dataset = dataset_factory(tmp_path)
    np.testing.assert_allclose(dataset[1].points, expected, atol=1e-6)
    assert dataset.info.intensity_max == 255
    halved = dataset_factory({"path": tmp_path, "columns": 4 + extra_column_count, "intensity_max": 510})
    np.testing.assert_allclose(halved[1].points[:, 3], expected[:, 3] / 2, atol=1e-6)


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_grid_follows_ground_height(dataset_factory, tmp_path, write_dataset):
    default_info = dataset_factory(write_dataset(tmp_path)).info
    assert default_info.sensor.height == 1.73
    rewrite_scans(tmp_path, lambda rows: np.add(rows, [0, 0, 1.7, 0]))
    info = dataset_factory(tmp_path).info
    assert info.sensor.height == pytest.approx(0, abs=0.11)
    assert info.grid.low[2] == pytest.approx(default_info.grid.low[2] + 1.7, abs=0.11)
    assert info.grid.shape == default_info.grid.shape


@pytest.mark.parametrize("degrees", [0, 30, 90, 180, -100])
def test_boxes_region_and_grid_follow_camera_direction(dataset_factory, tmp_path, degrees):
    center = write_camera_dataset(tmp_path, np.radians(degrees))
    dataset = dataset_factory(tmp_path, train_scenes="0")
    sample = dataset[0]
    np.testing.assert_allclose(sample.boxes.geometry[0], [*center, 4.4, 1.8, 1.5, 0.4], atol=1e-5)
    in_view = sample.annotated_region.sample_values(np.array([2 * center[:2], -center[:2]]))[0] == 1
    assert in_view.tolist() == [True, False]
    assert (dataset.info.grid.low < 3 * center).all() and (3 * center < dataset.info.grid.high).all()
    rotation_y = dataset.reader.get_calibration(0).convert_yaw_to_rotation_y(np.array([0.4]))
    np.testing.assert_allclose(rotation_y, dataset.reader.get_labels(0).rotation_y)


@pytest.mark.parametrize(("image_name", "expected"), [("000000.png", 1400), ("000000.jpg", 1400), (None, 1920)])
def test_annotated_region_follows_image_width(dataset_factory, tmp_path, image_name, expected):
    write_camera_dataset(tmp_path, projection="1500 0 960 0 0 1500 600 0 0 0 1 0")
    if image_name:
        (tmp_path / "training/image_2").mkdir()
        Image.new("L", (expected, 8)).save(tmp_path / "training/image_2" / image_name)
    edge_y = -(expected - 960) / 1500 * 40
    region = dataset_factory(tmp_path, train_scenes="0")[0].annotated_region
    assert region.sample_values(np.array([[40, edge_y + 1], [40, edge_y - 1]]))[0].tolist() == [1, 0]


def test_inverted_extrinsics_are_rejected(tmp_path):
    path = tmp_path / "000000.txt"
    path.write_text(
        "P2: 700 0 620 0 0 700 180 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 0 1 0 -1 0 0 0 0 -1 0 0"
    )
    with pytest.raises(InputError, match="transposed or inverted"):
        Calibration.from_file(path)


def test_kitti_layout_accepts_own_classes(dataset_factory, tmp_path):
    for path in synthetic.write_kitti(tmp_path, 4).glob("training/label_2/*"):
        path.write_text(path.read_text().replace("Car ", "Forklift "))
    (tmp_path / "dataset.yaml").write_text("labels: [Van, forklift]")
    dataset = dataset_factory(tmp_path)
    assert (dataset.info.taxonomy.things, dataset[0].boxes.label.tolist()) == (("Van", "forklift"), [1, 0])


def test_foreign_dataset_yaml_is_ignored(dataset_factory, tmp_path):
    (synthetic.write_kitti(tmp_path, 4) / "dataset.yaml").write_text("nc: 1\nnames: [boat]")
    assert dataset_factory(tmp_path).info.taxonomy.things == ("car", "pedestrian", "cyclist")
    (tmp_path / "dataset.yaml").write_text("yaw_unit: degrees")
    with pytest.raises(InputError, match="yaw_unit: this layout does not"):
        dataset_factory(tmp_path)


def test_semantickitti_layout_accepts_own_ids(dataset_factory, tmp_path):
    labels = {40: "gravel", 60: "gravel", 48: None, 50: "road", 252: "cart"}
    dataset = dataset_factory({"path": synthetic.write_semantickitti(tmp_path), "labels": labels, "things": ["cart"]})
    class_ids = synthetic.generate_scan(0, np.eye(4)).class_ids
    assert dataset.info.taxonomy.classes == ("cart", "gravel", "road")
    np.testing.assert_array_equal(dataset[0].semantic, np.array([1, -1, 2, 0])[class_ids])
    np.testing.assert_array_equal(dataset[0].instance, class_ids == synthetic.CAR)


def test_folder_has_one_intensity_scale(dataset_factory, tmp_path):
    raw_intensities = [200, 200, 1, 100, 1]
    for path, value in zip(
        sorted(synthetic.write_folder_dataset(tmp_path).glob("points/*")), raw_intensities, strict=True
    ):
        np.save(path, np.column_stack([(xyz := np.load(path)[:, :3]), np.full(len(xyz), value)]))
    samples = [*dataset_factory(tmp_path), *dataset_factory(tmp_path, split="val")]
    assert [255 * sample.points[0, 3] for sample in samples] == pytest.approx(raw_intensities)


def test_scans_without_ground_keep_default_height(dataset_factory, tmp_path):
    rewrite_scans(synthetic.write_kitti(tmp_path, 4), lambda rows: rows * [1, 1, 0.1, 1])
    assert dataset_factory(tmp_path).info.sensor.height == 1.73
