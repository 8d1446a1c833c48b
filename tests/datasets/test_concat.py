from dataclasses import replace

import numpy as np
import pytest

from lidarpan.datasets.derived import derive_semantic_from_boxes
from lidarpan.errors import InputError
from lidarpan.structures.batch import Batch
from tests.support import synthetic_datasets as synthetic

CLASSES = {
    "things": ["vehicle"],
    "stuff": ["road", "sidewalk", "building", "fence"],
    "coarse": {"any": ["road", "sidewalk", "building", "fence"], "wall": ["building", "fence"]},
    "map_layers": ["walkway", "divider"],
}
CLASS_IDS = synthetic.generate_scan(0, np.eye(4)).class_ids


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    ignored_classes = [
        "barrier",
        "bicycle",
        "bus",
        "construction_vehicle",
        "motorcycle",
        "pedestrian",
        "traffic_cone",
        "trailer",
    ]
    return {
        "kitti": {
            "path": synthetic.write_kitti(root / "a", frame_count=4),
            "rename": {"car": "vehicle", "pedestrian": None, "cyclist": None},
        },
        "folder": {"path": synthetic.write_folder_dataset(root / "b", boxes=False, point_labels=True)},
        "nuscenes": {
            "path": synthetic.write_nuscenes(root / "c", extras=["map"]),
            "rename": {"car": "vehicle", "truck": "vehicle", **dict.fromkeys(ignored_classes)},
        },
    }


def get_point_label_names(dataset, sample):
    return np.array([*dataset.info.taxonomy.labels, "ignored"])[sample.semantic]


def test_sources_share_taxonomy_and_keep_their_label_types(dataset_factory, sources):
    concatenated = dataset_factory(*sources.values(), classes=CLASSES)
    assert ([len(source_dataset) for source_dataset in concatenated.datasets], concatenated.weights) == (
        [2, 4, 3],
        None,
    )
    assert len({sample.name for sample in concatenated}) == 9
    assert (concatenated[2].name, concatenated[-1].name) == (
        concatenated.datasets[1][0].name,
        concatenated.datasets[2][2].name,
    )
    assert concatenated.info.labels == {"boxes", "velocity", "semantic", "instance", "map"}
    assert concatenated.info.sensor.sweeps == 10
    kitti_sample, folder_sample, _ = (source_dataset[0] for source_dataset in concatenated.datasets)
    assert (kitti_sample.bev, folder_sample.boxes, folder_sample.instance) == (None, None, None)
    np.testing.assert_array_equal(
        get_point_label_names(concatenated, folder_sample), np.array(["road", "sidewalk", "wall", "vehicle"])[CLASS_IDS]
    )
    assert (set(folder_sample.bev.values[0].flat), set(folder_sample.bev.values[1].flat)) == ({-1, 0, 1}, {-1})


def test_sources_are_aligned_to_first_sensor_frame(dataset_factory, sources):
    sample = dataset_factory(*sources.values(), classes=CLASSES).datasets[2][0]
    unaligned = dataset_factory(sources["nuscenes"])
    invalid_mask = ~unaligned.info.sensor.compute_valid_mask(unaligned[0].points)
    assert invalid_mask.any()
    np.testing.assert_array_equal(np.isnan(sample.points[:, 0]), invalid_mask)
    # The synthetic nuScenes sensor also has a small pitch, which frame alignment does not remove.
    street_from_sensor = synthetic.get_ego_pose(0) @ synthetic.build_pose(x=0.94, z=1.73)
    np.testing.assert_allclose(
        sample.boxes.apply_transform(street_from_sensor).center[0], synthetic.get_car_center(0), atol=0.06
    )
    np.testing.assert_allclose(
        synthetic.transform_xyz(street_from_sensor, sample.points)[CLASS_IDS == synthetic.WALL, 1], 8.2, atol=0.03
    )
    assert sample.bev.sample_values(sample.points[CLASS_IDS == synthetic.SIDEWALK, :2])[0].all()


def test_semantic_is_derived_from_boxes_if_another_source_has_it(dataset_factory, sources):
    concatenated = dataset_factory(*sources.values(), classes=CLASSES)
    sample = concatenated.datasets[0][0]
    actual = get_point_label_names(concatenated, sample)
    (x, y) = sample.points[:, :2].T
    assert set(actual[CLASS_IDS == synthetic.CAR]) == {"vehicle"}
    assert set(actual[(x > 12) & (np.abs(y) < 8) & (CLASS_IDS != synthetic.CAR)]) == {"any"}
    assert set(actual[np.abs(y) > x]) == {"ignored"}
    without_background = dataset_factory(
        *sources.values(), classes=CLASSES | {"coarse": {"wall": ["building", "fence"]}}
    )
    assert set(get_point_label_names(without_background, without_background[0])) == {"vehicle", "ignored"}
    assert dataset_factory(sources["kitti"], sources["nuscenes"])[0].semantic is None


def test_train_only_source_affects_info_of_other_splits(dataset_factory, sources):
    first = sources["nuscenes"] | {"train_only": True, "weight": 3}
    second = sources["kitti"] | {"weight": 1}
    train = dataset_factory(first, second)
    val = dataset_factory(first, second, split="val")
    assert (train.weights, val.weights, len(val)) == ([3, 1], [1], 2)
    assert (val.info.taxonomy, val.info.grid, val.info.sensor.forward) == (train.info.taxonomy, train.info.grid, "y")


def test_default_taxonomy_is_union_of_sources(dataset_factory, tmp_path):
    concatenated = dataset_factory(
        synthetic.write_kitti(tmp_path / "a", frame_count=2),
        synthetic.write_semantickitti(tmp_path / "b", frame_count=1),
    )
    taxonomy = concatenated.info.taxonomy
    assert (taxonomy.things[:4], len(taxonomy.classes)) == (("car", "pedestrian", "cyclist", "bicycle"), 21)
    assert [
        set(get_point_label_names(concatenated, sample)[CLASS_IDS == synthetic.CAR]) for sample in concatenated
    ] == [{"car"}, {"car"}]


def test_merging_classes_drops_benchmark_segments(dataset_factory, tmp_path):
    dataset = dataset_factory(
        {"path": synthetic.write_semantickitti(tmp_path, frame_count=1), "rename": {"sidewalk": "road", "car": None}}
    )
    sample = dataset[0]
    assert set(get_point_label_names(dataset, sample)) == {"road", "building", "ignored"}
    assert sample.segment is None
    assert not sample.instance.any()


def test_rename_adds_native_class_to_taxonomy(dataset_factory, tmp_path):
    dataset = dataset_factory(
        {"path": synthetic.write_semantickitti(tmp_path, frame_count=1), "rename": {"lane-marking": "paint"}}
    )
    assert dataset.info.taxonomy.stuff[-1] == "paint"
    assert (get_point_label_names(dataset, dataset[0]) == "paint").sum() == 50


def test_boxes_map_to_coarse_class_or_are_dropped_as_stuff(dataset_factory, sources):
    source = sources["kitti"] | {"rename": {"van": "fence", "pedestrian": None, "cyclist": None}}
    classes = {
        "things": ["bus", "car"],
        "stuff": ["fence"],
        "coarse": {"vehicle": ["bus", "car"]},
        "boxes": ["vehicle"],
    }
    assert dataset_factory(source, classes=classes)[0].boxes.label.tolist() == [0]


def test_invalid_source_combinations_raise(dataset_factory, sources):
    kitti_source = sources["kitti"]
    folder_source = sources["folder"]
    for entries, settings, message in [
        (
            [kitti_source["path"]],
            {"classes": {"things": ["car"]}},
            r"'rename: \{pedestrian: CLASS\}'.*pedestrian: null",
        ),
        ([kitti_source], {"classes": {"things": ["car"]}}, "maps 'car' to 'vehicle', but the classes are: car"),
        ([folder_source], {"classes": CLASSES}, "no source has 'divider'"),
        ([kitti_source | {"weight": 1}, folder_source], {}, "'weight' to every source"),
        ([kitti_source, folder_source], {"val_scenes": [1]}, "data.val_scenes splits one dataset"),
        ([kitti_source, folder_source], {}, "'vehicle' is a thing in one source and stuff in another"),
        ([kitti_source | {"train_only": True}], {"split": "val"}, "every source is 'train_only'"),
    ]:
        with pytest.raises(InputError, match=message):
            dataset_factory(*entries, **settings)
    assert dataset_factory(folder_source, classes=CLASSES, split="val").info.taxonomy.map_layers == (
        "walkway",
        "divider",
    )


def test_source_annotates_only_its_own_box_classes(dataset_factory, sources, tmp_path):
    classes = {"things": ["vehicle", "pedestrian", "animal"], "stuff": ["road"], "coarse": {"any": ["road"]}}
    kitti = sources["kitti"] | {"rename": {"car": "vehicle", "cyclist": None}}
    vehicles_only = {"path": synthetic.write_folder_dataset(tmp_path / "vehicles")}
    dataset = dataset_factory(kitti, vehicles_only, classes=classes)
    batch = Batch.from_samples([dataset[0], dataset[-1]])
    assert batch.annotated_classes.tolist() == [[True, True, True], [True, False, True]]
    assert dataset_factory(kitti, vehicles_only, classes=classes, version=1)[-1].annotated_classes is None

    taxonomy = dataset.info.taxonomy
    sample = dataset[-1]
    partial_labels, complete_labels = (
        derive_semantic_from_boxes(variant, sample.boxes, taxonomy, dataset.info.sensor)
        for variant in (sample, replace(sample, annotated_classes=None))
    )
    assert taxonomy.labels.index("any") in complete_labels
    assert taxonomy.labels.index("any") not in partial_labels
