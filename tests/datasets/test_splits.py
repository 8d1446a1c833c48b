"""Split lists in the forms that tools write, and the disjointness of splits."""

import shutil

import pytest

from lidarpan.config.loading import apply_overrides, read_yaml
from lidarpan.datasets.source import Source
from lidarpan.datasets.split_lists import SceneMatcher, read_scene_list
from lidarpan.datasets.splits import EmptySplitError, complete_default_splits
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic

PADDED_SCENES = [f"{number:06}" for number in range(20)]
LIST_FORMS = {
    "plain": "000012\n000007\n000015\n",
    "pandas": ",0\n0,000012\n1,000007\n2,000015\n",
    "pandas, named": ",frame\n0,000012\n1,000007\n2,000015\n",
    "pandas, integers": ",0\n0,12\n1,7\n2,15\n",
    "pandas, floats": ",frame\n0,12.0\n1,7.0\n2,15.0\n",
    "pandas, no header": "0,000012\n1,000007\n2,000015\n",
    "pandas, no header, integers": "0,12\n1,7\n2,15\n",
    "pandas, no index": "0\n000012\n000007\n000015\n",
    "pandas, shuffled": ",0\n9,12\n3,7\n4,15\n",
    "pandas, shuffled, no header": "9,000012\n3,000007\n4,000015\n",
    "pandas, spaces": "0 000012\n1 000007\n2 000015\n",
    "pandas, to_string": "    frame\n0  000012\n1  000007\n2  000015\n",
    "pandas, saved twice": ",Unnamed: 0,frame\n0,9,12\n1,3,7\n2,4,15\n",
    "footer": "```csv\n,frame\n0,12\n1,7\n2,15\n```\n",
    "series": "0    000012\n1    000007\n2    000015\ndtype: object\n",
    "r": '"","x"\n"1","000012"\n"2","000007"\n"3","000015"\n',
    "title": "Validation frames of 2024\nframe\n12\n7\n15\n",
    "count column": "frame;cars\n12;3\n7;0\n15;1\n",
    "units row": "frame,cars\n,-\n000012,3\n000007,0\n000015,1\n",
    "total row": "frame,cars\n000012,3\n000007,0\n000015,1\nTotal,4\n",
    "notes": "000012,rain\n000007,sun # checked\n000015,\n,\n",
    "one line": "12, 7, 15",
    "paths": "points/000012.bin\npoints\\000007.bin\ntraining/000015\n",
}


def read_list(tmp_path, text, available_scenes=PADDED_SCENES):
    (tmp_path / "val.txt").write_text(text)
    return read_scene_list(tmp_path / "val.txt", SceneMatcher(available_scenes))


def get_numbers(dataset):
    return [int(dataset.reader.get_sample_name(index)) for index in range(len(dataset))]


@pytest.mark.parametrize("form", LIST_FORMS)
def test_list_forms_give_same_scenes(tmp_path, form):
    assert read_list(tmp_path, LIST_FORMS[form]) == ["000012", "000007", "000015"]


def test_frame_zero_and_single_rows_are_read(tmp_path):
    assert read_list(tmp_path, "0\n1\n") == ["000000", "000001"]
    assert read_list(tmp_path, "0\n") == ["000000"]
    assert read_list(tmp_path, ",0\n0,000012\n") == read_list(tmp_path, "0,000012\n") == ["000012"]
    assert read_list(tmp_path, "0\nyard\n", ["yard", "my street"]) == ["yard"]
    assert read_list(tmp_path, "name\nmy street\nyrad\n", ["yard", "my street"]) == ["my street", "yrad"]


def test_ambiguous_number_columns_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"val\.txt: several columns.*index=False"):
        read_list(tmp_path, "9,12\n3,7\n4,15\n")


@pytest.mark.parametrize("name", ["2024_01", "1.10", "2024-01-05", "0x1F", "12:30", "no", "1700000000.100"])
def test_scene_names_keep_their_spelling(tmp_path, name):
    values = apply_overrides({}, [f"val_scenes={name}", f"train_scenes=[{name}]", "steps=10_000"])
    assert values == {"val_scenes": name, "train_scenes": [name], "steps": 10000}
    (tmp_path / "a.yaml").write_text(f"sources:\n- path: {name}\n  val_scenes: [{name}]\n  train_scenes: null")
    assert read_yaml(tmp_path / "a.yaml") == {"sources": [{"path": name, "val_scenes": [name], "train_scenes": None}]}


def write_dataset(root, layout, **lists):
    if layout == "kitti":
        shutil.rmtree(synthetic.write_kitti(root, frame_count=6) / "testing")
    else:
        synthetic.write_folder_dataset(root, 6)
    shutil.rmtree(root / "ImageSets")
    for split, text in lists.items():
        synthetic.write_file(root / "ImageSets" / f"{split}.txt", text.replace(" ", "\n"))
    return root


@pytest.mark.parametrize("layout", ["folder", "kitti"])
@pytest.mark.parametrize(
    ("lists", "settings", "expected"),
    [
        ({"test": "0 5"}, {}, [[1, 2, 3], [4], [0, 5]]),
        ({"test": "0 5"}, {"val_scenes": "1"}, [[2, 3, 4], [1], [0, 5]]),
        ({"test": "0 5"}, {"train_scenes": "0,1"}, [[0, 1], [2, 3, 4], [5]]),
        ({"train": "0 1 2", "test": "5"}, {}, [[0, 1, 2], [3, 4], [5]]),
        ({"train": "0 1 2 3", "val": "3 4", "test": "4 5"}, {}, [[0, 1, 2], [3], [4, 5]]),
    ],
)
def test_splits_are_disjoint(dataset_factory, tmp_path, layout, lists, settings, expected):
    root = write_dataset(tmp_path, layout, **lists)
    actual = [get_numbers(dataset_factory(root, split=split, **settings)) for split in ("train", "val", "test")]
    assert actual == expected


def test_unlisted_test_split_has_only_unused_frames(dataset_factory, tmp_path):
    with pytest.raises(EmptySplitError):
        dataset_factory(write_dataset(tmp_path / "a", "folder"), split="test")
    root = write_dataset(tmp_path / "b", "folder", train="0 1 2", val="3")
    assert get_numbers(dataset_factory(root, split="test")) == [4, 5]


def test_identical_lists_require_explicit_request(dataset_factory, tmp_path):
    root = write_dataset(tmp_path, "folder", train="0 1", val="0 1")
    with pytest.raises(InputError, match=r"None remain.*both data\.train_scenes and data\.val_scenes"):
        dataset_factory(root)
    dataset = dataset_factory(root, train_scenes="ImageSets/train.txt", val_scenes="ImageSets/val.txt")
    assert get_numbers(dataset) == [0, 1]


def test_kitti_test_list_names_testing_directory(dataset_factory, tmp_path, caplog):
    root = synthetic.write_kitti(tmp_path, frame_count=5, image_sets=False)
    synthetic.write_file(root / "ImageSets/test.txt", "000001")
    assert get_numbers(dataset_factory(root)) == [0, 1, 2, 3]
    assert "3,712 training and 3,769 validation" in caplog.text and "OpenPCDet" in caplog.text
    test = dataset_factory(root, split="test", val_scenes="4")
    assert (get_numbers(test), test.reader.directory.name) == ([1], "testing")


def split_unlisted_frames(frames, **settings):
    return complete_default_splits(frames, Source(path="data", **settings), {})


def test_fallback_split_keeps_a_drive_on_one_side():
    frames = [f"{drive}_{number:03}" for drive, count in (("a", 20), ("b", 13), ("c", 12)) for number in range(count)]
    assert split_unlisted_frames(frames) == {"train": frames[:33], "val": frames[33:]}
    assert split_unlisted_frames(frames, version=1) == {"train": frames[:36], "val": frames[36:]}


def test_fallback_split_of_one_drive_has_a_gap():
    frames = [f"{number:06}" for number in range(1000)]
    assert split_unlisted_frames(frames) == {"train": frames[:780], "val": frames[800:]}


def test_kitti_without_lists_keeps_a_recording_day_on_one_side(dataset_factory, tmp_path):
    root = synthetic.write_kitti(tmp_path, frame_count=10, image_sets=False)
    for frame, day in enumerate([0, 1, 2, 0, 2, 0, 1, 0, 2, 0]):  # KITTI's frames are shuffled
        path = root / "training" / "calib" / f"{frame:06}.txt"
        path.write_text(f"{path.read_text().rstrip()}\nTr_cam_to_road: 1 0 0 0 0 1 0 1.6{day} 0 0 1 0\n")
    assert get_numbers(dataset_factory(root, split="val")) == [1, 6]
    assert get_numbers(dataset_factory(root)) == [0, 2, 3, 4, 5, 7, 8, 9]
    assert get_numbers(dataset_factory(root, split="val", version=1)) == [8, 9]
