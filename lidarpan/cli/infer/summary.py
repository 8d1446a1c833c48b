"""Console output of `infer`: a table per scan for a few scans, or one summary for a longer sequence."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.cli.terminal import console, escape_controls, print_error, print_table, print_written_paths, show_progress
from lidarpan.errors import InputError
from lidarpan.inference.sequence import InferenceListener, WrittenResult

MAX_TABLE_COUNT = 4
"""With at most this many scans, a table is printed for each; with more, one summary."""
RANKED_FRAME_COUNT = 5


def _print_columns(columns: dict[str, dict[str, str]]) -> None:
    if names := dict.fromkeys(name for column in columns.values() for name in column):
        print_table(
            ["class", *columns], ([name, *(cells.get(name, "") for cells in columns.values())] for name in names)
        )


def _print_result_table(result: WrittenResult) -> None:
    """Print the per-class counts of `result`, and its files. Box ranges are measured from the scan's origin."""
    console.print(f"{escape_controls(result.description)}: {len(result.scan.points):,} points", style="bold")
    prediction = result.prediction
    columns: dict[str, dict[str, str]] = {}
    semantic = prediction.semantic
    instance = prediction.instance
    boxes = prediction.boxes
    if semantic is not None:
        for label, name in [*enumerate(prediction.class_names), (-1, "(not usable)")]:
            if (class_mask := semantic == label).any():
                columns.setdefault("points", {})[name] = f"{class_mask.sum():,}"
                if instance is not None and instance[class_mask].any():
                    columns.setdefault("instances", {})[name] = str(np.count_nonzero(np.unique(instance[class_mask])))
    if boxes is not None:
        for label, name in enumerate(prediction.box_names):
            if len(class_boxes := boxes[boxes.label == label]):
                columns.setdefault("boxes", {})[name] = str(len(class_boxes))
                ranges = np.hypot(*(class_boxes.center - (result.scan.origin or 0))[:, :2].T)
                columns.setdefault("nearest", {})[name] = f"{ranges.min():.1f} m"
    if areas := prediction.compute_bev_areas():
        columns["map"] = {name: f"{area:,.0f} m²" for name, area in areas.items()}
    _print_columns(columns)
    if boxes is not None and not len(boxes):
        console.print("No box reached the minimum score.")
    print_written_paths(result.paths)


class SequenceSummary:
    """Accumulates per-class totals over the results of one sequence."""

    def __init__(self, source: str) -> None:
        self._source = escape_controls(source)
        self._start_time = time.perf_counter()
        self._scan_count = self._picture_count = 0
        self._first_path = self._last_path = Path()
        self._point_counts = Counter[str]()
        self._box_counts = Counter[str]()
        self._track_ids = defaultdict[str, set[int]](set)
        self._ranked_frames: list[tuple[float, str]] = []
        self._error_unit = ""

    def add_result(self, result: WrittenResult) -> None:
        """Add `result` to the totals."""
        prediction = result.prediction
        written_paths = result.paths
        candidates = [*self._ranked_frames, (result.expected_errors, written_paths[0].stem)]
        self._ranked_frames = heapq.nlargest(RANKED_FRAME_COUNT, candidates, key=lambda frame: frame[0])
        self._error_unit = "% of wrong points" if prediction.boxes is None else "box errors"
        self._first_path = self._first_path if self._scan_count else written_paths[0]
        self._last_path = written_paths[0]
        self._scan_count += 1
        self._picture_count += written_paths[-1].suffix == ".png"
        if prediction.semantic is not None:
            counts = np.bincount(prediction.semantic + 1)[1:].tolist()
            self._point_counts.update(dict(zip(prediction.class_names, counts, strict=False)))
        if (boxes := prediction.boxes) is not None:
            names = [prediction.box_names[label] for label in boxes.label]
            self._box_counts.update(names)
            for name, track_id in zip(names, () if boxes.track is None else boxes.track.tolist(), strict=False):
                self._track_ids[name].add(track_id)

    def print_totals(self) -> None:
        """Print the totals, unless no result was added."""
        if not (scan_count := self._scan_count):
            return
        elapsed_s = time.perf_counter() - self._start_time
        console.print(
            f"{self._source}: {scan_count:,} scan{'s' * (scan_count > 1)} in {elapsed_s:,.1f} s", style="bold"
        )
        columns = {
            "points a scan": {
                name: f"{count / scan_count:,.0f}" for name, count in self._point_counts.items() if count
            },
            "boxes a scan": {name: f"{count / scan_count:.1f}" for name, count in self._box_counts.items()},
            "tracks": {name: f"{len(track_ids):,}" for name, track_ids in self._track_ids.items()},
        }
        _print_columns({header: cells for header, cells in columns.items() if cells})
        if ranking := ", ".join(f"{name} ({errors:.1f})" for errors, name in self._ranked_frames if errors):
            console.print(escape_controls(f"Most worth correcting (expected {self._error_unit}): {ranking}"))
        console.print(
            escape_controls(f"Wrote {self._first_path.with_suffix('.*')} to {self._last_path.with_suffix('.*')}")
        )
        if 0 < self._picture_count < scan_count:
            console.print(f"Drew {self._picture_count} of them; --picture draws all.")


class ConsoleListener(InferenceListener):
    """Prints errors, a progress bar and, if `print_results`, tables. Leaving the `with` block removes the bar."""

    def __init__(self, print_results: bool = True) -> None:
        self._print_results = print_results
        self._scan_count = 0
        self._print_tables = False
        self._summary = SequenceSummary("")
        self._progress_steps: Iterator[int] = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_progress_bar()

    def _close_progress_bar(self) -> None:
        for _ in self._progress_steps:  # the bar closes when its iterator is exhausted
            pass

    def on_inputs_listed(self, scan_count: int) -> None:
        self._scan_count = scan_count

    def on_sequence_start(self, description: str, result_count: int, is_bag: bool) -> None:
        self._print_tables = result_count == 1 if is_bag else self._scan_count <= MAX_TABLE_COUNT
        self._summary = SequenceSummary(description)
        self._progress_steps = iter(show_progress(range(result_count), "Predicting"))
        next(self._progress_steps, None)

    def on_result(self, result: WrittenResult) -> None:
        next(self._progress_steps, None)
        if self._print_results and self._print_tables:
            _print_result_table(result)
        elif self._print_results:
            self._summary.add_result(result)

    def on_error(self, error: InputError) -> None:
        print_error(error)

    def on_sequence_end(self) -> None:
        self._close_progress_bar()
        self._summary.print_totals()
