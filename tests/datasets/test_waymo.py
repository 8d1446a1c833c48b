import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.datasets.training import TrainingSamples
from lidarpan.datasets.waymo.metadata import POINT_CLASSES
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_waymo import (
    START_TIMESTAMP,
    build_rigid_transform,
    generate_segment,
    write_v1_segment,
    write_v2_segment,
)

RANGE_COLUMN = "[LiDARComponent].range_image_return1.values"


@pytest.fixture(params=[write_v1_segment, write_v2_segment])
def segment_writer(request):
    return request.param


def compute_reference_points(lasers, frame):
    """Rows of x, y, z, intensity, laser, return, row, column and the no-label flag."""
    rows = []
    for return_index, laser in sorted(key[::-1] for key in frame["images"]):
        image = frame["images"][laser, return_index]
        calibration = lasers[laser]
        height, width, _ = image.shape
        edges = np.linspace(*calibration["span"], height + 1)
        beams = calibration["beams"] or (edges[1:] + edges[:-1]) / 2
        for row, column in np.argwhere(image[..., 0] > 0):
            distance, intensity, _, flag = image[row, column]
            azimuth = np.pi * (1 - (2 * column + 1) / width) - np.arctan2(
                calibration["mount"][1, 0], calibration["mount"][0, 0]
            )
            point = (
                calibration["mount"]
                @ build_rigid_transform(0, -beams[height - 1 - row], azimuth, 0, 0, 0)
                @ [distance, 0, 0, 1]
            )
            if laser == 1:
                point = np.linalg.solve(
                    frame["pose"], build_rigid_transform(*frame["poses"][row, column].tolist()) @ point
                )
            rows.append([*point[:3], np.tanh(intensity), laser, return_index, row, column, flag == 1])
    return np.array(rows)


def test_points_and_pixels_match_reference(segment_writer, dataset_factory, tmp_path):
    lasers, frames = generate_segment(0)
    segment_writer(tmp_path / "training", "1_2", lasers, frames)
    dataset = dataset_factory(tmp_path)
    assert (dataset.info.layout, len(dataset)) == ("waymo", 3)
    for index in (2, 0, 1):
        expected = compute_reference_points(lasers, frames[index])
        keyframe = dataset.reader.keyframe(index)
        np.testing.assert_allclose(dataset[index].points[:, :4], expected[:, :4], atol=3e-5)
        pixels = np.column_stack(
            [keyframe.laser, keyframe.echo, keyframe.row, keyframe.column, keyframe.in_no_label_zone]
        )
        np.testing.assert_array_equal(pixels, expected[:, 4:])
        frame = dataset.reader.frame(index)
        time = START_TIMESTAMP + 100_000 * index
        assert (frame.context, frame.timestamp, frame.segmented) == ("1_2", time, index == 1)
        assert dataset[index].name == f"1_2_{time}"


def test_reader_returns_boxes_velocities_and_tracks(segment_writer, dataset_factory, tmp_path):
    segment_writer(tmp_path / "training", "a", *generate_segment(0))
    dataset = dataset_factory(tmp_path)
    boxes = dataset[0].boxes
    annotations = dataset.reader.annotations(0)
    assert dataset.info.taxonomy.box_classes == ("vehicle", "pedestrian", "cyclist")
    assert boxes.label.tolist() == [0, 1, 2, -1]
    np.testing.assert_allclose(boxes.geometry[0], [10, 2, 1, 4.5, 2, 1.6, 0.3])
    # The car faces the world's y.
    np.testing.assert_allclose(boxes.velocity[:3], [[3, 0], [0, -1], [np.nan] * 2], atol=0.01)
    assert boxes.track.tolist() == dataset[1].boxes.track.tolist() and len(set(boxes.track)) == 4
    assert len(dataset[2].boxes) == 0
    assert (annotations.type.tolist(), annotations.points.tolist()) == ([1, 2, 3, 4, 1], [50, 9, 0, 4, 0])
    assert annotations.hard.tolist() == [False, True, True, True, True]


def test_reader_returns_point_labels_and_no_label_zones(segment_writer, dataset_factory, tmp_path):
    lasers, frames = generate_segment(1)
    segment_writer(tmp_path / "training", "a", lasers, frames)
    dataset = dataset_factory(tmp_path)
    assert dataset[0].semantic is None and dataset[0].annotated_region is None
    sample = dataset[1]
    keyframe = dataset.reader.keyframe(1)
    taxonomy = dataset.info.taxonomy
    top_laser_mask = keyframe.laser == 1
    instance, ids = np.array(frames[1]["labels"])[
        keyframe.echo[top_laser_mask], keyframe.row[top_laser_mask], keyframe.column[top_laser_mask]
    ].T
    names = np.array([*taxonomy.labels, "undefined"])[sample.semantic]
    assert names[top_laser_mask].tolist() == [POINT_CLASSES[raw_id] for raw_id in ids]
    assert (sample.semantic[~top_laser_mask] == -1).all() and not sample.instance[~top_laser_mask].any()
    object_mask = (instance > 0) & np.isin(names[top_laser_mask], taxonomy.things)
    np.testing.assert_array_equal(sample.instance[top_laser_mask] > 0, object_mask)
    objects = np.column_stack([instance, ids, sample.instance[top_laser_mask]])[object_mask]
    assert len(np.unique(objects, axis=0)) == len(np.unique(objects[:, :2], axis=0)) == sample.instance.max()
    annotated_mask = sample.annotated_region.sample_values(sample.points[:, :2])[0]
    assert (
        not annotated_mask[keyframe.in_no_label_zone].any() and annotated_mask[~keyframe.in_no_label_zone].mean() > 0.9
    )


def test_sweeps_do_not_cross_segments(segment_writer, dataset_factory, tmp_path):
    lasers, frames = generate_segment(2)
    for name in "ab":
        segment_writer(tmp_path / "training", name, lasers, frames)
    dataset = dataset_factory(tmp_path, sweeps=3)
    assert [len(np.unique(dataset[index].points[:, 4])) for index in range(6)] == [1, 2, 3, 1, 2, 3]
    sample = dataset[4]
    sweep_points = compute_reference_points(lasers, frames[0])
    expected = np.linalg.solve(frames[1]["pose"], frames[0]["pose"] @ np.insert(sweep_points[:, :3], 3, 1, axis=1).T).T
    np.testing.assert_allclose(sample.points[-len(sweep_points) :, :3], expected[:, :3], atol=1e-4)
    np.testing.assert_allclose(sample.points[-len(sweep_points) :, 4], 0.1)
    assert (sample.semantic[-len(sweep_points) :] == -1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none", "use_dictionary": False, "data_page_size": 300, "write_batch_size": 50},
        {"compression": "gzip", "row_group_size": 4, "use_compliant_nested_type": False},
        {"compression": "brotli", "dictionary_pagesize_limit": 500, "data_page_size": 200, "write_batch_size": 50},
        {"compression": "zstd", "data_page_version": "2.0", "data_page_size": 200, "write_batch_size": 50},
        {"compression": "lz4", "version": "1.0", "row_group_size": 1, "write_page_checksum": True},
    ],
)
def test_parquet_reader_supports_page_and_codec_options(options, dataset_factory, tmp_path):
    lasers, frames = generate_segment(3)
    for key in [(2, 1), (3, 1), (5, 1)]:
        del frames[1]["images"][key], frames[2]["images"][key]
    write_v2_segment(tmp_path / "training", "a", lasers, frames, **options)
    dataset = dataset_factory(tmp_path)
    for index, frame in enumerate(frames):
        np.testing.assert_allclose(
            dataset[index].points[:, :4], compute_reference_points(lasers, frame)[:, :4], atol=3e-5
        )


@pytest.mark.parametrize(
    ("values", "options", "reason"),
    [
        (
            pa.float32(),
            {"use_dictionary": False, "use_byte_stream_split": [f"{RANGE_COLUMN}.list.element"]},
            "neither the",
        ),
        (pa.float64(), {}, "holds DOUBLE"),
        (pa.int32(), {}, "holds INT32"),
        (None, {}, "nulls inside"),
    ],
)
def test_unsupported_parquet_encoding_raises_on_open(values, options, reason, dataset_factory, tmp_path):
    path = write_v2_segment(tmp_path / "training", "a", *generate_segment(0, 1))
    table = pq.read_table(path)
    rows = table[RANGE_COLUMN].to_pylist()
    rows[0][0] = 1.0 if values else None
    column = pa.array(rows).cast(pa.list_(values or pa.float32()), safe=False)
    pq.write_table(table.set_column(table.column_names.index(RANGE_COLUMN), RANGE_COLUMN, column), path, **options)
    with pytest.raises(InputError, match=f"{path}: .*{reason}.*as it was downloaded"):
        dataset_factory(tmp_path)


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("step", ["drop_beams", "laser_mix"])
def test_beam_augmentation_uses_top_laser_pose(segment_writer, step, is_aligned, dataset_factory, tmp_path):
    lasers, frames = generate_segment(0, 2, top=(32, 60))
    lasers[1]["beams"] = np.linspace(-0.3, 0.04, 32).tolist()
    for frame_index, frame in enumerate(frames):
        frame["poses"][:] = 0
        frame["pose"] = np.eye(4)
        for (laser, _), image in frame["images"].items():
            image[..., 0] = np.where((image[..., 0] > 0) & (laser == 1), image[..., 0] + 5, -1)
            # Intensity encodes each point's frame and beam.
            image[..., 1] = np.arctanh((np.arange(len(image))[:, None] + 32 * frame_index) / 100)
    segment_writer(tmp_path / "waymo" / "training", "a", lasers, frames)
    leading_sources = [synthetic.write_kitti(tmp_path / "kitti", frame_count=2)] * is_aligned
    dataset = dataset_factory(*leading_sources, tmp_path / "waymo")
    full_counts = sum(np.bincount((100 * dataset[i].points[:, 3]).round().astype(int), minlength=64) for i in (-2, -1))
    samples = TrainingSamples(dataset, AugmentSettings(**{step: 1}), 0, 4 * len(dataset))
    thinned_count = 0
    for sample in samples:
        if "a_" in sample.name:
            kept_counts = np.bincount((100 * sample.points[:, 3]).round().astype(int), minlength=64)
            # A band's edge may fall exactly on one beam.
            assert np.count_nonzero((kept_counts > 0) & (kept_counts != full_counts)) <= 2 * (step == "laser_mix")
            thinned_count += np.count_nonzero(kept_counts[:32]) not in (0, 32) or np.count_nonzero(
                kept_counts[32:]
            ) not in (0, 32)
    assert thinned_count >= 2


def test_splits_follow_directory_names(segment_writer, dataset_factory, tmp_path):
    for directory_name, name in [("training_0000", "a"), ("training_0001", "b"), ("validation", "c"), ("testing", "d")]:
        segment_writer(tmp_path / directory_name, name, *generate_segment(0, 1))
    shutil.rmtree(tmp_path / "testing" / "lidar_box", ignore_errors=True)

    def get_segment_names(path=tmp_path, **settings):
        dataset = dataset_factory(path, **settings)
        return "".join(dataset[index].name[0] for index in range(len(dataset)))

    assert (
        get_segment_names(),
        get_segment_names(tmp_path / "validation", split="val"),
        get_segment_names(split="test"),
    ) == ("ab", "c", "d")
    assert (get_segment_names(val_scenes="b"), get_segment_names(val_scenes="b", split="val")) == ("a", "b")
    assert dataset_factory(tmp_path).info.labels == {"boxes", "velocity", "instance"}
    assert dataset_factory(tmp_path, split="test")[0].boxes is None


def test_splits_follow_image_sets(dataset_factory, tmp_path):
    paths = [write_v1_segment(tmp_path / "raw_data", name, *generate_segment(0, 1)) for name in "ab"]
    (tmp_path / "ImageSets").mkdir()
    (tmp_path / "ImageSets" / "val.txt").write_text(f"{paths[0].name}\r\n")
    assert [dataset_factory(tmp_path, split=split)[0].name[0] for split in ("train", "val")] == ["b", "a"]


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5, 0.9999])
def test_open_error_names_truncated_file(segment_writer, kept_fraction, dataset_factory, tmp_path):
    path = segment_writer(tmp_path / "training", "a", *generate_segment(0, 2))
    dataset_factory(tmp_path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(InputError, match=f"{path}: not a readable Waymo file"):
        dataset_factory(tmp_path)


def test_corruption_raises_only_input_error(segment_writer, dataset_factory, tmp_path):
    path = segment_writer(tmp_path / "training", "a", *generate_segment(0, 1))
    original = path.read_bytes()
    rng = np.random.default_rng(0)
    error_count = 0
    for start in rng.integers(len(original) - 8, size=25):
        path.write_bytes(original[:start] + rng.bytes(8) + original[start + 8 :])
        try:
            dataset_factory(tmp_path)[0]
        except InputError as error:
            assert str(error).startswith(str(path))
            error_count += 1
    # Only TFRecord has checksums.
    assert error_count == 25 if segment_writer is write_v1_segment else error_count > 5


@pytest.mark.parametrize("missing_path", ["lidar_box", "vehicle_pose", "lidar_segmentation/a.parquet"])
def test_missing_component_raises(missing_path, dataset_factory, tmp_path):
    write_v2_segment(tmp_path / "training", "a", *generate_segment(0, 1))
    (tmp_path / "training" / missing_path).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=f"training/{missing_path}.* is missing"):
        dataset_factory(tmp_path)


def test_unknown_class_id_raises(segment_writer, dataset_factory, tmp_path):
    lasers, frames = generate_segment(0, 2)
    frames[1]["labels"][0][..., 1] = 23
    segment_writer(tmp_path / "training", "a", lasers, frames)
    with pytest.raises(InputError, match=r"(lidar_segmentation/a.parquet|tfrecord): unknown class id 23"):
        dataset_factory(tmp_path)[1]


def test_reader_module_imports_neither_pyarrow_nor_protobuf():
    code = "import sys, lidarpan.datasets.waymo.reader; assert not {'pyarrow', 'google.protobuf'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_frame_metadata_has_scene_time_and_pose(segment_writer, dataset_factory, tmp_path):
    lasers, frames = generate_segment(2)
    for name in "ab":
        segment_writer(tmp_path / "training", name, lasers, frames)
    frame_metadata = list(map(dataset_factory(tmp_path).get_frame_metadata, range(6)))
    assert [metadata.scene for metadata in frame_metadata] == list("aaabbb")
    np.testing.assert_allclose(
        [metadata.time - 1e-6 * START_TIMESTAMP for metadata in frame_metadata], [0, 0.1, 0.2] * 2, atol=1e-5
    )
    np.testing.assert_array_equal(
        [entry.world_from_sensor for entry in frame_metadata], [entry["pose"] for entry in frames] * 2
    )
