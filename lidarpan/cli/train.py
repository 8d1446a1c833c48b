"""The `train` command."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from lidarpan.cli.options import AllowImportOption
from lidarpan.cli.terminal import console
from lidarpan.cli.training import ConfigArgument, DataOption, OverridesArgument, load_config_values, train_with_progress


def train_model(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    data: DataOption = None,
    out: Annotated[Path | None, typer.Option(help="The run directory.", show_default="runs/CONFIG")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps; overrides the config.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in the run directory, if any.")] = False,
    init: Annotated[str | None, typer.Option(help="A model file to start from, or 'starter'.")] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, help="Processes to launch on this node, one per GPU.", show_default="1")
    ] = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Train a model."""
    values = load_config_values(config, overrides, data, steps=steps, init=init, allow_import=allow_import)

    from lidarpan.training.finetuning import parse_run_settings
    from lidarpan.training.launch import launch_processes
    from lidarpan.training.loop import TrainingRun
    from lidarpan.training.run_directory import get_default_run_directory

    output_directory = out or get_default_run_directory(Path(config).stem, resume)
    settings = parse_run_settings(values, config, output_directory if resume else None)
    with launch_processes(devices, settings.train.device) as distributed:
        if distributed.is_main_process and not settings.data.sources:
            console.print("Training on the simulated streets, as no --data was given.")
        run = TrainingRun(settings, output_directory, resume, distributed)
        signal_number = train_with_progress(run) or signal.SIGTERM  # another rank may have received the signal
    if not distributed.is_main_process:
        return
    if not run.is_finished:
        console.print(f"Stopped and saved after step {run.train_state.step}. Add --resume to continue.")
        raise typer.Exit(128 + signal_number)
    console.print(
        "Done. "
        f"The best model is {run.run_directory.best_model_path}, and the last {run.run_directory.last_model_path}."
    )
