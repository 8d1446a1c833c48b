"""Inference on scan files and bags: frames are read, predicted and written concurrently."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lidarpan.errors import InputError
from lidarpan.inference.sequence.inputs import (
    InputFile,
    assign_result_names,
    check_output_conflicts,
    expand_argument,
    get_sequence_name,
    group_into_sequences,
    list_input_files,
)
from lidarpan.inference.sequence.reading import (
    ODOMETRY_POSES,
    Frame,
    FrameGenerator,
    ReadOptions,
    prefetch_items,
    read_bag_frames,
    read_file_frames,
)
from lidarpan.inference.sequence.reporting import InferenceListener, InferenceReport
from lidarpan.inference.sequence.writing import ResultWriter, WriteOptions, compute_picture_interval
from lidarpan.io.bags.dependencies import check_bag_dependencies
from lidarpan.io.result_directory import ResultDirectory
from lidarpan.structures import Boxes, Prediction

if TYPE_CHECKING:
    from lidarpan.inference.ground import SensorPose
    from lidarpan.inference.predictor import PredictOptions, Predictor


def predict_files(
    paths: str | Path | Iterable[str | Path],
    output_directory: str | Path,
    predictor: "Predictor | Callable[[], Predictor]",
    *,
    min_score: float | None = None,
    sensor_pose: "SensorPose | None" = None,
    ego_size: tuple[float, float] | None = None,
    tile: bool | None = None,
    track: bool | None = None,
    read_options: ReadOptions | None = None,
    write_options: WriteOptions | None = None,
    listener: InferenceListener | None = None,
) -> InferenceReport:
    """Predict the scan files, directories, globs and bags in `paths`, and write the results to `output_directory`.

    `predictor` may be a function that loads one, which is called once the first scan has been read. `min_score`,
    `sensor_pose`, `ego_size` and `tile` are passed to it; if `min_score` is None, boxes below the model's threshold are
    stored apart, for scoring. `track` accumulates sweeps and assigns track ids; None does so for bags, and if
    `read_options` has a rate or poses. `write_options` selects further files, and `listener` receives each result as
    it is written.

    An unreadable input or frame is skipped and listed in the returned report. Invalid options, an invalid model and
    a conflict with an existing file raise `InputError` before anything is written.
    """
    read_options = read_options or ReadOptions()
    if spec := getattr(predictor, "spec", None):
        read_options = read_options.apply_model_spec(spec)
    write_options = write_options or WriteOptions()
    if read_options.rate_hz or read_options.poses:
        if track is False:
            raise InputError("`rate_hz` and `poses` are for tracking. Leave them out, or leave out `track=False`.")
        track = True
    input_paths = []
    errors = []
    for argument in [paths] if isinstance(paths, str | os.PathLike) else paths:
        try:
            input_paths += expand_argument(os.fspath(argument))
        except InputError as error:
            errors.append(error)
    inputs = assign_result_names(input_paths)
    directory = ResultDirectory(
        Path(output_directory).expanduser(),
        [*list_input_files(inputs, read_options.poses_file), *_list_camera_files(inputs, read_options)],
        reserved_names=[input_file.name for input_file in inputs],
        overwrite=write_options.overwrite,
    )
    with ResultWriter(directory, write_options, listener or InferenceListener()) as writer:
        for input_error in errors:
            writer.record_error(input_error)
        sequences = group_into_sequences(inputs, bool(track) or read_options.frame_stride > 1)
        validate_inputs(sequences, read_options)
        check_output_conflicts(inputs, directory, write_options.suffixes)
        for sequence in sequences:
            writer.check_recording(get_sequence_name(sequence))
        writer.listener.on_inputs_listed(
            sum(read_options.count_results(len(sequence)) for sequence in sequences if not sequence[0].is_bag)
        )
        load_predictor = (lambda: predictor) if hasattr(predictor, "spec") else cache(predictor)
        predict_options: PredictOptions = {
            "min_score": min_score,
            "sensor_pose": sensor_pose,
            "ego_size": ego_size,
            "tile": tile,
        }
        if read_options.use_images is False:
            predict_options["use_images"] = False
        runner = _SequenceRunner(cast("Callable[[], Predictor]", load_predictor), writer, read_options, predict_options)
        for sequence in sequences:
            sources = [read_options.topic, *(input_file.path.resolve() for input_file in sequence)]
            with writer.record_sequence(get_sequence_name(sequence), sources):
                if sequence[0].is_bag:
                    runner.predict_bag(sequence, track is not False)
                else:
                    runner.predict_scans(sequence, bool(track))
    return writer.report


def _list_camera_files(inputs: list[InputFile], options: ReadOptions) -> list[Path]:
    """Validate the camera sources of `options`, and return its calibration file and the images of `inputs`."""
    paths = [options.calibration_file] if options.calibration_file else []
    if options.reads_images and (scan_paths := [input_file.path for input_file in inputs if not input_file.is_bag]):
        from lidarpan.inference.sequence.cameras import ScanCameras

        cameras = ScanCameras(options)
        if cameras.has_image_files and len(inputs) > 1:
            raise InputError(f"`camera_sources` names one image, but there are {len(inputs)} inputs. Give a directory.")
        paths += cameras.list_images(scan_paths)
    return paths


def validate_inputs(sequences: list[list[InputFile]], options: ReadOptions) -> None:
    """Raise `InputError` if the poses or topic of `options` do not apply to `sequences`."""
    bag_count = sum(sequence[0].is_bag for sequence in sequences)
    if options.poses_file and (bag_count or len(sequences) > 1):
        raise InputError("a `poses` file belongs to the scan files of one directory. Run each sequence on its own.")
    if options.poses == ODOMETRY_POSES and bag_count < len(sequences):
        raise InputError("`poses='odometry'` is for recordings. Give scan files a file of poses.")
    if options.topic and sequences and not bag_count:
        raise InputError("`topic` chooses among a recording's topics, and no recording was given. Leave it out.")


@dataclass(frozen=True)
class _SequenceRunner:
    load_predictor: Callable[[], "Predictor"]
    writer: ResultWriter
    read_options: ReadOptions
    predict_options: "PredictOptions"

    def predict_scans(self, inputs: list[InputFile], is_tracking: bool) -> None:
        frames = read_file_frames(inputs, self.read_options, self._get_sweep_count(is_tracking))
        directory = inputs[0].path.parent
        description = str(directory) if directory == inputs[-1].path.parent else "Scans"
        self._predict_sequence(description, frames, len(inputs), is_bag=False, is_tracking=is_tracking)

    def predict_bag(self, parts: list[InputFile], is_tracking: bool) -> None:
        path, *later_parts = (part.path for part in parts)
        try:
            check_bag_dependencies(path)
            from lidarpan.io.bags.reader import Bag

            options = self.read_options
            bag = Bag(path, options.topic, options.intensity_max, later_parts, options.feature_names)
        except InputError as error:
            self.writer.record_error(error)
            return
        with bag:
            frames = read_bag_frames(bag, parts, self.read_options, self._get_sweep_count(is_tracking), is_tracking)
            description = f"{path}, {bag.topic.name}"
            self._predict_sequence(description, frames, len(bag), is_bag=True, is_tracking=is_tracking)

    def _get_sweep_count(self, is_tracking: bool) -> int:
        """Return how many consecutive frames must be read for each result when `frame_stride` skips frames."""
        return self.load_predictor().spec.sensor.sweeps if is_tracking and self.read_options.frame_stride > 1 else 1

    def _predict_sequence(
        self, description: str, frames: FrameGenerator, frame_count: int, *, is_bag: bool, is_tracking: bool
    ) -> None:
        result_count = self.read_options.count_results(frame_count)
        picture_interval = compute_picture_interval(self.writer.options.picture, result_count)
        self.writer.listener.on_sequence_start(description, result_count, is_bag)
        with closing(prefetch_items(frames)) as prefetched_frames:
            results = self._predict_frames(prefetched_frames, is_tracking)
            for index, (frame, prediction, low_score_boxes) in enumerate(results):
                draw_picture = picture_interval > 0 and index % picture_interval == 0
                self.writer.submit_result(frame, prediction, draw_picture, low_score_boxes)
        self.writer.wait_for_writes()
        self.writer.listener.on_sequence_end()

    def _predict_frames(
        self, frames: FrameGenerator, is_tracking: bool
    ) -> Iterator[tuple[Frame, Prediction, Boxes | None]]:
        frame_predictor = None
        for frame in frames:
            if isinstance(frame, InputError):
                self.writer.record_error(frame)
                continue
            if frame_predictor is None:  # outside the try block: an invalid model aborts the run
                from lidarpan.inference.sequence.frame_predictor import FramePredictor

                frame_predictor = FramePredictor(self.load_predictor(), self.predict_options, is_tracking)
            try:
                if frame.name is None:
                    frame_predictor.skip_frame(frame)
                else:
                    yield frame, *frame_predictor.predict_frame(frame)
            except InputError as cause:
                error = InputError(str(cause), source=frame.path or frame.description)
                error.__cause__ = cause.with_traceback(None)
                self.writer.record_error(error)
