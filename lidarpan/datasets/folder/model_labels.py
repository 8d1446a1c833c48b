"""Records of model-labelled frames in the `folder` layout, which tell a model's label files from corrected ones."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.io.result_records import compute_file_checksum
from lidarpan.utils.filesystem import attribute_errors_to, create_staging_directory, write_atomically
from lidarpan.utils.outputs import read_json_object

DATASET_DIRECTORY = "dataset"
"""The subdirectory of inference's output directory that holds the dataset."""
RECORD_DIRECTORY = "model_labelled"
FILE_TEMPLATES = {"boxes": "labels/{}.txt", "point_labels": "labels/{}.npy", "points": "points/{}.npy"}
"""The files of a frame by role. The scan is last, as it makes the frame visible to the reader."""


class FrameRecord(Settings):
    """The content of `model_labelled/NAME.json`."""

    expected_errors: float = 0.0
    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """`compute_file_checksum` of each file as the model wrote it, by role."""


class ModelLabeledFrame:
    """The files and the record of the frame `name` in the dataset directory `root`. They need not exist."""

    def __init__(self, root: Path, name: str) -> None:
        self._root = root
        self._name = name
        self._record_path = root / RECORD_DIRECTORY / f"{name}.json"
        self.paths = {role: root / template.format(name) for role, template in FILE_TEMPLATES.items()}

    def read_record(self) -> FrameRecord:
        """Return the frame's record, or an empty one if it is missing or invalid."""
        with suppress(OSError, InputError):
            return FrameRecord.parse(read_json_object(self._record_path), self._record_path)
        return FrameRecord()

    def is_unmodified(self, role: str) -> bool:
        """Return whether the file of `role` exists as the model wrote it."""
        checksum = self.read_record().checksums.get(role)
        return checksum is not None and checksum == compute_file_checksum(self.paths[role])

    def has_uncorrected_labels(self) -> bool:
        """Return whether the boxes, or the point labels of a frame without boxes, are as the model wrote them."""
        return self.is_unmodified("boxes" if self.paths["boxes"].exists() else "point_labels")

    def write_files(self, writers: Mapping[str, Callable[[Path], object]], expected_errors: float) -> Path | None:
        """Replace the frame with the files that `writers` write by role, and record them with `expected_errors`.

        If a file of the frame is not as a model wrote it, nothing is changed and its path is returned.
        """
        with create_staging_directory(self._root, self._name) as staging_directory:
            checksums = {}
            for role, write_file in writers.items():
                staged_path = staging_directory / f"{role}{self.paths[role].suffix}"
                with attribute_errors_to(self.paths[role], staged_path):
                    write_file(staged_path)
                checksums[role] = str(compute_file_checksum(staged_path))
            for role, path in self.paths.items():
                if path.exists() and not self.is_unmodified(role):
                    return path

            # After a kill at any step, each existing file matches the record, and no scan lacks its labels.
            for path in reversed(self.paths.values()):
                path.unlink(missing_ok=True)
            self._write_record(FrameRecord(expected_errors=expected_errors, checksums=checksums))
            for role, path in self.paths.items():
                if role in writers:
                    path.parent.mkdir(exist_ok=True)
                    (staging_directory / f"{role}{path.suffix}").replace(path)
        return None

    def replace_point_labels(self, labels: np.ndarray) -> None:
        """Replace the model's point labels with (N,) `labels` that were derived from them, and update the record."""
        path = self.paths["point_labels"]
        with write_atomically(path) as temporary_path:
            np.save(temporary_path, labels)
        record = self.read_record()
        checksums = record.checksums | {"point_labels": str(compute_file_checksum(path))}
        self._write_record(record.model_copy(update={"checksums": checksums}))

    def _write_record(self, record: FrameRecord) -> None:
        with write_atomically(self._record_path) as temporary_path:
            temporary_path.write_text(record.model_dump_json() + "\n", encoding="utf-8")
