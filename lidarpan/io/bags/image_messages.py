"""Converts ROS's Image to RGB, and CameraInfo to a calibration."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.cameras import Distortion, decompose_projection
from lidarpan.geometry.transforms import to_homogeneous
from lidarpan.io.images import MAX_PIXEL_COUNT, CameraCalibration

IMAGE_TYPE = "sensor_msgs/Image"
COMPRESSED_IMAGE_TYPE = "sensor_msgs/CompressedImage"
CAMERA_INFO_TYPE = "sensor_msgs/CameraInfo"

_ENCODING_ALIASES = {
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
}
"""OpenCV's generic types have its channel order. 16UC1 and 32FC1 are absent, because they hold depth."""
_ENCODING_PATTERN = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)|(uyvy|yuyv)")
_RGB_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.392, -0.813], [1.164, 2.017, 0]], np.float32)
"""ITU-R BT.601 with limited range, as in cv_bridge."""


def _demosaic_bayer(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """Return RGB for the (H, W) `mosaic`, with one color for each 2 × 2 cell, whose filters `pattern` lists by row."""
    height, width = mosaic.shape
    padded = np.pad(mosaic, [(0, height % 2), (0, width % 2)], "reflect")
    planes = [padded[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    green = (planes[pattern.index("g")].astype(np.uint16) + planes[pattern.rindex("g")]) // 2
    cells = np.dstack([planes[pattern.index("r")], green.astype(np.uint8), planes[pattern.index("b")]])
    return cells.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]


def _convert_yuv422(pixels: np.ndarray, luma_index: int) -> np.ndarray:
    """Return RGB for (H, W, 2) `pixels`, in which the channel other than `luma_index` alternates between U and V."""
    chroma = pixels[..., 1 - luma_index].reshape(len(pixels), -1, 2).repeat(2, axis=1)
    yuv = np.dstack([pixels[..., luma_index], chroma]) - np.array([16, 128, 128], np.float32)
    return (yuv @ _RGB_FROM_YUV.T).round().clip(0, 255).astype(np.uint8)


def convert_image_to_rgb(image: Any, source: object) -> np.ndarray:
    """Return the Image message `image` as (height, width, 3) uint8 RGB. Errors name `source`."""
    encoding = image.encoding.lower()
    if (match := _ENCODING_PATTERN.fullmatch(_ENCODING_ALIASES.get(encoding, encoding))) is None:
        raise InputError(
            f"the encoding '{image.encoding[:40]}' is not supported. Record rgb, bgr, rgba, bgra, mono or bayer with 8 "
            "or 16 bits, or yuv422, or select another topic with `camera_sources`.",
            source=source,
        )
    layout, bit_count, yuv_layout = match.groups()
    channel_count = 2 if yuv_layout else len(layout) if layout[:3] in ("rgb", "bgr") else 1
    value_size = 2 if bit_count == "16" else 1
    height = image.height
    width = image.width
    pixel_size = channel_count * value_size
    step = image.step or width * pixel_size  # some drivers leave it at 0
    if not 0 < height * width <= MAX_PIXEL_COUNT or (yuv_layout and width % 2):
        raise InputError(f"{width}×{height} pixels are not a valid size for '{encoding}'.", source=source)
    if step < width * pixel_size or (height - 1) * step + width * pixel_size > len(image.data):
        raise InputError(
            f"{len(image.data):,} bytes with a step of {step} cannot hold {width}×{height} pixels of '{encoding}'. "
            "Check the node that published it.",
            source=source,
        )
    high_byte_offset = int(value_size == 2 and not image.is_bigendian)
    strides = step, pixel_size, value_size
    pixels = np.ndarray((height, width, channel_count), np.uint8, image.data, high_byte_offset, strides)
    if yuv_layout:
        return _convert_yuv422(pixels, yuv_layout.index("y"))
    if layout.startswith("bayer"):
        return _demosaic_bayer(pixels[..., 0], layout[-4:])
    return pixels.take([0, 0, 0] if layout == "mono" else [*map(layout.index, "rgb")], axis=2)


@dataclass(frozen=True)
class CameraInfo:
    """A CameraInfo message without its stamp, so that equal calibrations compare equal. Matrices are row-major."""

    frame: str
    full_size: tuple[int, int]
    """Height and width at calibration, before the region of interest and binning."""
    distortion_model: str
    coefficients: tuple[float, ...]
    intrinsics: tuple[float, ...]
    rectification: tuple[float, ...]
    projection: tuple[float, ...]
    binning: tuple[int, int]
    """Along x and y."""
    region: tuple[int, int, int, int]
    """The x offset, y offset, height and width of the region of interest. A size of 0 is the full size."""

    @classmethod
    def from_message(cls, message: Any) -> Self:
        """Convert the decoded `message`, whose matrices have upper-case names in ROS 1."""
        d, k, r, p = (tuple(getattr(message, name).tolist()) for name in ("dkrp" if hasattr(message, "k") else "DKRP"))
        roi = message.roi
        return cls(
            message.header.frame_id,
            (message.height, message.width),
            message.distortion_model,
            d,
            k,
            r,
            p,
            (max(message.binning_x, 1), max(message.binning_y, 1)),
            (roi.x_offset, roi.y_offset, roi.height, roi.width),
        )

    def _build_distortion(self) -> Distortion | None:
        model = "equidistant" if self.distortion_model == "fisheye" else self.distortion_model or "plumb_bob"
        if model != "equidistant" and not any(self.coefficients):
            return None
        used_count = {"equidistant": 4, "plumb_bob": 5}.get(model, 8)  # drivers pad with zeros
        return Distortion(
            model, self.coefficients if any(self.coefficients[used_count:]) else self.coefficients[:used_count]
        )

    def to_calibration(self, name: str, is_rectified: bool, source: object) -> CameraCalibration:
        """Return the calibration of camera `name`'s images, relative to `frame`. Errors name `source`.

        If `is_rectified`, R and P apply, and otherwise K and D.
        """
        matrix = np.reshape(self.projection, (3, 4)) if is_rectified else np.reshape(self.intrinsics, (3, 3))
        if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all() and not np.tril(matrix, -1).any()):
            raise InputError(
                f"{'P' if is_rectified else 'K'} is {matrix.ravel().tolist()}, so the camera is not calibrated. "
                "Calibrate it, or give a `calibration` file.",
                source=source,
            )
        distortion = None
        if is_rectified:
            intrinsics, camera_from_frame = decompose_projection(matrix)
            if any(self.rectification):
                camera_from_frame = camera_from_frame @ to_homogeneous(np.reshape(self.rectification, (3, 3)))
        else:
            intrinsics = matrix / matrix[2, 2]
            camera_from_frame = np.eye(4)
            try:
                distortion = self._build_distortion()
            except InputError as error:
                raise InputError(str(error), source=source) from error
        x_offset, y_offset, height, width = self.region
        x_binning, y_binning = self.binning
        intrinsics[:2, 2] -= x_offset, y_offset
        intrinsics[:2] /= [[x_binning], [y_binning]]
        image_size = (height or self.full_size[0]) // y_binning, (width or self.full_size[1]) // x_binning
        stated_size = image_size if all(image_size) else None
        return CameraCalibration(name, intrinsics, camera_from_frame, stated_size, distortion, source)
