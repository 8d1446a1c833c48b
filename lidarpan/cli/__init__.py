"""The command-line interface. Commands import heavy modules lazily, so that `--help` is fast."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import lidarpan
from lidarpan.cli.annotation import export_annotations, import_annotations
from lidarpan.cli.check import check_dataset
from lidarpan.cli.compare import compare_tasks
from lidarpan.cli.compress import compress_model
from lidarpan.cli.convert import convert_checkpoint
from lidarpan.cli.evaluate import evaluate_model
from lidarpan.cli.export import export_model
from lidarpan.cli.flags import FlagRecordingCommand
from lidarpan.cli.infer.command import run_inference
from lidarpan.cli.memory import configure_allocator
from lidarpan.cli.profile import profile_model
from lidarpan.cli.ros import run_ros_node
from lidarpan.cli.simulate import simulate_scan
from lidarpan.cli.startup import exit_without_finalization, postpone_full_collections
from lidarpan.cli.terminal import ConsoleLogHandler, console, print_error
from lidarpan.cli.train import train_model
from lidarpan.cli.view import view_scan
from lidarpan.errors import InputError

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train_model,
    "infer": run_inference,
    "evaluate": evaluate_model,
    "view": view_scan,
    "ros": run_ros_node,
    "check": check_dataset,
    "export-boxes": export_annotations,
    "import-boxes": import_annotations,
    "simulate": simulate_scan,
    "convert": convert_checkpoint,
    "export": export_model,
    "compress": compress_model,
    "profile": profile_model,
    "compare": compare_tasks,
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        console.print(f"lidarpan {lidarpan.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """3D boxes, panoptic labels and a bird's-eye-view map from LiDAR scans."""


def _skip_final_collection() -> None:
    """Collecting torch's objects at exit takes a tenth of a short command's time."""
    if "triton" not in sys.modules:  # its bindings would print every uncollected object as a leak
        gc.freeze()


def main(command_name: str | None = None) -> None:
    """Run the `lidarpan` program, or only the command `command_name` as a standalone program."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    if command_name is None:
        app.callback()(_parse_global_options)
    for name in [command_name] if command_name else COMMANDS:
        app.command(name, cls=FlagRecordingCommand, no_args_is_help=True)(COMMANDS[name])
    for logger in map(logging.getLogger, ("lidarpan", "lidarpan_ops")):
        logger.setLevel(logging.INFO)
        logger.handlers = [ConsoleLogHandler()]
        logger.propagate = False
    configure_allocator()
    postpone_full_collections()
    atexit.register(_skip_final_collection)
    try:
        app()
    except (InputError, OSError) as error:
        print_error(error)
        sys.exit(1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # compared by name, as torch may not be imported
            raise
        print_error(
            InputError("the GPU is out of memory. Lower train.batch_size, raise data.grid.voxel, or use the CPU.")
        )
        sys.exit(1)


def run_program(command_name: str | None = None) -> None:
    """Call `main` with `command_name`. After a successful `infer`, the process exits without finalization.

    It is finalized if other code may have open files or an exit status: custom parts, or the script's caller.
    """
    is_top_level_call = sys._getframe(1).f_back is None
    has_custom_parts = any(argument.startswith("--allow-import") for argument in sys.argv)
    try:
        main(command_name)
    except SystemExit as request:
        is_infer = "infer" in [command_name, *sys.argv[1:2]]
        if is_infer and is_top_level_call and not (request.code or has_custom_parts):
            atexit.register(exit_without_finalization)
        raise
