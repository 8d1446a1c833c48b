"""The augmentation pipeline and its settings."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from lidarpan.augment.cameras import CameraDropoutSettings, ImageAugmentSettings, augment_camera, drop_cameras
from lidarpan.augment.concatenation import concatenate_points
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.dropout import (
    adjust_intensity,
    ignore_empty_boxes,
    sample_beam_mask,
    sample_point_mask,
    sample_sweep_mask,
)
from lidarpan.augment.gt_sampling import paste_objects
from lidarpan.augment.mixing import apply_laser_mix, apply_polar_mix
from lidarpan.augment.object_noise import perturb_objects
from lidarpan.augment.regions import RegionSettings
from lidarpan.augment.transform import to_laser_frame, transform_sample
from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.geometry.transforms import build_z_rotation, convert_rotation_vector_to_matrix
from lidarpan.structures import CameraImage, CameraSettings, Grid, Sample, Taxonomy
from lidarpan.structures.camera import fit_camera

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1)]
Count = Annotated[int, Field(ge=0, le=1000)]


class PasteSettings(Settings):
    """GT sampling settings."""

    count: Count = 0
    """Target number of objects of each class in a frame, including those already present."""
    counts: dict[str, Count] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Per-class overrides of `count`."""
    fade: UnitInterval = 0.2
    """Final fraction of training in which GT sampling is disabled."""
    min_points: PositiveInt = 5
    fill_quota: bool = True
    """Replace objects that find no free ground with others, which only have to avoid the frame's boxes."""
    database_objects: PositiveInt = 10_000
    """Maximum database size per class."""
    database_frames: PositiveInt | None = None
    """Collect objects from only this many random frames. By default, rare classes are collected from all frames."""


class AugmentSettings(Settings):
    """Augmentation settings.

    None is derived from the grid, so that flips and rotations keep a scene in a forward-facing grid.
    """

    mirror_x: bool | None = None
    mirror_y: bool | None = None
    rotation: NonNegativeFloat | None = None
    """Maximum absolute rotation about z, in radians."""
    tilt: float = Field(default=0, ge=0, le=0.1)
    """Maximum tilt in any direction, in radians. Boxes have no roll or pitch, so it must be small."""
    scale: float = Field(default=0.05, ge=0, lt=1)
    """Maximum relative change in scale."""
    shift: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.2, 0.2, 0.1)
    """Standard deviations of the translation along x, y and z, in meters."""
    object_shift: NonNegativeFloat = 0
    object_rotation: NonNegativeFloat = 0
    """Per-object noise: standard deviation of the xy translation in meters, and maximum rotation in radians."""
    paste: PasteSettings = PasteSettings()
    laser_mix: UnitInterval = 0
    polar_mix: UnitInterval = 0
    """Probabilities of LaserMix and PolarMix, which are mutually exclusive."""
    drop_sweeps: UnitInterval = 0.5
    """Probability of dropping some or all past sweeps."""
    drop_beams: UnitInterval = 0
    """Probability of keeping only a half or a quarter of the beams."""
    drop_points: float = Field(default=0, ge=0, lt=1)
    """Maximum fraction of points to drop."""
    intensity_gain: Factor = 1
    intensity_gamma: Factor = 1
    """Limits of the intensity gain and exponent, each drawn log-uniformly from [1 / limit, limit]."""
    drop_intensity: UnitInterval = 0
    """Probability of setting all intensities to 0."""
    cameras: ImageAugmentSettings | None = ImageAugmentSettings()
    """Image augmentation, for a run with `data.cameras`. None gives the test-time resize and crop."""
    drop_cameras: CameraDropoutSettings = CameraDropoutSettings()
    regions: RegionSettings | None = None
    """For pre-training: cluster each frame into regions, sample keypoints, and augment the frame twice."""
    balance: UnitInterval = 0
    """Fraction of samples drawn uniformly over object classes instead of over frames (class-balanced sampling)."""
    extend_epoch: bool = False
    """With `balance`, count a frame once per object class that it contains towards the epoch length, as CBGS does."""
    sampler_version: Literal[1, 2] = 2
    """Version 1, for older runs, also draws frames that no head has labels for, reads whole frames to balance, and
    trains on only the center of a large cloud."""

    @model_validator(mode="after")
    def _validate_mix_probabilities(self) -> Self:
        if self.laser_mix + self.polar_mix > 1:
            raise ValueError("a sample gets at most one mix, so 'laser_mix' and 'polar_mix' must sum to at most 1.")
        return self

    @model_validator(mode="after")
    def _validate_regions(self) -> Self:
        if self.regions is None:
            return self
        values = {key: getattr(self, key) for key in ("laser_mix", "polar_mix", "object_shift", "object_rotation")}
        values |= {"paste.count": self.paste.count, "paste.counts": any(self.paste.counts.values())}
        if key := next(filter(values.get, values), None):
            raise ValueError(f"'{key}' changes the objects of each view, which 'regions' must match. Set it to 0.")
        return self


class Augmenter:
    """Applies, in order: mixing, per-object noise, GT sampling, dropout, a global transform and intensity jitter.

    Camera dropout and image augmentation, to the size in `camera_settings`, precede them. The first three would make
    the points contradict the images, so they apply only to samples that are left without cameras.
    """

    def __init__(
        self, settings: AugmentSettings, taxonomy: Taxonomy, grid: Grid, camera_settings: CameraSettings | None = None
    ) -> None:
        self._camera_settings = camera_settings
        self.settings = settings
        self.taxonomy = taxonomy
        is_two_sided = [
            min(-grid.low[axis], grid.high[axis]) > (grid.high[axis] - grid.low[axis]) / 4 for axis in (0, 1)
        ]
        self._flip_axes = [
            default if configured is None else configured
            for configured, default in zip((settings.mirror_x, settings.mirror_y), is_two_sided, strict=True)
        ]
        self._max_grid_rotation = math.pi if all(is_two_sided) else math.pi / 4
        object_classes = dict.fromkeys((*taxonomy.things, *taxonomy.box_classes))
        paste = settings.paste
        if unknown_classes := paste.counts.keys() - object_classes:
            raise InputError(
                f"paste.counts: '{min(unknown_classes)}' is not a class of objects. Choose from: "
                f"{', '.join(object_classes)}."
            )
        self.paste_target_counts = np.array(
            [paste.counts.get(name, paste.count) * (name in object_classes) for name in taxonomy.labels], int
        )
        scene_edit_keys = ("laser_mix", "polar_mix", "object_shift", "object_rotation")
        self.scene_edits = ["paste"] * bool(self.paste_target_counts.any())
        """The enabled settings that move or add objects, and that are skipped for a sample with images."""
        self.scene_edits += [key for key in scene_edit_keys if getattr(settings, key)]

    def sample_transform(self, rng: np.random.Generator) -> np.ndarray:
        """Draw from `rng` a (4, 4) transform that combines flip, rotation, scale, translation and tilt."""
        signs = [-1.0 if is_enabled and rng.random() < 0.5 else 1.0 for is_enabled in self._flip_axes]
        yaw = rng.uniform(-1, 1) * (
            self._max_grid_rotation if self.settings.rotation is None else self.settings.rotation
        )
        transform = build_z_rotation(yaw)
        transform[:2, :2] *= signs
        transform[:3, :3] *= 1 + rng.uniform(-self.settings.scale, self.settings.scale)
        transform[:3, 3] = rng.standard_normal(3) * self.settings.shift
        if self.settings.tilt:
            tilt = rng.uniform(0, self.settings.tilt)
            tilt_azimuth = rng.uniform(0, 2 * math.pi)
            tilt_axis = np.array([-math.sin(tilt_azimuth), math.cos(tilt_azimuth), 0])
            transform[:3] = convert_rotation_vector_to_matrix(tilt * tilt_axis) @ transform[:3]
        return transform

    def __call__(
        self,
        sample: Sample,
        rng: np.random.Generator,
        load_partner: Callable[[], Sample] | None = None,
        database: ObjectDatabase | None = None,
        frame_from_laser: np.ndarray | None = None,
    ) -> Sample:
        """Return an augmented copy of `sample`, whose points must all be valid, with random values from `rng`.

        Mixing requires `load_partner`, and GT sampling requires `database`. LaserMix and beam dropout require the (4,
        4) `frame_from_laser`, unless the laser is at the origin.
        """
        settings = self.settings
        if sample.cameras:
            cameras = drop_cameras(sample.cameras, settings.drop_cameras, rng)
            sample = replace(sample, cameras=tuple(self._augment_camera(camera, rng) for camera in cameras))
        if not sample.cameras:
            sample = self._edit_scene(sample, rng, load_partner, database, frame_from_laser)
        # Dropout follows GT sampling to cover pasted objects, and precedes the transform, which moves the laser.
        sample = transform_sample(self._apply_dropout(sample, rng, frame_from_laser), self.sample_transform(rng))
        gain, gamma = (limit ** rng.uniform(-1, 1) for limit in (settings.intensity_gain, settings.intensity_gamma))
        gain *= rng.random() >= settings.drop_intensity
        if gain != 1 or gamma != 1:
            adjust_intensity(sample.points, gain, gamma)
        return sample

    def _augment_camera(self, camera: CameraImage, rng: np.random.Generator) -> CameraImage:
        camera_settings = self._camera_settings or CameraSettings(image_size=camera.image_size)
        if self.settings.cameras is None:
            return fit_camera(camera, camera_settings)
        return augment_camera(camera, self.settings.cameras, camera_settings, rng)

    def _edit_scene(
        self,
        sample: Sample,
        rng: np.random.Generator,
        load_partner: Callable[[], Sample] | None,
        database: ObjectDatabase | None,
        frame_from_laser: np.ndarray | None,
    ) -> Sample:
        """Apply mixing, per-object noise and GT sampling."""
        settings = self.settings
        if (random_value := rng.random()) < settings.laser_mix + settings.polar_mix and load_partner is not None:
            if random_value < settings.laser_mix:
                sample = apply_laser_mix(sample, load_partner(), rng, frame_from_laser)
            else:
                sample = apply_polar_mix(sample, load_partner(), rng)
        if settings.object_shift or settings.object_rotation:
            sample = perturb_objects(sample, self.taxonomy, settings.object_shift, settings.object_rotation, rng)
        if database is not None:
            sample = paste_objects(
                sample,
                self.taxonomy,
                database,
                self.paste_target_counts,
                self._max_grid_rotation,
                rng,
                settings.paste.fill_quota,
            )
        return sample

    def _apply_dropout(self, sample: Sample, rng: np.random.Generator, frame_from_laser: np.ndarray | None) -> Sample:
        settings = self.settings
        keep_mask = np.ones(len(sample.points), bool)
        if rng.random() < settings.drop_sweeps:
            keep_mask &= sample_sweep_mask(sample.points, rng)
        if rng.random() < settings.drop_beams:
            keep_mask &= sample_beam_mask(to_laser_frame(sample.points, frame_from_laser), rng)
        if settings.drop_points:
            keep_mask &= sample_point_mask(len(keep_mask), rng.uniform(0, settings.drop_points), rng)
        return sample if keep_mask.all() else ignore_empty_boxes(concatenate_points((sample, keep_mask)))
