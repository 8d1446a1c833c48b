"""The `export` command."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from lidarpan.cli.comparison import DataOverridesArgument, ValidationFramesOption, print_comparison
from lidarpan.cli.options import (
    AllowImportOption,
    ColumnsOption,
    IntensityMaxOption,
    OverwriteOption,
    parse_data_settings,
)
from lidarpan.cli.terminal import console, escape_controls, print_table
from lidarpan.errors import FileError, InputError
from lidarpan.utils.outputs import check_replaceable, has_marker

if TYPE_CHECKING:
    from lidarpan.deploy.comparison import ComparisonFrames
    from lidarpan.models.spec import ModelSpec
    from lidarpan.structures import Scan


def _is_exported_model(path: Path) -> bool:
    return has_marker(path, b"\x12\x08lidarpan")  # ModelProto.producer_name


def _quantize_and_compare(
    float_path: Path, path: Path, spec: "ModelSpec", scans: list["Scan"], frames: "ComparisonFrames | None"
) -> None:
    """Write the INT8 form of `float_path` to `path`, and compare the two on `frames`, by default on `scans`."""
    from lidarpan.deploy.comparison import ComparisonFrames, compare_predictors
    from lidarpan.deploy.exported_predictor import ExportedPredictor
    from lidarpan.deploy.onnx_quantization import quantize_onnx
    from lidarpan.deploy.onnx_verification import simulate_scans

    if not scans:
        console.print("Calibrating on two simulated scans. For your sensor's ranges, give --data or --scan.")
        scans = simulate_scans(spec)
    quantize_onnx(float_path, path, spec, scans)
    before, after = (ExportedPredictor(model_path, spec) for model_path in (float_path, path))
    comparison = compare_predictors(before, after, frames or ComparisonFrames.from_scans(scans), spec)
    sizes = [model_path.stat().st_size / 1e6 for model_path in (float_path, path)]
    print_comparison(["float32", "INT8"], {"file size, MB": sizes}, comparison)


def export_model(
    model: Annotated[Path, typer.Argument(help="A .safetensors file, or starter.")],
    overrides: DataOverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option(help="The .onnx file.", show_default="beside the model, or starter.onnx")
    ] = None,
    scan: Annotated[
        list[Path] | None,
        typer.Option(help="A scan to verify and calibrate on; may be repeated.", show_default="two simulated ones"),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A dataset: training frames serve as scans, and validation scores --int8.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantize the convolutions, calibrated on the scans.")] = False,
    validation_frames: ValidationFramesOption = 50,
    static_shapes: Annotated[
        bool, typer.Option("--static-shapes", help="Fix every buffer's capacity, and add an overflow output.")
    ] = False,
    capacity_factor: Annotated[
        float, typer.Option(help="With --static-shapes: each capacity relative to the most that the scans require.")
    ] = 1.5,
    columns: ColumnsOption = None,
    intensity_max: IntensityMaxOption = None,
    overwrite: OverwriteOption = False,
    allow_import: AllowImportOption = None,
) -> None:
    """Export a model to ONNX, after verifying that ONNX Runtime matches PyTorch."""
    out = out or model.parent / f"{model.stem}{'-int8' * int8}.onnx"
    if overrides and not data:
        raise InputError(f"'{overrides[0]}' is an extra argument. data.key=value settings need --data.")
    if out.suffix.lower() != ".onnx" or out.is_dir() or out.resolve() == model.resolve():
        raise FileError("give --out a file that ends in .onnx, other than the model.", path=out)
    check_replaceable(out, _is_exported_model, input_paths=[model, *(scan or ())], overwrite=overwrite)

    from lidarpan.deploy.onnx_export import export_onnx
    from lidarpan.deploy.runtime.graph import get_refinement_path
    from lidarpan.deploy.validation import check_lidar_only
    from lidarpan.inference.predictor import resolve_model_path
    from lidarpan.io.scans import read_scan
    from lidarpan.models.serialization import load_model

    network = load_model(resolve_model_path(str(model)), allow_import or ())
    check_lidar_only(network.spec)
    output_paths = [out]
    if network.refinement is not None:
        output_paths.append(get_refinement_path(out))
        check_replaceable(output_paths[1], _is_exported_model, input_paths=[model, *(scan or ())], overwrite=overwrite)
    feature_names = network.spec.sensor.point_features
    scans = [
        read_scan(path, columns=columns, intensity_max=intensity_max, feature_names=feature_names)
        for path in scan or ()
    ]
    frames = None
    if data:
        from lidarpan.deploy.comparison import ComparisonFrames
        from lidarpan.deploy.onnx_quantization import read_calibration_scans

        settings = parse_data_settings(data, overrides or ())
        scans += read_calibration_scans(settings, network.spec)
        frames = ComparisonFrames.from_data(settings, network.spec, validation_frames) if int8 else None
    with TemporaryDirectory() as directory:
        float_path = Path(directory, out.name) if int8 else out
        try:
            reports = export_onnx(
                network, float_path, scans, static_shapes=static_shapes, capacity_factor=capacity_factor
            )
        except InputError as error:
            raise InputError(str(error), path=model) from error
        rows = (
            [f"{report.point_count:,} points", f"{report.candidate_count:,}", f"{report.max_error:.1e}"]
            for report in reports
        )
        print_table(["checked on", "candidate boxes", "largest difference"], rows)
        if int8:
            _quantize_and_compare(float_path, out, network.spec, scans, frames)
    for path in output_paths:
        console.print(f"Wrote {escape_controls(path)} ({path.stat().st_size / 1e6:.1f} MB)")
