"""Reads frames from scan files and bags, and prefetches them in a background thread."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from lidarpan.errors import InputError
from lidarpan.inference.sequence.inputs import InputFile, append_timestamp
from lidarpan.io.result_records import ResultSource
from lidarpan.io.scans import read_scan
from lidarpan.structures import CameraImage, CameraSettings, Scan
from lidarpan.utils.logging import log_once

if TYPE_CHECKING:
    from lidarpan.io.bags.reader import Bag
    from lidarpan.models.spec import ModelSpec

logger = logging.getLogger(__name__)

PREFETCH_COUNT = 2
DEFAULT_RATE_HZ = 10.0
STATIC_POSES = "still"
NO_POSES = "none"
ODOMETRY_POSES = "odometry"


@dataclass(frozen=True)
class Frame:
    scan: Scan
    name: str | None
    """The stem of its result files. None for a frame that is only used as a sweep of later frames."""
    description: str
    """The file, bag message or dataset frame that it was read from, for display."""
    source: ResultSource
    path: Path | None = None
    """The scan file; None for a bag message or a dataset frame."""
    time: float = 0.0
    """In seconds."""
    pose: np.ndarray | None = None
    """The (4, 4) world-from-scan transform, if known."""
    timestamp_ns: int | None = None
    """The exact stamp of a bag message."""
    frame_id: str = "lidar"
    """The name of the scan's coordinate frame in ROS messages."""


FrameGenerator = Generator[Frame | InputError, None, None]


@dataclass(frozen=True)
class ReadOptions:
    """How scan files and bags are read."""

    columns: int | None = None
    """The number of values for each point in a .bin file. None infers it from the content."""
    intensity_max: float | None = None
    """The raw intensity that is normalized to 1. None infers it."""
    topic: str | None = None
    """The point cloud topic of bags that have several."""
    frame_stride: int = 1
    """Only every Nth frame is predicted. The others still serve as sweeps."""
    rate_hz: float | None = None
    """The rate of scan files, for tracking. None is `DEFAULT_RATE_HZ`."""
    poses: str | Path | None = None
    """A KITTI-style poses file, "still", "none" or "odometry". None uses a bag's /tf or odometry."""
    feature_names: tuple[str, ...] = ()
    """The point features that the model reads. They are taken from the predictor, unless a function loads it."""
    use_images: bool | None = None
    """Whether to read images. None reads them for a model with cameras, or if one of the next two fields is given."""
    camera_sources: Sequence[str] = ()
    """One [NAME=]SOURCE for each camera: a bag's image topic, a directory of images named after the scans, or the image
    of a single scan. By default, a bag's camera topics or the image directories beside the scans."""
    calibration: str | Path | None = None
    """A calibration file for the cameras. By default, a bag's CameraInfo and /tf or the file beside the scans."""
    camera_settings: CameraSettings | None = None
    """Those of the model. Like `is_camera_only`, they are taken from the predictor, unless a function loads it."""
    is_camera_only: bool = False
    """Whether the model has no LiDAR branch."""

    def __post_init__(self) -> None:
        if self.rate_hz is not None and not 0 < self.rate_hz < math.inf:
            raise InputError(f"`rate_hz` must be a positive number of scans a second, such as 10, not {self.rate_hz}.")
        if self.frame_stride < 1:
            raise InputError(f"`frame_stride` must be at least 1, not {self.frame_stride}.")
        if isinstance(self.camera_sources, str):
            raise InputError(f"`camera_sources` must be a list, such as [{self.camera_sources!r}].")
        if self.use_images is False and self.requires_images:
            raise InputError(
                "`use_images=False` cannot be combined with `camera_sources`, `calibration` or a camera-only model."
            )

    def apply_model_spec(self, spec: "ModelSpec") -> Self:
        """Return these options with the point features and camera settings of the model `spec`."""
        return replace(
            self,
            feature_names=spec.sensor.point_features,
            camera_settings=spec.cameras,
            is_camera_only=spec.is_camera_only,
        )

    @property
    def requires_images(self) -> bool:
        """Whether a sequence without any image is an error."""
        return bool(self.use_images or self.camera_sources or self.calibration or self.is_camera_only)

    @property
    def reads_images(self) -> bool:
        return self.requires_images or (self.use_images is None and self.camera_settings is not None)

    @property
    def min_image_width(self) -> int | None:
        """The width in pixels down to which decoding may reduce an image."""
        return None if self.camera_settings is None else self.camera_settings.resized_width

    @property
    def calibration_file(self) -> Path | None:
        return Path(self.calibration).expanduser() if self.calibration else None

    @property
    def poses_file(self) -> Path | None:
        return (
            None
            if self.poses in (None, STATIC_POSES, NO_POSES, ODOMETRY_POSES)
            else Path(self.poses or "").expanduser()
        )

    def count_results(self, frame_count: int) -> int:
        """Return how many of `frame_count` frames are predicted."""
        return len(range(0, frame_count, self.frame_stride))

    def is_frame_required(self, index: int, frame_count: int, sweep_count: int) -> bool:
        """Return whether frame `index` of `frame_count` is predicted, or is one of a result's `sweep_count` sweeps."""
        frames_until_next = -index % self.frame_stride
        return frames_until_next == 0 or (frames_until_next < sweep_count and index + frames_until_next < frame_count)


def _attach_cameras(
    frame: Frame, read_cameras: Callable[[], Sequence[CameraImage]], reported_errors: set[str]
) -> Iterator[Frame | InputError]:
    """Yield `frame` with the result of `read_cameras`, or else its error, unless that is in `reported_errors`.

    An invalid calibration is thereby reported once, and not for each frame. A frame that is only a sweep has no images.
    """
    try:
        cameras = () if frame.name is None else read_cameras()
    except InputError as error:
        if str(error) not in reported_errors:
            reported_errors.add(str(error))
            yield error
    else:
        yield replace(frame, scan=frame.scan.attach_cameras(cameras))


def _attach_file_cameras(frames: FrameGenerator, scan_paths: list[Path], options: ReadOptions) -> FrameGenerator:
    from lidarpan.inference.sequence.cameras import ScanCameras

    cameras = ScanCameras(options)
    try:
        cameras.check_images(scan_paths)
    except InputError as error:
        yield error
        return
    reported_errors = set[str]()
    for frame in frames:
        if isinstance(frame, Frame) and frame.path:
            yield from _attach_cameras(frame, partial(cameras.read_cameras, frame.path), reported_errors)
        else:
            yield frame


def read_file_frames(inputs: Sequence[InputFile], options: ReadOptions, sweep_count: int) -> FrameGenerator:
    """Return a lazy generator of frames, or read errors, for `inputs`, read with `options`.

    The poses file is validated immediately. Each predicted frame needs `sweep_count` consecutive frames.
    """
    poses: Sequence[np.ndarray | None] = [np.eye(4) if options.poses == STATIC_POSES else None] * len(inputs)
    frame_numbers: Sequence[int] = range(len(inputs))
    if options.poses_file:
        from lidarpan.inference.stream_poses import load_scan_poses

        matrices, frame_numbers = load_scan_poses(options.poses_file, [input_file.path for input_file in inputs])
        poses = list(matrices)

    def read_frame(index: int) -> Frame | InputError:
        path = inputs[index].path
        name = None if index % options.frame_stride else inputs[index].name
        try:
            scan = read_scan(
                path, columns=options.columns, intensity_max=options.intensity_max, feature_names=options.feature_names
            )
        except InputError as error:
            return error
        time = frame_numbers[index] / (options.rate_hz or DEFAULT_RATE_HZ)
        return Frame(scan, name, str(path), ResultSource(str(path.resolve())), path, time, poses[index])

    frames = (
        read_frame(index) for index in range(len(inputs)) if options.is_frame_required(index, len(inputs), sweep_count)
    )
    if options.reads_images:
        return _attach_file_cameras(frames, [input_file.path for input_file in inputs], options)
    return frames


def read_bag_frames(
    bag: "Bag", parts: list[InputFile], options: ReadOptions, sweep_count: int, is_tracking: bool
) -> FrameGenerator:
    """Yield the frames, or read errors, of `bag`, whose files are `parts`, read with `options`.

    `sweep_count` is the number of consecutive frames needed for each predicted frame. The bag's poses are read only
    if `is_tracking`, or for images.
    """
    name_by_path = {part.path: part.name for part in parts}
    source_by_path = {part.path: ResultSource(str(part.path.resolve()), topic=bag.topic.name) for part in parts}
    pose_lookups: dict[str, Callable[[float], np.ndarray | None]] = {}
    cameras = None
    reported_errors = set[str]()
    if options.reads_images:
        from lidarpan.inference.sequence.cameras import open_bag_cameras

        try:
            cameras = open_bag_cameras(bag, options, compensate_motion=options.poses in (None, ODOMETRY_POSES))
        except InputError as error:
            yield error
            return
    for message in bag.clouds(lambda index: options.is_frame_required(index, len(bag), sweep_count)):
        if isinstance(message, InputError):
            yield message
            continue
        pose = np.eye(4) if options.poses == STATIC_POSES else None
        if is_tracking and options.poses in (None, ODOMETRY_POSES):
            if message.frame not in pose_lookups:
                pose_lookups[message.frame] = _build_pose_lookup(bag, message.frame, options.poses == ODOMETRY_POSES)
            pose = pose_lookups[message.frame](message.time)
        result_name = (
            None
            if message.message_index % options.frame_stride
            else append_timestamp(name_by_path[message.path], message.timestamp_ns)
        )
        frame = Frame(message.scan, result_name, message.source, source_by_path[message.path], None, message.time, pose)
        frame = replace(frame, timestamp_ns=message.timestamp_ns, frame_id=message.frame)
        if cameras is None:
            yield frame
        else:
            yield from _attach_cameras(frame, partial(cameras.read_cameras, message), reported_errors)


def _build_pose_lookup(bag: "Bag", frame_id: str, use_odometry_frame: bool) -> Callable[[float], np.ndarray | None]:
    if (trajectory := bag.read_trajectory(frame_id)) is None:
        logger.info(
            "%s: neither /tf nor odometry moves '%s', so objects are tracked without poses.", bag.path, frame_id
        )
        return lambda time: None
    if trajectory.mount_assumed and not use_odometry_frame:  # for a rotated sensor, wrong poses are worse than none
        logger.warning(
            "%s: no transform joins '%s' to the %s, so objects are tracked without poses. Record /tf_static, "
            "or pass `poses='odometry'` if the sensor has the axes of that frame.",
            *(bag.path, frame_id, trajectory.source),
        )
        return lambda time: None
    logger.info("%s: poses are from %s.", bag.path, trajectory.source)

    def lookup_pose(time: float) -> np.ndarray | None:
        if (pose := trajectory.get_pose(time)) is None:
            log_once(f"{bag.path}: no pose is near the stamps of some clouds, which go without. Check the clocks.")
        return pose

    return lookup_pose


def prefetch_items[Item](items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield `items`, none of which may be None, computing up to `PREFETCH_COUNT` in advance in a background thread."""
    with closing(items), ThreadPoolExecutor(1, "read") as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(PREFETCH_COUNT))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
