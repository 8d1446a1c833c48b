"""Image augmentation and camera dropout. Each change to an image is folded into its intrinsics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from lidarpan.config import Settings
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.geometry.warping import warp_affine
from lidarpan.structures import CameraImage, CameraSettings
from lidarpan.structures.camera import ResizeCrop


class ImageAugmentSettings(Settings):
    """Image augmentation settings, drawn independently for each camera. The defaults are BEVFusion's."""

    resize: tuple[float, float] = (0.79, 1.15)
    """The range of the image's scale, relative to its scale at test time."""
    crop: bool = True
    """Whether the crop's horizontal position is random instead of centered."""
    mirror: bool = True
    """Whether half of the images are flipped horizontally."""
    rotation: float = Field(default=0.094, ge=0, le=math.pi)
    """Maximum absolute rotation about the image's center, in radians."""

    @model_validator(mode="after")
    def _validate_resize(self) -> Self:
        if not 0.1 <= self.resize[0] <= self.resize[1] <= 10:
            raise ValueError(f"'resize' is {list(self.resize)}; expected [low, high] with 0.1 ≤ low ≤ high ≤ 10.")
        return self


class CameraDropoutSettings(Settings):
    """Sensor dropout settings."""

    single: float = Field(default=0, ge=0, le=1)
    """Probability of dropping a camera, drawn independently for each."""
    all: float = Field(default=0, ge=0, le=1)
    """Probability of dropping all cameras of a sample."""


def drop_cameras(
    cameras: Sequence[CameraImage], settings: CameraDropoutSettings, rng: np.random.Generator
) -> tuple[CameraImage, ...]:
    """Return the `cameras` that remain after dropout with `settings` and random values from `rng`."""
    if rng.random() < settings.all:
        return ()
    return tuple(camera for camera in cameras if rng.random() >= settings.single)


def augment_camera(
    camera: CameraImage, settings: ImageAugmentSettings, camera_settings: CameraSettings, rng: np.random.Generator
) -> CameraImage:
    """Return `camera` at `camera_settings.image_size`: resized, cropped, flipped and rotated as `settings` allow.

    Random values come from `rng`.
    """
    height, width = camera_settings.image_size
    resize_crop = ResizeCrop.from_settings(camera.image_size, camera_settings, rng.uniform(*settings.resize))
    if settings.crop:
        left = round(rng.random() * (resize_crop.resized_size[1] - width))
        resize_crop = replace(resize_crop, crop_offset=(resize_crop.crop_offset[0], left))
    camera = resize_crop.apply_to_camera(camera)
    flip_sign = -1 if settings.mirror and rng.random() < 0.5 else 1
    angle = rng.uniform(-settings.rotation, settings.rotation)
    if flip_sign == 1 and not angle:
        return camera
    new_from_old = np.eye(3)
    new_from_old[:2, :2] = build_z_rotation(angle)[:2, :2] * [flip_sign, 1]
    center = np.array([width, height]) / 2
    new_from_old[:2, 2] = center - new_from_old[:2, :2] @ center
    return replace(camera, image=warp_affine(camera.image, new_from_old), intrinsics=new_from_old @ camera.intrinsics)
