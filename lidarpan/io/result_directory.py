"""Writing results to a shared directory without losing any file.

A file is replaced only if the record of a result from the same source lists it, with an unchanged checksum.
"""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from lidarpan.errors import OutputConflictError
from lidarpan.io.result_records import (
    ResultRecord,
    ResultSource,
    compute_checksum,
    compute_file_checksum,
    read_record,
)
from lidarpan.utils.filesystem import attribute_errors_to, create_staging_directory, remove_partial_files
from lidarpan.utils.logging import log_once

LABELED_INFIX = ".labelled."
"""Part of the file name of a labeled cloud, so that it never overwrites a scan of the same name."""

FileWriter = Callable[[Path], None]

_SUFFIX_PATTERN = re.compile(r"\.(json|npz|png|label|labelled\.[a-z]+)")
_REMEDY = "Choose another `output_directory`, or pass `overwrite=True` to replace it."


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, or None if `stat` fails."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


class ResultDirectory:
    """The output directory `path` of one run. Other processes may write to it at the same time.

    `input_paths` are never replaced. With `overwrite`, any other file is. With `allow_renaming`, a result whose name is
    taken by another source becomes NAME-2, NAME-3 and so on, skipping `reserved_names`; otherwise that is an error.
    """

    def __init__(
        self,
        path: Path,
        input_paths: Iterable[Path] = (),
        *,
        reserved_names: Iterable[str] = (),
        allow_renaming: bool = True,
        overwrite: bool = False,
    ) -> None:
        if path.exists() and not path.is_dir():
            raise OutputConflictError(
                f"{path} is a file. Give `output_directory` a directory.", path=path, prefix=False
            )
        self.path = path
        self._input_by_file_id = {file_id: path for path in input_paths if (file_id := _get_file_id(path))}
        self._reserved_names = {name.casefold() for name in reserved_names}
        self._allow_renaming = allow_renaming
        self._overwrite = overwrite
        self._written_names = set[str]()
        self._unavailable_counts = Counter[str]()
        remove_partial_files(path)

    @property
    def input_paths(self) -> list[Path]:
        return list(self._input_by_file_id.values())

    def _get_input(self, path: Path) -> Path | None:
        file_id = _get_file_id(path)
        return None if file_id is None else self._input_by_file_id.get(file_id)

    def _is_unmodified(self, name: str, suffix: str, record: ResultRecord | None) -> bool:
        if record is None or suffix not in record.checksums or not _SUFFIX_PATTERN.fullmatch(suffix):
            return False
        return compute_file_checksum(self.path / f"{name}{suffix}") == record.checksums[suffix]

    def _check_files(self, name: str, suffixes: Iterable[str], record: ResultRecord | None) -> None:
        for suffix in suffixes:
            if not (path := self.path / f"{name}{suffix}").exists():
                continue
            if input_path := self._get_input(path):
                raise OutputConflictError(
                    f"is an input, and the result {path} would replace it. Choose another `output_directory`.",
                    path=input_path,
                )
            if not (self._overwrite or self._is_unmodified(name, suffix, record)):
                reason = "was modified after" if record and suffix in record.checksums else "was not written by"
                raise OutputConflictError(f"{reason} an earlier inference run. {_REMEDY}", path=path)

    def _is_name_available(self, name: str, source: ResultSource, record: ResultRecord | None) -> bool:
        """Return False if `name` holds a result of another or an unknown source, or raise if renaming is disabled."""
        npz_path = self.path / f"{name}.npz"
        if self._overwrite or (source.matches(record.source) if record else not zipfile.is_zipfile(npz_path)):
            return True
        if self._allow_renaming:
            return False
        owner = record.source.path if record else "a source that it does not record"
        raise OutputConflictError(f"is the result of {owner}. {_REMEDY}", path=npz_path)

    def list_names(self, suffixes: Collection[str]) -> set[str]:
        """Return the names for which a file with one of `suffixes` exists."""
        file_names = [path.name for path in self.path.iterdir()] if self.path.is_dir() else []
        return {name[: -len(suffix)] for name in file_names for suffix in suffixes if name.lower().endswith(suffix)}

    def check_result(self, name: str, source: ResultSource, suffixes: Iterable[str]) -> None:
        """Raise the `OutputConflictError` that writing the files `name` + `suffixes` for `source` would raise."""
        record = read_record(self.path, name)
        if self._is_name_available(name, source, record):
            self._check_files(name, suffixes, record)

    def _iterate_candidate_names(self, name: str) -> Iterator[str]:
        key = name.casefold()
        for index in count(self._unavailable_counts[key]):
            candidate = f"{name}-{index + 1}" if index else name
            if candidate.casefold() in self._written_names or (index and candidate.casefold() in self._reserved_names):
                self._unavailable_counts[key] += index == self._unavailable_counts[key]
            else:
                yield candidate

    def write_result(
        self, name: str, source: ResultSource, json_entries: list[str], writers: Mapping[str, FileWriter]
    ) -> list[Path]:
        """Write one result of `source` as `name`, or as the first free NAME-N, and return the paths, JSON first.

        `json_entries` are the serialized members of the JSON object. `writers` maps each other suffix, ".npz" among
        them, to a function that writes that file to the path that it is given.
        """
        candidates = self._iterate_candidate_names(name)
        while True:
            candidate = next(candidates)
            with create_staging_directory(self.path, candidate) as staging_directory:
                previous_record = read_record(self.path, candidate)
                if not self._is_name_available(candidate, source, previous_record):
                    log_once(
                        f"{self.path} has results of the same name from other sources. They are kept, and new ones "
                        "become NAME-2, NAME-3 and so on; `overwrite=True` replaces them instead."
                    )
                    continue
                suffixes = [".json", *writers]
                self._check_files(candidate, suffixes, previous_record)
                self._stage_and_commit(staging_directory, candidate, source, json_entries, writers, previous_record)
            self._written_names.add(candidate.casefold())
            return [self.path / f"{candidate}{suffix}" for suffix in suffixes]

    def _stage_and_commit(
        self,
        staging_directory: Path,
        name: str,
        source: ResultSource,
        json_entries: list[str],
        writers: Mapping[str, FileWriter],
        previous_record: ResultRecord | None,
    ) -> None:
        def stage_file(suffix: str, write_file: FileWriter) -> Path:
            staged_path = staging_directory / f"{name}{suffix}"
            with attribute_errors_to(self.path / staged_path.name, staged_path):
                write_file(staged_path)
            return staged_path

        json_body = (",\n".join(json_entries) + "}\n").encode()
        checksums = {".json": compute_checksum(json_body)}
        for suffix, write_file in writers.items():
            checksums[suffix] = str(compute_file_checksum(stage_file(suffix, write_file)))
        retained_checksums, stale_suffixes = self._classify_previous_files(name, source, checksums, previous_record)
        record = ResultRecord(source, checksums | retained_checksums).to_json().encode()
        json_header = record.removesuffix(b"}") + (b",\n" if json_entries else b"\n")
        stage_file(".json", lambda path: _write_synced(path, json_header + json_body))
        stage_file(".npz", lambda path: _set_zip_comment(path, record))

        # After a kill at any step, every file is listed in the record of NAME.npz, and all belong to one prediction.
        for suffix in stale_suffixes:
            (self.path / f"{name}{suffix}").unlink(missing_ok=True)
        for suffix in [".npz", *(suffix for suffix in writers if suffix != ".npz"), ".json"]:
            (staging_directory / f"{name}{suffix}").replace(self.path / f"{name}{suffix}")

    def _classify_previous_files(
        self, name: str, source: ResultSource, checksums: dict[str, str], record: ResultRecord | None
    ) -> tuple[dict[str, str], list[str]]:
        """Return the checksums of the previous files that still show this prediction, and the suffixes to delete."""
        if record is None:
            return {}, [".json"]
        is_same_prediction = source.checksum == record.source.checksum and all(
            checksums[suffix] == record.checksums.get(suffix) for suffix in (".json", ".npz")
        )
        extra_suffixes = [
            suffix
            for suffix in record.checksums.keys() - {".json", ".npz"}
            if self._is_unmodified(name, suffix, record) and not self._get_input(self.path / f"{name}{suffix}")
        ]
        retained_checksums = {
            suffix: record.checksums[suffix]
            for suffix in sorted(extra_suffixes)
            if is_same_prediction and suffix not in checksums
        }
        return retained_checksums, [*(suffix for suffix in extra_suffixes if suffix not in retained_checksums), ".json"]


def _write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _set_zip_comment(path: Path, comment: bytes) -> None:
    with path.open("rb+") as file:
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = comment
        os.fsync(file.fileno())
