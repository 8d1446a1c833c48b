import re

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io import text as text_clouds
from lidarpan.io.scans import read_scan
from tests.support.point_cloud_files import format_rows, generate_cloud, get_file_coordinates

pytestmark = pytest.mark.filterwarnings("error")

POINTS = generate_cloud()
XYZ = POINTS[:, :3]
INDEX = np.arange(len(POINTS))
COLORS = np.random.default_rng(0).integers(256, size=XYZ.shape)
NORMALS = (XYZ / np.linalg.norm(XYZ, axis=1, keepdims=True)).round(4)
SPACES, COMMAS, SEMICOLONS = (format_rows(POINTS, separator) for separator in " ,;")


def format_columns(*columns, separator=","):
    return format_rows(np.column_stack(columns), separator)


def write_and_read(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_scan(tmp_path / "a.txt")


WITH_INTENSITY = {
    "bars": format_rows(POINTS, "|"),
    "padded": "".join(" ".join(f"{value:10.3f}" for value in row) + "  \n" for row in POINTS),
    "padded commas": "x, y, z, i\n" + format_rows(POINTS, ", "),
    "exponents": "".join(" ".join(f"{value:+.18E}" for value in row) + "\n" for row in POINTS),
    "windows": "\ufeffX,Y,Z,Intensity\r\n" + format_rows(POINTS, ",", "\r\n"),
    "old mac": "x y z i\r" + format_rows(POINTS, " ", "\r"),
    "blank lines": "\n\n" + format_rows(POINTS, ",", "\n  \n\n"),
    "no last newline": SPACES.rstrip(),
    "trailing separator": "x;y;z;i\n" + format_rows(POINTS, ";", ";\n"),
    "trailing tab": format_rows(POINTS, "\t", "\t\n"),
    "decimal commas": "x;y;z;i\n" + SEMICOLONS.replace(".", ","),
    "decimal commas and spaces": SPACES.replace(".", ","),
    "quoted": re.sub(r"([^,\n]+)", r'"\1"', "x,y,z,i\n" + COMMAS),
    "quoted decimal commas": re.sub(r"([^,\n]+)", r'"\1"', COMMAS).replace(".", ","),
    "titles": "Scan 12 of the Straße,,,\n,,,\nx,y,z,intensity\nm,m,m,-\n" + COMMAS,
    "title alone": "Scan of the street\n" + SPACES,
    "other code page": "Straße\n".encode("cp1252") + SPACES.encode(),
    "comments": "# made 2024 05 06\n"
    + format_rows(POINTS[:9])
    + "  # 1 2 3\n// more\n"
    + format_rows(POINTS[9:], " ", " # a point\n"),
    "commented names": "# Fields: i x y z\n" + format_columns(POINTS[:, 3], XYZ),
    "german": "Rechtswert;Hochwert;Höhe;Intensität\n" + SEMICOLONS,
    "german code page": "x;y;z;Intensität\n".encode("cp1252") + SEMICOLONS.encode(),
    "french": "x;y;z;Réflectivité\n" + SEMICOLONS,
    "chinese": "x,y,z,反射强度\n" + COMMAS,
    "numbered returns": "# ROW, REFLECTIVITY (%), X2 (m), Y2 (m), Z2 (m), X1 (m), Y1 (m), Z1 (m)\n"
    + format_columns(INDEX % 32, POINTS[:, 3], 2 * XYZ, XYZ),
    "prefixed names": "# nx ny nz lidar_x lidar_y lidar_z raw_intensity\n" + format_columns(NORMALS, POINTS),
    "count": "300\n" + SPACES,
    "cloudcompare": "//X,Y,Z,R,G,B,Scalar_Intensity\n300\n" + format_columns(XYZ, COLORS, POINTS[:, 3]),
    "units": "Z (m) Y (m) X (m) Signal (photons)\n" + format_rows(POINTS[:, [2, 1, 0, 3]]),
    "pandas": ",x,y,z,intensity\n" + format_columns(INDEX, POINTS),
    "pandas without names": ",0,1,2,3\n" + format_columns(INDEX, POINTS),
    "pandas without names or index": "0,1,2,3\n" + COMMAS,
    "filtered index": format_columns(INDEX * 3 + 5, POINTS),
    "r": '"x" "y" "z" "i"\n' + format_columns(INDEX + 1, POINTS, separator=" "),
    "words": "name,x,y,z,i,class\n" + "".join(f'P{at},{line},"a, b"\n' for at, line in enumerate(COMMAS.split())),
    "ring": format_columns(POINTS, INDEX % 32),
    "ring and time": format_columns(POINTS, INDEX % 32, INDEX / 3000),
    "color after": format_columns(POINTS, COLORS),
    "strength": "x,y,z,Signal strength\n" + COMMAS,
    "color before": format_columns(XYZ, COLORS, POINTS[:, 3]),
}
WITHOUT_INTENSITY = {
    "three": format_rows(XYZ),
    "index": format_columns(INDEX, XYZ),
    "color": format_columns(XYZ, COLORS, separator=" "),
    "named color": "x y z r g b\n" + format_columns(XYZ, COLORS, separator=" "),
    "color and alpha": format_columns(XYZ, COLORS, np.full(len(XYZ), 255)),
    "red tint": format_columns(XYZ, COLORS[:, :1] // [1, 3, 4]),
    "named class": "x,y,z,Classification\n" + format_columns(XYZ, INDEX % 9),
    "normals": format_columns(XYZ, NORMALS),
    "color and normals": format_columns(XYZ, COLORS, NORMALS),
    "time first": "time,x,y,z\n" + format_columns(1.7e9 + INDEX / 1000, XYZ),
}


@pytest.mark.parametrize("name", [*WITH_INTENSITY, *WITHOUT_INTENSITY])
def test_text_variants_yield_same_points(tmp_path, name):
    points = write_and_read(tmp_path, (WITH_INTENSITY | WITHOUT_INTENSITY)[name]).points
    np.testing.assert_array_equal(points[:, :4], np.float32(POINTS * [1, 1, 1, name in WITH_INTENSITY]))
    assert not points[:, 4].any()


@pytest.mark.parametrize("null_row", ["nan,nan,nan,0", ",,,", ",,,0.0", "NA,NA,NA,NA", "#DIV/0!,1,2,3"])
@pytest.mark.parametrize("names", ["x,y,z,i\n", ""])
def test_rows_without_coordinates_keep_their_index(tmp_path, null_row, names):
    points = write_and_read(tmp_path, f"{names}{null_row}\n{null_row}\n{COMMAS}{null_row}\n").points
    assert np.flatnonzero(np.isnan(points[:, 0])).tolist() == [0, 1, 302]


def test_decimal_commas_are_detected_after_many_no_returns(tmp_path):
    points = write_and_read(tmp_path, "0;0;0;0\n" * 500 + SEMICOLONS.replace(".", ",")).points
    np.testing.assert_array_equal(points[500:, :4], np.float32(POINTS))


def test_tiny_and_integer_clouds_are_read(tmp_path):
    for content, expected in (
        ("1 2 3", [[1, 2, 3]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("1 2 3 9\n2 5 6 9\n3 8 9 9\n", [[1, 2, 3], [2, 5, 6], [3, 8, 9]]),
        ("1 2.5 3 9\n4 5.5 6 9\n7 8.5 9 9\n", [[1, 2.5, 3], [4, 5.5, 6], [7, 8.5, 9]]),
        ("x,y,z,r,g,b\n1,2,3,4,5,6\n", [[1, 2, 3]]),
    ):
        assert get_file_coordinates(write_and_read(tmp_path, content)).tolist() == expected


def test_leica_intensity_is_normalized(tmp_path):
    points = write_and_read(
        tmp_path, "300\n" + format_columns(XYZ, (POINTS[:, 3] * 4095).round() - 2048, COLORS, separator=" ")
    ).points
    scale = np.sort(POINTS[:, 3])[-3]  # the 99th percentile
    np.testing.assert_allclose(points[:, 3], (POINTS[:, 3] / scale).clip(max=1), atol=3e-4)


INVALID_TEXTS = {
    "prose": ("This is not a scan.\n" * 9, "no points found"),
    "intensity before or after a color": (format_columns(XYZ, INDEX % 256, COLORS), "4 unnamed columns.*intensity"),
    "intensity, ring and class": (format_columns(XYZ, COLORS[:, 0], INDEX % 32, INDEX % 7), "3 unnamed columns"),
    "color and two more": (format_columns(XYZ, COLORS, POINTS[:, 3], INDEX), "5 unnamed columns"),
    "unknown name": ("x,y,z,Wert\n" + COMMAS, "no column is named intensity, and 'Wert'"),
    "names alone": ("x,y,z\n", "no points found"),
    "two columns": (format_rows(POINTS[:, :2]), "no points found"),
    "utf-16": (COMMAS.encode("utf-16"), "UTF-8"),
    "commas for both": (COMMAS.replace(".", ","), "both decimals and columns"),
    "commas for both, named": ("x,y,z,i\n" + COMMAS.replace(".", ","), "both decimals and columns"),
    "thousands": ("x;y;z\n1.5;2.5;3.5\n1.5;2.5;3.5\n1,234.5;2.5;3.5\n", "line 4.*1,234.5"),
    "word": ("x y z i\n\n" + format_rows(POINTS[:5]) + "# note\n1 two 3 4\n" + SPACES, "line 9.*1 two 3 4"),
    "corrupt first row": ("1.5 2.5\n" + SPACES, "line 1"),
    "corrupt first named row": ("x y z i\n1.5\n" + SPACES, "line 2"),
    "typeset minus first": ("−1.5 −2.5 −3.5 4\n" + SPACES, "line 1"),
    "thousands unnamed": ('"1,234.5","2,345.5",3.5,0.5,1,2\n' * 9, "line 1"),
    "cut": (SPACES[:-12], "line 300.*cut short"),
    "short of its count": ("301\n" + SPACES, "claims 301 points"),
    "too few names": ("x,y,z\n" + format_columns(POINTS, INDEX), "3 names for 5 columns"),
    "other names": ("a,b,c,d\n" + COMMAS, "no field is named x"),
    "other commented names": ("# timestamp, a, b, c\n" + COMMAS, "line 1: no field is named x"),
    "other names with spaces": ("range azimuth pitch signal\n" + SPACES, "line 1: no field is named x"),
    "too few commented names": ("# id x y z\n" + format_columns(INDEX % 7, POINTS), "4 names for 5 columns"),
    "only normals": ("nx,ny,nz\n" + format_rows(NORMALS, ","), "no field is named x"),
    "degrees": ("lat lon alt i\n" + SPACES, "degrees"),
    "unnamed degrees": (format_rows(XYZ * [1e-5, 1e-5, 1] + [11.57, 48.14, 520]), "degrees"),
    "millimeters": ("X (mm),Y (mm),Z (mm),I\n" + COMMAS, "in mm"),
    "date first": (format_columns(1.7e9 + INDEX / 1000, XYZ), "looks like a time"),
    "time first": (format_columns(INDEX / 3000, XYZ), "looks like a time"),
}


@pytest.mark.parametrize("name", INVALID_TEXTS)
def test_invalid_text_error_names_cause(tmp_path, name):
    with pytest.raises(InputError, match=rf"a\.txt.*{INVALID_TEXTS[name][1]}"):
        write_and_read(tmp_path, INVALID_TEXTS[name][0])


def test_oversized_text_is_rejected_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(text_clouds, "MAX_POINTS", 10)
    monkeypatch.setattr("lidarpan.io.fields.MAX_POINTS", 10)
    with pytest.raises(InputError, match="points exceed the limit"):
        write_and_read(tmp_path, "not even numbers\n" * 50)
    monkeypatch.setattr(text_clouds, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="bytes of text exceed the limit"):
        write_and_read(tmp_path, SPACES)
