"""Inference on a dataset's split, to result files or to its leaderboard's files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lidarpan.inference.sequence.reading import DEFAULT_RATE_HZ, Frame
from lidarpan.inference.sequence.reporting import InferenceListener, InferenceReport
from lidarpan.inference.sequence.writing import DATASET_FORMAT, ResultWriter, WriteOptions
from lidarpan.io.result_directory import ResultDirectory
from lidarpan.io.result_records import ResultSource
from lidarpan.structures import Prediction, Sample, Scan

if TYPE_CHECKING:
    from lidarpan.datasets.base import Dataset
    from lidarpan.datasets.official.benchmark import ProgressWrapper
    from lidarpan.inference.predictor import Predictor


def _get_source(dataset: "Dataset", index: int, name: str) -> ResultSource:
    reader = dataset.reader
    path = dataset.info.layout if reader is None else reader.get_frame_files(index)[0].resolve()
    return ResultSource(str(path), frame=name)


def _predict_in_file_frame(
    predictor: "Predictor", dataset: "Dataset", min_score: float, use_images: bool
) -> Iterator[tuple[Frame, Prediction]]:
    """Yield each keyframe of `dataset` without its past sweeps, and its prediction, in the frame of its file."""
    from lidarpan.inference.evaluation import predict_samples
    from lidarpan.inference.stream import truncate_point_labels

    for index, sample, prediction in predict_samples(
        predictor, dataset, range(len(dataset)), min_score, use_images=use_images
    ):
        scan = _restore_keyframe(sample, dataset)
        prediction = truncate_point_labels(prediction, len(scan.points))
        frame = Frame(
            scan, sample.name, sample.name, _get_source(dataset, index, sample.name), time=index / DEFAULT_RATE_HZ
        )
        yield frame, prediction.rotate_z(scan.heading).translate_origin(scan.origin)


def _restore_keyframe(sample: Sample, dataset: "Dataset") -> Scan:
    from lidarpan.geometry.points import transform_points
    from lidarpan.geometry.transforms import build_z_rotation

    points = sample.points[: int((sample.points[:, 4] == 0).sum())]
    points = transform_points(points, build_z_rotation(sample.heading)) if sample.heading else points
    cameras = tuple(camera.apply_transform(build_z_rotation(sample.heading)) for camera in sample.cameras)
    return Scan(points, dataset.info.sensor, sample.origin, heading=sample.heading, cameras=cameras)


def predict_dataset(
    dataset: "Dataset",
    output_directory: str | Path,
    predictor: "Predictor",
    *,
    min_score: float = 0.0,
    use_images: bool = True,
    write_options: WriteOptions | None = None,
    listener: InferenceListener | None = None,
) -> InferenceReport:
    """Write the result of `predictor` for each frame of `dataset` to `output_directory`, under the frame's name.

    `dataset` comes from `open_for_model`. Boxes below `min_score` are discarded. `write_options` and `listener` are as
    for `predict_files`. Without `use_images`, a fused model predicts from LiDAR alone. A name that holds another
    source's result raises `OutputConflictError`.
    """
    from lidarpan.inference.sequence.frame_predictor import split_low_score_boxes

    write_options = write_options or WriteOptions()
    write_options = replace(write_options, picture=bool(write_options.picture))
    # Weak boxes must not become labels. They are stored apart, where scoring still reads them.
    needs_threshold = DATASET_FORMAT in write_options.formats and not min_score
    split_score = predictor.spec.model.fusion.min_score if needs_threshold else 0.0
    path = Path(output_directory).expanduser()
    reader = dataset.reader if path.exists() else None
    input_paths = [file for index in range(len(reader)) for file in reader.get_frame_files(index)] if reader else []
    directory = ResultDirectory(path, input_paths, allow_renaming=False, overwrite=write_options.overwrite)
    if reader is not None:
        for index in range(len(reader)):
            name = reader.get_sample_name(index)
            directory.check_result(name, _get_source(dataset, index, name), write_options.suffixes)
    sources = (_get_source(dataset, index, "").path for index in range(len(dataset)))
    with (
        ResultWriter(directory, write_options, listener or InferenceListener()) as writer,
        writer.record_sequence(dataset.info.layout, sources),
    ):
        writer.listener.on_sequence_start(dataset.info.layout, len(dataset), False)
        for frame, prediction in _predict_in_file_frame(predictor, dataset, min_score, use_images):
            prediction, low_score_boxes = split_low_score_boxes(prediction, split_score)
            writer.submit_result(frame, prediction, bool(write_options.picture), low_score_boxes)
    writer.listener.on_sequence_end()
    return writer.report


def write_submission(
    dataset: "Dataset",
    output_directory: str | Path,
    predictor: "Predictor",
    *,
    min_score: float = 0.0,
    use_images: bool = True,
    overwrite: bool = False,
    progress: "ProgressWrapper" = iter,
) -> list[Path]:
    """Write the leaderboard files of `predictor` on `dataset` to `output_directory`, and return what to upload.

    Boxes below `min_score` are discarded. `overwrite` allows replacing files that no earlier submission wrote.
    `progress` wraps the iteration over frames. `use_images` is as for `predict_dataset`.
    """
    from lidarpan.datasets.official import submission_for
    from lidarpan.inference.evaluation import predict_samples

    use_images = use_images and predictor.spec.cameras is not None
    with submission_for(
        dataset,
        Path(output_directory).expanduser(),
        overwrite=overwrite,
        uses_lidar=not predictor.spec.is_camera_only,
        uses_cameras=use_images and bool(dataset.info.camera_names),
    ) as submission:
        for frame in predict_samples(
            predictor, dataset, progress(range(len(dataset))), min_score, use_images=use_images
        ):
            submission.add(*frame)
        return submission.finish()
