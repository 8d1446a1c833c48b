"""Corrupt recordings, Waymo segments and results are read or rejected, even if their checksums are valid."""

import os
import shutil
import struct
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from lidarpan.datasets.waymo.parquet import ParquetSegment
from lidarpan.datasets.waymo.range_images import to_keyframe
from lidarpan.datasets.waymo.tfrecord import TFRecordSegment
from lidarpan.errors import InputError
from lidarpan.io.bags.reader import Bag
from lidarpan.io.results import read_result, result_taxonomy, write_result
from lidarpan.structures import Boxes, Prediction, Taxonomy
from tests.support.fuzzing import corrupt_bytes, limit_resources, run_in_subprocess
from tests.support.point_cloud_files import generate_cloud
from tests.support.ros_recordings import CONTAINER_FORMATS, START_TIME, RecordingBuilder
from tests.support.synthetic_waymo import compute_masked_crc, generate_segment, write_v1_segment, write_v2_segment


def build_recording(kind):
    builder = RecordingBuilder(kind).add_transform(0, "base", "lidar", (0.0, 0.0, 1.0, 0.0), "/tf_static")
    for time in (0, 0.1):
        builder.add_cloud(time, generate_cloud(12)).add_odometry(time, "odom", "base", (time, 0.0, 0.0, 0.0))
    return builder


def read_bag(path):
    with Bag(path) as bag:
        errors = [item for item in bag.clouds() if isinstance(item, InputError)]
        if trajectory := bag.read_trajectory("lidar"):
            trajectory.get_pose(START_TIME + 0.05)
    if errors:
        raise errors[0]


def read_segment(segment_class, path):
    segment = segment_class(path)
    for frame in range(len(segment.index["timestamp"])):
        to_keyframe(segment.read_raw_frame(frame)), segment.read_annotations(frame), segment.read_vehicle_pose(frame)


def read_saved_result(directory):
    read_result(directory, "a", result_taxonomy(directory, "a")).upright().compute_bev_areas()


def build_file_corruptor(paths, mutate=corrupt_bytes):
    """Return a function that corrupts one of `paths` with `mutate` and restores the others."""
    contents = {path: path.read_bytes() for path in paths if path.is_file()}

    def corrupt_one_file(rng):
        selected_path = list(contents)[rng.integers(len(contents))]
        for path, content in contents.items():
            path.write_bytes(mutate(content, rng) if path == selected_path else content)

    return corrupt_one_file


def overwrite_bytes(content, rng):
    """Overwrite up to three bytes anywhere in `content`, preserving all offsets."""
    offset = rng.integers(len(content) - 4)
    replacement = rng.bytes(rng.integers(1, 4))
    return content[:offset] + replacement + content[offset + len(replacement) :]


def corrupt_tfrecord(content, rng):
    body = bytes((corrupt_bytes, overwrite_bytes)[rng.integers(2)](content[12:-4], rng))
    return (head := struct.pack("<Q", len(body))) + compute_masked_crc(head) + body + compute_masked_crc(body)


def corrupt_message(kind, directory, rng):
    builder = build_recording(kind)
    index = rng.integers(5)
    builder.messages[index] = (*builder.messages[index][:3], bytes(corrupt_bytes(builder.messages[index][3], rng)))
    shutil.rmtree(directory)
    builder.save(directory)


def corrupt_archive_member(path, members, rng):
    selected_name = list(members)[rng.integers(len(members))]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, corrupt_bytes(content, rng) if name == selected_name else content)


def generate_cases(directory):
    """Yield pairs of a function that corrupts files in `directory` and a function that reads them."""
    for kind in CONTAINER_FORMATS:
        path = build_recording(kind).save(directory / kind)
        for corrupt in [
            build_file_corruptor(sorted((directory / kind).rglob("*")), mutate)
            for mutate in (corrupt_bytes, overwrite_bytes)
        ]:
            yield corrupt, partial(read_bag, path)
    for kind in ("ros1", "mcap"):
        message_directory = directory / f"messages of {kind}"
        yield (
            partial(corrupt_message, kind, message_directory),
            partial(read_bag, build_recording(kind).save(message_directory)),
        )

    path = write_v1_segment(directory / "v1", "a", *generate_segment(0, 1, (3, 6), (2, 3)))
    for corrupt in [build_file_corruptor([path]), build_file_corruptor([path], corrupt_tfrecord)]:
        yield corrupt, partial(read_segment, TFRecordSegment, path)
    for name, options in {"plain": {"compression": "none"}, "packed": {}}.items():
        path = write_v2_segment(directory / name, "a", *generate_segment(0, 1, (3, 6), (2, 3)), **options)
        yield (
            build_file_corruptor(sorted((directory / name).rglob("*")), overwrite_bytes),
            partial(read_segment, ParquetSegment, path),
        )

    boxes = Boxes(np.ones((2, 7)), np.arange(2), np.ones(2), np.ones((2, 2)), np.arange(2))
    labels = np.arange(3)
    taxonomy = Taxonomy(things=("car", "bus"), stuff=("road",), map_layers=("road",))
    prediction = Prediction(
        taxonomy, boxes, labels, labels, np.ones((1, 2, 2)), (0, 1, 0, 1), {"up": labels}, np.eye(3)
    )
    yield (
        build_file_corruptor(write_result(prediction, directory / "whole", "a")),
        partial(read_saved_result, directory / "whole"),
    )
    path = write_result(prediction, directory / "members", "a")[1]
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    yield partial(corrupt_archive_member, path, members), partial(read_saved_result, path.parent)


def run_fuzzer(directory, rounds):
    os.environ["LIDARPAN_CACHE"] = str(directory / "cache")
    rng = np.random.default_rng(rounds)
    pairs = list(generate_cases(directory))
    rejected_count = 0
    for _, read in pairs:
        read()
    limit_resources(60 + rounds)
    for corrupt, read in pairs:
        for _ in range(rounds):
            corrupt(rng)
            try:
                read()
            except InputError as error:
                assert str(error).startswith(str(directory)), error
                rejected_count += 1
    assert 0 < rejected_count < rounds * len(pairs)


@pytest.mark.parametrize("rounds", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_corrupt_files_are_read_or_rejected(tmp_path, rounds):
    run_in_subprocess("tests.io.test_fuzz_containers", tmp_path, rounds)


if __name__ == "__main__":
    run_fuzzer(Path(sys.argv[1]), int(sys.argv[2]))
