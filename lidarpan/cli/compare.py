"""The `compare` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from lidarpan.cli.options import OverwriteOption
from lidarpan.cli.terminal import console, print_written_paths
from lidarpan.cli.training import ConfigArgument, DataOption, OverridesArgument, load_config_values, train_with_progress
from lidarpan.errors import InputError
from lidarpan.utils.outputs import check_pictures, check_replaceable, read_json_object

if TYPE_CHECKING:
    from lidarpan.training.loop import TrainingRun


def _parse_balancers(text: str) -> list[Any]:
    from lidarpan.training.settings import BalancerName

    valid_names = get_args(BalancerName)
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(valid_names)
    if not names or not set(names) <= set(valid_names):
        raise InputError(f"--balancers takes 'all', or some of {','.join(valid_names)}, and not '{text}'.")
    return list(dict.fromkeys(names))


def _is_report_table(path: Path) -> bool:
    """Return whether `path` starts with a table and ends with the legend of a report, with no text added."""
    lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    return lines[0].startswith("|") and lines[-1].startswith(("The gain is the mean", "It excludes"))


def _is_report_json(path: Path) -> bool:
    return read_json_object(path).keys() >= {"metrics", "seeds", "models", "gains"}


def _check_report_files(directory: Path, overwrite: bool) -> None:
    check_pictures(directory, ["comparison.png"], overwrite=overwrite)
    check_replaceable(directory / "comparison.md", _is_report_table, overwrite=overwrite)
    check_replaceable(directory / "comparison.json", _is_report_json, overwrite=overwrite)


def _train_or_exit(run: "TrainingRun") -> None:
    """Train `run`. A signal saves the run and exits the command, even if it arrives during the last step."""
    if signal_number := train_with_progress(run):
        console.print(f"Stopped and saved after step {run.train_state.step}. The same command goes on from here.")
        raise typer.Exit(128 + signal_number)


def compare_tasks(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    data: DataOption = None,
    out: Annotated[Path | None, typer.Option(help="The output directory.", show_default="comparisons/CONFIG")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps per model; overrides the config.")] = None,
    balancers: Annotated[
        str | None, typer.Option(metavar="A,B", help="Task balancers, or 'all'.", show_default="the config's")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="The number of seeds, starting at train.seed.")] = 3,
    overwrite: OverwriteOption = False,
) -> None:
    """Compare the metrics and costs of joint and single-task training. A rerun trains only the missing models."""
    values = load_config_values(config, overrides, data, steps=steps)
    output_directory = out or Path("comparisons", Path(config).stem)
    _check_report_files(output_directory, overwrite)

    from lidarpan.datasets.recipes import apply_recipe
    from lidarpan.training.compare.comparison import SETTINGS_FILE_NAME, Comparison
    from lidarpan.training.finetuning import parse_run_settings

    settings = parse_run_settings(apply_recipe(values, output_directory / SETTINGS_FILE_NAME), config)
    balancer_names = _parse_balancers(settings.train.balancer if balancers is None else balancers)
    if not settings.data.sources:
        console.print("Training on the simulated streets, as no --data was given.")
    comparison = Comparison(settings, output_directory)
    heads = [task.head for task in comparison.tasks]
    console.print(f"{seeds * (len(heads) + len(balancer_names))} models: {', '.join(heads)} alone, and jointly.")
    report = comparison.build_report(
        balancer_names, range(settings.train.seed, settings.train.seed + seeds), _train_or_exit
    )
    console.print(f"\n{report.to_markdown()}\n")
    print_written_paths(report.save_files(comparison.directory))
