"""The base class and helpers of submission writers."""

import uuid
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.datasets.base import Reader
from lidarpan.errors import FileError, InputError
from lidarpan.structures import Boxes, Prediction, Sample
from lidarpan.utils.filesystem import PARTIAL_PREFIX, create_staging_directory, lock_file, remove_partial_files
from lidarpan.utils.logging import log_once
from lidarpan.utils.outputs import check_replaceable, publish_file


class Submission(ABC):
    """Stages files in a hidden directory until `finish`, so a failed run leaves an earlier submission intact."""

    def __init__(self, reader: Reader, directory: Path) -> None:
        self._reader = reader
        self._directory = directory
        self._added = np.zeros(len(reader), bool)
        self.overwrite = False
        """Whether to replace files that no earlier submission wrote."""
        self.uses_lidar = True
        self.uses_cameras = False
        """With `uses_lidar`, the sensors that the predictions come from. nuScenes' files declare them."""
        self._exit_stack = ExitStack()
        try:
            remove_partial_files(directory)
            staging_name = f"submission-{uuid.uuid4().hex[:8]}"
            self._staging_directory = self._exit_stack.enter_context(create_staging_directory(directory, staging_name))
        except OSError as error:
            raise FileError(f"cannot write here ({error.strerror}). Give another directory.", path=directory) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def add(self, index: int, sample: Sample, prediction: Prediction) -> None:
        """Add frame `index`: its `sample`, and a `prediction` in the dataset's taxonomy."""
        if self._added[index]:
            raise ValueError(f"{sample.name} was added twice")
        if prediction.boxes is not None and not np.isfinite(prediction.boxes.geometry).all():
            raise InputError(f"{sample.name}: a predicted box is not finite. Use a model that has not diverged.")
        self._write_frame(index, sample, prediction)
        self._added[index] = True

    def finish(self) -> list[Path]:
        """Move the staged files to the output directory, and return the file or directory to upload for each task."""
        with self._exit_stack:
            if not self._added.all():
                missing_frame = self._reader.get_sample_name(int(self._added.argmin()))
                raise FileError(
                    f"not written, because {missing_frame} has no prediction. Add every frame.", path=self._directory
                )
            self._finalize_files()
            task_paths = sorted(self._directory / path.name for path in self._staging_directory.iterdir())
            with lock_file(self._directory / f"{PARTIAL_PREFIX}submission.lock"):
                for path in [path for path in self._staging_directory.rglob("*") if path.is_file()]:
                    target = self._directory / path.relative_to(self._staging_directory)
                    publish_file(path, target, overwrite=self.overwrite)
        return task_paths

    def _prepare_path(self, name: str) -> Path:
        """Return the staging path for the submission file `name`, creating its parent directories."""
        path = self._staging_directory / name
        if not path.exists():
            check_replaceable(self._directory / name, overwrite=self.overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _build_missing_output_error(self, required_output: str) -> InputError:
        return FileError(
            f"a {self._reader.layout} submission needs {required_output}. Use a model that has them.",
            path=self._directory,
        )

    @abstractmethod
    def _write_frame(self, index: int, sample: Sample, prediction: Prediction) -> None: ...

    def _finalize_files(self) -> None:  # noqa: B027 (most formats have nothing left to write)
        """Write any content that must follow the last frame."""


class BoxSubmission[ReaderType: Reader](Submission):
    """A submission of boxes only. `label_map` gives the benchmark's index of each box class of the run, or -1."""

    def __init__(self, reader: ReaderType, directory: Path, label_map: np.ndarray) -> None:
        super().__init__(reader, directory)
        self.reader = reader
        self._label_map = label_map

    def _write_frame(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if prediction.boxes is None:
            raise self._build_missing_output_error("boxes")
        self._write_boxes(index, prediction.boxes)

    @abstractmethod
    def _write_boxes(self, index: int, boxes: Boxes) -> None: ...


def select_keyframe_labels(labels: np.ndarray, point_count: int, sample: Sample) -> np.ndarray:
    """Return the first `point_count` of `labels`, which cover either the keyframe or all sweeps of `sample`."""
    if len(labels) not in (point_count, len(sample.points)):
        raise InputError(
            f"{sample.name}: {len(labels):,} predicted labels for {point_count:,} points. Give one to each."
        )
    return labels[:point_count]


def renumber_instances(classes: np.ndarray, instance: np.ndarray, thing_class_count: int, max_count: int) -> np.ndarray:
    """Renumber the (N,) `instance` ids from 1 to `max_count` within each thing class, largest instance first.

    Things are the (N,) `classes` below `thing_class_count`. Stuff, and instances beyond `max_count`, get 0.
    """
    instance_ids = np.zeros(len(classes), np.int64)
    thing_mask = (instance > 0) & (classes >= 0) & (classes < thing_class_count)
    for label in np.unique(classes[thing_mask]):
        point_indices = np.flatnonzero(thing_mask & (classes == label))
        _, inverse_indices, sizes = np.unique(instance[point_indices], return_inverse=True, return_counts=True)
        if len(sizes) > max_count:
            log_once(
                f"The submission format holds {max_count:,} objects of a class in a frame. Smaller ones get no number."
            )
        rank = np.argsort(np.argsort(-sizes, kind="stable")) + 1
        instance_ids[point_indices] = (rank * (rank <= max_count))[inverse_indices]
    return instance_ids
