"""Shared by `train` and `compare`: config loading from command-line arguments, and training with a progress bar."""

import signal
import time
from collections import deque
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lidarpan.cli.terminal import console

if TYPE_CHECKING:
    from lidarpan.training.loop import TrainingRun

ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a shipped config's name.", show_default=False)]
OverridesArgument = Annotated[list[str] | None, typer.Argument(help="key=value, such as train.batch_size=4.")]
DataOption = Annotated[
    list[str] | None, typer.Option(help="One or more dataset directories.", show_default="simulated streets")
]
LOG_INTERVAL_S = 30
"""Seconds between progress lines when stdout is not a terminal."""


def load_config_values(
    config: str, overrides: list[str] | None, data: list[str] | None, **train_options: object
) -> dict[str, Any]:
    """Load `config`, a path or a shipped config's name, and return its values as a dict.

    `data` replaces `data.sources`. The `key=value` strings in `overrides` are applied next, and then those
    `train_options` that are neither None nor empty, as keys of the `train` section.
    """
    from lidarpan.config.loading import apply_overrides, load_config, merge_configs

    assignments = overrides or []
    values = load_config(config)
    if data:  # `--data A B` leaves B among the overrides
        paths = [*data, *(argument for argument in assignments if "=" not in argument)]
        assignments = [argument for argument in assignments if "=" in argument]
        values["data"] = {**(values.get("data") or {}), "sources": paths}
    explicit_options = {key: value for key, value in train_options.items() if value not in (None, [])}
    return merge_configs(apply_overrides(values, assignments), {"train": explicit_options})


def train_with_progress(run: "TrainingRun") -> int | None:
    """Train `run` with a progress bar. Returns the number of the first signal received, or None.

    The first SIGINT or SIGTERM saves and stops the run after the current step; a second terminates it immediately.
    """
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    received_signals: list[int] = []
    is_main_process = run.dist_context.is_main_process
    recent_losses = deque[float](maxlen=20)
    last_log_time = time.monotonic()

    def request_stop(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)

    def report_step(step: int, loss: float | None) -> bool:
        nonlocal last_log_time
        recent_losses.extend([] if loss is None else [loss])
        description = f"loss {fmean(recent_losses):.3f}" if recent_losses else ""
        progress_bar.update(task_id, completed=step, description=description)
        if is_main_process and not console.is_terminal and time.monotonic() - last_log_time >= LOG_INTERVAL_S:
            console.print(f"Step {step} of {run.total_steps}: {description}")
            last_log_time = time.monotonic()
        return not received_signals

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not (is_main_process and console.is_terminal)) as progress_bar:
        task_id = progress_bar.add_task("", total=run.total_steps, completed=run.train_state.step)
        run.train(report_step, is_stop_requested=lambda: bool(received_signals))
    if not received_signals and run.is_finished:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    return received_signals[0] if received_signals else None
