"""Point features from each file format."""

import laspy
import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io.scans import read_scan, scan_from_array
from tests.support.point_cloud_files import generate_cloud

POINTS = generate_cloud().astype(np.float32)
COLORS = np.random.default_rng(0).integers(0, 256, (len(POINTS), 3))
SCORES = np.linspace(-2, 2, len(POINTS))
FEATURE_NAMES = ("score", "blue", "red")
EXPECTED = np.column_stack([SCORES, COLORS[:, 2] / 255, COLORS[:, 0] / 255])
RECORDS = np.rec.fromarrays(
    [*POINTS[:, :3].T, *COLORS.T, SCORES],
    formats="f4,f4,f4,u1,u1,u1,f4",
    names="x,y,z,red,green,blue,Score",
)
POSITIONAL = np.column_stack([POINTS[:, :4], np.zeros(len(POINTS)), EXPECTED]).astype("<f4")


def write_pcd(path):
    packed = (255 << 24 | COLORS[:, 0] << 16 | COLORS[:, 1] << 8 | COLORS[:, 2]).astype("<u4").view("<f4")
    header = f"FIELDS x y z rgb score\nSIZE 4 4 4 4 4\nTYPE F F F F F\nPOINTS {len(POINTS)}\nDATA binary\n"
    path.write_bytes(header.encode() + np.rec.fromarrays([*POINTS[:, :3].T, packed, RECORDS.Score]).tobytes())


def write_ply(path):
    types = ["float"] * 3 + ["uchar"] * 3 + ["float"]
    properties = "".join(f"property {kind} {name}\n" for kind, name in zip(types, RECORDS.dtype.names, strict=True))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(POINTS)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + RECORDS.tobytes())


def write_las(path):
    las = laspy.create(point_format=7, file_version="1.4")
    las.add_extra_dim(laspy.ExtraBytesParams("score", "f4"))
    las.x, las.y, las.z = POINTS[:, :3].T
    las.red, las.green, las.blue = COLORS.T * 257
    las.score = SCORES
    las.write(path)


WRITERS = {
    "scan.pcd": write_pcd,
    "scan.ply": write_ply,
    "scan.las": write_las,
    "scan.csv": lambda path: np.savetxt(path, RECORDS.tolist(), "%g", ",", header="x,y,z,red,green,blue,Score"),
    "named.npy": lambda path: np.save(path, RECORDS),
    "plain.npy": lambda path: np.save(path, POSITIONAL),
    "scan.bin": POSITIONAL.tofile,
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_features_are_read_in_the_requested_order(file_name, tmp_path):
    path = tmp_path / file_name
    WRITERS[file_name](path)
    columns = 8 if file_name == "scan.bin" else None
    scan = read_scan(path, columns=columns, feature_names=FEATURE_NAMES)
    assert scan.feature_names == FEATURE_NAMES
    np.testing.assert_allclose(scan.points[:, 5:], EXPECTED, atol=1e-5)
    np.testing.assert_allclose(scan.points[:, :3], POINTS[:, :3], atol=0.01)
    with pytest.raises(InputError, match=f"{file_name}.*elongation"):
        read_scan(path, columns=columns, feature_names=("elongation",))


def test_array_without_the_feature_column_is_rejected():
    with pytest.raises(InputError, match=r"\(N, 6\).*time_lag, elongation"):
        scan_from_array(POSITIONAL[:, :5], feature_names=("elongation",))
