"""A run directory: its config, models, log and resume state."""

import json
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lidarpan.config import Settings, read_yaml
from lidarpan.errors import OutputConflictError
from lidarpan.training.migration import inherit_stored_defaults, migrate_config
from lidarpan.training.settings import RunSettings
from lidarpan.utils.filesystem import write_atomically

_KEYS_CHECKED_ON_RESUME = ("batch_size", "accumulate", "global_batch_size", "min_steps_per_epoch", "teacher")
"""`TrainingRun` checks these itself, through the global batch size and the teacher's digest."""
MUTABLE_KEYS = {
    f"train.{key}"
    for key in (
        "device",
        "workers",
        "save_every_s",
        "validation_frames",
        "learning_rate",
        "allow_import",
        *_KEYS_CHECKED_ON_RESUME,
    )
}


def _flatten_settings(values: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(values, dict):
        return {prefix[:-1]: values}
    return {
        key: leaf
        for name, value in values.items()
        for key, leaf in _flatten_settings(value, f"{prefix}{name}.").items()
    }


def describe_differences(stored: RunSettings, settings: RunSettings, ignored_keys: Set[str] = MUTABLE_KEYS) -> str:
    """Describe each key outside `ignored_keys` that differs between `stored` and `settings`; empty if none does."""
    old_values, new_values = (
        _flatten_settings(run_settings.model_dump(mode="json"))
        | {"the order of heads": list(run_settings.model.get_enabled_heads())}
        for run_settings in (stored, settings)
    )
    # `max_candidates` limits inference. Runs of 0.2.0 store a default for it, which is now null.
    ignored_keys = ignored_keys | {f"model.heads.{task}.max_candidates" for task in settings.model.heads}
    changed_keys = sorted(
        key for key in (old_values | new_values).keys() - ignored_keys if old_values.get(key) != new_values.get(key)
    )
    return "; ".join(f"{key} was {old_values.get(key)}, and is now {new_values.get(key)}" for key in changed_keys)


def write_settings(settings: Settings, path: Path) -> None:
    """Write `settings` to `path` as YAML, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False), encoding="utf-8")


def get_default_run_directory(name: str, resume: bool) -> Path:
    """Return the first unused of runs/`name`, runs/`name`-2 and so on; with `resume`, the last that exists."""
    last_existing = None
    directory = Path("runs", name)
    suffix = 1
    while directory.exists():
        last_existing = directory
        suffix = suffix + 1
        directory = Path("runs", f"{name}-{suffix}")
    return last_existing if resume and last_existing else directory


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.metrics_path = path / "metrics.jsonl"
        self.last_model_path = path / "last.safetensors"
        self.best_model_path = path / "best.safetensors"
        self.state_path = path / "resume.safetensors"
        self.teacher_path = path / "teacher.safetensors"
        self.starts_path = path / "starts.jsonl"

    def read_settings(self) -> RunSettings:
        """Return the settings in the run's config.yaml."""
        return RunSettings.parse(migrate_config(read_yaml(self.config_path)), self.config_path)

    def validate_settings(self, settings: RunSettings, resume: bool) -> RunSettings:
        """Return `settings`, raising if they would overwrite a run without `resume`, or differ from the stored ones.

        A resumed run keeps the defaults that it was started with; see `inherit_stored_defaults`.
        """
        if self.path.exists() and not self.path.is_dir():
            raise OutputConflictError(
                f"{self.path} is a file. Give `output_directory` a directory.", path=self.path, prefix=False
            )
        existing_paths = [
            path
            for path in (
                self.config_path,
                self.metrics_path,
                self.last_model_path,
                self.best_model_path,
                self.state_path,
            )
            if path.exists()
        ]
        if existing_paths and not resume:
            raise OutputConflictError(
                f"{self.path} already holds {existing_paths[0].name}. "
                "Pass `resume=True` to continue, or another `output_directory`.",
                path=self.path,
                prefix=False,
            )
        if not self.state_path.exists() and (
            self.last_model_path in existing_paths or self.best_model_path in existing_paths
        ):
            raise OutputConflictError(
                f"{self.path} holds a model but no {self.state_path.name} to resume from. "
                "Pass another `output_directory`.",
                path=self.path,
                prefix=False,
            )
        if existing_paths:
            stored = self.read_settings()
            settings = inherit_stored_defaults(settings, stored)
            if changes := describe_differences(stored, settings):
                raise OutputConflictError(
                    f"{self.path} was started with other settings: {changes}. Use another `output_directory`.",
                    path=self.path,
                    prefix=False,
                )
        return settings

    @contextmanager
    def acquire_lock(self, settings: RunSettings, resume: bool = True) -> Iterator[None]:
        """Lock the directory against other processes, revalidate `settings` and `resume`, and write the resolved
        config.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise OutputConflictError(
                f"{self.path} is in use by another training process. Use another `output_directory`.",
                path=self.path,
                prefix=False,
            ) from error
        with lock:
            self.validate_settings(settings, resume)  # another run may have used the directory since construction
            for stale_path in self.path.glob(".partial-*"):
                stale_path.unlink()
            write_settings(settings, self.config_path)
            yield

    def record_start(self, start_info: Mapping[str, object]) -> None:
        """Append `start_info` to starts.jsonl, atomically."""
        existing_lines = self.starts_path.read_bytes() if self.starts_path.exists() else b""
        with write_atomically(self.starts_path) as temporary_path:
            temporary_path.write_bytes(existing_lines + json.dumps(start_info).encode() + b"\n")

    @contextmanager
    def open_log(self, step: int, size_bytes: int) -> Iterator["LogWriter"]:
        """Yield the log writer, with the log truncated to the `size_bytes` that it had at `step`."""
        from torch.utils.tensorboard import SummaryWriter

        with (
            self.metrics_path.open("ab") as file,
            SummaryWriter(self.path / "tensorboard", purge_step=step + 1) as summary_writer,
        ):
            file.seek(file.truncate(min(size_bytes, file.tell())))
            yield LogWriter(file, summary_writer)


class LogWriter:
    """Writes metrics to metrics.jsonl and TensorBoard."""

    def __init__(self, file: Any, summary_writer: Any) -> None:
        self._file = file
        self._summary_writer = summary_writer

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def write_metrics(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        """Log `metrics` at `step`, under `split` ("train" or "val")."""
        self._file.write(json.dumps({"step": step, "split": split, **metrics}).encode() + b"\n")
        self._file.flush()
        for name, value in metrics.items():
            self._summary_writer.add_scalar(f"{split}/{name}", value, step)
