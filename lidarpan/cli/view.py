"""The `view` command."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lidarpan
from lidarpan.cli.options import (
    AllowImportOption,
    ColumnsOption,
    DeviceOption,
    EgoSizeOption,
    IntensityMaxOption,
    OverwriteOption,
    SensorPoseOption,
    SplitOption,
    TileOption,
    parse_data_settings,
    parse_ego_size,
    parse_sensor_pose,
)
from lidarpan.cli.playback import check_playback_output, list_sequence_inputs, play_or_save, read_sequence
from lidarpan.cli.terminal import console, escape_controls, print_error
from lidarpan.errors import FileError, InputError
from lidarpan.utils.outputs import check_replaceable, has_marker

if TYPE_CHECKING:
    from lidarpan.datasets.opening import DataSettings
    from lidarpan.inference.predictor import PredictOptions, Predictor
    from lidarpan.inference.sequence.inputs import InputFile
    from lidarpan.inference.sequence.reading import ReadOptions
    from lidarpan.structures import Prediction, Scan
    from lidarpan.viz.playback import PlaybackFrame

MAX_HTML_POINTS = 200_000
MAX_PLAYBACK_POINTS = 200_000
MAX_WINDOW_POINTS = 3_000_000
_SEQUENCES_PANEL = "Sequences"


def _is_generated_page(path: Path) -> bool:
    return has_marker(path, b"<title>lidarpan</title>")


def _load_saved_prediction(
    result_path: Path, scan_path: Path, scan: "Scan", min_score: float, name: str | None = None
) -> "Prediction":
    """Read the result in `result_path` of `scan`, by its `name` if it is a bag's frame, otherwise by `scan_path`."""
    from lidarpan.io.result_records import ResultIndex
    from lidarpan.io.results import read_result, result_taxonomy
    from lidarpan.io.scans import scan_name

    if not (result_path.is_dir() or (result_path.is_file() and result_path.suffix in (".json", ".npz"))):
        raise FileError(
            "no such result. Give the directory that 'infer' wrote, or a .json or .npz in it.", path=result_path
        )
    directory, name = (
        (result_path, name or ResultIndex(result_path).find_name(scan_path, scan_name(scan_path)))
        if result_path.is_dir()
        else (result_path.parent, result_path.stem)
    )
    prediction = read_result(directory, name, result_taxonomy(directory, name), low_score_boxes=True)
    for labels in (prediction.semantic, prediction.instance):
        if labels is not None and len(labels) != len(scan.points):
            raise InputError(
                f"{directory / name}.npz labels {len(labels):,} points, but {scan_path} has {len(scan.points):,}. "
                "Give that scan's own result, and the --columns that 'infer' was given."
            )
    if (boxes := prediction.boxes) is not None and boxes.score is not None:
        prediction = replace(prediction, boxes=boxes[boxes.score >= min_score])
    return prediction


def _iterate_ground_truth(
    settings: "DataSettings", data: str, split: SplitOption, frame_index: int
) -> Iterator["PlaybackFrame"]:
    import numpy as np

    from lidarpan.datasets.opening import open_dataset
    from lidarpan.datasets.preview import convert_labels_to_prediction
    from lidarpan.inference.sequence.reading import DEFAULT_RATE_HZ
    from lidarpan.structures import Scan
    from lidarpan.viz.playback import PlaybackFrame

    dataset = open_dataset(settings, split)
    if frame_index >= len(dataset):
        raise InputError(f"the {split} split of {data} ends with frame {len(dataset) - 1}. Give a lower --frame.")
    for index in range(frame_index, len(dataset)):
        sample = dataset[index]
        sample = sample.select_points(np.flatnonzero(sample.points[:, 4] == 0))  # past sweeps have no labels
        scan = Scan(sample.points, feature_names=sample.feature_names)
        prediction = convert_labels_to_prediction(sample, dataset.info)
        yield PlaybackFrame(scan, prediction, sample.name, index / DEFAULT_RATE_HZ)


def _iterate_file_results(
    inputs: list["InputFile"],
    read_options: "ReadOptions",
    result_directory: Path | None,
    predictor: "Predictor | None",
    predict_options: "PredictOptions",
    errors: list[str],
) -> Iterator["PlaybackFrame"]:
    """Yield the frames of `inputs`, read with `read_options`, each with its result in `result_directory` or from
    `predictor` and `predict_options`, if either is given. A frame that fails is printed and added to `errors`.
    """
    from lidarpan.structures import Prediction, Taxonomy
    from lidarpan.viz.playback import PlaybackFrame

    if result_directory is not None and not result_directory.is_dir():
        raise FileError("no such directory. For a sequence, give the one that 'infer' wrote.", path=result_directory)
    if predictor is not None:
        from lidarpan.inference.sequence.frame_predictor import FramePredictor

        read_options = read_options.apply_model_spec(predictor.spec)
        is_tracking = inputs[0].is_bag or bool(read_options.rate_hz or read_options.poses)
        frame_predictor = FramePredictor(predictor, predict_options, is_tracking)
    for frame in read_sequence(inputs, read_options):
        try:
            if isinstance(frame, InputError):
                raise frame
            prediction = Prediction(Taxonomy())
            if predictor is not None:
                prediction, _ = frame_predictor.predict_frame(frame)
            elif result_directory is not None:
                path = frame.path or Path(frame.source.path)
                min_score = predict_options["min_score"] or 0
                name = None if frame.path else frame.name
                prediction = _load_saved_prediction(result_directory, path, frame.scan, min_score, name)
            yield PlaybackFrame(frame.scan, prediction, frame.description, frame.time, frame.pose)
        except InputError as error:
            print_error(error)
            errors.append(str(error))


def _has_result_argument(arguments: list[str]) -> bool:
    """Return whether `arguments` are a scan followed by a result file or directory."""
    path = Path(arguments[-1])
    return len(arguments) == 2 and (path.suffix in (".json", ".npz") or any(path.glob("*.npz")))


def _is_sequence(arguments: list[str]) -> bool:
    from lidarpan.inference.sequence.inputs import expand_argument
    from lidarpan.io.bags.paths import is_bag

    path = Path(arguments[0]).expanduser()
    return len(arguments) > 1 or is_bag(path) or expand_argument(arguments[0]) != [path]


def view_scan(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCAN]", help="A scan file, or a directory, glob or bag to play. With --data, data.key=value."
        ),
    ] = None,
    result: Annotated[
        Path | None, typer.Option(help="The scan's result: the directory that 'infer' wrote, or NAME.json in it.")
    ] = None,
    predict: Annotated[bool, typer.Option("--predict", help="Run the starter model on the scan.")] = False,
    model: Annotated[str | None, typer.Option(help="Run this model file, or 'starter', on the scan.")] = None,
    data: Annotated[str | None, typer.Option(help="Show labels: a dataset directory, or 'simulated'.")] = None,
    split: SplitOption = "val",
    frame: Annotated[int, typer.Option(min=0, help="The frame of that split.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="Write this .html page or .rrd recording.", show_default="a window")
    ] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="The minimum box score.")] = 0.3,
    max_points: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Subsample larger clouds.",
            show_default=f"{MAX_WINDOW_POINTS:,}; in a page or sequence, {MAX_HTML_POINTS:,}",
        ),
    ] = None,
    play: Annotated[
        bool,
        typer.Option("--play", help="Play in Rerun, as for a directory or bag.", rich_help_panel=_SEQUENCES_PANEL),
    ] = False,
    topic: Annotated[
        str | None, typer.Option(help="A bag's point cloud topic, if it has several.", rich_help_panel=_SEQUENCES_PANEL)
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="The rate of scan files in Hz.", show_default="10", rich_help_panel=_SEQUENCES_PANEL),
    ] = None,
    poses: Annotated[
        str | None, typer.Option(help="The sensor's poses, as for 'infer'.", rich_help_panel=_SEQUENCES_PANEL)
    ] = None,
    overwrite: OverwriteOption = False,
    columns: ColumnsOption = None,
    intensity_max: IntensityMaxOption = None,
    sensor_pose: SensorPoseOption = None,
    ego_size: EgoSizeOption = None,
    tile: TileOption = None,
    device: DeviceOption = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Show a scan, its result or a dataset's labels in a 3D window or HTML page, or play a sequence in Rerun."""
    arguments = arguments or []
    predict = predict or model is not None
    if (result is not None) + predict + (data is not None) > 1:
        raise InputError("give only one of --result, --predict or --model, and --data.")
    if data is None and (not arguments or _has_result_argument(arguments)):
        raise InputError("give one scan file, or --data PATH. A scan's result goes after --result.")
    from lidarpan.io.scans import read_scan
    from lidarpan.structures import Prediction, Taxonomy
    from lidarpan.viz.render_cloud import RenderCloud

    predict_options: PredictOptions = {
        "min_score": min_score,
        "sensor_pose": parse_sensor_pose(sensor_pose),
        "ego_size": parse_ego_size(ego_size),
        "tile": tile,
    }
    play = play or (out is not None and out.suffix.lower() == ".rrd") or (data is None and _is_sequence(arguments))
    if (topic or rate is not None or poses) and (data is not None or not play):
        raise InputError("--topic, --rate and --poses are for a directory of scans or a bag. Leave them out.")
    load_predictor = partial(lidarpan.load, model, device=device, allow_import=allow_import or ())
    ground_truth_frames = None
    if data is not None:
        settings = parse_data_settings([data], arguments, columns=columns, intensity_max=intensity_max)
        ground_truth_frames = _iterate_ground_truth(settings, data, split, frame)
    if play:
        from lidarpan.inference.sequence.reading import ReadOptions

        read_options = ReadOptions(columns, intensity_max, topic, rate_hz=rate, poses=poses)
        inputs = list_sequence_inputs(arguments) if data is None else []
        check_playback_output(out, inputs, [read_options.poses_file, model], overwrite)
        errors: list[str] = []
        frames = ground_truth_frames or _iterate_file_results(
            inputs, read_options, result, load_predictor() if predict else None, predict_options, errors
        )
        play_or_save(frames, max_points or MAX_PLAYBACK_POINTS, out, overwrite)
        raise typer.Exit(1 if errors else 0)

    if out is None:
        from lidarpan.viz.window import require_window, show_window

        require_window()
    elif out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise FileError(
            f"{out} is no name for a page. Give --out a file name that ends in .html.", path=out, prefix=False
        )
    else:
        check_replaceable(out, _is_generated_page, input_paths=[*arguments, result, model], overwrite=overwrite)

    if ground_truth_frames is not None:
        ground_truth = next(ground_truth_frames)
        scan = ground_truth.scan
        prediction = ground_truth.prediction
        title = ground_truth.title
    else:
        path = Path(arguments[0])
        scan = read_scan(path, columns=columns, intensity_max=intensity_max)
        prediction = Prediction(Taxonomy())
        title = path.name
        if predict:
            predictor = load_predictor()
            if predictor.spec.cameras is not None:
                from lidarpan.datasets.camera_files import read_scan_cameras

                scan = scan.attach_cameras(read_scan_cameras(path, predictor.spec.cameras))
            prediction = predictor(scan, **predict_options)
        elif result is not None:
            prediction = _load_saved_prediction(result, path, scan, min_score)

    cloud = RenderCloud.from_scan(
        scan, prediction, title, max_points or (MAX_WINDOW_POINTS if out is None else MAX_HTML_POINTS)
    )
    if out is None:
        show_window(cloud)
    else:
        from lidarpan.viz.web import save_html

        save_html(cloud, out)
        console.print(f"Wrote {escape_controls(out)} ({out.stat().st_size / 1e6:.1f} MB)")
