"""Lyft Level 5's detection benchmark and its CSV submission file."""

from pathlib import Path

import numpy as np

from lidarpan.datasets.base import Dataset
from lidarpan.datasets.lyft import LyftReader
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    OfficialBoxMetric,
    ProgressWrapper,
    build_box_label_map,
    build_label_map,
)
from lidarpan.datasets.official.nuscenes_boxes import build_global_geometry, transform_boxes_to_global
from lidarpan.datasets.official.submission import BoxSubmission, Submission
from lidarpan.datasets.text_parsing import read_lines
from lidarpan.errors import FileError
from lidarpan.geometry.transforms import convert_quaternions_to_matrices
from lidarpan.metrics.lyft import CLASSES, LyftAP
from lidarpan.metrics.matching import get_box_scores
from lidarpan.structures import Boxes, Sample

_FILE_NAME = "detection.csv"
_HEADER = "Id,PredictionString"
_FIELDS = ("score", "x", "y", "z", "width", "length", "height", "yaw", "class")
_SWAPPED_SIZE_COLUMNS = [0, 1, 2, 4, 3, 5, 6]
"""Converts between `Boxes.geometry` and the file's order, which has the width before the length."""


def _to_official_boxes(boxes: Boxes, label_map: np.ndarray, reader: LyftReader, index: int) -> Boxes:
    boxes = boxes[label_map[boxes.label] >= 0]
    return transform_boxes_to_global(boxes, label_map, reader.frame(index).global_from_sensor)


def _format_boxes(boxes: Boxes) -> str:
    rows = np.column_stack([get_box_scores(boxes), boxes.geometry[:, _SWAPPED_SIZE_COLUMNS]]).tolist()
    return " ".join(f"{' '.join(map(str, row))} {CLASSES[label]}" for row, label in zip(rows, boxes.label, strict=True))


def _parse_boxes(text: str, path: Path, line_number: int) -> Boxes:
    """Parse `text`, the PredictionString on line `line_number` of `path`."""
    try:
        fields = np.array(text.split(), object).reshape(-1, len(_FIELDS))
        values = fields[:, :-1].astype(np.float64)
    except ValueError:
        values = None
    if values is None or not np.isfinite(values).all() or (values[:, 4:7] <= 0).any():
        raise FileError(
            f"expected '{' '.join(_FIELDS)}' for each box, with finite numbers and sizes above 0.",
            path=path,
            line=line_number,
        )
    labels = build_label_map(fields[:, -1], CLASSES)[:-1]
    if (labels < 0).any():
        raise FileError(
            f"unknown class '{fields[labels.argmin(), -1]}'. Use one of: {', '.join(CLASSES)}.",
            path=path,
            line=line_number,
        )
    return Boxes(values[:, 1:][:, _SWAPPED_SIZE_COLUMNS], labels, values[:, 0])


def _read_submission(path: Path) -> dict[str, tuple[int, str]]:
    """Return the line number and the PredictionString of each sample token in the CSV file `path`."""
    lines = [(line_number, line.replace('"', "")) for line_number, line in read_lines(path)]
    if not lines or lines[0][1] != _HEADER:
        raise FileError(f"not a Lyft submission; expected the header '{_HEADER}'.", path=path)
    entries: dict[str, tuple[int, str]] = {}
    for line_number, line in lines[1:]:
        token, _, text = line.partition(",")
        if token in entries:
            raise FileError(f"sample {token} is already on line {entries[token][0]}.", path=path, line=line_number)
        entries[token] = (line_number, text)
    return entries


class _LyftDetectionMetric(OfficialBoxMetric[LyftReader, LyftAP]):
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None:
        self.add_frame(index, _to_official_boxes(boxes, label_map, self._reader, index))

    def add_frame(self, index: int, predictions: Boxes) -> None:
        annotations = self._reader.annotations(index)
        rotation_matrices = convert_quaternions_to_matrices(annotations.rotation)
        gt_boxes = Boxes(
            build_global_geometry(annotations.center, annotations.size, rotation_matrices),
            build_label_map(annotations.category.tolist(), CLASSES)[:-1],
        )
        self.ap.add_frame(gt_boxes[gt_boxes.label >= 0], predictions)


class _LyftSubmission(BoxSubmission[LyftReader]):
    def _write_boxes(self, index: int, boxes: Boxes) -> None:
        boxes = _to_official_boxes(boxes, self._label_map, self.reader, index)
        with self._prepare_path(_FILE_NAME).open("a", encoding="utf-8") as file:
            if not file.tell():
                file.write(f"{_HEADER}\n")
            file.write(f"{self.reader.frame(index).sample_token},{_format_boxes(boxes)}\n")


class LyftBenchmark(Benchmark):
    format_hint = ", or a Lyft submission's .csv file"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, LyftReader)
        self.reader = dataset.reader
        self._label_map = build_box_label_map(self.taxonomy.box_classes, CLASSES)
        self._detection = _LyftDetectionMetric(LyftAP(), self.reader, self._label_map)
        self.official_metrics = [self._detection]

    def create_submission(self, directory: Path) -> Submission:
        if self._label_map is None:
            raise self.build_class_mismatch_error(CLASSES)
        return _LyftSubmission(self.reader, directory, self._label_map)

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        path = path / _FILE_NAME if path.is_dir() else path
        if not path.is_file():
            return False
        entries = _read_submission(path)
        tokens = [self.reader.frame(index).sample_token for index in range(len(self.reader))]
        if missing_tokens := [token for token in tokens if token not in entries]:
            raise FileError(
                f"sample {missing_tokens[0]} is missing ({len(missing_tokens):,} of the split's {len(tokens):,} are). "
                "List every sample, with an empty PredictionString for one that has no boxes.",
                path=path,
            )
        # The file's order decides between equal scores.
        for index in progress(sorted(range(len(tokens)), key=lambda index: entries[tokens[index]][0])):
            line_number, text = entries[tokens[index]]
            self._detection.add_frame(index, _parse_boxes(text, path, line_number))
        return True
