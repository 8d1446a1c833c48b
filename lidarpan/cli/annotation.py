"""The `export-boxes` and `import-boxes` commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from lidarpan.cli.terminal import console, escape_controls


def export_annotations(
    data: Annotated[Path, typer.Argument(help="A dataset with points/ and labels/.", show_default=False)],
    tool: Annotated[
        Literal["sustechpoints", "labelcloud", "cvat"], typer.Option(help="The annotation tool.", case_sensitive=False)
    ],
    out: Annotated[Path, typer.Option(help="A new directory, or a .zip file for CVAT.", show_default=False)],
    top: Annotated[
        int | None, typer.Option(min=1, help="Only the N uncorrected frames with the most expected errors.")
    ] = None,
) -> None:
    """Write a dataset's scans and boxes for an annotation tool."""
    from lidarpan.datasets.folder.annotation import export_boxes

    frame_count = len(export_boxes(data, out, tool, top=top))
    console.print(f"Wrote {frame_count:,} frame{'s' * (frame_count > 1)} to {escape_controls(out)}")


def import_annotations(
    project: Annotated[
        Path, typer.Argument(help="A SUSTechPOINTS, labelCloud or CVAT directory or zip file.", show_default=False)
    ],
    data: Annotated[Path, typer.Option(help="The dataset to update, or a new directory.", show_default=False)],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace box files that were already corrected.")
    ] = False,
) -> None:
    """Read boxes from an annotation tool into a dataset."""
    from lidarpan.datasets.folder.annotation import import_boxes

    report = import_boxes(project, data, overwrite=overwrite)
    console.print(
        f"Frames written to {escape_controls(data)}: {len(report.written_names):,}. "
        f"Unchanged: {len(report.unchanged_names):,}."
    )
