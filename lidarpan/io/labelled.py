"""Export of a scan with its predicted labels, in formats that other tools read."""

import json
from pathlib import Path

import numpy as np

from lidarpan.errors import FileError, InputError
from lidarpan.io.class_ids import get_asprs_code, get_semantickitti_id
from lidarpan.io.las.points import build_las, open_las, write_las
from lidarpan.io.origins import FLOAT32_MAX_COORDINATE, is_return
from lidarpan.io.pcd import write_pcd
from lidarpan.io.ply import write_ply
from lidarpan.structures import Prediction, Scan
from lidarpan.utils.filesystem import write_atomically
from lidarpan.utils.logging import log_once

FORMATS = ("ply", "pcd", "las", "laz", "label")


def _restore_coordinates(scan: Scan) -> list[np.ndarray]:
    """Return (N,) x, y and z of `scan` with its origin added, as float64 where float32 would lose precision."""
    axes = list(scan.points.T[:3])
    if scan.origin is None:
        return axes
    return_mask = is_return(*axes)
    dtype = np.float64 if max(map(abs, scan.origin)) > FLOAT32_MAX_COORDINATE else np.float32
    return [
        (axis + return_mask * offset).astype(dtype, copy=False) for axis, offset in zip(axes, scan.origin, strict=True)
    ]


def _compute_point_colors(class_names: tuple[str, ...], semantic: np.ndarray) -> list[np.ndarray]:
    """Return (N,) uint8 red, green and blue for `semantic`, with the visualization's palette. Class -1 is gray."""
    from lidarpan.structures.colors import assign_class_colors

    palette = np.vstack([assign_class_colors(class_names), [0.4] * 3])
    return [channel[semantic] for channel in (palette.T * 255).round().astype(np.uint8)]


def _encode_semantickitti_labels(
    class_names: tuple[str, ...], semantic: np.ndarray, instance: np.ndarray, path: Path
) -> np.ndarray:
    if instance.max(initial=0) >= 2**16:
        raise FileError("a .label file holds instance numbers up to 65,535. Choose another format.", path=path)
    ids = [get_semantickitti_id(name) for name in class_names]
    if None in ids:
        id_list = ", ".join(f"{class_id} {name}" for class_id, name in enumerate(("unlabeled", *class_names)))
        log_once(
            f"SemanticKITTI has no class '{class_names[ids.index(None)]}', so the .label files use these ids: "
            f"{id_list}."
        )
        ids = list(range(1, len(class_names) + 1))
    return np.array([*ids, 0], "<u4")[semantic] | instance.astype("<u4") << 16


def write_labelled(path: str | Path, scan: Scan, prediction: Prediction, source: str | Path | None = None) -> None:
    """Write every point of `scan` with its labels from `prediction`, in file order and the input's coordinates.

    The suffix of `path` selects one of `FORMATS`. `source` is the file that the scan was read from. A LAS or LAZ source
    keeps its units and, if written as LAS or LAZ, all its records.
    """
    path = Path(path)
    source = None if source is None else Path(source)
    file_format = path.suffix.lower().removeprefix(".")
    class_names = prediction.class_names
    semantic = prediction.semantic
    if file_format not in FORMATS:
        raise FileError(
            f"labeled points cannot be written as '{file_format}'. Choose from: {', '.join(FORMATS)}.", path=path
        )
    if source is not None and path.exists() and source.exists() and path.samefile(source):
        raise FileError("this is the input, and is not replaced. Write to another directory.", path=path)
    if semantic is None:
        raise FileError("the model gives points no class. Use one with a semantic head.", path=path)
    if len(semantic) != len(scan.points):
        raise ValueError(f"prediction.semantic has {len(semantic)} labels for {len(scan.points)} points.")
    instance = np.zeros_like(semantic) if prediction.instance is None else prediction.instance
    if file_format == "label":
        if prediction.tracked:  # wrap track ids to 16 bits; ids that far apart never occur in one scan
            instance = np.where(instance > 0, (instance - 1) % (2**16 - 1) + 1, 0)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(_encode_semantickitti_labels(class_names, semantic, instance, path).tobytes())
        return

    las = open_las(source) if source is not None and source.suffix.lower() in (".las", ".laz") else None
    if las is not None and len(las.points) != len(semantic):
        raise InputError("the file has changed since it was read. Run again.", source=source)
    labels = {"semantic": semantic.astype(np.int32, copy=False), "instance": instance.astype(np.int32, copy=False)}
    class_names_json = json.dumps(class_names)
    with write_atomically(path) as temporary_path:
        if file_format in ("las", "laz"):
            if las is None:
                asprs_codes = np.array([*map(get_asprs_code, class_names), 1], np.uint8)[semantic]
                las = build_las(
                    _restore_coordinates(scan),
                    scan.points[:, 3],
                    asprs_codes,
                    _compute_point_colors(class_names, semantic),
                )
            write_las(temporary_path, las, labels, class_names_json)
            return
        axes = _restore_coordinates(scan) if las is None else [np.asarray(las[axis]) for axis in "xyz"]
        fields = dict(zip("xyz", axes, strict=True)) | {"intensity": scan.points[:, 3]} | labels
        red, green, blue = _compute_point_colors(class_names, semantic)
        if file_format == "ply":
            write_ply(
                temporary_path, fields | {"red": red, "green": green, "blue": blue}, f"class_names {class_names_json}"
            )
        else:
            packed_rgb = red.astype(np.uint32) << 16 | green.astype(np.uint32) << 8 | blue
            write_pcd(
                temporary_path, fields | {"rgb": packed_rgb.view(np.float32)}, f"class_names {class_names_json}", scan
            )
