import struct
import sys
import tracemalloc

import laspy
import numpy as np
import pyproj
import pytest
from scipy.spatial.transform import Rotation

from lidarpan.errors import InputError
from lidarpan.io import fields
from lidarpan.io.fields import build_scan_from_fields
from lidarpan.io.labelled import write_labelled
from lidarpan.io.las.units import FOOT, SURVEY_FOOT
from lidarpan.io.scans import read_scan, scan_from_array
from lidarpan.structures import Prediction, Sensor, Taxonomy
from tests.support.point_cloud_files import (
    UTM_OFFSET,
    WRITERS,
    build_geokey_vlr,
    build_wkt_vlr,
    encode_pcd,
    encode_ply,
    generate_cloud,
    get_file_coordinates,
    write_cloud,
    write_las,
)

pytestmark = pytest.mark.filterwarnings("error")


def write_and_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_scan(tmp_path / name)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shift", [0, 1])
def test_all_formats_preserve_order_and_millimeter_precision(tmp_path, name, shift):
    points = generate_cloud()
    points[:, :3] += shift * UTM_OFFSET
    if ".la" not in name:
        points[[0, 7], :3] = np.nan
        points[[1, -1], :3] = 0
    scan = read_scan(write_cloud(tmp_path, name, points))
    np.testing.assert_allclose(get_file_coordinates(scan), points[:, :3], rtol=0, atol=1e-5)
    np.testing.assert_allclose(scan.points[:, 3], points[:, 3], atol=0.002)
    assert (scan.origin is not None, scan.sensor) == (shift, Sensor(carrier=(0, 0)) if shift else None)


@pytest.mark.parametrize(
    "names",
    [
        ("X", "Y", "Z", "Intensity"),
        ("x [m]", "y [m]", "z [m]", "scalar_Intensity"),
        ("Points_m_XYZ:0", "Points_m_XYZ:1", "Points_m_XYZ:2", "reflectivity"),
        ("Easting", "Northing", "Elevation", "i"),
        ("pos_x", "pos_y", "pos_z", "r"),
    ],
)
def test_fields_are_matched_by_name(names):
    points = generate_cloud()
    lags = np.arange(300) % 3 * 0.05
    other_fields = {"ring": lags, "t": lags, "time": lags, "timestamp": lags, "normal_x": lags}
    scan = build_scan_from_fields(other_fields | dict(zip(names[::-1], points.T[::-1], strict=True)), "a", None)
    np.testing.assert_array_equal(scan.points, np.column_stack([points, 0 * lags]).astype(np.float32))


def test_time_lag_field_is_read():
    points = np.zeros((3, 100), [(name, "f4") for name in ("time_lag", "z", "y", "x")])
    points["x"] = 5
    points["time_lag"] = [[0], [0.25], [0.5]]
    assert scan_from_array(points).points[::100].tolist() == [[5, 0, 0, 0, lag] for lag in (0, 0.25, 0.5)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("x y w", "no field is named z"),
        ("lon lat alt", "degrees"),
        ("x(mm) y(mm) z(mm)", "in mm"),
        ("x y z_ft", "in ft"),
    ],
)
def test_missing_or_non_metric_position_fields_are_rejected(names, cause):
    with pytest.raises(InputError, match=f"here: .*{cause}"):
        build_scan_from_fields(dict(zip(names.split(), generate_cloud().T, strict=False)), "here", None)


@pytest.mark.parametrize("intensity_max", [1, 255, 65535])
def test_intensity_normalization_ignores_outliers(intensity_max):
    points = generate_cloud(3000)
    points[:, 3] *= intensity_max
    points[:10, 3] *= 40
    assert np.median(scan_from_array(points).points[:, 3]) == pytest.approx(0.5, abs=0.03)


def test_16_bit_las_intensity_is_not_rescaled(tmp_path):
    points = generate_cloud() * [1, 1, 1, 0.4]
    full_range_path, raw_range_path = (
        write_las(tmp_path / f"{intensity_max}.laz", points, intensity_max=intensity_max)
        for intensity_max in (65535, 16383)
    )
    np.testing.assert_allclose(read_scan(full_range_path).points[:, 3], points[:, 3], atol=1e-5)
    np.testing.assert_allclose(
        read_scan(full_range_path, intensity_max=65535 / 2).points[:, 3], 2 * points[:, 3], atol=2e-5
    )
    expected = points[:, 3] / np.quantile(points[:, 3], 0.99, method="higher")
    np.testing.assert_allclose(read_scan(raw_range_path).points[:, 3], expected.clip(max=1), atol=1e-3)


def test_only_distant_clouds_are_recentered():
    points = generate_cloud(5000)
    for near_origin in (points, points * 1000, points * 100, abs(points) * 1000, np.add(points, [40, 20, 30, 0])):
        assert scan_from_array(near_origin).origin is None
    for offset in ([300, -200, 0], [0, 0, 900], UTM_OFFSET):
        scan = scan_from_array(points[:, :3] + offset)
        np.testing.assert_allclose(np.subtract(scan.origin, offset), 0, atol=1.1)
        assert np.quantile(scan.points[:, 2], 0.1) == pytest.approx(-1.73, abs=0.1)
    with pytest.raises(InputError, match="degrees"):
        scan_from_array(points[:, :3] * [1e-5, 1e-5, 1] + [11.57, 48.14, 520])


def test_viewpoint_is_used_only_if_points_surround_it(tmp_path):
    points = generate_cloud()
    translated = np.add(generate_cloud(), [30, -20, 2, 0])
    scan = write_and_read(tmp_path, "a.pcd", encode_pcd(translated, VIEWPOINT="30 -20 2 1 0 0 0"))
    assert (scan.origin, scan.sensor) == ((30, -20, 2), None)
    np.testing.assert_allclose(scan.points[:, :4], points, atol=1e-5)
    assert write_and_read(tmp_path, "a.pcd", encode_pcd(points, VIEWPOINT="30 -20 2 1 0 0 0")).origin is None


def test_viewpoint_heading_is_used_only_with_its_position(tmp_path):
    quaternion = " ".join(map(str, 2 * Rotation.from_euler("xyz", [0.3, -0.2, 2.5]).as_quat()[[3, 0, 1, 2]]))
    translated = np.add(generate_cloud(), [30, -20, 2, 0])
    scan = write_and_read(tmp_path, "a.pcd", encode_pcd(translated, VIEWPOINT=f"30 -20 2 {quaternion}"))
    write_labelled(tmp_path / "b.pcd", scan, Prediction(Taxonomy(stuff=("road",)), semantic=np.zeros(300, np.int32)))
    assert [scan.heading, read_scan(tmp_path / "b.pcd").heading] == pytest.approx([2.5, 2.5])
    for points, viewpoint in (
        (generate_cloud(), f"30 -20 2 {quaternion}"),
        (generate_cloud(), f"0 0 0 {quaternion}"),
        (translated, "30 -20 2 0 0 0 0"),
    ):
        assert write_and_read(tmp_path, "a.pcd", encode_pcd(points, VIEWPOINT=viewpoint)).heading == 0
    for points, viewpoint in (
        (generate_cloud(), f"0.8 0.3 0 {quaternion}"),
        (translated, "30 -20 2 nan 0 0 0"),
        (translated, "30 -20 2 1 0 0"),
    ):
        assert write_and_read(tmp_path, "a.pcd", encode_pcd(points, VIEWPOINT=viewpoint)).heading == 0


def test_hand_edited_pcd_and_ply_are_read(tmp_path):
    points = generate_cloud()
    for name, content in (("a.pcd", encode_pcd(points, "ascii")), ("a.ply", encode_ply(points, "ascii"))):
        for edited in (
            b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
            content.replace(b"\n", b" \n\n").replace(b" ", b" \t"),
            content.upper().rstrip(),
        ):
            np.testing.assert_array_equal(write_and_read(tmp_path, name, edited).points[:, :4], np.float32(points))
    for entries in ({"WIDTH": 0, "HEIGHT": 0}, {"WIDTH": 100, "HEIGHT": 3, "POINTS": None, "COUNT": None}):
        assert len(write_and_read(tmp_path, "a.pcd", encode_pcd(points, **entries)).points) == 300


def encode_one_point_pcd(compressed):
    header = b"FIELDS x y z\nPOINTS 1\nDATA binary_compressed\n"
    return header + struct.pack("<II", len(compressed), 12) + compressed


def test_lzf_back_reference_is_decoded(tmp_path):
    content = encode_one_point_pcd(b"\x03" + struct.pack("<f", 2.5) + b"\xc0\x03")
    assert write_and_read(tmp_path, "a.pcd", content).points[0, :3].tolist() == [2.5] * 3


@pytest.mark.parametrize("compressed", [b"\x01ab", b"\x00a\xe0\x09\x00", b"\x05ab", b"\x00a\x20\x01", b"\x00a\xe0"])
def test_corrupt_lzf_stream_is_rejected(tmp_path, compressed):
    with pytest.raises(InputError, match="truncated or corrupt"):
        write_and_read(tmp_path, "a.pcd", encode_one_point_pcd(compressed))


def test_missing_lzf_package_gives_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    with pytest.raises(InputError, match="pip install python-neo-lzf"):
        write_and_read(tmp_path, "a.pcd", encode_one_point_pcd(b"\x01ab"))


POINTS = generate_cloud()
INVALID_FILES = {
    "overdeclared.pcd": (
        encode_pcd(POINTS, POINTS=19_000_000),
        "claims 19,000,000 points, and the file holds at most 300",
    ),
    "overdeclared-ascii.pcd": (encode_pcd(POINTS, "ascii", POINTS=10**18), "truncated"),
    "overdeclared-packed.pcd": (encode_pcd(POINTS, "binary_compressed", POINTS=19_000_000), "truncated"),
    "one-short.pcd": (encode_pcd(POINTS, "ascii", POINTS=301), "truncated"),
    "one-over.pcd": (encode_pcd(POINTS, "ascii", POINTS=299), "Correct POINTS"),
    "cut-packed.pcd": (encode_pcd(POINTS, "binary_compressed")[:-9], "truncated"),
    "cut-line.pcd": (encode_pcd(POINTS, "ascii")[:-12], "line 311"),
    "sizes.pcd": (encode_pcd(POINTS, SIZE="4 4 4"), "header is corrupt"),
    "wide.pcd": (encode_pcd(POINTS, COUNT="1 1 1 999999999"), "header is corrupt"),
    "empty.pcd": (encode_pcd(POINTS[:0]), "the cloud is empty"),
    "zipped.pcd": (encode_pcd(POINTS, "zip"), "unknown DATA"),
    "other.pcd": (encode_ply(POINTS), "not a PCD file"),
    "overdeclared.ply": (encode_ply(POINTS, count=19_000_000), "truncated"),
    "overdeclared-ascii.ply": (encode_ply(POINTS, "ascii", count=400), "truncated"),
    "negative.ply": (encode_ply(POINTS, count=-1), "header is corrupt"),
    "cut-header.ply": (encode_ply(POINTS)[:52], "truncated"),
    "empty.ply": (encode_ply(POINTS[:0]), "the cloud is empty"),
    "other.ply": (encode_pcd(POINTS), "not a PLY file"),
    "other.las": (encode_pcd(POINTS), "not a LAS"),
}


def is_rejected_without_allocating(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
            read_scan(path)
        return tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_cause(tmp_path, name):
    content, cause = INVALID_FILES[name]
    write_and_read(
        tmp_path, "loads-the-libraries.pcd", encode_pcd(POINTS, "binary_compressed" if "packed" in name else "ascii")
    )
    (tmp_path / name).write_bytes(content)
    assert is_rejected_without_allocating(tmp_path / name, cause)


@pytest.mark.parametrize("name", [name for name in WRITERS if ".la" in name])
def test_inconsistent_las_headers_are_rejected(tmp_path, name):
    path = write_cloud(tmp_path, name, POINTS)
    content = path.read_bytes()
    count_offset = 247 if "new" in name else 107
    for offset, value in ((count_offset, 19_000_000), (count_offset, 301), (96, 2**32 - 1), (100, 2**32 - 1)):
        path.write_bytes(content[:offset] + struct.pack("<I", value) + content[offset + 4 :])
        assert is_rejected_without_allocating(path, "truncated")
    for length in (50, 240, len(content) // 2):
        path.write_bytes(content[:length])
        assert is_rejected_without_allocating(path, "truncated")


@pytest.mark.parametrize("name", WRITERS)
def test_point_limit_applies_to_all_formats(tmp_path, name, monkeypatch):
    monkeypatch.setattr(fields, "MAX_POINTS", 299)
    with pytest.raises(InputError, match="300 points exceed the limit"):
        read_scan(write_cloud(tmp_path, name, POINTS))


GEOGRAPHIC_WKT = 'GEOGCS["NAD83",DATUM["a]",SPHEROID["GRS 1980",6378137,298.25]],UNIT["degree",0.01745]]'
FEET_WKT = f'PROJCS["Zone (ftUS)",{GEOGRAPHIC_WKT},PARAMETER["false_easting",1],UNIT["Foot_US",0.3048006096012192]]'


@pytest.mark.parametrize(
    ("record", "units"),
    [
        (build_wkt_vlr(FEET_WKT), (SURVEY_FOOT, SURVEY_FOOT)),
        (build_wkt_vlr(f'COMPD_CS["",{FEET_WKT},VERT_CS["",UNIT["metre",1]]]'), (SURVEY_FOOT, 1)),
        (
            build_wkt_vlr(f'PROJCS["",{GEOGRAPHIC_WKT},UNIT["metre",1]],VERTCS["",UNIT["US survey foot",1.0]]'),
            (1, SURVEY_FOOT),
        ),
        (
            build_wkt_vlr('PROJCRS["",PARAMETER["",0,LENGTHUNIT["metre",1]],AXIS["x",east,LENGTHUNIT["foot",0.3048]]]'),
            (FOOT, FOOT),
        ),
        (build_geokey_vlr({1024: 1, 3076: 9002}), (FOOT, FOOT)),
        (build_geokey_vlr({1024: 1, 3076: 9003, 4099: 9001}), (SURVEY_FOOT, 1)),
        (build_geokey_vlr({1024: 1, 3076: 9014}), (1.8288, 1.8288)),
        (build_geokey_vlr({1024: 1, 3072: 2263}), (SURVEY_FOOT, SURVEY_FOOT)),
        (build_geokey_vlr({1024: 1, 3072: 3140}), (0.201168, 0.201168)),
        (build_geokey_vlr({1024: 1, 3072: 32632, 4096: 8228}), (1, FOOT)),
    ],
)
def test_las_units_are_converted_to_meters(tmp_path, record, units):
    points = np.add(POINTS, [*UTM_OFFSET, 0])
    scan = read_scan(write_las(tmp_path / "a.las", points, records=[record]))
    np.testing.assert_allclose(get_file_coordinates(scan), points[:, :3] * np.take(units, [0, 0, 1]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (build_wkt_vlr(GEOGRAPHIC_WKT), "degrees"),
        (build_geokey_vlr({1024: 2}), "degrees"),
        (build_wkt_vlr('GEOCCS["WGS 84",UNIT["metre",1]]'), "earth-centered"),
        (build_geokey_vlr({3076: 9999}), "unknown EPSG code 9999"),
        (build_geokey_vlr({3072: 4326}), "degrees"),
    ],
)
def test_unsupported_las_crs_is_rejected(tmp_path, record, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(write_las(tmp_path / "a.las", POINTS, records=[record]))


def test_las_units_match_pyproj(tmp_path):
    for code in (2136, 2222, 2229, 2314, 2903, 2992, 3857, 6340, 6434, 6539, 6557, 7258, 25832, 26729, 27700, 32618):
        crs = pyproj.CRS.from_epsg(code)
        definitions = [build_wkt_vlr(crs.to_wkt(version)) for version in ("WKT1_GDAL", "WKT1_ESRI", "WKT2_2019")]
        for record in (build_geokey_vlr({3072: code}), *definitions):
            scan = read_scan(write_las(tmp_path / "a.las", np.add(POINTS, [*UTM_OFFSET, 0]), records=[record]))
            expected = (POINTS[:, :3] + UTM_OFFSET) * crs.axis_info[0].unit_conversion_factor
            np.testing.assert_allclose(get_file_coordinates(scan), expected, rtol=0, atol=1e-4)


def test_real_pcd_files_match_pypcd4(real_data):
    pypcd4 = pytest.importorskip("pypcd4")
    paths = sorted((real_data / "user_files" / "pcd").iterdir())
    assert len(paths) >= 14
    for path in paths:
        if "empty" in path.name:
            with pytest.raises(InputError, match="the cloud is empty"):
                read_scan(path)
        elif "count0" in path.name:  # which pypcd4 refuses
            points = np.frombuffer(path.read_bytes().split(b"DATA binary\n")[1][: 68242 * 48], "<f4").reshape(-1, 12)
            np.testing.assert_allclose(
                read_scan(path).points[:, :4], points[:, [0, 1, 2, 4]] / [1, 1, 1, 255], rtol=1e-6
            )
        else:
            expected = pypcd4.PointCloud.from_path(path).numpy(("x", "y", "z"))
            np.testing.assert_array_equal(read_scan(path).points[:, :3], expected)


def test_real_ply_files_match_trimesh(real_data):
    trimesh = pytest.importorskip("trimesh")
    for name in ("rellis_ouster_frame000104-1581624663_170.ply", "small_gicp_source.ply"):
        points = read_scan(path := real_data / "user_files" / "ply" / name).points
        np.testing.assert_array_equal(points[:, :3], trimesh.load(path, process=False).vertices)
        assert 0.05 < np.median(points[points[:, 0] != 0, 3]) < 0.5 and not points[:, 4].any()


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("name", "unit"), [("laspy_simple", 1), ("laspy_1_4_w_evlr", 1200 / 3937)])
def test_real_las_files_match_laspy(real_data, name, unit, suffix):
    path = real_data / "user_files" / "las" / (name + suffix)
    np.testing.assert_allclose(get_file_coordinates(read_scan(path)), laspy.read(path).xyz * unit, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.pcd", "FIELDS x y z\rPOINTS 1\rDATA ascii\r1 2 3\r"), ("a.ply", "ply\rformat ascii 1.0\rend_header\r")],
)
def test_bare_carriage_returns_are_reported(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    with pytest.raises(InputError, match="carriage return"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_list_properties_are_skipped(tmp_path, encoding):
    def encode_record(type_codes, *values):
        if encoding == "ascii":
            return " ".join(map(str, values)).encode() + b"\n"
        return struct.pack((">" if "big" in encoding else "<") + type_codes, *values)

    header = f"ply\nformat {encoding} 1.0\nelement face 1\nproperty list uchar int corners\nelement vertex 300\n"
    header += "property double x\nproperty list ushort float weights\nproperty double y\nproperty double z\n"
    header += "property double intensity\nproperty list uchar short cameras\nend_header\n"
    content = header.encode() + encode_record("B3i", 3, 0, 1, 2)
    for index, (x, *others) in enumerate(POINTS.tolist()):
        weights = range(index % 3)
        content += encode_record(f"dH{len(weights)}f3dB2h", x, len(weights), *weights, *others, 2, 5, 6)
    np.testing.assert_array_equal(write_and_read(tmp_path, "a.ply", content).points[:, :4], np.float32(POINTS))
    with pytest.raises(InputError, match="a list"):
        write_and_read(tmp_path, "a.ply", content[:-3])


def test_wide_npy_requires_its_column_count(tmp_path):
    np.save(tmp_path / "a.npy", np.column_stack([POINTS, POINTS[:, :2]]))
    with pytest.raises(InputError, match="`columns=6`"):
        read_scan(tmp_path / "a.npy")
    expected = np.column_stack([POINTS, np.zeros(300)]).astype(np.float32)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.npy", columns=6).points, expected)


@pytest.mark.parametrize("column_count", [8, 9, 10, 12])
def test_wide_bin_is_not_read_as_narrow_points(tmp_path, column_count):
    points = generate_cloud(3000)
    attributes = np.random.default_rng(0).uniform(0, 255, (3000, column_count - 4))
    with pytest.raises(InputError, match=f"`columns={column_count}`"):
        write_and_read(tmp_path, "a.bin", np.column_stack([points, attributes]).astype("<f4").tobytes())


def test_dual_return_bin_is_read(tmp_path):
    points = generate_cloud(3000).astype("<f4")
    points[1::2] = 0
    np.testing.assert_array_equal(write_and_read(tmp_path, "a.bin", points.tobytes()).points[:, :4], points)
