"""Options shared by several commands."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lidarpan.errors import InputError

if TYPE_CHECKING:
    from lidarpan.datasets.opening import DataSettings
    from lidarpan.inference.ground import SensorPose

ModelOption = Annotated[str | None, typer.Option(help="A model file, or 'starter'.", show_default="starter")]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that this command did not write; never an input.")
]
ColumnsOption = Annotated[int | None, typer.Option(help="Values for each point in a .bin file.")]
IntensityMaxOption = Annotated[float | None, typer.Option(help="The intensity that is normalized to 1.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU if there is one")]
AllowImportOption = Annotated[list[str] | None, typer.Option(help="A module with custom parts; its code will run.")]
TtaOption = Annotated[bool, typer.Option("--tta", help="Test-time augmentation with flips; up to 4× slower.")]
SplitOption = Annotated[Literal["train", "val", "test"], typer.Option(help="The dataset's split.")]
SensorPoseOption = Annotated[
    str | None,
    typer.Option(
        metavar="HEIGHT[,ROLL,PITCH]",
        help="Meters above the ground, and degrees: roll lifts +y, and pitch points +x down.",
        show_default="estimated from the scan",
    ),
]
EgoSizeOption = Annotated[
    str | None,
    typer.Option(
        metavar="X[,Y]",
        help="The size in meters of the ego vehicle's mask, centered on the sensor; 0 for none.",
        show_default="estimated from the scan",
    ),
]
TileOption = Annotated[
    bool | None, typer.Option(help="Cover the whole cloud with overlapping tiles.", show_default="for large clouds")
]


def parse_ego_size(text: str | None) -> tuple[float, float] | None:
    """Parse the value `text` of --ego-size: one size in meters for both axes, or the sizes along x and y."""
    if text is None:
        return None
    try:
        sizes = [float(size) for size in text.split(",")]
    except ValueError:
        sizes = []
    if len(sizes) not in (1, 2) or not all(0 <= size < math.inf for size in sizes):
        raise InputError(f"--ego-size is X or X,Y in meters, each 0 or more, such as 4.5,2, not '{text}'.")
    return sizes[0], sizes[-1]


def parse_sensor_pose(text: str | None) -> "SensorPose | None":
    """Parse `text`, HEIGHT or HEIGHT,ROLL,PITCH in meters and degrees, into a `SensorPose`. Returns None for None."""
    if text is None:
        return None
    from lidarpan.inference.ground import SensorPose

    try:
        height, *angles = map(float, text.split(","))
    except ValueError:
        height = math.nan
        angles = []
    if len(angles) not in (0, 2) or not math.isfinite(height + sum(angles)):
        raise InputError(
            f"--sensor-pose is HEIGHT or HEIGHT,ROLL,PITCH in meters and degrees, such as 1.8,0,10, not '{text}'."
        )
    return SensorPose(height, *map(math.radians, angles))


def parse_data_settings(paths: Sequence[str], overrides: Sequence[str], **source_options: object) -> "DataSettings":
    """Return the `data` config section for the `--data` values `paths` and the `data.key=value` strings `overrides`.

    `source_options` that are not None are set on each source.
    """
    from lidarpan.config import Settings
    from lidarpan.config.loading import apply_overrides
    from lidarpan.datasets.opening import DataSettings

    class Section(Settings):
        data: DataSettings

    data = Section.parse(apply_overrides({"data": {"sources": list(paths)}}, overrides), "the command line").data
    if not (updates := {key: value for key, value in source_options.items() if value is not None}):
        return data
    sources = tuple(source.parse(dict(source) | updates, "the command line") for source in data.sources)
    return data.model_copy(update={"sources": sources})
