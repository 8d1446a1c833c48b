"""A calibrated camera image, and its resizing and cropping to the input size of a network."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lidarpan.config import Settings
from lidarpan.errors import InputError

ImageLength = Annotated[int, Field(gt=0, le=8192)]


def validate_homogeneous_matrix(matrix: Any, size: int, description: str) -> np.ndarray:
    """Return `matrix` as a float64 array, if it is a finite, invertible (`size`, `size`) affine matrix.

    Otherwise raises an `InputError` that names it by `description`.
    """
    try:
        array = np.asarray(matrix, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{description} is not numeric; expected a ({size}, {size}) matrix.") from error
    if array.shape != (size, size):
        raise InputError(f"{description} has shape {array.shape}; expected ({size}, {size}).")
    last_row = np.eye(size)[-1]
    if not np.isfinite(array).all() or abs(array[-1] - last_row).max() > 1e-6:
        raise InputError(
            f"{description} is {array.tolist()}; expected finite values with the last row {last_row.tolist()}."
        )
    if abs(np.linalg.det(array)) < 1e-9:
        raise InputError(f"{description} is {array.tolist()}, which is singular; expected an invertible matrix.")
    return array


@dataclass(frozen=True)
class CameraImage:
    """An undistorted pinhole image. Pixel (i, j) covers [j, j + 1) × [i, i + 1) in the coordinates (u, v)."""

    name: str
    """Unique among the cameras of a frame."""
    image: np.ndarray
    """(height, width, 3) uint8 RGB."""
    intrinsics: np.ndarray
    """(3, 3) float64: maps the camera's (x, y, z) to (u·z, v·z, z). After augmentation, a general affine matrix."""
    camera_from_lidar: np.ndarray
    """(4, 4) float64: maps the frame of the points to optical axes (x right, y down, z forward), in meters. It is not
    rigid after augmentation, so its inverse is not its transpose."""

    def __post_init__(self) -> None:
        image = np.asarray(self.image)
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
            raise InputError(
                f"{self.name}: CameraImage.image is {image.shape} {image.dtype}; expected (height, width, 3) uint8 RGB."
            )
        object.__setattr__(self, "image", image)
        for field_name, size in (("intrinsics", 3), ("camera_from_lidar", 4)):
            description = f"{self.name}: CameraImage.{field_name}"
            object.__setattr__(
                self, field_name, validate_homogeneous_matrix(getattr(self, field_name), size, description)
            )

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width in pixels."""
        return self.image.shape[0], self.image.shape[1]

    @property
    def lidar_from_pixel(self) -> np.ndarray:
        """(4, 4) float64: maps (u·depth, v·depth, depth, 1) to the frame of the points."""
        pixel_from_lidar = np.eye(4)
        pixel_from_lidar[:3] = self.intrinsics @ self.camera_from_lidar[:3]
        return np.linalg.inv(pixel_from_lidar)

    def apply_transform(self, new_from_old: np.ndarray) -> Self:
        """Return the camera for points that were transformed by the (4, 4) `new_from_old`. The image is shared."""
        return replace(self, camera_from_lidar=self.camera_from_lidar @ np.linalg.inv(new_from_old))


class CameraSettings(Settings):
    """Which cameras a network uses, and how their images are resized and cropped to its input."""

    image_size: tuple[ImageLength, ImageLength] = (256, 704)
    """The height and width of the network's input, in pixels."""
    resize_width: ImageLength | None = None
    """The width to which an image is resized, at its own aspect ratio, before `image_size` is cropped from it. None is
    the width of `image_size`, which keeps the whole horizontal field of view."""
    crop: Literal["center", "bottom"] = "center"
    """The rows that are kept. Columns are centered, and an image with too few rows is padded with black."""
    names: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The cameras to use. None selects all."""

    @model_validator(mode="after")
    def _validate_resize_width(self) -> Self:
        if self.resized_width < self.image_size[1]:
            raise ValueError(
                f"'resize_width' is {self.resize_width}; expected at least {self.image_size[1]}, the width of "
                "'image_size'."
            )
        return self

    @property
    def resized_width(self) -> int:
        """`resize_width`, or its default."""
        return self.resize_width or self.image_size[1]

    def is_selected(self, name: str) -> bool:
        """Return whether the camera `name` is used."""
        return self.names is None or name in self.names

    def select_cameras(self, cameras: Iterable[CameraImage]) -> tuple[CameraImage, ...]:
        """Return those of `cameras` that are used."""
        return tuple(camera for camera in cameras if self.is_selected(camera.name))


@dataclass(frozen=True)
class ResizeCrop:
    """A resize followed by a crop. Sizes are (height, width) in pixels."""

    resized_size: tuple[int, int]
    crop_offset: tuple[int, int]
    """The top row and left column of the crop in the resized image. Pixels outside that image are black."""
    crop_size: tuple[int, int]

    @classmethod
    def from_settings(cls, source_size: tuple[int, int], settings: CameraSettings, zoom: float = 1.0) -> Self:
        """Return the rule of `settings` for an image of `source_size`, with the resized size multiplied by `zoom`."""
        height, width = settings.image_size
        unzoomed_width = width if source_size == settings.image_size else settings.resized_width
        resized_width = max(1, round(unzoomed_width * zoom))
        resized_height = max(1, round(source_size[0] * resized_width / source_size[1]))
        top = resized_height - height if settings.crop == "bottom" else (resized_height - height) // 2
        return cls((resized_height, resized_width), (top, (resized_width - width) // 2), settings.image_size)

    def compute_matrix(self, source_size: tuple[int, int]) -> np.ndarray:
        """Return the (3, 3) matrix that maps (u, v, 1) in an image of `source_size` to the crop."""
        crop_from_source = np.diag([*np.divide(self.resized_size, source_size)[::-1], 1])
        crop_from_source[:2, 2] = np.negative(self.crop_offset[::-1])
        return crop_from_source

    def apply_to_camera(self, camera: CameraImage) -> CameraImage:
        """Return `camera` with its image resized (bicubic, antialiased) and cropped, and its intrinsics updated."""
        from PIL import Image

        offset = np.array(self.crop_offset[::-1])
        resized_size = np.array(self.resized_size[::-1])
        start = offset.clip(0, resized_size)
        end = (offset + self.crop_size[::-1]).clip(0, resized_size)
        # Only the part of the source that is inside the crop is resampled.
        source_box = np.stack([start, end]) * camera.image_size[::-1] / resized_size
        resized = Image.fromarray(camera.image).resize(
            tuple((end - start).tolist()), Image.Resampling.BICUBIC, tuple(source_box.ravel().tolist())
        )
        image = np.zeros((*self.crop_size, 3), np.uint8)
        left, top = start - offset
        image[top : top + resized.height, left : left + resized.width] = np.asarray(resized)
        return replace(camera, image=image, intrinsics=self.compute_matrix(camera.image_size) @ camera.intrinsics)


def fit_camera(camera: CameraImage, settings: CameraSettings) -> CameraImage:
    """Return `camera` resized and cropped to `settings.image_size`, or unchanged if its image has that size."""
    if camera.image_size == settings.image_size:
        return camera
    return ResizeCrop.from_settings(camera.image_size, settings).apply_to_camera(camera)
