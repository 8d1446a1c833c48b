import numpy as np
import pytest
import yaml

from lidarpan.config.loading import apply_overrides
from lidarpan.datasets.base import Dataset, DatasetInfo
from lidarpan.datasets.opening import DataSettings
from lidarpan.errors import InputError
from lidarpan.structures import Grid, Sample, Sensor, Taxonomy
from tests.support import synthetic_datasets as synthetic


def get_sample_names(dataset):
    return [dataset.reader.get_sample_name(index) for index in range(len(dataset))]


@pytest.fixture(scope="module")
def semantickitti_root(tmp_path_factory):
    return synthetic.write_semantickitti(tmp_path_factory.mktemp("sequences"), ("00", "01", "08", "10"), frame_count=1)


@pytest.fixture(scope="module")
def kitti_root(tmp_path_factory):
    return synthetic.write_kitti(tmp_path_factory.mktemp("kitti"))


@pytest.mark.parametrize(
    ("write_dataset", "layout", "subdirectories"),
    [
        (synthetic.write_semantickitti, "semantickitti", ["dataset", "dataset/sequences", "dataset/sequences/08"]),
        (synthetic.write_kitti, "kitti", ["training", "training/velodyne"]),
        (synthetic.write_kitti_tracking, "kitti_tracking", ["training"]),
        (synthetic.write_nuscenes, "nuscenes", ["v1.0-trainval", "samples"]),
        (synthetic.write_folder_dataset, "folder", ["points", "labels"]),
    ],
)
def test_layout_is_detected_from_subdirectories(dataset_factory, tmp_path, write_dataset, layout, subdirectories):
    dataset = dataset_factory(write_dataset(tmp_path))
    assert dataset.info.layout == layout
    assert {dataset_factory(tmp_path / subdirectory).cache_key for subdirectory in subdirectories} == {
        dataset.cache_key
    }


def test_invalid_sources_raise(dataset_factory, tmp_path, kitti_root):
    for source, message in [
        (tmp_path / "absent", "absent: no such directory"),
        (kitti_root / "ImageSets/val.txt", "is a file"),
        (kitti_root / "ImageSets", r"(?s)holds: train.txt, val.txt.*semantickitti: dataset/sequences.*folder: scans"),
        ({"path": kitti_root, "type": "nuscenes"}, "sample_data.json"),
        ({"path": kitti_root, "type": "kiti"}, "unknown type 'kiti'"),
        ({"type": "kitti"}, "needs a 'path'"),
        ({"weight": 2}, "needs a 'path'"),
        ({"path": kitti_root, "yaw_unit": "degrees"}, "'yaw_unit' does not apply"),
        ({"path": kitti_root, "rename": {"cra": "car"}}, "'cra', which is not one of its classes: car"),
    ]:
        with pytest.raises(InputError, match=message):
            dataset_factory(source)


@pytest.mark.parametrize(
    ("override", "expected"),
    [("[08]", "08"), ("[8]", "08"), ("8", "08"), ("[10]", "10"), ("[00,01]", "00 01"), ("00,1", "00 01"), ("00", "00")],
)
def test_scene_lists_accept_yaml_variants(dataset_factory, semantickitti_root, override, expected):
    val = dataset_factory(semantickitti_root, split="val", val_scenes=yaml.safe_load(override))
    assert [name[:2] for name in get_sample_names(val)] == expected.split()
    assert not set(get_sample_names(val)) & set(
        get_sample_names(dataset_factory(semantickitti_root, val_scenes=yaml.safe_load(override)))
    )


def test_frame_names_are_not_parsed_as_octal(dataset_factory, kitti_root):
    override = apply_overrides({}, ["train_scenes=[000010, 3, 000009]"])
    assert get_sample_names(dataset_factory(kitti_root, **override)) == ["000003", "000009", "000010"]


def test_scenes_can_be_read_from_list_file(dataset_factory, kitti_root, tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"\xef\xbb\xbf000010\r\n\r\n3\r\n")
    assert get_sample_names(dataset_factory(kitti_root, train_scenes=tmp_path / "mine.txt")) == ["000003", "000010"]
    assert "000003" not in get_sample_names(
        dataset_factory(kitti_root, split="val", train_scenes=tmp_path / "mine.txt")
    )
    assert get_sample_names(dataset_factory(kitti_root, train_scenes="ImageSets/val.txt")) == get_sample_names(
        dataset_factory(kitti_root, split="val")
    )


def test_unknown_empty_and_overlapping_splits_are_reported(dataset_factory, semantickitti_root, caplog):
    with pytest.raises(InputError, match=r"data.val_scenes: .* no scene or list file '05'. It has: 00, 01, 08, 10"):
        dataset_factory(semantickitti_root, val_scenes="05")
    with pytest.raises(InputError, match="no scenes in its val split"):
        dataset_factory(semantickitti_root, split="val", train_scenes="00,08")
    assert get_sample_names(dataset_factory(semantickitti_root, train_scenes="00", val_scenes="00")) == ["00_000000"]
    assert "both the train and the val split hold 00" in caplog.text


def test_val_split_defaults_to_last_fifth(dataset_factory, tmp_path, caplog):
    synthetic.write_kitti(tmp_path, frame_count=10, image_sets=False)
    assert (len(dataset_factory(tmp_path)), get_sample_names(dataset_factory(tmp_path, split="val"))) == (
        8,
        ["000008", "000009"],
    )
    assert caplog.text.count("last 2 of 10") == 1
    assert len(dataset_factory(tmp_path, val_scenes=[0])) == 9


def test_grid_settings_override_single_fields(dataset_factory, kitti_root):
    grid = dataset_factory(kitti_root, grid={"voxel": [0.2, 0.2, 4]}).info.grid
    assert (grid.low, grid.shape) == ((0, -40, -3), (352, 400, 1))
    with pytest.raises(InputError, match=r"data\.grid: 'low'"):
        dataset_factory(kitti_root, grid={"low": [80, 0, 0]})


def test_settings_round_trip_through_yaml(kitti_root):
    source = {"path": kitti_root, "val_scenes": ["000010", 3], "rename": {"van": None}}
    settings = DataSettings.parse({"sources": [source, "simulated", {"path": "a", "labels": ["b", None]}]}, "config")
    assert DataSettings.parse(yaml.safe_load(yaml.safe_dump(settings.model_dump(mode="json"))), "saved") == settings


def test_cache_key_depends_on_content_and_class_mapping(dataset_factory, tmp_path):
    synthetic.write_kitti(tmp_path, frame_count=4)
    keys = [dataset_factory(tmp_path).cache_key, dataset_factory(tmp_path, split="val").cache_key]
    keys.append(dataset_factory({"path": tmp_path, "rename": {"van": "car"}}).cache_key)
    assert dataset_factory(tmp_path).cache_key == keys[0]
    (tmp_path / "training/label_2/000002.txt").write_text("")
    assert len({*keys, dataset_factory(tmp_path).cache_key}) == 4


def test_default_source_is_simulated(dataset_factory):
    dataset = dataset_factory(simulator={"train_frames": 3})
    assert (dataset.info.layout, len(dataset), dataset.reader) == ("simulated", 3, None)


class CustomDataset(Dataset):
    def __init__(self, source, split):
        self.name = f"{source.path}-{split}"
        grid = Grid(low=(0, 0, 0), high=(4, 4, 4), voxel=(1, 1, 1))
        self.info = DatasetInfo("lawn", Taxonomy(stuff=("grass", "path")), grid, Sensor(), frozenset({"semantic"}))

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return Sample(self.name, np.ones((2, 5), np.float32), np.array([0, 1], np.int32))


def test_custom_dataset_is_imported_and_remapped(dataset_factory):
    source = {"type": f"{__name__}:CustomDataset", "path": "garden", "rename": {"path": "sidewalk"}}
    dataset = dataset_factory(source, classes={"stuff": ["sidewalk", "grass"], "map_layers": ["walkway"]})
    assert (dataset[0].name, dataset[0].semantic.tolist()) == ("garden-train", [1, 0])
    assert dataset.info.labels == {"semantic", "map"}
    assert dataset.cache_key != dataset_factory(source).cache_key
