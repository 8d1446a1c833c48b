"""Corrupt scan files are either read or rejected with an `InputError`."""

import sys
from pathlib import Path

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io.scans import read_scan
from tests.support.fuzzing import corrupt_bytes, limit_resources, run_in_subprocess
from tests.support.point_cloud_files import (
    UTM_OFFSET,
    WRITERS,
    build_geokey_vlr,
    build_wkt_vlr,
    generate_cloud,
    write_cloud,
    write_las,
)


def run_fuzzer(directory, rounds, seed):
    source_points = np.add(generate_cloud(40), [*UTM_OFFSET, 0])
    rng = np.random.default_rng(seed)
    paths = [write_cloud(directory, name, source_points) for name in WRITERS]
    paths.append(
        write_las(directory / "keys.las", source_points, 1, [build_geokey_vlr({1024: 1, 3072: 2263, 4099: 9001})])
    )
    paths.append(
        write_las(
            directory / "wkt.laz", source_points, 8, [build_wkt_vlr('PROJCS["a",GEOGCS["b"],UNIT["foot",0.3048]]')]
        )
    )
    assert all(len(read_scan(path).points) == 40 for path in paths)
    limit_resources(30 + rounds // 5)
    rejected_count = 0
    for path in paths:
        content = path.read_bytes()
        for _ in range(rounds):
            path.write_bytes(corrupt_bytes(content, rng))
            try:
                points = read_scan(path).points
                assert len(points) and ((points[:, 3] >= 0) & (points[:, 3] <= 1)).all()
            except InputError as error:
                assert str(error).startswith(str(path)) and "\n" not in str(error), error
                rejected_count += 1
    assert 0 < rejected_count < rounds * len(paths)


@pytest.mark.parametrize("rounds", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_corrupt_files_are_read_or_rejected(tmp_path, rounds):
    run_in_subprocess("tests.io.test_fuzz", tmp_path, rounds)


if __name__ == "__main__":
    run_fuzzer(Path(sys.argv[1]), int(sys.argv[2]), seed=int(sys.argv[2]))
