"""Joint models against single-task ones, each trained on the same samples for the same number of steps."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch

from lidarpan.config import Settings, read_yaml
from lidarpan.datasets.opening import open_dataset
from lidarpan.errors import InputError, OutputConflictError
from lidarpan.inference.predictor import Predictor
from lidarpan.models.spec import ModelSettings
from lidarpan.structures import Scan
from lidarpan.training.compare.report import SINGLE_TASK_LABEL, Report, RunResult
from lidarpan.training.compare.tasks import Task, compute_task_scores, find_scored_tasks
from lidarpan.training.loop import TrainingRun
from lidarpan.training.migration import inherit_stored_defaults
from lidarpan.training.run_directory import describe_differences, write_settings
from lidarpan.training.settings import BalancerName, RunSettings
from lidarpan.training.validation import select_evenly_spaced_indices
from lidarpan.utils.devices import choose_device
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)

SETTINGS_FILE_NAME = "compared.yaml"
MUTABLE_KEYS = {f"train.{key}" for key in ("seed", "balancer", "validations", "device", "workers", "save_every_s")}
LATENCY_FRAME_COUNT = 15


def _select_clock(device: torch.device) -> Callable[[], float]:
    """Return the process time clock on one CPU thread, which other programs do not inflate; otherwise wall time."""
    return time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


class _StepTiming(Settings):
    steps: int = 0
    seconds: float = 0


class TimedRun(TrainingRun):
    """A run that accumulates its step timing in the run directory, across restarts."""

    @property
    def _timing_path(self) -> Path:
        return self.run_directory.path / "pace.yaml"

    def _read_timing(self) -> _StepTiming:
        return (
            _StepTiming.parse(read_yaml(self._timing_path), self._timing_path)
            if self._timing_path.exists()
            else _StepTiming()
        )

    @property
    def training_time_s(self) -> float:
        """Seconds for all steps, extrapolated from the mean duration of the timed steps; NaN if none was timed."""
        timing = self._read_timing()
        return timing.seconds / timing.steps * self.total_steps if timing.steps else float("nan")

    def train(
        self,
        after_step: Callable[[int, float | None], bool] = lambda step, loss: True,
        is_stop_requested: Callable[[], bool] = lambda: False,
    ) -> None:
        clock = _select_clock(self.trainer.device)
        timestamps = [clock()]

        def record_step_time(step: int, loss: float | None) -> bool:
            timestamps.append(clock())
            should_continue = after_step(step, loss)
            if step == self.total_steps or not should_continue:
                timing = self._read_timing()
                measured = timestamps[len(timestamps) > 2 :]  # the first step compiles kernels
                steps = timing.steps + len(measured) - 1
                seconds = timing.seconds + measured[-1] - measured[0]
                write_settings(_StepTiming(steps=steps, seconds=seconds), self._timing_path)
            return should_continue

        super().train(record_step_time, is_stop_requested)


class Comparison:
    """A directory of runs. Finished runs are reused, and unfinished ones are resumed."""

    def __init__(self, settings: RunSettings, directory: Path) -> None:
        self.settings = settings
        self.directory = directory
        self._settings_path = directory / SETTINGS_FILE_NAME
        self._validate_directory()
        self.device = choose_device(settings.train.device)
        self.validation_dataset = open_dataset(settings.data, "val")
        spec = settings.build_model_spec(open_dataset(settings.data, "train").info)
        self.model = spec.model
        self.tasks = find_scored_tasks(spec)
        if len(self.tasks) < 2:
            description = f"only '{self.tasks[0].head}'" if self.tasks else "none"
            raise InputError(
                f"a comparison needs two tasks with a score, and on this data the model has {description}. "
                "Give a multi-task config, and data with labels for its heads."
            )

    def _validate_directory(self) -> None:
        if self.directory.exists() and not self.directory.is_dir():
            raise OutputConflictError(
                f"{self.directory} is a file. Give `output_directory` a directory.", path=self.directory, prefix=False
            )
        if self._settings_path.exists():
            stored = RunSettings.parse(read_yaml(self._settings_path), self._settings_path)
            self.settings = inherit_stored_defaults(self.settings, stored)
            if changes := describe_differences(stored, self.settings, MUTABLE_KEYS):
                raise OutputConflictError(
                    f"{self.directory} was started with other settings: {changes}. Use another `output_directory`.",
                    path=self.directory,
                    prefix=False,
                )

    def _measure_latency_ms(self, predictor: Predictor) -> float:
        clock = _select_clock(self.device)
        sensor = self.validation_dataset.info.sensor
        durations_s = []
        for index in [0, *select_evenly_spaced_indices(len(self.validation_dataset), LATENCY_FRAME_COUNT)]:
            sample = self.validation_dataset[index]
            scan = Scan(sample.points, sensor, cameras=sample.cameras)
            start_time = clock()
            predictor(scan)
            durations_s.append(clock() - start_time)
        return 1e3 * median(durations_s[1:])

    def _evaluate_run(self, run: TimedRun, tasks: Sequence[Task]) -> RunResult:
        network = run.trainer.evaluation_model
        frame_indices = range(len(self.validation_dataset))
        return RunResult(
            scores=compute_task_scores(
                network, tasks, self.validation_dataset, iterate_with_progress(frame_indices, "Scoring"), self.device
            ),
            frames=len(frame_indices),
            steps=run.total_steps,
            training_s=run.training_time_s,
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            latency_ms=self._measure_latency_ms(Predictor(network, self.device)),
        )

    def _load_or_train(
        self,
        name: str,
        tasks: Sequence[Task],
        model: ModelSettings,
        train_run: Callable[[TrainingRun], None],
        **overrides: object,
    ) -> RunResult:
        directory = self.directory / name
        if not (path := directory / "outcome.yaml").exists():
            # Only the last model is scored, so intermediate validation is unnecessary.
            update = {"model": model, "train": self.settings.train.model_copy(update=overrides | {"validations": 1})}
            run = TimedRun(self.settings.model_copy(update=update), directory, resume=True)
            if not self._settings_path.exists():
                write_settings(self.settings, self._settings_path)
            train_run(run)
            write_settings(self._evaluate_run(run, tasks), path)
        result = RunResult.parse(read_yaml(path), path)
        if (result.frames, set(result.scores)) != (len(self.validation_dataset), {task.head for task in tasks}):
            raise OutputConflictError(
                f"{directory} was scored on data with other frames or labels. Use another `output_directory`.",
                path=directory,
                prefix=False,
            )
        logger.info("%s:  %s", name, "  ".join(f"{head} {score:.3f}" for head, score in result.scores.items()))
        return result

    def build_report(
        self, balancers: Sequence[BalancerName], seeds: Sequence[int], train_run: Callable[[TrainingRun], None]
    ) -> Report:
        """Train and score the missing runs for each of `balancers` and `seeds`, and return the report.

        `train_run` must train a run to completion, or raise.
        """
        single_task_results: list[RunResult] = []
        joint_results: dict[str, list[RunResult]] = {balancer: [] for balancer in balancers}
        for seed in seeds:
            task_results = []
            for task in self.tasks:
                name = f"seed-{seed}/{SINGLE_TASK_LABEL}-{task.head}"
                model = task.to_single_task_model(self.model)
                task_results.append(
                    self._load_or_train(name, [task], model, train_run, seed=seed, balancer="fixed", task_weights={})
                )
            single_task_results.append(RunResult.from_single_task_results(task_results))
            for balancer, results in joint_results.items():
                name = f"seed-{seed}/joint-{balancer}"
                results.append(
                    self._load_or_train(name, self.tasks, self.model, train_run, seed=seed, balancer=balancer)
                )
        return Report(self.tasks, seeds, single_task_results, joint_results)
