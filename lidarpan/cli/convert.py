"""The `convert` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from lidarpan.cli.options import OverwriteOption
from lidarpan.cli.terminal import console, escape_controls
from lidarpan.errors import FileError, InputError
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.utils.outputs import check_replaceable, write_with_receipt

_DATASET_DEFAULT_TEXT = "that of the config's dataset"


def convert_checkpoint(
    checkpoint: Annotated[Path, typer.Argument(help="OpenPCDet's .pth file.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The model file to write, ending in .safetensors.", show_default=False)],
    preset: Annotated[str | None, typer.Option(help=f"One of: {', '.join(PRESETS)}.")] = None,
    openpcdet_config: Annotated[Path | None, typer.Option(help="The YAML file that it was trained with.")] = None,
    intensity_max: Annotated[
        float | None,
        typer.Option(help="The maximum intensity in the training data.", show_default=_DATASET_DEFAULT_TEXT),
    ] = None,
    sensor_height: Annotated[
        float | None,
        typer.Option(help="Meters from the ground up to z = 0 in that data.", show_default=_DATASET_DEFAULT_TEXT),
    ] = None,
    forward: Annotated[
        Literal["x", "y"] | None,
        typer.Option(help="The forward axis in that data.", show_default=_DATASET_DEFAULT_TEXT),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Convert an OpenPCDet checkpoint to a model file."""
    config = openpcdet_config or preset
    if config is None or (preset and openpcdet_config):
        raise InputError(f"give either --openpcdet-config FILE, or --preset with one of: {', '.join(PRESETS)}.")
    if out.suffix != ".safetensors" or out.is_dir() or out.resolve() == checkpoint.resolve():
        raise FileError("give --out a file that ends in .safetensors, other than the checkpoint.", path=out)
    check_replaceable(out, input_paths=[checkpoint, openpcdet_config], overwrite=overwrite)

    from lidarpan.inference.openpcdet import conversion
    from lidarpan.models.serialization import save_model

    sensor_overrides = {
        key: value for key, value in {"height": sensor_height, "forward": forward}.items() if value is not None
    }
    network = conversion.convert(checkpoint, config, intensity_max=intensity_max, **sensor_overrides)
    with write_with_receipt(out, overwrite=overwrite) as temporary_path:
        save_model(network, temporary_path)
    console.print(f"Wrote {escape_controls(out)}, which finds: {', '.join(network.spec.taxonomy.box_classes)}.")
