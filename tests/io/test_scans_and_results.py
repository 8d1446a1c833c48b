import io
import json
import pickle
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lidarpan.errors import InputError
from lidarpan.io import result_arrays
from lidarpan.io.columns import estimate_intensity_scale
from lidarpan.io.fields import MAX_POINTS
from lidarpan.io.results import read_result, result_taxonomy, write_result
from lidarpan.io.scans import NUSCENES_SENSOR, read_scan, scan_from_array, scan_name, write_scan
from lidarpan.structures import Boxes, Prediction, Sensor, Taxonomy

pytestmark = pytest.mark.filterwarnings("error")


def generate_points(count=1600, columns=4):
    """Return unordered points whose bytes divide into 3, 4, 5 or 6 columns. Columns after the fourth hold ring
    indices.
    """
    rng = np.random.default_rng(0)
    rings = rng.integers(64, size=(count, 4))
    return np.column_stack([rng.normal([0, 0, -1], [20, 20, 0.7], (count, 3)), rng.random(count), rings]).astype(
        np.float32
    )[:, :columns]


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.tobytes())
    return path


def capture_bytes(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def encode_npy(array):
    return capture_bytes(lambda file: np.save(file, array))


def encode_npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return capture_bytes(lambda file: np.lib.format.write_array_header_1_0(file, header))


@pytest.mark.parametrize("name", ["a.bin", "a.BIN", "a.pcd.bin"])
@pytest.mark.parametrize("columns", [4, 5])
@pytest.mark.parametrize("count", [100, 1600, 40_000])
def test_column_count_is_inferred_from_content(tmp_path, name, columns, count):
    rows = generate_points(count, columns)
    rows[5, :3] = np.nan
    rows[6, :3] = 0
    points = read_scan(write_file(tmp_path / name, rows)).points
    np.testing.assert_array_equal(points[:, :3], rows[:, :3])
    assert not points[:, 4].any()


def test_ambiguous_column_count_requires_option(tmp_path):
    rows = np.random.default_rng(0).random((1001, 4), np.float32)
    assert len(read_scan(write_file(tmp_path / "fits-four.bin", rows)).points) == 1001
    path = write_file(tmp_path / "fits-both.bin", rows[:1000])
    with pytest.raises(InputError, match="`columns=4` or `columns=5`"):
        read_scan(path)
    np.testing.assert_array_equal(read_scan(path, columns=4).points[:, :4], rows[:1000])


@pytest.mark.parametrize("columns", [3, 6, 7])
def test_unusual_column_count_requires_option(tmp_path, columns):
    rows = generate_points(columns=columns)
    path = write_file(tmp_path / "a.bin", rows)
    with pytest.raises(InputError, match=f"`columns={columns}`"):
        read_scan(path)
    points = read_scan(path, columns=columns).points
    np.testing.assert_array_equal(points[:, : min(columns, 4)], rows[:, :4])
    assert not points[:, min(columns, 4) :].any()


def test_nuscenes_files_are_detected(tmp_path):
    rows = generate_points(columns=5)
    rows[:, 3] = 51
    rows[:, 4] = np.arange(1600) % 32
    for name, options in (("a.PCD.bin", {}), ("a.pcd.bin", {"columns": 5, "intensity_max": 255}), ("renamed.bin", {})):
        scan = read_scan(write_file(tmp_path / name, rows), **options)
        assert scan.sensor == NUSCENES_SENSOR
        assert (scan.points[:, 3:] == np.float32([0.2, 0])).all()
    assert read_scan(tmp_path / "a.pcd.bin", sensor=Sensor(height=3)).sensor.height == 3
    assert read_scan(write_file(tmp_path / "four.pcd.bin", generate_points())).sensor is None


def test_real_scans_are_read_after_subsampling_or_renaming(real_data, tmp_path):
    rng = np.random.default_rng(0)
    for directory, columns, scale in (("kitti", 4, 1), ("nuscenes_11class", 4, 255), ("nuscenes", 5, 255)):
        paths = sorted((real_data / directory).rglob("*.bin"))[::12]
        assert paths
        for path in paths:
            rows = np.fromfile(path, "<f4").reshape(-1, columns)
            np.testing.assert_allclose(read_scan(path).points[:, :4], rows[:, :4] / [1, 1, 1, scale], rtol=1e-6)
            for subset in (rows[: len(rows) // 20 * 20], rng.permutation(rows)[:200]):
                for name in ("a.bin", "a.pcd.bin"):
                    np.testing.assert_array_equal(
                        read_scan(write_file(tmp_path / name, subset)).points[:, :3], subset[:, :3]
                    )


@pytest.mark.parametrize(
    ("fifth_column", "is_kept"),
    [
        (np.arange(1600) // 160 * 0.0498, True),
        (np.arange(1600) % 3 * 0.5, True),
        (np.arange(1600) % 32, False),
        (np.arange(1600) % 4, False),
        (np.arange(1600) % 32 / 31, False),
        (np.linspace(0, 0.1, 1600), False),
        (np.arange(1600) // 100 * 0.00133, False),
        (np.linspace(-0.1, 0, 1600), False),
        (1.7e9 + np.linspace(0, 0.1, 1600), False),
        (np.linspace(0, 1e8, 1600), False),
    ],
)
def test_fifth_column_is_kept_only_if_time_lag(tmp_path, fifth_column, is_kept):
    rows = np.column_stack([generate_points(), fifth_column])
    files = write_file(tmp_path / "a.npy", encode_npy(rows)), write_file(tmp_path / "a.bin", rows.astype("<f4"))
    for scan in (scan_from_array(rows), *map(read_scan, files)):
        np.testing.assert_array_equal(scan.points[:, 4], np.float32(fifth_column) * is_kept)
    assert not read_scan(write_file(tmp_path / "a.pcd.bin", rows.astype("<f4"))).points[:, 4].any()


@pytest.mark.parametrize(
    ("values", "intensity_max", "expected"),
    [
        ([0, 0.5, 1], None, [0, 0.5, 1]),
        ([0, 51, 102], None, [0, 0.2, 0.4]),
        ([0, 400, 800], None, [0, 0.5, 1]),
        ([0.5] * 200 + [9000], None, [0.5] * 200 + [1]),
        ([np.nan, np.inf, -np.inf, -3, 0.5], None, [0, 0, 0, 0, 0.5]),
        ([1, 50, 200], 100, [0.01, 0.5, 1]),
    ],
)
def test_intensity_is_normalized(values, intensity_max, expected):
    rows = np.column_stack([np.ones((len(values), 3)), values])
    np.testing.assert_allclose(scan_from_array(rows, intensity_max=intensity_max).points[:, 3], expected, rtol=1e-6)


@pytest.mark.parametrize("count", [2, 100, 101, 102, 1234])
@pytest.mark.parametrize("threshold", [2, 255])
def test_intensity_scale_uses_99th_percentile(count, threshold):
    for outlier_count in range(min(count, 15)):
        values = np.float32(
            [0, -1, np.nan, np.inf, *threshold + 1 + np.arange(outlier_count), *[threshold] * (count - outlier_count)]
        )
        percentile = np.quantile(values[4:], 0.99, method="higher")
        if threshold == 255:
            assert estimate_intensity_scale(values) == percentile
        else:
            assert (estimate_intensity_scale(values) == 1) == (percentile == 2)


@pytest.mark.parametrize("column_count", [3, 4, 5])
def test_scan_is_independent_of_memory_layout(column_count):
    rows = generate_points(40_000, 5)
    rows[:, 4] = np.arange(40_000) // 9000 / 8
    rows[:4, 3] = [np.nan, -1, 1.5, np.inf]
    rows[4, 4] = np.nan
    expected = np.nan_to_num(rows, posinf=0) * (np.arange(5) < column_count)
    expected[:, 3:] = expected[:, 3:].clip(0, 1)
    rows = rows[:, :column_count]
    names = ["x", "y", "z", "intensity", "lag"][:column_count]
    layouts = [rows, rows.copy(), np.asfortranarray(rows), rows[::-1].copy()[::-1], rows[:, ::-1].copy()[:, ::-1]]
    for offsets in ([1, 5, 9, 13, 17], [0, 4, 8, 16, 20], [4, 0, 8, 12, 16]):
        dtype = np.dtype(
            {"names": names, "formats": ["f4"] * column_count, "offsets": offsets[:column_count], "itemsize": 27}
        )
        layouts.append(np.rec.fromarrays(list(rows.T), dtype))
    for array in (*layouts, rows.astype(">f4"), rows.astype(np.float64)):
        np.testing.assert_array_equal(scan_from_array(array).points, expected)


def test_arrays_are_copied():
    rows = generate_points(columns=5) * 200
    rows.flags.writeable = False
    assert not np.shares_memory(scan_from_array(rows).points, rows)
    assert scan_from_array([[1, 2, 3]]).points.tolist() == [[1, 2, 3, 0, 0]]
    assert scan_from_array(np.zeros((0, 5))).points.shape == (0, 5)


@pytest.mark.parametrize(
    "array", [np.zeros(8), np.zeros((4, 9)), np.zeros((9, 2)), [["a"] * 3], [[1, 2, 3], [1]], None]
)
def test_invalid_arrays_are_rejected(array):
    with pytest.raises(InputError, match="N, 3 to 5"):
        scan_from_array(array)


NOISE = np.random.default_rng(0).integers(256, size=(100, 160), dtype=np.uint8)
INVALID_FILES = {
    "empty.bin": (b"", "empty"),
    "one-byte.bin": (b"1", "truncated"),
    "cut.bin": (generate_points().tobytes()[:-7], "truncated"),
    "cut-to-fit-five.bin": (generate_points().tobytes()[:-20], "truncated"),
    "cut-to-fit-four.pcd.bin": (generate_points(columns=5).tobytes()[:-16], "truncated"),
    "prose.bin": (b"This is not a scan.\n" * 40, "not a scan"),
    "numbers.bin": (capture_bytes(lambda file: np.savetxt(file, generate_points(), "%.3f")), "not a scan"),
    "header.bin": (b"VERSION 0.7\nFIELDS x y z intensity\n".ljust(160) + generate_points().tobytes(), "not a scan"),
    "array.bin": (encode_npy(generate_points()), "not a scan"),
    "picture.bin": (capture_bytes(lambda file: Image.fromarray(NOISE).save(file, "PNG")), "not a scan"),
    "archive.bin": (capture_bytes(lambda file: np.savez_compressed(file, generate_points())), "not a scan"),
    "noise.bin": (NOISE, "not a scan"),
    "noise.pcd.bin": (NOISE, "not a scan"),
    "widened.bin": (generate_points().astype(np.float64), "float64"),
    "doubles.bin": (generate_points(columns=5).astype(np.float64) * 1.1, "float64"),
    "round-doubles.bin": (generate_points().astype(np.float64).round(), "float64"),
    "big-endian.bin": (generate_points().astype(">f4"), "not a scan"),
    "labels.bin": (np.tile(np.uint32([40, 48, 10 + (212 << 16), 70, 0]), 800), "not a scan"),
    "scan.xyzw": (generate_points(), r"\.bin, \.npy"),
    "raw.npy": (generate_points(), "not a NumPy array"),
    "cut.npy": (encode_npy(generate_points())[:-16], "truncated"),
    "cut-header.npy": (encode_npy(generate_points())[:40], "truncated"),
    "overdeclared.npy": (encode_npy_header((10**15, 4)) + bytes(64), "truncated"),
    "overflowing.npy": (encode_npy_header((2**62, 4)) + bytes(64), "truncated"),
    "objects.npy": (encode_npy(generate_points().astype(object)), "not a NumPy array"),
    "pickle.npy": (pickle.dumps(generate_points()), "not a NumPy array"),
    "transposed.npy": (encode_npy(generate_points().T), "one row for each point"),
    "no-rows.npy": (encode_npy(generate_points()[:0]), "empty"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_cause(tmp_path, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_scan(write_file(tmp_path / name, content))


def test_invalid_paths_and_options_are_rejected(tmp_path):
    path = write_file(tmp_path / "a.bin", generate_points())
    for target, options, cause in (
        (tmp_path / "b.bin", {}, "no such file"),
        (tmp_path, {}, "directory"),
        (path, {"columns": 0}, "`columns`"),
        (path, {"columns": 7, "intensity_max": 1}, "truncated"),
        (path, {"intensity_max": 0}, "`intensity_max`"),
        (path, {"intensity_max": np.nan}, "`intensity_max`"),
    ):
        with pytest.raises(InputError, match=cause):
            read_scan(target, **options)


@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
@pytest.mark.parametrize("options", [{}, {"columns": 4, "intensity_max": 1}])
def test_point_limit_is_checked_before_loading(tmp_path, name, options):
    with (tmp_path / name).open("wb") as file:
        file.write(encode_npy_header((MAX_POINTS + 5, 4)) if name == "a.npy" else b"")
        file.truncate(file.tell() + (MAX_POINTS + 5) * 16)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="20,000,005 points exceed the limit"):
            read_scan(tmp_path / name, **options)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_scan_name_strips_suffix():
    names = {"x/0.5.bin": "0.5", "a.b.PCD.Bin": "a.b", "Scan.NPY": "Scan", "plain": "plain"}
    assert {path: scan_name(path) for path in names} == names


def test_write_scan_round_trips(tmp_path):
    points = scan_from_array(generate_points()).points
    write_scan(tmp_path / "new" / "a.bin", points)
    assert (tmp_path / "new" / "a.bin").read_bytes() == generate_points().tobytes()
    points[800:, 4] = 0.1
    write_scan(tmp_path / "a.NPY", points)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.NPY").points, points)
    for name in ("lag.bin", "a.pcd.bin", "a.txt"):
        with pytest.raises(InputError, match=r"\.npy"):
            write_scan(tmp_path / name, points)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.NPY", "new"]


TAXONOMY = Taxonomy(things=("car", 'Fußgänger "1"'), stuff=("road",), map_layers=("drivable_area", "walkway"))
PREDICTION = Prediction(
    TAXONOMY,
    Boxes(
        np.float32([[1.1, 2, 3, 4, 2, 1.5, 0.3], [5, 6, 7, 0.6, 0.6, 1.8, -1 / 3]]),
        np.array([0, 1]),
        np.float32([0.9, 0.4]),
        np.float32([[1, 0.1], [np.nan, np.nan]]),
    ),
    np.int32([0, 1, 2, -1, 0]),
    np.int32([1, 2, 0, 0, 3]),
    np.linspace(0, 1, 24, dtype=np.float32).reshape(2, 3, 4),
    (-2.0, 2.0, 0.0, 3.0),
)


def test_result_files_have_the_documented_layout(tmp_path):
    json_path, npz_path = write_result(PREDICTION, tmp_path / "out", "a.1")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.1.json", "a.1.npz"]
    car, pedestrian = json.loads(json_path.read_text(), parse_constant=pytest.fail)["boxes"]
    geometry = {"center": [1.1, 2, 3], "size": [4, 2, 1.5], "yaw": 0.3}
    assert car == {"label": "car", "score": 0.9, **geometry, "instance": 1, "velocity": [1, 0.1]}
    assert (pedestrian["label"], pedestrian["instance"], pedestrian["velocity"]) == ('Fußgänger "1"', 2, None)
    with np.load(npz_path) as arrays:
        assert {key: arrays[key].tolist() for key in arrays} == {
            "semantic": [0, 1, 2, -1, 0],
            "class_names": list(TAXONOMY.classes),
            "instance": [1, 2, 0, 0, 3],
            "bev": PREDICTION.bev.tolist(),
            "bev_names": ["drivable_area", "walkway"],
            "bev_extent": [-2, 2, 0, 3],
        }


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"boxes": None, "bev": None, "bev_extent": None},
        {"semantic": None, "instance": None, "bev": None, "bev_extent": None},
        {"boxes": replace(PREDICTION.boxes, velocity=None)[:0], "semantic": np.int32([]), "instance": np.int32([])},
        {"boxes": replace(PREDICTION.boxes, track=np.array([7, 0]))},
    ],
)
def test_results_round_trip_exactly(tmp_path, changes):
    write_result(PREDICTION, tmp_path, "a")
    expected = replace(PREDICTION, **changes)
    write_result(expected, tmp_path, "a")
    actual = read_result(tmp_path, "a", TAXONOMY)
    np.testing.assert_equal(vars(replace(actual, boxes=None)), vars(replace(expected, boxes=None)))
    np.testing.assert_equal(getattr(actual.boxes, "__dict__", None), getattr(expected.boxes, "__dict__", None))


def test_classes_and_layers_are_matched_by_name(tmp_path):
    write_result(PREDICTION, tmp_path, "a")
    other = Taxonomy(things=("bus", *TAXONOMY.things[::-1]), stuff=("road",), map_layers=("walkway",))
    actual = read_result(tmp_path, "a", other)
    assert actual.boxes.label.tolist() == [2, 1] and actual.semantic.tolist() == [2, 1, 3, -1, 2]
    np.testing.assert_array_equal(actual.bev, PREDICTION.bev[1:])


def test_instance_ids_are_remapped_after_boxes_are_edited(tmp_path):
    path, _ = write_result(PREDICTION, tmp_path, "a")
    car, pedestrian = json.loads(path.read_text())["boxes"]
    for boxes, labels in (([car, pedestrian | {"score": 1}], [1, 0]), ([pedestrian], [1])):
        path.write_text(json.dumps({"boxes": boxes}, indent=1), encoding="utf-8-sig", newline="\r\n")
        actual = read_result(tmp_path, "a", TAXONOMY)
        assert actual.boxes.label.tolist() == labels and actual.instance.tolist() == [2, 1, 0, 0, 3]


def test_failed_write_keeps_previous_result(tmp_path):
    before = {path: path.read_bytes() for path in write_result(PREDICTION, tmp_path, "a")}
    diverged = replace(PREDICTION.boxes, score=np.float32([np.nan, 0]))
    with pytest.raises(InputError, match="not finite"):
        write_result(replace(PREDICTION, boxes=diverged), tmp_path, "a")
    with pytest.raises(ValueError, match="invalid literal"):
        write_result(replace(PREDICTION, boxes=None, instance=np.array(["x"])), tmp_path, "a")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"car"', b'"tram"', "unknown box class 'tram'"),
        (b'"yaw": 0.3', b'"yaw": NaN', r"boxes\.0\.yaw"),
        (b"[4.0, 2.0", b"[-4.0, 2.0", r"boxes\.0\.size"),
        (b'"score": 0.4,', b"", r"boxes\.1\.score"),
        (b'"instance": 2', b'"instance": 1', "same 'instance'"),
        (b'"boxes"', b'"objects"', "not a result file"),
        (b"\n]}", b"", "line 4: not valid JSON"),
        (b"car", b"\xff", "UTF-8"),
    ],
)
def test_invalid_json_results_are_rejected(tmp_path, old, new, cause):
    path, _ = write_result(PREDICTION, tmp_path, "a")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=rf"a\.json.*{cause}"):
        read_result(tmp_path, "a", TAXONOMY)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"class_names": ["car", "tram", "road"]}, "unknown class 'tram'"),
        ({"class_names": None}, "'class_names' must be there"),
        ({"class_names": np.array(["car"], object)}, "pickles"),
        ({"semantic": [0, 1, 2, 3, 0]}, "from -1 to 2"),
        ({"semantic": np.zeros(5)}, "integer"),
        ({"instance": [1, 2]}, "differ in length"),
        ({"instance": [-1] * 5}, "from 0"),
        ({"bev": PREDICTION.bev * 2}, "probabilities"),
        ({"bev_names": ["drivable_area", "divider"]}, "'walkway' is missing"),
        ({"bev_extent": [-2, -2, 2, 2]}, "x min, x max"),
        ({"semantic": None, "instance": None, "bev": None}, "not a result file"),
    ],
)
def test_invalid_npz_results_are_rejected(tmp_path, changes, cause):
    _, path = write_result(PREDICTION, tmp_path, "a")
    with np.load(path) as archive:
        arrays = dict(archive) | changes
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(InputError, match=rf"a\.npz.*{cause}"):
        read_result(tmp_path, "a", TAXONOMY)


def test_missing_truncated_and_oversized_results_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"neither a\.json nor a\.npz"):
        read_result(tmp_path, "a", TAXONOMY)
    _, path = write_result(PREDICTION, tmp_path, "a")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated"):
        read_result(tmp_path, "a", TAXONOMY)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("semantic.npy", encode_npy_header((10**15,)) + bytes(1000))
    with pytest.raises(InputError, match="truncated"):
        read_result(tmp_path, "a", TAXONOMY)
    monkeypatch.setattr(result_arrays, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match=r"a\.npz.*exceed the limit"):
        read_result(tmp_path, "a", TAXONOMY)
    path.unlink()
    assert len(read_result(tmp_path, "a", TAXONOMY).boxes) == 2


TILT = np.array([[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]])


@pytest.mark.parametrize("boxes", [PREDICTION.boxes, None])
def test_rotation_and_point_values_round_trip(tmp_path, boxes):
    values = {"height_above_ground": np.float32([1, 2, 3, np.nan, 5]), "flow": np.ones((5, 2), np.float32)}
    paths = write_result(Prediction(TAXONOMY, boxes, point_values=values, rotation=TILT), tmp_path, "a")
    assert json.loads(paths[0].read_text())["rotation"] == TILT.tolist()
    np.testing.assert_equal(read_result(tmp_path, "a", TAXONOMY).point_values, values)
    for removed_path in paths:
        content = removed_path.read_bytes()
        removed_path.unlink()
        np.testing.assert_array_equal(read_result(tmp_path, "a", TAXONOMY).rotation, TILT)
        removed_path.write_bytes(content)
    paths[0].write_text(paths[0].read_text().replace("0.8", "0.1"))
    with pytest.raises(InputError, match="rotation matrix"):
        read_result(tmp_path, "a", TAXONOMY)
    with pytest.raises(InputError, match="cannot be named 'semantic'"):
        write_result(replace(PREDICTION, point_values={"semantic": values["flow"]}), tmp_path, "a")


def test_boxes_in_survey_coordinates_keep_precision(tmp_path):
    geometry = np.add(PREDICTION.boxes.geometry, [512_345.678, 5_412_345.678, 310.001, 0, 0, 0, 0])
    write_result(replace(PREDICTION, boxes=replace(PREDICTION.boxes, geometry=geometry)), tmp_path, "a")
    np.testing.assert_allclose(read_result(tmp_path, "a", TAXONOMY).boxes.geometry, geometry, rtol=0, atol=1e-6)


def test_result_is_read_with_its_stored_taxonomy(tmp_path):
    write_result(PREDICTION, tmp_path, "a")
    actual = read_result(tmp_path, "a", result_taxonomy(tmp_path, "a"))
    assert (actual.class_names, actual.box_names, actual.bev_names) == (
        TAXONOMY.classes,
        TAXONOMY.things,
        TAXONOMY.map_layers,
    )
    np.testing.assert_array_equal(actual.semantic, PREDICTION.semantic)


def test_tracked_results_use_track_ids_as_instance_ids(tmp_path):
    boxes = replace(PREDICTION.boxes, track=np.array([70, 9]))
    tracked = replace(PREDICTION, boxes=boxes, instance=np.int32([70, 9, 0, 0, 71]), tracked=True)
    path, _ = write_result(tracked, tmp_path, "a")
    assert [box["instance"] for box in json.loads(path.read_text())["boxes"]] == [70, 9]
    reloaded = read_result(tmp_path, "a", TAXONOMY)
    assert reloaded.tracked and reloaded.instance.tolist() == [70, 9, 0, 0, 71]


@pytest.mark.parametrize("column_count", [11, 13, 16, 17])
def test_wide_bin_file_is_not_read_as_four_columns(tmp_path, column_count):
    values = np.random.default_rng(0).random((2000, column_count), np.float32)
    values[:, :3] = (values[:, :3] - 0.5) * [80, 80, 4]
    values.tofile(tmp_path / "wide.bin")
    with pytest.raises(InputError, match=f"columns={column_count}"):
        read_scan(tmp_path / "wide.bin")
