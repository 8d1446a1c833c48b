"""Decodes camera images at reduced size and removes their lens distortion."""

import io
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from lidarpan.errors import FileError
from lidarpan.geometry.cameras import Distortion, compute_undistortion_map
from lidarpan.geometry.warping import remap_bilinear
from lidarpan.structures.camera import CameraImage

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
MAX_PIXEL_COUNT = 80_000_000
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class CameraCalibration:
    """The calibration of a camera's images as they are stored: at full size, and with their distortion."""

    name: str
    intrinsics: np.ndarray
    """(3, 3), in pixels."""
    camera_from_lidar: np.ndarray
    """(4, 4), to optical axes, in meters."""
    image_size: tuple[int, int] | None = None
    """The height and width of the calibrated images. If None, only the principal point is checked against an image."""
    distortion: Distortion | None = None
    source: object = "its calibration"
    """The file or topic that the calibration was read from, for error messages."""

    def validate_image_size(self, image_size: tuple[int, int], image_source: object) -> None:
        """Raise a `FileError` that names `image_source` if `image_size` (height, width) contradicts the calibration."""
        height, width = image_size
        center_u, center_v = self.intrinsics[:2, 2]
        if self.image_size is None:
            if abs(center_u / width - 0.5) < 0.1 and abs(center_v / height - 0.5) < 0.3:
                return
            expected = f"has its principal point at ({center_u:.0f}, {center_v:.0f}), far from the image's center"
        elif tuple(self.image_size) == image_size:
            return
        else:
            expected = f"is for {self.image_size[1]}×{self.image_size[0]} pixels"
        raise FileError(
            f"the image has {width}×{height} pixels, but camera '{self.name}' in {self.source} {expected}. "
            "Use the original images, or a calibration that states this size.",
            source=image_source,
        )


def read_camera(
    path: str | Path | bytes, calibration: CameraCalibration, min_width: int | None = None, *, source: object = None
) -> CameraImage:
    """Read the image file at `path`, or decode `path` if it is the file's bytes, and undistort it with `calibration`.

    With `min_width`, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as long as that many columns remain; the
    intrinsics are scaled to match. `source` names the bytes in error messages.
    """
    from PIL import Image

    source = source or (f"camera '{calibration.name}'" if isinstance(path, bytes) else Path(path))
    try:
        with Image.open(io.BytesIO(path) if isinstance(path, bytes) else path, formats=_IMAGE_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXEL_COUNT:
                raise FileError(f"the image has {width}×{height} pixels; the limit is 80 million.", source=source)
            calibration.validate_image_size((height, width), source)
            draft = image.draft("RGB", (min_width, 1)) if min_width and min_width < width else None
            scale = draft[1][2] / width if draft else 1.0
            if image.mode.startswith("I;16"):
                pixels = np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            else:
                pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except FileError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not a supported image format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FileError(
            f"cannot read the image ({getattr(error, 'strerror', None) or reason}). Replace or remove it.",
            source=source,
        ) from error
    return _build_undistorted_camera(pixels, calibration, scale)


def build_camera(image: np.ndarray, calibration: CameraCalibration, *, source: object = None) -> CameraImage:
    """Undistort `image`, decoded (height, width, 3) uint8 RGB, with `calibration`. Errors name it by `source`."""
    camera = CameraImage(calibration.name, image, calibration.intrinsics, calibration.camera_from_lidar)
    calibration.validate_image_size(camera.image_size, source)
    return _build_undistorted_camera(camera.image, calibration, 1.0)


def _build_undistorted_camera(image: np.ndarray, calibration: CameraCalibration, scale: float) -> CameraImage:
    """Return the camera for `image`, whose size is `scale` times that of `calibration`."""
    intrinsics = np.diag([scale, scale, 1]) @ calibration.intrinsics
    if calibration.distortion is not None and not calibration.distortion.is_identity:
        source_pixels = _get_undistortion_map(intrinsics.tobytes(), calibration.distortion, image.shape[:2])
        image = remap_bilinear(np.ascontiguousarray(image), source_pixels)
    return CameraImage(calibration.name, image, intrinsics, calibration.camera_from_lidar)


@lru_cache(maxsize=16)
def _get_undistortion_map(intrinsics: bytes, distortion: Distortion, image_size: tuple[int, int]) -> np.ndarray:
    return compute_undistortion_map(np.frombuffer(intrinsics).reshape(3, 3), distortion, image_size).astype(np.float32)
