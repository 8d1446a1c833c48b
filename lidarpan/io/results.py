"""Result files: boxes in NAME.json, and point labels and the map in NAME.npz."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field

from lidarpan.config import Settings
from lidarpan.errors import FileError
from lidarpan.io.origins import FLOAT32_MAX_COORDINATE
from lidarpan.io.result_arrays import ResultArrays, check_file_size, get_class_index, validate_rotation, write_arrays
from lidarpan.structures import Boxes, Prediction, Taxonomy
from lidarpan.utils.filesystem import write_atomically

_Number = Annotated[float, Field(gt=-1e38, lt=1e38)]
_Size = Annotated[float, Field(ge=0, lt=1e38)]
_Triple = tuple[_Number, _Number, _Number]


class _BoxRecord(Settings):
    model_config = ConfigDict(extra="ignore")

    label: str
    score: _Number
    center: _Triple
    size: tuple[_Size, _Size, _Size]
    yaw: _Number
    instance: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    velocity: tuple[_Number, _Number] | None = None
    track: Annotated[int, Field(gt=-(2**63), lt=2**63)] | None = None
    age: _Size | None = None
    coasting: bool = False


class _ResultDocument(Settings):
    model_config = ConfigDict(extra="ignore")

    boxes: list[_BoxRecord] | None = None
    low_score_boxes: list[_BoxRecord] | None = None
    rotation: tuple[_Triple, _Triple, _Triple] | None = None
    velocity_relative_to: Literal["ground", "sensor"] = "ground"


def _to_shortest_decimals(values: np.ndarray) -> list[Any]:
    """Return `values` as the shortest decimals that round-trip to the same float32."""
    return values.astype(np.float32).astype(str).astype(np.float64).tolist()


def _serialize_boxes(boxes: Boxes, names: tuple[str, ...], instance_ids: Iterable[int] | None, path: Path) -> str:
    scores = np.ones(len(boxes)) if boxes.score is None else boxes.score
    if not (np.isfinite(boxes.geometry).all() and np.isfinite(scores).all()):
        raise FileError("not written, because a box is not finite. Use a model that has not diverged.", path=path)
    if (boxes.label < 0).any():
        raise ValueError("Boxes.label has a negative value; every box of a result needs a class.")
    columns = {
        "label": [names[label] for label in boxes.label],
        "score": _to_shortest_decimals(scores),
        "center": boxes.center.round(6).tolist()
        if boxes.center.dtype == np.float64
        else _to_shortest_decimals(boxes.center),
        "size": _to_shortest_decimals(boxes.size),
        "yaw": _to_shortest_decimals(boxes.yaw),
    }
    if instance_ids is not None:
        columns["instance"] = list(instance_ids)
    if boxes.velocity is not None:
        valid_mask = np.isfinite(boxes.velocity).all(axis=1)
        columns["velocity"] = [
            velocity if valid_mask[index] else None
            for index, velocity in enumerate(_to_shortest_decimals(boxes.velocity))
        ]
    if boxes.track is not None:
        columns["track"] = boxes.track.tolist()
    if boxes.age is not None:
        columns["age"] = _to_shortest_decimals(boxes.age)
    if boxes.coasting is not None:
        columns["coasting"] = boxes.coasting.tolist()
    lines = (json.dumps(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True))
    return "[" + ",".join(f"\n  {line}" for line in lines) + "\n]"


def serialize_json_entries(
    prediction: Prediction, path: Path, unit: tuple[float, float, float] | None, low_score_boxes: Boxes | None = None
) -> list[str]:
    """Return the members of the JSON object for `prediction` and its `low_score_boxes`. Errors name `path`.

    `unit` is `Scan.unit`, for a scan file that is not in meters.
    """
    entries = [] if unit is None else [f'"unit": "metre", "metres_per_input_unit": {json.dumps(unit)}']
    if prediction.rotation is not None:
        entries.append(f'"rotation": {json.dumps(prediction.rotation.tolist())}')
    if prediction.relative_velocity:
        entries.append('"velocity_relative_to": "sensor"')
    if (boxes := prediction.boxes) is not None:
        instance_ids = (
            boxes.track.tolist() if prediction.tracked and boxes.track is not None else range(1, len(boxes) + 1)
        )
        entries.append(f'"boxes": {_serialize_boxes(boxes, prediction.box_names, instance_ids, path)}')
    if low_score_boxes is not None and len(low_score_boxes):
        entries.append(f'"low_score_boxes": {_serialize_boxes(low_score_boxes, prediction.box_names, None, path)}')
    return entries


def write_result(
    prediction: Prediction, output_directory: str | Path, name: str, unit: tuple[float, float, float] | None = None
) -> list[Path]:
    """Write `prediction` to `name`.json and `name`.npz in `output_directory`, and return both paths.

    Both are always written, so that neither is stale. `unit` is `Scan.unit`, for a scan file that is not in meters.
    """
    json_path = Path(output_directory, f"{name}.json")
    npz_path = Path(output_directory, f"{name}.npz")
    text = "{" + ",\n".join(serialize_json_entries(prediction, json_path, unit)) + "}\n"
    with write_atomically(json_path) as temporary_json, write_atomically(npz_path) as temporary_npz:
        temporary_json.write_text(text, encoding="utf-8")
        write_arrays(temporary_npz, prediction)
    return [json_path, npz_path]


def _read_document(path: Path) -> _ResultDocument:
    check_file_size(path.stat().st_size, path)
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        raise FileError(f"not valid JSON: {error.msg}. Write it again.", path=path, line=error.lineno) from error
    except (ValueError, RecursionError) as error:
        raise FileError("not a JSON text file. Save it as UTF-8.", path=path) from error
    if not isinstance(values, dict) or (values and not values.keys() & {"boxes", "rotation", "unit", "checksums"}):
        raise FileError('not a result file. Write it as {"boxes": [...]}.', path=path)
    return _ResultDocument.parse(values, path)


def _parse_boxes(
    records: list[_BoxRecord] | None, low_score_records: list[_BoxRecord], taxonomy: Taxonomy, path: Path
) -> tuple[Boxes | None, np.ndarray]:
    """Return `records` and `low_score_records` as boxes sorted by descending score, and each box's instance id.

    Low-score boxes have neither points nor tracks, so they get distinct negative ids as both.
    """
    if records is None:
        return None, np.zeros(0, np.int64)
    instance_ids = np.array([record.instance or index + 1 for index, record in enumerate(records)], np.int64)
    low_score_ids = -2 - np.arange(len(low_score_records))
    tracks = [-1 if record.track is None else record.track for record in records]
    instance_ids = np.append(instance_ids, low_score_ids)
    records = records + low_score_records
    if len(np.unique(instance_ids)) < len(instance_ids):
        raise FileError("two boxes have the same 'instance'. Give each its own number.", path=path)
    scores = np.array([record.score for record in records], np.float32)
    geometry = np.array([(*record.center, *record.size, record.yaw) for record in records]).reshape(-1, 7)
    boxes = Boxes(
        geometry if (abs(geometry[:, :3]) > FLOAT32_MAX_COORDINATE).any() else geometry.astype(np.float32),
        np.array(
            [get_class_index(record.label, taxonomy.box_classes, "box class", path) for record in records], np.int64
        ),
        scores,
    )
    if any("velocity" in record.model_fields_set for record in records):
        boxes = replace(
            boxes, velocity=np.array([record.velocity or (np.nan, np.nan) for record in records], np.float32)
        )
    if any(record.track is not None for record in records):
        boxes = replace(boxes, track=np.array([*tracks, *low_score_ids], np.int64))
    if any(record.age is not None for record in records):
        boxes = replace(boxes, age=np.array([record.age or 0 for record in records], np.float32))
    if any("coasting" in record.model_fields_set for record in records):
        boxes = replace(boxes, coasting=np.array([record.coasting for record in records], bool))
    order = np.argsort(-scores, kind="stable")
    return boxes[order], instance_ids[order]


def read_result(folder: str | Path, name: str, taxonomy: Taxonomy, *, low_score_boxes: bool = False) -> Prediction:
    """Read `name`.json and `name`.npz, or either, from the directory `folder`.

    Classes and map layers are matched to `taxonomy` by name. `low_score_boxes` includes the boxes that inference
    stored apart because they are below the model's threshold, as AP needs.
    """
    json_path = Path(folder, f"{name}.json")
    npz_path = Path(folder, f"{name}.npz")
    try:
        if not (json_path.is_file() or npz_path.is_file()):
            raise FileError(f"neither {name}.json nor {name}.npz is here. Run inference on that scan.", path=folder)
        document = _read_document(json_path) if json_path.is_file() else _ResultDocument()
        low_score_records = (low_score_boxes and document.low_score_boxes) or []
        boxes, instance_ids = _parse_boxes(document.boxes, low_score_records, taxonomy, json_path)
        rotation = validate_rotation(document.rotation, json_path)
        is_relative = document.velocity_relative_to == "sensor"
        if not npz_path.is_file():
            return Prediction(taxonomy, boxes, rotation=rotation, relative_velocity=is_relative)
        archive = ResultArrays(npz_path)
    except OSError as error:
        raise FileError(
            f"cannot be read ({error.strerror}). Check the file.", path=error.filename or npz_path
        ) from error
    tracked = boxes is not None and boxes.track is not None and np.array_equal(boxes.track, instance_ids)
    labels = archive.read_semantic(taxonomy), archive.read_instance(instance_ids[:0] if tracked else instance_ids)
    rotation = archive.read_rotation() if rotation is None else rotation
    prediction = Prediction(
        taxonomy, boxes, *labels, *archive.read_bev(taxonomy), archive.read_point_values(), rotation, tracked
    )
    return replace(
        prediction, confidence=archive.read_confidence(), relative_velocity=is_relative, depth=archive.read_depth()
    )


def result_taxonomy(folder: str | Path, name: str) -> Taxonomy:
    """Build a taxonomy from the names in the result `name` in the directory `folder`.

    The files do not record which classes are things, so all are treated as things.
    """
    json_path = Path(folder, f"{name}.json")
    npz_path = Path(folder, f"{name}.npz")
    document = _read_document(json_path) if json_path.is_file() else _ResultDocument()
    boxes = [*(document.boxes or ()), *(document.low_score_boxes or ())]
    box_names = tuple(dict.fromkeys(box.label for box in boxes))
    archive = ResultArrays(npz_path) if npz_path.is_file() else None
    classes, layers = (archive.read_names(key) if archive else [] for key in ("class_names", "bev_names"))
    things = tuple(dict.fromkeys([*classes, *box_names]))
    return Taxonomy.parse({"things": things, "boxes": box_names, "map_layers": layers}, npz_path)
