"""The `Dataset` of simulated streets, and its settings."""

from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from lidarpan.config import Settings
from lidarpan.datasets.base import Dataset, DatasetInfo, FrameMetadata
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.simulated.camera_rig import CAMERA_OFFSET_Z, CameraRig
from lidarpan.datasets.simulated.generation import generate_scene
from lidarpan.datasets.simulated.ground import VEHICLE
from lidarpan.datasets.simulated.lidar import SENSOR_HEIGHT, Lidar, sample_lidar
from lidarpan.datasets.simulated.shading import Appearance, sample_appearance
from lidarpan.datasets.simulated.world import MAP_RANGE, World
from lidarpan.structures import CameraSettings, Grid, Sample, Sensor, Taxonomy

_MAX_SCENE_DURATION = 10.0
_THINGS = ("vehicle", "pedestrian", "two_wheeler")
_TAXI = len(_THINGS)


class SimulatorSettings(Settings):
    seed: NonNegativeInt = 0
    train_frames: PositiveInt = 4000
    val_frames: PositiveInt = 64
    """Also the size of any other split."""
    beams: int | tuple[int, ...] = 64
    """The beam count, or a list from which each scene samples one."""
    columns: int | None = Field(default=None, ge=16, le=8192)
    """Rays per beam per revolution. None selects the typical value for the beam count: 2048 for 64 beams."""
    randomise_sensor: bool = False
    """Vary the field of view, height, noise, dropout and intensity response from scene to scene."""
    large_vehicles: bool = False
    """Add pickups, semi-trucks and buses of up to 18 m, and about double the fraction of heavy vehicles."""
    taxis: bool = False
    """Paint a random half of the vehicles yellow, and label them `taxi`. Only a camera can tell them from the rest."""
    camera_count: int = Field(default=6, ge=1, le=16)
    """The cameras that are rendered if `data.cameras` is set. They are evenly spaced, and 4 or more cover 360°."""
    scene_frames: int = Field(default=2, ge=1, le=1000)
    interval: PositiveFloat = 0.5
    """Seconds between the frames of a scene."""

    @field_validator("beams", mode="before")
    @classmethod
    def _check_beams(cls, beams: object) -> object:
        counts = beams if isinstance(beams, list | tuple) else [beams]
        if not counts or not all(isinstance(count, int) and 16 <= count <= 128 for count in counts):
            raise ValueError(f"give a whole number from 16 to 128, or a list of them, not {beams!r}.")
        return beams

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if (self.scene_frames - 1) * self.interval > _MAX_SCENE_DURATION:
            raise ValueError(f"a scene lasts at most {_MAX_SCENE_DURATION:g} s. Lower 'scene_frames' or 'interval'.")
        return self


class _BuiltScene(NamedTuple):
    world: World
    lidar: Lidar
    times: list[float]
    appearance: Appearance
    is_taxi: np.ndarray
    """(bodies,) bool."""


@lru_cache(maxsize=1)
def _build_scene(settings: SimulatorSettings, split: str, scene_index: int) -> _BuiltScene:
    """Build a scene. Its world, sensor and appearance have separate generators, so none depends on the others."""
    name = f"{settings.seed}/{split}/{scene_index}"
    duration = (settings.scene_frames - 1) * settings.interval
    times = np.arange(settings.scene_frames) * settings.interval - duration / 2
    rng = Random(f"{name}/sensor")
    beams = settings.beams if isinstance(settings.beams, int) else rng.choice(settings.beams)
    lidar = sample_lidar(rng, beams, settings.columns, settings.randomise_sensor)
    world = World(generate_scene(Random(name), duration, settings.large_vehicles), times)
    color_rng = np.random.default_rng(Random(f"{name}/appearance").getrandbits(64))
    is_taxi = (color_rng.random(len(world.body_labels)) < 0.5) & (world.body_labels == VEHICLE) & settings.taxis
    return _BuiltScene(world, lidar, times.tolist(), sample_appearance(color_rng, world.body_labels, is_taxi), is_taxi)


def _label_taxis(sample: Sample, is_taxi: np.ndarray) -> Sample:
    """Return `sample` with the class `taxi` inserted after the things, for the bodies in the mask `is_taxi`."""
    assert sample.semantic is not None and sample.boxes is not None
    box_mask = is_taxi[sample.boxes.track]
    semantic = sample.semantic + (sample.semantic >= _TAXI)
    semantic[np.append(False, box_mask)[sample.instance]] = _TAXI
    boxes = replace(sample.boxes, label=np.where(box_mask, _TAXI, sample.boxes.label))
    return replace(sample, semantic=semantic, boxes=boxes)


class SimulatedStreets(Dataset):
    """Simulated frames with every label type. Each is determined by `settings`, `split` and its index.

    With `cameras`, each frame also has images of its `image_size`.
    """

    def __init__(
        self,
        split: str,
        settings: SimulatorSettings = SimulatorSettings(),  # noqa: B008 (frozen)
        cameras: CameraSettings | None = None,
    ) -> None:
        self.split = split
        self.settings = settings
        self._rig = None if cameras is None else CameraRig(settings.camera_count, cameras.image_size, cameras.names)
        self.info = DatasetInfo(
            "simulated",
            Taxonomy(
                things=(*_THINGS, "taxi") if settings.taxis else _THINGS,
                stuff=("road", "sidewalk", "terrain", "vegetation", "building", "fence", "pole"),
                map_layers=("drivable_area", "divider", "ped_crossing", "walkway"),
            ),
            Grid(low=(-MAP_RANGE, -MAP_RANGE, -3), high=(MAP_RANGE, MAP_RANGE, 3.4), voxel=(0.1, 0.1, 0.2)),
            Sensor(forward="x", height=SENSOR_HEIGHT),
            frozenset({"boxes", "velocity", "semantic", "instance", "map"}),
            cameras=cameras,
        )

    def __len__(self) -> int:
        return self.settings.train_frames if self.split == "train" else self.settings.val_frames

    def __getitem__(self, index: int) -> Sample:
        return self._render_sample(index, self._rig)

    def read_lidar_sample(self, index: int) -> Sample:
        return self._render_sample(index, None)

    def list_camera_names(self) -> tuple[str, ...]:
        return () if self._rig is None else self._rig.names

    def _render_sample(self, index: int, rig: CameraRig | None) -> Sample:
        scene_index, frame_index = divmod(range(len(self))[index], self.settings.scene_frames)
        scene = _build_scene(self.settings, self.split, scene_index)
        name = f"{self.split}_{scene_index:05d}_{frame_index:03d}"
        time = scene.times[frame_index]
        key = Random(f"{self.settings.seed}/{name}").getrandbits(60)
        sample = scene.world.render_scan(name, time, scene.lidar, key)
        if self.settings.taxis:
            sample = _label_taxis(sample, scene.is_taxi)
        if rig is None:
            return sample
        height = scene.lidar.height + CAMERA_OFFSET_Z
        panorama = scene.world.render_panorama(time, height, rig.column_count, rig.slopes, scene.appearance, key)
        return replace(sample, cameras=rig.extract_images(panorama))

    def world_from_sensor(self, index: int) -> np.ndarray:
        """Return the (4, 4) sensor pose of frame `index` in the world frame of its scene."""
        scene_index, frame_index = divmod(range(len(self))[index], self.settings.scene_frames)
        scene = _build_scene(self.settings, self.split, scene_index)
        return scene.world.compute_sensor_pose(scene.times[frame_index], scene.lidar)

    def get_frame_metadata(self, index: int) -> FrameMetadata:
        scene_index, frame_index = divmod(range(len(self))[index], self.settings.scene_frames)
        return FrameMetadata(str(scene_index), frame_index * self.settings.interval, self.world_from_sensor(index))

    @cached_property
    def cache_key(self) -> str:
        sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        return compute_digest(self.split, self.settings, *sources)
