"""The `compress` command."""

from pathlib import Path
from typing import Annotated

import typer

from lidarpan.cli.comparison import DataOverridesArgument, ValidationFramesOption, print_comparison
from lidarpan.cli.options import AllowImportOption, DeviceOption, OverwriteOption, parse_data_settings
from lidarpan.cli.terminal import print_written_paths
from lidarpan.errors import FileError
from lidarpan.utils.outputs import check_replaceable, write_with_receipt


def compress_model(
    model: Annotated[Path, typer.Argument(help="A .safetensors file, or starter.")],
    data: Annotated[
        list[str], typer.Option(help="A dataset directory, or 'simulated'; may be repeated.", show_default=False)
    ],
    overrides: DataOverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option(help="The .safetensors file.", show_default="MODEL-compressed.safetensors")
    ] = None,
    flops: Annotated[float, typer.Option(help="The budget, as a fraction of the model's FLOPs.")] = 0.5,
    steps: Annotated[int | None, typer.Option(min=0, help="Distillation steps.", show_default="7500")] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Frames in a distillation step.", show_default="1, or 4 on a GPU")
    ] = None,
    calibration_frames: Annotated[int, typer.Option(help="Training frames that pruning measures.")] = 24,
    learning_rate: Annotated[float, typer.Option(help="The peak learning rate of distillation.")] = 3e-3,
    validation_frames: ValidationFramesOption = 50,
    seed: Annotated[int, typer.Option(min=0, help="Selects the training frames and their augmentation.")] = 0,
    device: DeviceOption = None,
    overwrite: OverwriteOption = False,
    allow_import: AllowImportOption = None,
) -> None:
    """Prune a model's channels to a FLOP budget, and recover its accuracy by distillation."""
    out = out or model.parent / f"{model.stem}-compressed.safetensors"
    if out.suffix != ".safetensors":
        raise FileError("give --out a file that ends in .safetensors.", path=out)

    from lidarpan.deploy.comparison import ComparisonFrames, compare_predictors
    from lidarpan.deploy.compression import api
    from lidarpan.deploy.compression.layers import count_sample_flops
    from lidarpan.deploy.validation import check_lidar_only
    from lidarpan.inference.predictor import Predictor, resolve_model_path
    from lidarpan.models.serialization import load_model, save_model

    model_path = resolve_model_path(str(model))
    check_replaceable(out, input_paths=[model_path], overwrite=overwrite)
    network = load_model(model_path, allow_import or ()).eval()
    check_lidar_only(network.spec)
    settings = parse_data_settings(data, overrides or ())
    frames = ComparisonFrames.from_data(settings, network.spec, validation_frames)
    with write_with_receipt(out, overwrite=overwrite) as temporary_path:  # fails early in a read-only directory
        compressed = api.compress_model(
            network,
            settings,
            flops=flops,
            steps=steps,
            batch_size=batch_size,
            calibration_frames=calibration_frames,
            learning_rate=learning_rate,
            device=device,
            seed=seed,
        )
        save_model(compressed, temporary_path)
    print_written_paths([out])

    networks = network, compressed
    sample = frames.read_sample(frames.indices[0])
    costs = {
        "file size, MB": [path.stat().st_size / 1e6 for path in (model_path, out)],
        "GFLOPs, first frame": [count_sample_flops(candidate, sample) / 1e9 for candidate in networks],
    }
    comparison = compare_predictors(Predictor(network, device), Predictor(compressed, device), frames, network.spec)
    print_comparison(["original", "compressed"], costs, comparison)
