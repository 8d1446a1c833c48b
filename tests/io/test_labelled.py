import json
from dataclasses import asdict, replace

import laspy
import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io.labelled import FORMATS, write_labelled
from lidarpan.io.scans import read_scan, scan_from_array
from lidarpan.structures import Prediction, Taxonomy
from tests.support.point_cloud_files import (
    UTM_OFFSET,
    build_geokey_vlr,
    generate_cloud,
    get_file_coordinates,
    write_las,
)

TAXONOMY = Taxonomy(things=("vehicle", "pedestrian", "two_wheeler"), stuff=("road", "Traffic Sign"))
SEMANTIC = np.arange(300, dtype=np.int32) % 6 - 1
INSTANCE = np.arange(300, dtype=np.int32) * 200
PREDICTION = Prediction(TAXONOMY, None, SEMANTIC, INSTANCE)


def read_columns(path):
    """Read the columns of `path` by name, with a third-party reader."""
    if path.suffix == ".pcd":
        return pytest.importorskip("pypcd4").PointCloud.from_path(path).pc_data
    if path.suffix == ".ply":
        return pytest.importorskip("trimesh").load(path, process=False).metadata["_ply_raw"]["vertex"]["data"]
    return laspy.read(path)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".laz"])
@pytest.mark.parametrize("shift", [0, 1])
def test_write_labelled_preserves_order_and_coordinates(tmp_path, suffix, shift):
    points = np.add(generate_cloud(), [*shift * UTM_OFFSET, 0])
    points[0, :3] = np.nan
    points[6, :3] = 0
    write_labelled(path := tmp_path / "new" / f"a{suffix}", scan_from_array(points), PREDICTION)
    actual = read_columns(path)
    valid_mask = np.arange(300) % 6 > 0
    np.testing.assert_array_equal([actual["semantic"], actual["instance"]], [SEMANTIC, INSTANCE])
    np.testing.assert_allclose(
        np.transpose([actual[axis] for axis in "xyz"])[valid_mask], points[valid_mask, :3], rtol=0, atol=1e-5
    )
    colors = (
        actual["rgb"]
        if suffix == ".pcd"
        else np.dot([1e10, 1e5, 1], [actual[channel] for channel in ("red", "green", "blue")])
    )
    assert len(set(colors)) == len(set(zip(colors, SEMANTIC, strict=True))) == 6

    reloaded = read_scan(path)
    if shift and ".la" in suffix:
        points[6, :3] = np.nan
    np.testing.assert_allclose(get_file_coordinates(reloaded), points[:, :3], rtol=0, atol=1e-5)
    intensity = np.asarray(actual["intensity"]) / (65535 if ".la" in suffix else 1)
    np.testing.assert_allclose(intensity, points[:, 3], atol=1e-5)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".laz"])
@pytest.mark.parametrize("gain", [0.6, 0.02])
def test_intensity_round_trips(tmp_path, suffix, gain):
    scan = scan_from_array(generate_cloud() * [1, 1, 1, gain])
    first = tmp_path / f"a{suffix}"
    second = tmp_path / f"b{suffix}"
    write_labelled(first, scan, PREDICTION)
    write_labelled(second, read_scan(first), PREDICTION, first)
    np.testing.assert_allclose(read_scan(second).points, scan.points, atol=1e-5)


@pytest.mark.parametrize("point_format", [1, 8])
def test_las_source_keeps_records_and_units(tmp_path, point_format):
    record = build_geokey_vlr({1024: 1, 3076: 9003})
    source = write_las(tmp_path / "a.laz", np.add(generate_cloud(), [*UTM_OFFSET, 0]), point_format, [record])
    before = laspy.read(source)
    scan = read_scan(source)
    write_labelled(tmp_path / "b.las", scan, replace(PREDICTION, semantic=0 * SEMANTIC), source)
    write_labelled(tmp_path / "c.laz", scan, PREDICTION, tmp_path / "b.las")
    after = laspy.read(tmp_path / "c.laz")
    for name in (*before.point_format.dimension_names, *"xyz"):
        np.testing.assert_array_equal(after[name], before[name])
    np.testing.assert_array_equal([after.semantic, after.instance], [SEMANTIC, INSTANCE])
    assert after.vlrs[0].record_data_bytes() == record.record_data
    assert [json.loads(names.record_data) for names in after.vlrs.get_by_id("lidarpan")] == [list(TAXONOMY.classes)]
    write_labelled(tmp_path / "a.ply", scan, PREDICTION, source)
    np.testing.assert_array_equal(read_columns(tmp_path / "a.ply")["x"], before.x)


def test_real_las_sources_round_trip(real_data, tmp_path):
    for source in (real_data / "user_files" / "las").iterdir():
        scan = read_scan(source)
        before = laspy.read(source)
        labels = np.zeros(len(scan.points), np.int32)
        write_labelled(tmp_path / source.name, scan, Prediction(TAXONOMY, None, labels), source)
        after = laspy.read(tmp_path / source.name)
        assert len(after.evlrs or ()) == len(before.evlrs or ())
        np.testing.assert_equal(asdict(read_scan(tmp_path / source.name)), asdict(scan))


def test_label_files_use_semantickitti_ids_or_log_fallback_ids(tmp_path, caplog):
    scan = scan_from_array(generate_cloud())
    path = tmp_path / "a.label"
    write_labelled(path, scan, PREDICTION)
    assert np.fromfile(path, "<u2").reshape(-1, 2).T.tolist() == [[0, 10, 30, 31, 40, 81] * 50, INSTANCE.tolist()]
    assert not caplog.text
    write_labelled(path, scan, Prediction(Taxonomy(stuff=("road", "crane")), None, SEMANTIC.clip(max=1)))
    assert np.fromfile(path, "<u4")[:3].tolist() == [0, 1, 2] and "0 unlabeled, 1 road, 2 crane" in caplog.text


def test_track_ids_wrap_in_label_files(tmp_path):
    tracked = replace(PREDICTION, instance=np.resize(np.int32([0, 65535, 65536]), 300), tracked=True)
    write_labelled(tmp_path / "a.label", scan_from_array(generate_cloud()), tracked)
    assert (np.fromfile(tmp_path / "a.label", "<u4")[:3] >> 16).tolist() == [0, 65535, 1]


def test_legacy_las_source_is_rewritten(tmp_path):
    """Version 1.0, with a name in the header that is not ASCII."""
    content = bytearray(write_las(source := tmp_path / "a.las", generate_cloud(), 1).read_bytes())
    content[25:31] = b"\0H\xf6he\0"
    source.write_bytes(content)
    write_labelled(tmp_path / "b.las", read_scan(source), PREDICTION, source)
    np.testing.assert_array_equal(laspy.read(tmp_path / "b.las").xyz, laspy.read(source).xyz)


@pytest.mark.parametrize("file_format", FORMATS)
def test_input_file_is_never_overwritten(tmp_path, file_format):
    (source := tmp_path / f"a.{file_format}").write_bytes(b"precious")
    (tmp_path / "link").symlink_to(tmp_path)
    for path in (source, tmp_path / "link" / source.name):
        with pytest.raises(InputError, match="is the input"):
            write_labelled(path, scan_from_array(generate_cloud()), PREDICTION, source)
    assert source.read_bytes() == b"precious"


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("a.obj", {}, "ply, pcd"),
        ("a.ply", {"semantic": None}, "semantic head"),
        ("a.label", {"instance": INSTANCE * 2}, "65,535"),
    ],
)
def test_failed_write_leaves_no_file(tmp_path, name, changes, cause):
    with pytest.raises(InputError, match=cause):
        write_labelled(tmp_path / name, scan_from_array(generate_cloud()), replace(PREDICTION, **changes))
    assert not list(tmp_path.iterdir())
