"""Reading and writing scans, at a usual size and ten times that. Times are the least CPU time of three runs."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.timing import Row, measure_cpu_ms
from lidarpan.io.labelled import FORMATS, write_labelled
from lidarpan.io.results import read_result, write_result
from lidarpan.io.scans import read_scan, scan_from_array, write_scan
from lidarpan.structures import Prediction, Taxonomy

SIZES = (120_000, 1_200_000)
TAXONOMY = Taxonomy(things=("vehicle", "pedestrian"), stuff=("road", "building"))


def _load_points(data: Path | None, count: int) -> np.ndarray:
    """(count, 4): a scan, repeated if need be."""
    if data is not None:
        return np.resize(read_scan(min((data / "semantickitti").rglob("*.bin"))).points[:, :4], (count, 4))
    from lidarpan.datasets.opening import DataSettings, open_dataset

    return np.resize(open_dataset(DataSettings(), "val")[0].points[:, :4], (count, 4))


def _get_peer_reader(path: Path) -> tuple[str | None, Callable[[], object] | None]:
    """Each only loads the file's own columns."""
    if path.suffix == ".pcd" and find_spec("pypcd4"):
        from pypcd4 import PointCloud

        return "pypcd4", lambda: PointCloud.from_path(path).numpy(("x", "y", "z", "intensity"))
    if path.suffix in (".csv", ".xyz"):
        return "numpy.loadtxt", lambda: np.loadtxt(path, delimiter="," if path.suffix == ".csv" else None)
    return None, None


def _write_other_formats(directory: Path, points: np.ndarray) -> None:
    write_scan(directory / "kitti.bin", points)
    np.save(directory / "survey.npy", np.add(points, [5e5, 5e6, 300, 0]))
    text = ("%.3f %.3f %.3f %.2f\n" * len(points) % tuple(points.ravel().tolist())).encode()
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    header = f"ply\nformat ascii 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    (directory / "ascii.ply").write_bytes(header.encode() + text)
    (directory / "spaces.xyz").write_bytes(text)
    (directory / "commas.csv").write_bytes(text.replace(b" ", b","))
    if find_spec("pypcd4"):
        from pypcd4 import Encoding, PointCloud

        PointCloud.from_xyzi_points(points).save(directory / "compressed.pcd", Encoding.BINARY_COMPRESSED)
        header = f"FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH {len(points)}\nHEIGHT 1\n"
        (directory / "ascii.pcd").write_bytes(f"{header}POINTS {len(points)}\nDATA ascii\n".encode() + text)


def _measure_cases(directory: Path, points: np.ndarray) -> Iterator[tuple[str, float, str | None, float | None]]:
    scan = scan_from_array(points)
    semantic = np.digitize(points[:, 2], [-1.5, -1, 0]).astype(np.int32)
    prediction = Prediction(TAXONOMY, None, semantic, (semantic < 2) * abs(points[:, 0]).astype(np.int32))
    for kind in FORMATS:
        yield (
            f"write .{kind}",
            measure_cpu_ms(partial(write_labelled, directory / f"labelled.{kind}", scan, prediction)),
            None,
            None,
        )
    _write_other_formats(directory, points)
    for path in sorted(path for path in directory.iterdir() if path.suffix != ".label"):
        peer, load = _get_peer_reader(path)
        yield (
            f"read {path.name}",
            measure_cpu_ms(partial(read_scan, path)),
            peer,
            measure_cpu_ms(load) if load else None,
        )
    rewrite = partial(write_labelled, directory / "again.las", scan, prediction, directory / "labelled.las")
    yield "write .las from .las", measure_cpu_ms(rewrite), None, None
    yield "write result", measure_cpu_ms(partial(write_result, prediction, directory, "result")), None, None
    yield "read result", measure_cpu_ms(partial(read_result, directory, "result", TAXONOMY)), None, None


def run(data: Path | None) -> Iterator[Row]:
    for count in SIZES:
        with TemporaryDirectory() as directory:
            for case, ours_ms, peer, peer_ms in _measure_cases(Path(directory), _load_points(data, count)):
                yield Row(case=f"{case}, {count:,} points", device="cpu", ours_ms=ours_ms, peer=peer, peer_ms=peer_ms)
