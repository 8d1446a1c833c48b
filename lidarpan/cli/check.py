"""The `check` command."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lidarpan.cli.options import OverwriteOption
from lidarpan.cli.terminal import (
    console,
    error_console,
    format_message,
    print_table,
    print_written_paths,
    show_progress,
)
from lidarpan.errors import InputError
from lidarpan.utils.outputs import check_pictures

if TYPE_CHECKING:
    from lidarpan.augment.pipeline import AugmentSettings
    from lidarpan.datasets.opening import DataSettings
    from lidarpan.datasets.survey import Survey
    from lidarpan.structures import Grid


def _parse_settings(arguments: Sequence[str], config: str | None) -> tuple["DataSettings", "AugmentSettings"]:
    from lidarpan.augment.pipeline import AugmentSettings
    from lidarpan.config import Settings, load_config
    from lidarpan.config.loading import apply_overrides, merge_configs
    from lidarpan.datasets.opening import DataSettings
    from lidarpan.datasets.recipes import apply_recipe

    class Sections(Settings):
        data: DataSettings = DataSettings()
        augment: AugmentSettings = AugmentSettings()

    paths = [argument for argument in arguments if "=" not in argument or Path(argument).is_dir()]
    overrides = [argument for argument in arguments if argument not in paths]
    values = load_config(config, overrides) if config else apply_overrides({}, overrides)
    if paths:
        values = merge_configs(values, {"data": {"sources": paths}})
    values = {key: value for key, value in apply_recipe(values).items() if key not in ("model", "train")}
    sections = Sections.parse(values, config or "the command line")
    data = sections.data
    if not data.sources:
        raise InputError("give a dataset directory, 'simulated', or a --config that lists data.sources.")
    return data, sections.augment


def _select_cameras(data: "DataSettings", reads_images: bool) -> "DataSettings":
    """Return `data` without cameras unless `reads_images`. Images on disk are checked even if `data` requests none."""
    from lidarpan.structures import CameraSettings

    default_settings = CameraSettings() if all(source.path for source in data.sources) else None
    return data.model_copy(update={"cameras": (data.cameras or default_settings) if reads_images else None})


def _format_percentage(count: float, total: float) -> str:
    return f"{count / total:.1%}" if total else "n/a"


def _print_count_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if rows := list(rows):
        console.print()
        print_table(headers, ([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows))


def _print_splits(dataset_survey: "Survey") -> None:
    rows = []
    for statistics in dataset_survey.splits:
        frame_counts = [len(statistics.dataset), len(statistics.read_indices), statistics.unreadable_count]
        percentages = [
            _format_percentage(statistics.invalid_count, statistics.point_count + statistics.invalid_count),
            _format_percentage(statistics.outside_count, statistics.point_count),
        ]
        rows.append(
            [
                statistics.split,
                *frame_counts,
                statistics.point_count // max(len(statistics.read_indices), 1),
                *percentages,
            ]
        )
    _print_count_table(["Split", "Frames", "Read", "Unreadable", "Points a frame", "Unusable", "Outside grid"], rows)


def _print_cameras(dataset_survey: "Survey") -> None:
    for statistics in dataset_survey.splits:
        rows = [
            [name, count, len(statistics.read_indices) - count, statistics.projected_point_counts[name] // count]
            for name, count in statistics.image_counts.items()
        ]
        _print_count_table([f"Cameras, {statistics.split}", "Images", "Missing", "Points in view"], rows)
        for name, point_count in statistics.projected_point_counts.items():
            if not point_count:
                message = f"No point projects into camera '{name}'. Check its transform's direction and axes."
                console.print(format_message(message), style="yellow")


def _print_classes(dataset_survey: "Survey") -> None:
    labeled_splits = [statistics for statistics in dataset_survey.splits if statistics.class_point_counts.any()]
    if not labeled_splits:
        return
    taxonomy = labeled_splits[0].dataset.info.taxonomy
    rows = []
    for label, name in enumerate([*taxonomy.labels, "(no class)"]):
        counts = [
            (int(statistics.class_point_counts[label]), statistics.class_point_counts.sum())
            for statistics in labeled_splits
        ]
        if name in taxonomy.classes or any(count for count, _ in counts):
            rows.append(
                [name, *(cell for count, total in counts for cell in (count, _format_percentage(count, total)))]
            )
    _print_count_table(
        ["Points", *(header for statistics in labeled_splits for header in (statistics.split, "Share"))], rows
    )


def _print_boxes(dataset_survey: "Survey") -> None:
    for statistics in dataset_survey.splits:
        rows = []
        for box_statistics in statistics.box_facts():
            size = "×".join(f"{side:.1f}" for side in box_statistics.sizes[1]) if box_statistics.count else ""
            lengths = (
                f"{box_statistics.sizes[0, 0]:.1f}–{box_statistics.sizes[2, 0]:.1f}" if box_statistics.count else ""
            )
            rows.append(
                [
                    box_statistics.name or "(ignored)",
                    box_statistics.count,
                    box_statistics.empty_count,
                    box_statistics.outside_count,
                    size,
                    lengths,
                ]
            )
        _print_count_table([f"Boxes, {statistics.split}", "Count", "Empty", "Outside", "Median size", "Lengths"], rows)


def _print_grid(title: str, grid: "Grid", dataset_survey: "Survey") -> None:
    shape_text = " × ".join(map(str, grid.shape))
    inside_fraction = dataset_survey.compute_grid_coverage(grid)
    console.print(f"\n{title}: {shape_text} voxels, which hold {inside_fraction:.1%} of the labeled points")
    # Quoted, because some shells expand brackets.
    console.print("  " + " ".join(f'"data.grid.{key}=[{",".join(map(str, values))}]"' for key, values in grid))


def _print_survey(dataset_survey: "Survey") -> None:
    if (info := dataset_survey.info) is None:
        return
    console.print(f"Layout: {info.layout}", style="bold")
    console.print(f"Labels: {', '.join(sorted(info.labels)) or 'none'}")
    if info.taxonomy.map_layers:
        console.print(f"Map layers: {', '.join(info.taxonomy.map_layers)}")
    sensor = info.sensor
    console.print(f"Sensor: faces {sensor.forward}, {sensor.height:g} m above the ground; sweeps: {sensor.sweeps}")
    _print_splits(dataset_survey)
    _print_cameras(dataset_survey)
    _print_classes(dataset_survey)
    _print_boxes(dataset_survey)
    if proposed_grid := dataset_survey.proposed_grid():
        _print_grid("Current grid", info.grid, dataset_survey)
        _print_grid("Proposed grid", proposed_grid, dataset_survey)
    console.print()


def check_dataset(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH [KEY=VALUE]...", help="A dataset directory, then data.* and augment.* overrides."),
    ] = None,
    config: Annotated[str | None, typer.Option(help="Take data and augment from this config.")] = None,
    out: Annotated[Path, typer.Option(help="The output directory for the preview images.")] = Path("results/check"),
    frames: Annotated[
        int | None, typer.Option(min=1, help="Read only this many frames of each split.", show_default="all")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed for the preview's frame and augmentation.")] = 0,
    cameras: Annotated[bool, typer.Option(help="Check the camera images, and draw the points on them.")] = True,
    overwrite: OverwriteOption = False,
) -> None:
    """Report a dataset's statistics and unreadable files, propose a grid, and render a sample."""
    check_pictures(out, ["before.png", "after.png", "before_cameras.png", "after_cameras.png"], overwrite=overwrite)
    from lidarpan.datasets.preview import save_preview
    from lidarpan.datasets.survey import survey

    data, augment = _parse_settings(arguments or (), config)
    dataset_survey = survey(_select_cameras(data, cameras), frames, show_progress)
    if not dataset_survey.splits and len(reasons := dataset_survey.problems or dataset_survey.missing_splits[:1]) == 1:
        raise InputError(reasons[0])
    _print_survey(dataset_survey)
    for message in dataset_survey.missing_splits:
        console.print(format_message(message), style="yellow")
    for message in dataset_survey.problems:
        error_console.print(format_message(message), style="red")
    if preview_split := next((statistics for statistics in dataset_survey.splits if statistics.read_indices), None):
        for path in save_preview(preview_split, augment, seed, out):
            print_written_paths([path])
    if problem_count := len(dataset_survey.problems):
        raise InputError(
            f"{problem_count:,} {'file is' if problem_count == 1 else 'files are'} unreadable, as listed above."
        )
    console.print("No unreadable files were found.")
