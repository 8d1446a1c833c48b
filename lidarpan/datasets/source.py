"""The settings of one dataset in a run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lidarpan.config import Settings, read_yaml
from lidarpan.datasets.paths import resolve_child_path
from lidarpan.errors import ConfigError
from lidarpan.structures import CameraSettings, Sensor
from lidarpan.structures.point_features import FeatureNames


def _parse_scene_list(value: Any) -> Any:
    scenes: list[str] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str | Path):
            scenes += filter(None, map(str.strip, str(item).split(",")))
        elif type(item) is int:
            scenes.append(str(item))
        else:
            raise ValueError(f"YAML read a scene as {item!r}. Put its name in quotes.")
    return scenes


def _convert_list_to_id_map(value: Any) -> Any:
    return dict(enumerate(value)) if isinstance(value, list | tuple) else value


Scenes = Annotated[tuple[str | int, ...], BeforeValidator(_parse_scene_list)]
"""Scene names, or paths of files that list them."""


DataVersion = Literal[1, 2]


class FolderSettings(Settings):
    """What the files of the `folder` and KITTI layouts do not record. It may also be stored in `dataset.yaml`."""

    labels: (
        Annotated[dict[Annotated[int, Field(ge=-1, lt=2**16)], str | None], BeforeValidator(_convert_list_to_id_map)]
        | None
    ) = None
    """The name of each id in the point labels, or null to ignore it. A list is indexed from 0."""
    things: tuple[str, ...] | None = None
    """Classes with instances, in addition to those that have boxes."""
    sensor: Sensor | None = None
    columns: PositiveInt | None = None
    """The number of values per point in a `.bin` scan, or in a `.npy` scan with more than 5."""
    intensity_max: PositiveFloat | None = None
    yaw_unit: Literal["radians", "degrees"] | None = None
    """The unit of yaw in the box files of the `folder` layout. None is radians, checked for plausibility."""
    model_labelled: bool | None = None
    """True if inference wrote the dataset. Its uncorrected frames are then reported."""
    reliable_headings: bool | None = None
    """False if a box's yaw may be off by π: its axis is trained, and its direction is neither trained nor scored.

    Unlike the other keys, this applies to a source of any type. None means True.
    """


class Source(FolderSettings):
    """One entry of `data.sources`. A plain string is its `path`."""

    path: str | None = None
    type: str | None = None
    """A layout, "simulated", or the import path of a `Dataset`. By default the layout is recognised from `path`."""
    weight: PositiveFloat | None = None
    """This source's sampling weight in training, relative to the other sources' weights."""
    train_only: bool = False
    rename: dict[str, str | None] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Maps this source's class names to the run's; null ignores a class."""
    train_scenes: Scenes | None = None
    val_scenes: Scenes | None = None
    sweeps: PositiveInt | None = None
    """The number of scans merged into one input, including the keyframe. None is the layout's default."""
    point_features: FeatureNames | None = None
    """The features to read after x, y, z, intensity and time lag. `data.point_features` overrides it."""
    sweep_carrier: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """Half extents in meters of the ego region dropped from nuScenes' past sweeps. Overrides the sensor's `carrier`."""
    version: DataVersion = Field(default=2, exclude=True)
    """Set from `data.version` when the source is opened."""
    cameras: CameraSettings | None = Field(default=None, exclude=True)
    """Set from `data.cameras` when the source is opened. None means that no image is read."""
    requires_labels: bool = Field(default=True, exclude=True)
    """Set when the source is opened. If False, a label type that some frames of a `folder` lack is not read."""
    _inherited_renames: frozenset[str] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        if isinstance(values, str | Path):
            return {"type": "simulated"} if values == "simulated" else {"path": str(values)}
        if isinstance(values, dict) and isinstance(values.get("path"), Path):
            return values | {"path": str(values["path"])}
        return values

    @model_validator(mode="after")
    def _check_path_and_type(self) -> Self:
        if not (self.path or self.type):
            raise ValueError("a source needs a 'path', or 'type: simulated'.")
        if self.type == "simulated" and self.path:
            raise ValueError("the simulated streets have no 'path'. Remove it, or remove 'type'.")
        return self

    def inherit_renames(self, renames: Mapping[str, str | None]) -> Self:
        """Return a copy that uses a model's `renames` as defaults for `rename`.

        Inherited names are not validated, as they were written for other data and may not be classes of this source.
        """
        source = self.model_copy(update={"rename": {**renames, **self.rename}})
        source._inherited_renames = frozenset(renames) - set(self.explicit_renames)
        return source

    def clear_scene_selection(self) -> Self:
        """Return a copy that selects no scenes, for a test split whose names are independent of the others'."""
        return self.model_copy(update={"train_scenes": None, "val_scenes": None})

    @property
    def explicit_renames(self) -> list[str]:
        return [name for name in self.rename if name not in self._inherited_renames]

    def __str__(self) -> str:
        return str(self.path or self.type)


def load_folder_settings(root: Path, source: Source, supported_keys: Collection[str] | None = None) -> FolderSettings:
    """Return the settings in `dataset.yaml` in `root`, overridden by those of `source`.

    `supported_keys` are those that a public layout accepts in the file. There, a file without any key of
    `FolderSettings` is ignored, as another tool may have written it.
    """
    path = resolve_child_path(root, "dataset.yaml")
    values = read_yaml(path) if path.is_file() else {}
    if supported_keys is not None:
        known_keys = values.keys() & FolderSettings.model_fields.keys()
        if unsupported_keys := known_keys.difference(supported_keys):
            raise ConfigError("this layout does not read the key from this file.", path=path, key=min(unsupported_keys))
        values = values if known_keys else {}
    values |= source.model_dump(include=set(FolderSettings.model_fields), exclude_none=True)
    return FolderSettings.parse(values, path)
