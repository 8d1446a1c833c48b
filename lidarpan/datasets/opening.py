"""The `data:` section of a config, and `open_dataset`, which builds the dataset that it describes."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from lidarpan.config import Settings, import_subclass
from lidarpan.datasets.base import Dataset, Reader, Split
from lidarpan.datasets.class_mapping import merge_taxonomies
from lidarpan.datasets.concat import AlignedDataset, ConcatDataset
from lidarpan.datasets.layouts import LAYOUTS, detect_layout
from lidarpan.datasets.remapped import OpenedSource, RemappedDataset
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.source import DataVersion, FolderSettings, Scenes, Source
from lidarpan.datasets.splits import EmptySplitError, format_names
from lidarpan.errors import InputError
from lidarpan.structures import CameraSettings, Grid, Taxonomy
from lidarpan.structures.point_features import FeatureNames
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan.utils.logging import log_once


def _coerce_to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


class GridSettings(Settings):
    """Overrides for the dataset's default grid. Unset fields keep their defaults."""

    low: tuple[float, float, float] | None = None
    high: tuple[float, float, float] | None = None
    voxel: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


class DataSettings(Settings):
    sources: Annotated[tuple[Source, ...], BeforeValidator(_coerce_to_list)] = ()
    """An empty list selects the simulated streets. The first source defines the sensor frame and the default grid."""
    train_scenes: Scenes | None = None
    val_scenes: Scenes | None = None
    sweeps: PositiveInt | None = None
    """The number of scans merged into one input, for sources that do not set their own `sweeps`."""
    point_features: FeatureNames | None = None
    """Further point columns by name, such as Waymo's elongation. By default, only those that a `Dataset` declares."""
    cameras: CameraSettings | None = None
    """The cameras to read, and the size of a network's input images. None reads no image."""
    classes: Taxonomy | None = None
    """Replaces the sources' own classes and map layers. Labels are mapped onto it by name."""
    grid: GridSettings = Field(default_factory=GridSettings)
    simulator: SimulatorSettings = Field(default_factory=SimulatorSettings)
    version: DataVersion = 2
    """Version 1, for older runs, may split a drive between train and val, does not recenter scans, and trains the
    classes that a source does not annotate as background."""


def _resolve_sources(settings: DataSettings) -> list[Source]:
    """Return the sources of `settings`, with the section-level scenes and sweeps applied to each."""
    sources = settings.sources or (Source(type="simulated"),)
    if any(source.cameras for source in sources):
        raise InputError("'cameras' applies to all sources. Move it to data.cameras.", key="data.sources")
    scenes = settings.model_dump(include={"train_scenes", "val_scenes"}, exclude_none=True)
    if scenes and (disk_source_count := sum(source.type != "simulated" for source in sources)) != 1:
        raise InputError(
            f"data.{min(scenes)} splits one dataset on disk, but the run has {disk_source_count}. "
            "Give one dataset, or move the key into that dataset's entry of data.sources."
        )
    scene_overrides = [{} if source.type == "simulated" else scenes for source in sources]
    features = {} if settings.point_features is None else {"point_features": settings.point_features}
    shared_values = {"version": settings.version, "cameras": settings.cameras, **features}
    return [
        source.model_copy(update={"sweeps": source.sweeps or settings.sweeps, **shared_values, **overrides})
        for source, overrides in zip(sources, scene_overrides, strict=True)
    ]


def _reject_keys(source: Source, keys: list[str], layout: str) -> None:
    for key in keys:
        if getattr(source, key) is not None:
            raise InputError(f"'{key}' does not apply to a source of type {layout}. Remove it.", source=source)


def _open_source(source: Source, split: Split, settings: DataSettings) -> OpenedSource:
    frames: Reader | Dataset
    folder_keys = [key for key in FolderSettings.model_fields if key != "reliable_headings"]
    if source.type == "simulated":
        _reject_keys(source, [*folder_keys, "train_scenes", "val_scenes"], source.type)
        frames = SimulatedStreets(split, settings.simulator, source.cameras)
    elif source.type is None or source.type in LAYOUTS:
        reader_class, root = detect_layout(source)
        _reject_keys(
            source, [key for key in folder_keys if key not in reader_class.supported_keys], reader_class.layout
        )
        frames = reader_class(root, source, split)
    elif "." in source.type or ":" in source.type:
        frames = import_subclass(source.type, Dataset)(source, split)  # type: ignore[call-arg]
    else:
        raise InputError(
            f"data.sources: unknown type '{source.type}'. Use one of {', '.join(LAYOUTS)}, simulated, "
            "or the import path of a Dataset, such as my_package.data:MyDataset."
        )
    if not len(frames):
        raise EmptySplitError(f"{source} has no frames in its {split} split. Give it some, or set 'train_only: true'.")
    if (
        (source.sweeps or 1) > 1
        and frames.info.sensor.sweeps == 1
        and frames.info.layout in ("kitti", "folder", "simulated")
    ):
        log_once(f"{source} holds single scans, so it gives 1 sweep, not {source.sweeps}.")
    return OpenedSource(frames, source)


def _resolve_taxonomy(settings: DataSettings, opened_sources: list[OpenedSource], require_all_layers: bool) -> Taxonomy:
    if settings.classes is None:
        return merge_taxonomies([opened_source.build_taxonomy() for opened_source in opened_sources])
    available_layers = dict.fromkeys(
        normalize_class_name(name) for opened_source in opened_sources for name in opened_source.map_layers
    )
    missing_layers = [
        name for name in settings.classes.map_layers if normalize_class_name(name) not in available_layers
    ]
    # A trained model may be evaluated on data that lacks some of its map layers, which are then ignored.
    if missing_layers and require_all_layers:
        raise InputError(
            f"data.classes.map_layers: no source has '{missing_layers[0]}'. Remove it; the sources have: "
            f"{format_names(available_layers)}."
        )
    return settings.classes


def _check_cameras(settings: CameraSettings, opened_sources: list[OpenedSource], is_training: bool) -> None:
    """Reject a name in `settings` that no source has if `is_training`; a trained model runs with missing cameras."""
    available_names = dict.fromkeys(name for source in opened_sources for name in source.available_camera_names)
    if is_training and (unknown_names := set(settings.names or ()).difference(available_names)):
        raise InputError(
            f"no source has images of camera '{min(unknown_names)}'. They have: {format_names(available_names)}.",
            key="data.cameras.names",
        )


def open_dataset(
    settings: DataSettings, split: Split, *, scoring: bool = False, requires_labels: bool = True
) -> Dataset:
    """Open `split` of the sources in `settings`: a `RemappedDataset` for one source, a `ConcatDataset` for several.

    With `scoring`, the training split may also lack some map layers of `settings.classes`. Unless
    `requires_labels`, as in pre-training, a `folder` source may have unlabeled frames in any split.
    """
    sources = [source.model_copy(update={"requires_labels": requires_labels}) for source in _resolve_sources(settings)]
    if len({source.weight is None for source in sources}) > 1:
        raise InputError("data.sources: give a 'weight' to every source, or to none.")
    if split != "train" and all(source.train_only for source in sources):
        raise EmptySplitError(f"data.sources: every source is 'train_only', which leaves no {split} split. Unset one.")
    # Train-only sources are opened for every split, so that all splits share one taxonomy and frame.
    opened_sources = [_open_source(source, "train" if source.train_only else split, settings) for source in sources]
    taxonomy = _resolve_taxonomy(settings, opened_sources, split == "train" and not scoring)
    if settings.cameras is not None:
        _check_cameras(settings.cameras, opened_sources, split == "train" and not scoring)
        if scoring and not any(opened_source.info.camera_names for opened_source in opened_sources):
            log_once(f"The {split} split has no images of the model's cameras, so the model runs without them.")
    first_info = opened_sources[0].info
    grid = Grid.parse(first_info.grid.model_dump() | settings.grid.model_dump(exclude_none=True), "data.grid")
    if len(opened_sources) == 1:
        return RemappedDataset(opened_sources[0], taxonomy, grid)

    if len({opened_source.info.sensor.point_features for opened_source in opened_sources}) > 1:
        raise InputError("the sources have different point features. List the common ones.", key="data.point_features")
    derive_semantic = any("semantic" in opened_source.info.labels for opened_source in opened_sources)
    selected_sources = {
        source_index: opened_source
        for source_index, opened_source in enumerate(opened_sources)
        if split == "train" or not opened_source.source.train_only
    }
    class_masks = [opened_source.compute_annotated_class_mask(taxonomy) for opened_source in opened_sources]
    # A class that no source annotates has no positives, so it needs every source's negatives.
    is_background_everywhere = ~np.any(class_masks, axis=0) | (settings.version == 1)
    datasets = [
        AlignedDataset(
            RemappedDataset(
                opened_source, taxonomy, grid, derive_semantic, class_masks[source_index] | is_background_everywhere
            ),
            first_info.sensor,
            f"{source_index}-{opened_source.info.layout}-",
        )
        for source_index, opened_source in selected_sources.items()
    ]
    return ConcatDataset(
        datasets,
        [opened_source.source.weight for opened_source in selected_sources.values() if opened_source.source.weight]
        or None,
    )
