"""Writes result files in a background thread while the model predicts the next frame."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lidarpan.errors import InputError
from lidarpan.inference.sequence.reading import Frame
from lidarpan.inference.sequence.reporting import InferenceListener, InferenceReport, WrittenResult
from lidarpan.inference.sequence.uncertainty import estimate_error_count
from lidarpan.io.bags.dependencies import check_bag_dependencies
from lidarpan.io.labelled import FORMATS, write_labelled
from lidarpan.io.result_arrays import write_arrays
from lidarpan.io.result_directory import LABELED_INFIX, FileWriter, ResultDirectory
from lidarpan.io.result_records import compute_checksum
from lidarpan.io.results import serialize_json_entries
from lidarpan.structures import Boxes, Prediction, Scan

if TYPE_CHECKING:
    from lidarpan.io.ros.recording import Recording

DATASET_FORMAT = "dataset"
MCAP_FORMAT = "mcap"
FIRST_STAMP_NS = 10**9
"""The stamp of the first scan file in a recording. To ROS, a stamp of zero means the latest time."""
MAX_PENDING_WRITES = 2
DRAW_ALL_LIMIT = 20
SAMPLED_PICTURE_COUNT = 10
"""By default, all of up to `DRAW_ALL_LIMIT` scans are drawn, and `SAMPLED_PICTURE_COUNT` of a longer sequence."""


@dataclass(frozen=True)
class WriteOptions:
    """Which files are written beside NAME.json and NAME.npz, and what they may replace."""

    formats: Sequence[str] = ()
    """The formats of labeled clouds: "ply", "pcd", "las", "laz" or "label". "mcap" adds a ROS 2 recording of each
    sequence, and "dataset" a model-labelled dataset."""
    picture: bool | None = None
    """Whether to draw NAME.png. None draws a sequence of up to 20 scans, 10 of a longer one, and none of a dataset."""
    overwrite: bool = False
    """Whether to replace other sources' results and files that inference did not write. Inputs are never replaced."""

    def __post_init__(self) -> None:
        known_formats = (*FORMATS, MCAP_FORMAT, DATASET_FORMAT)
        if unknown_formats := [name for name in self.formats if name not in known_formats]:
            raise InputError(
                f"`formats` knows no format '{unknown_formats[0]}'. Choose from: {', '.join(known_formats)}."
            )

    @property
    def labeled_suffixes(self) -> list[str]:
        return [".label" if name == "label" else LABELED_INFIX + name for name in self.formats if name in FORMATS]

    @property
    def suffixes(self) -> list[str]:
        """Those of every file that a result may have."""
        return [".json", ".npz", *self.labeled_suffixes, *([] if self.picture is False else [".png"])]


def compute_picture_interval(picture: bool | None, result_count: int) -> int:
    """Return N such that every Nth of `result_count` results is drawn, or 0 for none, by `WriteOptions.picture`."""
    if picture is None:
        return 1 if result_count <= DRAW_ALL_LIMIT else -(-result_count // SAMPLED_PICTURE_COUNT)
    return int(picture)


def _write_picture(scan: Scan, prediction: Prediction, path: Path) -> None:
    from lidarpan.viz.picture import save_picture

    save_picture(scan, prediction, path, path.stem)


def _record_frame(recording: "Recording", frame: Frame, prediction: Prediction) -> None:
    from lidarpan.io.ros.messages import build_result_messages

    stamp_ns = FIRST_STAMP_NS + round(frame.time * 1e9) if frame.timestamp_ns is None else frame.timestamp_ns
    recording.write_frame(build_result_messages(frame.scan, prediction, stamp_ns, frame.frame_id, frame.pose), stamp_ns)


class ResultWriter:
    """Writes results to `directory` asynchronously, and reports each to `listener` and in `report`.

    Leaving the `with` block waits for all files.
    """

    def __init__(self, directory: ResultDirectory, options: WriteOptions, listener: InferenceListener) -> None:
        self.options = options
        self.listener = listener
        self.report = InferenceReport()
        self._directory = directory
        self._dataset_writer = None
        if DATASET_FORMAT in options.formats:
            from lidarpan.inference.sequence.prelabeling import DatasetWriter

            self._dataset_writer = DatasetWriter(directory.path)
        self._recording: Recording | None = None
        self._recordings = None
        if MCAP_FORMAT in options.formats:
            check_bag_dependencies(None, "writing MCAP")
            from lidarpan.io.ros.recording import RecordingDirectory

            self._recordings = RecordingDirectory(directory.path, directory.input_paths, options.overwrite)
            self.report.recording_paths = self._recordings.written_paths
        self._executor = ThreadPoolExecutor(1, "write")
        self._pending = deque[Future[WrittenResult]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *exception_info: object) -> None:
        with self._executor:
            if exception_type is None:
                self.wait_for_writes()

    def check_recording(self, name: str) -> None:
        """Raise the `OutputConflictError` that `record_sequence` would raise for `name`."""
        if self._recordings is not None:
            self._recordings.check_name(name)

    @contextmanager
    def record_sequence(self, name: str, sources: Iterable[object]) -> Iterator[None]:
        """With the "mcap" format, write the block's results to the recording `name`, which `sources` identify."""
        if self._recordings is None:
            yield
            return
        self.check_recording(name)
        with self._recordings.open_recording(name, sources) as self._recording:
            try:
                yield
                self.wait_for_writes()
            finally:
                wait(self._pending)  # the write thread must not outlive the file
                self._recording = None

    def record_error(self, error: InputError) -> None:
        """Report that an input or frame was skipped because of `error`."""
        self.listener.on_error(error)
        self.report.errors.append(error.with_traceback(None))  # a traceback would keep the frame's points alive

    def submit_result(
        self, frame: Frame, prediction: Prediction, draw_picture: bool, low_score_boxes: Boxes | None = None
    ) -> None:
        """Queue the files of `prediction` and `low_score_boxes` for `frame`, with a PNG if `draw_picture`."""
        if self._dataset_writer is not None:
            self._dataset_writer.check_classes(prediction.taxonomy)
        if self.options.labeled_suffixes and prediction.semantic is None:
            raise InputError("`formats` needs a class for each point, which this model does not give. Leave it out.")
        if frame.scan.unit is not None:
            prediction = prediction.add_notices(
                "A scan's file is not in metres, but its boxes and map are. The JSON file gives the factors."
            )
        self._pending.append(self._executor.submit(self._write_files, frame, prediction, draw_picture, low_score_boxes))
        self.wait_for_writes(MAX_PENDING_WRITES)

    def wait_for_writes(self, max_pending: int = 0) -> None:
        """Block until at most `max_pending` writes remain, and report the completed ones."""
        while len(self._pending) > max_pending or (self._pending and self._pending[0].done()):
            try:
                result = self._pending.popleft().result()
            except InputError as error:
                self.record_error(error)
            else:
                self.report.result_paths.append(result.paths[0])
                self.report.expected_errors[result.paths[0]] = result.expected_errors
                self.listener.on_result(result)

    def _write_files(
        self, frame: Frame, prediction: Prediction, draw_picture: bool, low_score_boxes: Boxes | None
    ) -> WrittenResult:
        assert frame.name is not None
        scan = frame.scan
        writers: dict[str, FileWriter] = {".npz": partial(write_arrays, prediction=prediction)}
        for suffix in self.options.labeled_suffixes:
            writers[suffix] = partial(write_labelled, scan=scan, prediction=prediction, source=frame.path)
        if draw_picture:
            writers[".png"] = partial(_write_picture, scan, prediction)
        json_path = self._directory.path / f"{frame.name}.json"
        json_entries = serialize_json_entries(prediction, json_path, scan.unit, low_score_boxes)
        source = replace(frame.source, checksum=compute_checksum(scan.points))
        paths = self._directory.write_result(frame.name, source, json_entries, writers)
        expected_errors = estimate_error_count(prediction, low_score_boxes)
        if self._dataset_writer is not None:
            self._dataset_writer.write_frame(paths[0].stem, scan, prediction, expected_errors)
        if self._recording is not None:
            _record_frame(self._recording, frame, prediction)
        return WrittenResult(frame.description, scan, prediction, paths, expected_errors)
