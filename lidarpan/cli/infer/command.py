"""The options of `infer`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import lidarpan
from lidarpan.cli.options import (
    AllowImportOption,
    ColumnsOption,
    DeviceOption,
    EgoSizeOption,
    IntensityMaxOption,
    ModelOption,
    OverwriteOption,
    SensorPoseOption,
    SplitOption,
    TileOption,
    TtaOption,
    parse_data_settings,
    parse_ego_size,
    parse_sensor_pose,
)
from lidarpan.cli.startup import start_cuda_driver, start_cuda_libraries
from lidarpan.cli.terminal import console, escape_controls, print_written_paths, show_progress
from lidarpan.errors import InputError

_SEQUENCES_PANEL = "Sequences"
_CAMERAS_PANEL = "Cameras"


def _read_model_inputs(model: str | Path | None) -> dict[str, Any]:
    """Return the model's fields of `ReadOptions` from the header of the file `model`, without importing torch.

    Scans are read before the model is loaded, which then reports an invalid file.
    """
    import safetensors

    from lidarpan.structures import CameraSettings

    if model is None:
        return {}
    try:
        with safetensors.safe_open(Path(model).expanduser(), "numpy") as file:
            spec = json.loads(file.metadata()["model"])
        return {
            "feature_names": tuple(spec["sensor"].get("point_features", ())),
            "camera_settings": CameraSettings(**spec["cameras"]) if spec.get("cameras") else None,
            "is_camera_only": spec["model"]["encoder"] is None,
        }
    except (OSError, LookupError, AttributeError, TypeError, ValueError, safetensors.SafetensorError):
        return {}


def _parse_formats(arguments: list[str]) -> list[str]:
    return list(dict.fromkeys(name.strip(" .").lower() for argument in arguments for name in argument.split(",")))


def run_inference(
    scans: Annotated[
        list[str] | None,
        typer.Argument(
            help="Scan files, directories, quoted globs, and ROS bags or MCAP. With --data, data.key=value."
        ),
    ] = None,
    model: ModelOption = None,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("results"),
    min_score: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="The minimum box score.", show_default="the model's, usually 0.3; with --data, 0"
        ),
    ] = None,
    picture: Annotated[
        bool | None, typer.Option(help="Draw NAME.png.", show_default="up to 20 scans, 10 of more, none for --data")
    ] = None,
    write: Annotated[
        list[str] | None,
        typer.Option(help="Also write labeled points (ply, pcd, las, laz, label), 'mcap' or 'dataset'. Repeatable."),
    ] = None,
    overwrite: OverwriteOption = False,
    columns: ColumnsOption = None,
    intensity_max: IntensityMaxOption = None,
    sensor_pose: SensorPoseOption = None,
    ego_size: EgoSizeOption = None,
    tile: TileOption = None,
    topic: Annotated[
        str | None, typer.Option(help="A bag's point cloud topic, if it has several.", rich_help_panel=_SEQUENCES_PANEL)
    ] = None,
    every: Annotated[
        int, typer.Option(min=1, help="Predict only every Nth scan.", rich_help_panel=_SEQUENCES_PANEL)
    ] = 1,
    track: Annotated[
        bool | None,
        typer.Option(help="Track objects across scans.", show_default="for bags", rich_help_panel=_SEQUENCES_PANEL),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="With --track, the scan rate in Hz.", show_default="10", rich_help_panel=_SEQUENCES_PANEL),
    ] = None,
    poses: Annotated[
        str | None,
        typer.Option(
            help="For tracking: a KITTI-style poses file, 'still' for a fixed sensor, 'none', or 'odometry' "
            "for a sensor with the axes of a bag's odometry.",
            show_default="a bag's /tf or odometry",
            rich_help_panel=_SEQUENCES_PANEL,
        ),
    ] = None,
    images: Annotated[
        bool | None,
        typer.Option(
            help="Read camera images. With a LiDAR-only model, they only appear in the picture.",
            show_default="for a model with cameras",
            rich_help_panel=_CAMERAS_PANEL,
        ),
    ] = None,
    camera: Annotated[
        list[str] | None,
        typer.Option(
            help="An image file, a directory of images or a bag's image topic, optionally after NAME=. Repeatable.",
            show_default="those beside the scans, or in the bag",
            rich_help_panel=_CAMERAS_PANEL,
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            help="The cameras' calibration file.",
            show_default="the one beside the scans, or a bag's CameraInfo and /tf",
            rich_help_panel=_CAMERAS_PANEL,
        ),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Predict a dataset's split, with its sweeps.")] = None,
    split: SplitOption = "val",
    submission: Annotated[
        bool, typer.Option("--submission", help="With --data, write the leaderboard's files.")
    ] = False,
    tta: TtaOption = False,
    device: DeviceOption = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Predict boxes, point labels and the BEV map for scans."""
    if data is None and (submission or not scans):
        raise InputError("--submission needs --data PATH." if submission else "give scan files, or --data PATH.")
    scan_only_options = {
        "topic": topic,
        "every": every > 1,
        "track": track,
        "rate": rate,
        "poses": poses,
        "sensor-pose": sensor_pose,
        "ego-size": ego_size,
        "tile": tile is not None,
        "camera": camera,
        "calibration": calibration,
    }
    if data is not None and (invalid_options := [name for name, value in scan_only_options.items() if value]):
        raise InputError(f"--{invalid_options[0]} is for scan files and bags, not for --data. Leave it out.")
    if submission and write:
        raise InputError("--submission writes only the leaderboard's files. Leave out --write.")

    start_cuda_driver(device)
    from lidarpan.cli.infer.summary import ConsoleListener
    from lidarpan.inference import sequence

    read_options = sequence.ReadOptions(
        columns,
        intensity_max,
        topic,
        every,
        rate,
        poses,
        use_images=images,
        camera_sources=camera or (),
        calibration=calibration,
        **_read_model_inputs(model),
    )
    write_options = sequence.WriteOptions(_parse_formats(write or []), picture, overwrite)

    def load_predictor() -> "lidarpan.Predictor":
        start_cuda_libraries(device)
        return lidarpan.load(model, device=device, tta=tta, allow_import=allow_import or ())

    if data is None:
        with ConsoleListener() as listener:
            report = sequence.predict_files(
                scans or [],
                out,
                load_predictor,
                min_score=min_score,
                sensor_pose=parse_sensor_pose(sensor_pose),
                ego_size=parse_ego_size(ego_size),
                tile=tile,
                track=track,
                read_options=read_options,
                write_options=write_options,
                listener=listener,
            )
    else:
        from lidarpan.inference.evaluation import open_for_model
        from lidarpan.structures import CameraSettings

        settings = parse_data_settings([data], scans or [], columns=columns, intensity_max=intensity_max)
        if images and settings.cameras is None:
            settings = settings.model_copy(update={"cameras": CameraSettings()})
        use_images = images is not False
        predictor = load_predictor()
        dataset = open_for_model(settings, split, predictor.spec)
        if submission:
            progress = partial(show_progress, description="Predicting")
            paths = sequence.write_submission(
                dataset,
                out,
                predictor,
                min_score=min_score or 0.0,
                use_images=use_images,
                overwrite=overwrite,
                progress=progress,
            )
            print_written_paths(paths)
            return
        with ConsoleListener(print_results=False) as listener:
            report = sequence.predict_dataset(
                dataset,
                out,
                predictor,
                min_score=min_score or 0.0,
                use_images=use_images,
                write_options=write_options,
                listener=listener,
            )
        console.print(f"Wrote the results of {len(report.result_paths):,} frames to {escape_controls(out)}")
    if "dataset" in write_options.formats and report.result_paths:
        console.print(f"The model-labelled dataset is {escape_controls(out / 'dataset')}")
    if report.recording_paths:
        print_written_paths(report.recording_paths)
    if report.errors:
        raise typer.Exit(1)
