"""A training run, from settings to a complete run directory."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from lidarpan.config.loading import merge_configs
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.sampling import FrameSampler
from lidarpan.datasets.training import TrainingSamples
from lidarpan.errors import InputError
from lidarpan.inference.evaluation import select_scores_without_images
from lidarpan.inference.predictor import resolve_model_path
from lidarpan.models.serialization import load_model, read_tensors, save_model, write_tensors
from lidarpan.models.spec import ModelSpec
from lidarpan.training.batches import StepInput, prefetch_step_inputs
from lidarpan.training.best_model import check_best_metric, compute_criterion, format_scores
from lidarpan.training.distributed import SINGLE_PROCESS, DistributedContext
from lidarpan.training.memory import explain_memory_errors
from lidarpan.training.metric_logger import MetricLogger, StepRecord
from lidarpan.training.migration import migrate_resume_metadata
from lidarpan.training.pretraining import freeze_lidar_statistics
from lidarpan.training.provenance import collect_provenance
from lidarpan.training.run_directory import LogWriter, RunDirectory
from lidarpan.training.settings import RunSettings
from lidarpan.training.task_retention import RetentionTeacher, build_teacher
from lidarpan.training.trainer import Trainer
from lidarpan.training.validation import open_validation_dataset, select_evenly_spaced_indices, validate_network
from lidarpan.utils.devices import choose_device
from lidarpan.utils.filesystem import write_atomically

logger = logging.getLogger(__name__)

LOG_INTERVAL = 10
MIN_SAVE_INTERVAL = 100
"""In steps. Avoids a checkpoint after every epoch of a very small dataset."""
MIN_VALIDATION_FRAMES = 8
SANITY_CHECK_FRAMES = 2


@dataclass
class TrainState:
    """A run's progress: steps done, last validated step, best score and log size in bytes.

    Field names are stored keys.
    """

    step: int = 0
    validated: int = 0
    best: float | None = None
    """The highest value of `compute_criterion` so far."""
    log_length: int = 0
    best_uses_headings: bool = True
    """Whether `best` includes detection/mAPH. A run that started without it keeps its criterion."""


def _has_same_data(stored: ModelSpec | None, spec: ModelSpec) -> bool:
    """Return whether the dataset gave both specs the same values. `RunDirectory` compares the model's settings."""
    return stored is not None and stored.model_copy(update={"model": spec.model}) == spec


def _summarize_split(dataset: Dataset | None) -> dict[str, object]:
    frame_names = dataset.list_frame_names() if dataset else []
    return {"frames": len(frame_names), "digest": compute_digest(*frame_names)}


class TrainingRun:
    """A training run. Errors in the settings or data are raised on construction, before anything is written.

    In distributed training every rank constructs one, and only the main process writes to the run directory.
    """

    def __init__(
        self,
        settings: RunSettings,
        directory: Path,
        resume: bool = False,
        dist_context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.run_directory = RunDirectory(directory)
        self.dist_context = dist_context
        self._resume = resume
        self.train_state = TrainState()
        with dist_context.propagate_errors(), explain_memory_errors(settings):
            self.settings = settings = self.run_directory.validate_settings(settings, resume)
            train = settings.train
            has_checkpoint = self.run_directory.state_path.exists()
            device = dist_context.device or choose_device(train.device)
            dataset = open_dataset(settings.data, "train", requires_labels=not settings.is_pretraining)
            self.validation_dataset = open_validation_dataset(settings)
            self.teacher = teacher = build_teacher(settings, dataset.info, device, self.run_directory)
            pretrained = (
                None
                if has_checkpoint or train.init is None
                else load_model(resolve_model_path(train.init), train.allow_import)
            )
            spec = settings.build_model_spec(teacher.student_info if teacher else dataset.info)
            if settings.data.cameras and not (spec.cameras or (teacher and teacher.reads_images)):
                lidar_settings = settings.remove_cameras()
                dataset = open_dataset(lidar_settings.data, "train", requires_labels=not settings.is_pretraining)
                self.validation_dataset = self.validation_dataset and open_validation_dataset(lidar_settings)
            head_labels = [head.required_labels for head in spec.model.get_head_classes().values()]
            required_labels = None if teacher or settings.is_pretraining else head_labels
            sampler = FrameSampler(dataset, settings.augment, train.seed, required_labels)
            train = train.resolve_batch_size(sampler.epoch_length, dist_context.world_size)
            if train.global_batch_size != settings.train.global_batch_size:
                logger.info(
                    f"Using {train.global_batch_size} frames per step instead of {settings.train.global_batch_size}, "
                    f"to suit an epoch of {sampler.epoch_length:,} frames on {dist_context.world_size} process(es)."
                )
            self.settings = settings = settings.model_copy(update={"train": train})
            self.global_batch_size = train.batch_size * train.accumulate * dist_context.world_size
            self.total_steps = train.steps or math.ceil(train.epochs * sampler.epoch_length / self.global_batch_size)
            self.save_interval = max(math.ceil(sampler.epoch_length / self.global_batch_size), MIN_SAVE_INTERVAL)
            validation_count = train.validations if self.validation_dataset else 1
            self.validation_interval = max(math.ceil(self.total_steps / validation_count), LOG_INTERVAL)
            has_camera_phase = any("camera_regions" in labels for labels in head_labels)
            self.camera_phase_start = self.total_steps - has_camera_phase * math.ceil(
                round(train.camera_phase * self.total_steps, 6)
            )
            self._split_summaries = {
                split: _summarize_split(frames)
                for split, frames in (("training", dataset), ("validation", self.validation_dataset))
            }
            previous_spec = None if pretrained is None else pretrained.spec
            if has_checkpoint:
                tensors, metadata = read_tensors(self.run_directory.state_path, "resume")
                metadata = migrate_resume_metadata(metadata, self.run_directory.read_settings(), spec)
                previous_spec = ModelSpec.parse(metadata["spec"], self.run_directory.state_path)
            if previous_spec and previous_spec.taxonomy == spec.taxonomy:  # keep it scorable on its original datasets
                spec = spec.model_copy(update={"renames": merge_configs(previous_spec.renames, spec.renames)})
            self.trainer = Trainer(
                spec,
                train,
                self.total_steps,
                device,
                dist_context,
                pretrained=pretrained,
                teacher=teacher,
                is_new_run=not has_checkpoint,
            )
            self.trainer.optimizer.restart_step = self.camera_phase_start
            if has_checkpoint:
                self._load_checkpoint(tensors, metadata, has_same_spec=_has_same_data(previous_spec, spec))
            self.samples = TrainingSamples(
                dataset, settings.augment, train.seed, self.total_steps * self.global_batch_size, sampler
            )
            self.samples.camera_phase_start = self.camera_phase_start * self.global_batch_size
        if len(set(dist_context.all_gather_object((self.train_state.step, len(dataset))))) > 1:
            raise InputError(f"the processes see different data or states of {directory}. Use shared directories.")
        parameter_count = sum(parameter.numel() for parameter in self.trainer.network.parameters())
        device_description = (
            device if dist_context.world_size == 1 else f"{dist_context.world_size} {device.type} processes"
        )
        logger.info(
            f"{len(dataset):,} training and {len(self.validation_dataset or ()):,} validation frames; "
            f"{parameter_count / 1e6:.1f}M "
            f"parameters; {self.total_steps:,} step{'s' * (self.total_steps > 1)} of {self.global_batch_size} on "
            f"{device_description}; "
            f"saving to {directory}."
        )

    def _build_metadata(self) -> dict[str, Any]:
        spec = self.trainer.network.spec.model_dump(mode="json")
        teacher_digest = self.teacher and self.teacher.digest
        return {
            "steps": self.total_steps,
            "frames_a_step": self.global_batch_size,
            "teacher": teacher_digest,
            "splits": self._split_summaries,
            "spec": spec,
        }

    def _load_checkpoint(self, tensors: dict[str, torch.Tensor], metadata: dict[str, Any], has_same_spec: bool) -> None:
        for split, stored_summary in (metadata["splits"] or {}).items():
            if stored_summary != (summary := self._split_summaries[split]):
                raise InputError(
                    f"{self.run_directory.path} was started on data with other frames: its {split} split had "
                    f"{stored_summary['frames']:,}, and now has {summary['frames']:,} that are not the same. Restore "
                    "the data, or start a new run from this one's last model with `init`."
                )
        stored_batch_size = metadata["frames_a_step"]
        if stored_batch_size != self.global_batch_size:
            raise InputError(
                f"{self.run_directory.path} was started with {stored_batch_size} frames per step, and now has "
                f"{self.global_batch_size}. Keep "
                "train.batch_size × train.accumulate × the number of processes as it was, "
                "or use another `output_directory`."
            )
        if metadata["teacher"] and not self.teacher and self.run_directory.read_settings().train.teacher is None:
            raise InputError(
                "the run's copy of its `init` model is missing. Copy that model here.",
                path=self.run_directory.teacher_path,
            )
        if metadata["teacher"] != self._build_metadata()["teacher"]:
            previous_teacher = f"the teacher that was then {self.run_directory.read_settings().train.teacher}"
            current_teacher = f"{self.teacher.name} is another model" if self.teacher else "none is given now"
            raise InputError(
                f"{self.run_directory.path} was started with "
                f"{previous_teacher if metadata['teacher'] else 'no teacher'}, and {current_teacher}. "
                "Set train.teacher to match, or use another `output_directory`."
            )
        if metadata["steps"] != self.total_steps or not has_same_spec:
            raise InputError(
                f"{self.run_directory.path} was started on data with other frames or classes. "
                "Use another `output_directory`."
            )
        self.trainer.load_state_dict(tensors)
        self.train_state = TrainState(**metadata["position"])
        logger.info("Resuming after step %d.", self.train_state.step)

    def _save_checkpoint(self, log: LogWriter | None) -> None:
        if log is not None:
            if isinstance(self.teacher, RetentionTeacher) and not self.run_directory.state_path.exists():
                with write_atomically(self.run_directory.teacher_path) as temporary_path:
                    temporary_path.write_bytes(self.teacher.file_content)
            self.train_state.log_length = log.size_bytes
            metadata = self._build_metadata() | {"position": asdict(self.train_state)}
            write_tensors(self.run_directory.state_path, self.trainer.state_dict(), "resume", metadata)
            save_model(self.trainer.evaluation_model, self.run_directory.last_model_path)

    def _compute_validation_scores(self, frame_count: int, **options: bool) -> dict[str, float]:
        """Score up to `frame_count` evenly spaced validation frames. `options` are those of `validate_network`."""
        if (dataset := self.validation_dataset) is None:
            return {}
        frame_indices = select_evenly_spaced_indices(len(dataset), frame_count)
        model = self.trainer.evaluation_model
        return validate_network(model, self.trainer.device, dataset, frame_indices, self.dist_context, **options)

    def _run_sanity_check(self) -> None:
        """Validate on a few frames, to detect errors and an unknown `train.best_metric` before hours of training."""
        best_metric = self.settings.train.best_metric
        frame_count = SANITY_CHECK_FRAMES if best_metric is None else MIN_VALIDATION_FRAMES
        scores = self._compute_validation_scores(frame_count, include_undefined=True)
        if best_metric is not None:
            with self.dist_context.propagate_errors():
                if self.dist_context.is_main_process:
                    check_best_metric(best_metric, scores)

    def _run_validation(self, log: LogWriter | None) -> None:
        """Validate on evenly spaced frames, at most as many as were trained on since the previous validation.

        The last validation scores the whole split. The best model is always chosen on the same subset.
        """
        state = self.train_state
        train = self.settings.train
        split_size = len(self.validation_dataset or ())
        max_count = min(train.validation_frames or split_size, split_size)
        trained_frame_count = min(self.validation_interval, self.total_steps) * self.global_batch_size
        subset_size = min(max(trained_frame_count, MIN_VALIDATION_FRAMES), max_count)
        is_last = state.step == self.total_steps
        frame_count = max_count if is_last else subset_size
        if frame_count != subset_size:
            logger.info("Scoring %d validation frames. The model is already saved.", frame_count)
        scores = subset_scores = self._compute_validation_scores(frame_count, include_without_images=is_last)
        if frame_count != subset_size and state.validated:
            subset_scores = self._compute_validation_scores(subset_size)
        state.validated = state.step
        if log is None:
            return
        if split_size:
            log.write_metrics(state.step, "val", scores)
            summary = format_scores(scores, train.best_metric)
            logger.info("Step %d, on %d of %d validation frames:  %s", state.step, frame_count, split_size, summary)
            if lidar_scores := select_scores_without_images(scores):
                logger.info("Without images:  %s", format_scores(lidar_scores, train.best_metric))
        criterion = compute_criterion(subset_scores, train.best_metric, state.best_uses_headings)
        if state.best is None or (criterion is not None and criterion >= state.best):
            save_model(self.trainer.evaluation_model, self.run_directory.best_model_path)
            state.best = criterion
        self._save_checkpoint(log)

    def _is_validation_due(self) -> bool:
        step = self.train_state.step
        return self.train_state.validated < step and (step == self.total_steps or step % self.validation_interval == 0)

    @contextmanager
    def _open_run_directory(self) -> Iterator[LogWriter | None]:
        """Lock the run directory and yield its log writer; None on all but the main process."""
        if not self.dist_context.is_main_process:
            yield None
            return
        train_state = self.train_state
        with (
            self.run_directory.acquire_lock(self.settings, self._resume),
            self.run_directory.open_log(train_state.step, train_state.log_length) as log,
        ):
            self._resume = True
            if train_state.step:  # the process may have been killed between writing the state and the model
                save_model(self.trainer.evaluation_model, self.run_directory.last_model_path)
            start_info = {
                "step": train_state.step,
                "seed": self.settings.train.seed,
                "processes": self.dist_context.world_size,
            }
            self.run_directory.record_start(start_info | collect_provenance(self.trainer.device))
            yield log

    def _fetch_step_input(self, inputs: Iterator[StepInput], is_stop_requested: Callable[[], bool]) -> StepInput | None:
        """Return the next of `inputs`, or None on every rank if any rank's loader failed after a stop request."""
        try:
            step_input = next(inputs)
        except Exception as error:
            if not all(self.dist_context.all_reduce_any(True, is_stop_requested())):
                raise
            logger.warning("The data loader failed after the request to stop: %s", error)
            return None
        return None if all(self.dist_context.all_reduce_any(False, is_stop_requested())) else step_input

    def train(
        self,
        after_step: Callable[[int, float | None], bool] = lambda step, loss: True,
        is_stop_requested: Callable[[], bool] = lambda: False,
    ) -> None:
        """Train to the last step, or until `after_step(completed_steps, recent_loss)` returns False on any rank.

        If the data loader fails while `is_stop_requested()` is true on any rank, save the completed steps and return.
        """
        train_settings = self.settings.train
        train_state = self.train_state
        trainer = self.trainer
        dist_context = self.dist_context
        with ExitStack() as stack:
            stack.enter_context(explain_memory_errors(self.settings))
            stack.enter_context(torch.cuda.device(trainer.device if trainer.device.type == "cuda" else -1))
            if not train_state.step:
                self._run_sanity_check()
            log = stack.enter_context(self._open_run_directory())
            if self._is_validation_due():
                self._run_validation(log)
            remaining_steps = range(train_state.step, self.total_steps)
            inputs = prefetch_step_inputs(
                self.samples, train_settings, remaining_steps, dist_context, trainer.device, trainer.build_step_indices
            )
            metric_logger = MetricLogger(dist_context)
            last_save_time = time.monotonic()
            stack.enter_context(closing(inputs))
            for _ in remaining_steps:
                if (step_input := self._fetch_step_input(inputs, is_stop_requested)) is None:
                    if train_state.step > remaining_steps.start:
                        metric_logger.flush_pending()
                        self._save_checkpoint(log)
                    break
                if train_state.step == max(self.camera_phase_start, remaining_steps.start):
                    logger.info("Distilling the LiDAR branch, now frozen, into the camera branch.")
                    freeze_lidar_statistics(trainer.network)
                step_metrics = trainer.step(train_state.step, *step_input.batches, voxels=step_input.voxels)
                host_metrics = {
                    "data_wait_s": step_input.data_wait_s,
                    "learning_rate": trainer.optimizer.compute_schedule(train_state.step)[0],
                }
                train_state.step += 1
                metric_logger.add_record(
                    StepRecord(train_state.step, step_metrics, step_input.frame_names, host_metrics)
                )
                (should_stop,) = dist_context.all_reduce_any(
                    not after_step(train_state.step, metric_logger.latest_loss)
                )
                if should_stop:
                    metric_logger.flush_pending()
                if train_state.step == self.total_steps or train_state.step % LOG_INTERVAL == 0:
                    means = metric_logger.compute_means()
                    if log is not None:
                        log.write_metrics(train_state.step, "train", means)
                is_save_due = (
                    train_state.step % self.save_interval == 0
                    or time.monotonic() - last_save_time >= train_settings.save_every_s
                )
                if is_save_due or should_stop or self._is_validation_due():
                    self._save_checkpoint(log)  # before validating, which may be long or fail
                    last_save_time = time.monotonic()
                if should_stop:
                    break
                if self._is_validation_due():
                    self._run_validation(log)
        # A barrier: launchers kill all ranks when one exits, so none may exit before the last save.
        dist_context.all_reduce_any(True)

    @property
    def is_finished(self) -> bool:
        return self.train_state.validated == self.total_steps
