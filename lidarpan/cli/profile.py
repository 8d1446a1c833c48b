"""The `profile` command."""

from pathlib import Path
from typing import Annotated

import typer

from lidarpan.cli.options import AllowImportOption, ColumnsOption, DeviceOption, IntensityMaxOption
from lidarpan.cli.terminal import console, print_table


def profile_model(
    model: Annotated[
        str, typer.Argument(help="A .safetensors model, 'starter', or a config, which gets random weights.")
    ],
    scan: Annotated[Path | None, typer.Argument(help="A scan file.", show_default="a simulated one")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=10_000, help="The number of timed calls.")] = 10,
    columns: ColumnsOption = None,
    intensity_max: IntensityMaxOption = None,
    device: DeviceOption = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Report a model's parameter count, FLOPs, latency per stage and peak memory."""
    import numpy as np

    from lidarpan.datasets.camera_files import read_scan_cameras
    from lidarpan.datasets.simulated import SimulatedStreets
    from lidarpan.inference import profiling
    from lidarpan.inference.predictor import Predictor, resolve_model_path
    from lidarpan.io.scans import read_scan
    from lidarpan.models.serialization import load_model
    from lidarpan.structures import Scan
    from lidarpan.training.api import build_model

    if model == "starter" or model.lower().endswith(".safetensors"):
        network = load_model(resolve_model_path(model), allow_import or ())
    else:
        network = build_model(model)
    feature_names = network.spec.sensor.point_features
    camera_settings = network.spec.cameras
    if scan:
        input_scan = read_scan(scan, columns=columns, intensity_max=intensity_max, feature_names=feature_names)
        if camera_settings is not None:
            input_scan = input_scan.attach_cameras(read_scan_cameras(scan, camera_settings))
    else:
        sample = SimulatedStreets("val", cameras=camera_settings)[0]
        points = np.pad(sample.points, [(0, 0), (0, len(feature_names))])
        input_scan = Scan(points, feature_names=feature_names, cameras=sample.cameras)
    predictor = Predictor(network, device)
    result = profiling.profile_predictor(predictor, input_scan, repeats)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    console.print(
        f"{len(input_scan.points):,} points on {predictor.device}: {parameter_count / 1e6:.2f}M parameters, "
        f"{result.flops / 1e9:,.1f} GFLOP, {1e3 / np.median(result.latencies_ms[profiling.END_TO_END_STAGE]):.1f} "
        "scans a second, "
        f"{result.peak_bytes / 2**30:.2f} GiB at the peak"
        + (f", {result.joules:.2f} J a scan" if result.joules else "")
    )
    rows = (
        [name, *(f"{latency_ms:,.1f}" for latency_ms in np.percentile(latencies_ms, [50, 95]))]
        for name, latencies_ms in result.latencies_ms.items()
    )
    print_table(["stage", "median, ms", "p95, ms"], rows)
