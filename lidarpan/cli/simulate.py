"""The `simulate` command."""

from pathlib import Path
from typing import Annotated

import typer

from lidarpan.cli.options import OverwriteOption
from lidarpan.cli.terminal import console, escape_controls
from lidarpan.errors import InputError
from lidarpan.utils.outputs import write_with_receipt


def simulate_scan(
    out: Annotated[
        Path,
        typer.Option("--out", help="The scan to write: KITTI-style .bin, or .npy. Without a suffix, a directory."),
    ],
    beams: Annotated[int, typer.Option(min=16, max=128, help="Beams of the LiDAR.")] = 64,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the scene generator.")] = 0,
    frame: Annotated[int, typer.Option(min=0, help="The first frame, in the validation split.")] = 0,
    frames: Annotated[int, typer.Option(min=1, max=100_000, help="For a directory, the number of frames.")] = 1,
    cameras: Annotated[
        bool, typer.Option("--cameras", help="For a directory, also write six cameras' images and calibration.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Write one scan of a simulated street, or a directory of scans and images in the plain layout."""
    from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
    from lidarpan.datasets.simulated.export import write_unlabeled_frames
    from lidarpan.io.scans import write_scan
    from lidarpan.structures import CameraSettings
    from lidarpan.utils.logging import iterate_with_progress

    settings = SimulatorSettings(seed=seed, beams=beams, val_frames=frame + frames)
    streets = SimulatedStreets("val", settings, CameraSettings() if cameras else None)
    if not out.suffix or out.is_dir():
        indices = iterate_with_progress(range(frame, frame + frames), "Simulating")
        write_unlabeled_frames(out, map(streets.__getitem__, indices), overwrite=overwrite)
        console.print(f"Wrote {frames:,} frame{'s' * (frames > 1)} to {escape_controls(out)}")
        return
    if cameras or frames > 1:
        raise InputError("--cameras and --frames write a directory. Give --out a name without a suffix.", path=out)
    points = streets[frame].points
    with write_with_receipt(out, overwrite=overwrite) as temporary_path:
        write_scan(temporary_path, points)
    console.print(f"Wrote {len(points):,} points to {escape_controls(out)}")
