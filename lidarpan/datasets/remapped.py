"""Wraps one source to map its labels to the taxonomy of a run and to derive missing label types."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from lidarpan.datasets import derived
from lidarpan.datasets.base import Dataset, FrameMetadata, Reader
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.class_mapping import NO_BOX, ClassMapper, build_box_class_table, compute_thing_mask
from lidarpan.datasets.recentering import attach_cameras, recenter_on_sensor
from lidarpan.datasets.source import Source
from lidarpan.structures import IGNORE, Grid, LabelKind, Raster, Sample, Taxonomy
from lidarpan.structures.point_features import find_feature_columns
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name
from lidarpan.utils.logging import log_once

_CACHE_VERSION = 2
"""Version of the label mapping and derivation rules. Incrementing it invalidates every cache built from a dataset."""


class OpenedSource:
    """A `Reader` or a `Dataset`, with its source settings and the class names that its labels index."""

    def __init__(self, frames: Reader | Dataset, source: Source) -> None:
        self.frames = frames
        self.source = source
        self.available_camera_names = frames.list_camera_names() if source.cameras else ()
        camera_names = tuple(filter(source.cameras.is_selected, self.available_camera_names)) if source.cameras else ()
        self.info = replace(frames.info, cameras=source.cameras, camera_names=camera_names)
        if source.point_features is not None:
            if isinstance(frames, Reader):  # a custom dataset may name its features only in its samples
                find_feature_columns(self.info.sensor.point_features, source.point_features, source)
            sensor = self.info.sensor.model_copy(update={"point_features": source.point_features})
            self.info = replace(self.info, sensor=sensor)
        source_taxonomy = self.info.taxonomy
        self.read_sample: Callable[[int], Sample]
        if isinstance(frames, Reader):
            native_classes = frames.native_classes
            self.box_names = tuple(frames.native_classes)
            self.read_sample = frames.read_sample
        else:
            native_classes = {name: name for name in source_taxonomy.labels}
            self.box_names = source_taxonomy.box_classes
            self.read_sample = frames.read_lidar_sample
        self.class_mapper = ClassMapper(
            source, native_classes, source_taxonomy, has_labels=bool(self.info.labels - {"map"})
        )
        self.derives_map = "semantic" in self.info.labels and "map" not in self.info.labels

    def build_surface_type_table(self, stuff_mask: np.ndarray) -> np.ndarray:
        """Return the (native classes + 1,) int8 surface types. `stuff_mask` marks the native classes that are stuff."""
        renames = {normalize_class_name(old_name): new_name for old_name, new_name in self.source.rename.items()}
        surface_types = []
        for name, is_stuff in zip(self.class_mapper.native_classes, stuff_mask, strict=False):
            aliases = self.class_mapper.get_aliases(name)
            surface_types.append(
                derived.get_surface_type(
                    [*aliases, *(renames.get(normalize_class_name(old_name)) or "" for old_name in aliases)], is_stuff
                )
            )
        return np.array([*surface_types, IGNORE], np.int8)

    @cached_property
    def map_layers(self) -> tuple[str, ...]:
        """The names of the map layers that are read or can be derived."""
        if not self.derives_map:
            return self.info.taxonomy.map_layers
        surface_types = self.build_surface_type_table(np.zeros(len(self.class_mapper.native_classes), bool))
        return tuple(name for surface_type, name in enumerate(derived.MAP_LAYERS) if surface_type in surface_types)

    def compute_annotated_class_mask(self, taxonomy: Taxonomy) -> np.ndarray:
        """Return a mask over `taxonomy.box_classes` of those for which this source has boxes."""
        if "boxes" not in self.info.labels:
            return np.zeros(len(taxonomy.box_classes), bool)
        labels = self.class_mapper.build_label_table(taxonomy, self.box_names)
        has_boxes = taxonomy.build_membership_matrix(taxonomy.labels)[labels[labels >= 0]].any(axis=0)
        return (taxonomy.build_membership_matrix(taxonomy.box_classes) & has_boxes).any(axis=1)

    def build_taxonomy(self) -> Taxonomy:
        """Return the taxonomy that a run with only this source would have."""
        return self.class_mapper.build_renamed_taxonomy().model_copy(update={"map_layers": self.map_layers})


class RemappedDataset(Dataset):
    """The frames of `opened_source`, with labels mapped to `taxonomy` and with `grid` as their grid.

    With `derive_semantic`, a source without point labels derives them from its boxes. `annotated_classes` is that of
    each `Sample` with boxes.
    """

    def __init__(
        self,
        opened_source: OpenedSource,
        taxonomy: Taxonomy,
        grid: Grid,
        derive_semantic: bool = False,
        annotated_classes: np.ndarray | None = None,
    ) -> None:
        self._annotated_classes = None if annotated_classes is None or annotated_classes.all() else annotated_classes
        self._recenters_scans = (
            opened_source.info.layout == "folder" and opened_source.source.version > 1 and grid.is_at_origin
        )
        self._opened_source = opened_source
        self.reader = opened_source.frames if isinstance(opened_source.frames, Reader) else None
        class_mapper = opened_source.class_mapper
        source_label_types = opened_source.info.labels
        self._point_label_table = class_mapper.build_label_table(taxonomy, class_mapper.native_classes)
        self._box_label_table = class_mapper.build_label_table(taxonomy, opened_source.box_names)
        self._box_class_table = build_box_class_table(taxonomy)
        self._is_thing = compute_thing_mask(taxonomy)
        # A coarse label that includes road or sidewalk is ambiguous, so it does not contribute to the map.
        is_paved = [
            derived.get_surface_type([name], False) in (derived.DRIVABLE, derived.WALKWAY) for name in taxonomy.classes
        ]
        is_ambiguous = np.append(taxonomy.build_membership_matrix(taxonomy.labels) @ np.array(is_paved, bool), True)
        self._surface_type_table = opened_source.build_surface_type_table(
            ~is_ambiguous[self._point_label_table] & ~self._is_thing[self._point_label_table]
        )
        # A benchmark's segment ids are valid only for its default classes: they would keep merged classes separate.
        source_taxonomy = opened_source.info.taxonomy
        default_labels = [
            source_taxonomy.labels.index(label) if label in source_taxonomy.labels else IGNORE
            for label in class_mapper.native_classes.values()
        ]
        self.keeps_segments = (
            taxonomy.labels == source_taxonomy.labels and default_labels == self._point_label_table[:-1].tolist()
        )
        layers = derived.MAP_LAYERS if opened_source.derives_map else opened_source.map_layers
        source_layer_indices = np.array([*map(layers.index, opened_source.map_layers), IGNORE], np.intp)
        self._layer_indices = source_layer_indices[find_class_indices(taxonomy.map_layers, opened_source.map_layers)]

        has_boxes = "boxes" in source_label_types and bool(taxonomy.box_classes)
        if "instance" in source_label_types and not taxonomy.things and not source_taxonomy.things:
            log_once(
                f"{opened_source.source}: its labels hold instances, but no class is a thing. List some under 'things'."
            )
        availability: dict[LabelKind, bool] = {
            "boxes": has_boxes,
            "velocity": has_boxes and "velocity" in source_label_types,
            "semantic": "semantic" in source_label_types or (derive_semantic and "boxes" in source_label_types),
            "instance": has_boxes or ("instance" in source_label_types and bool(taxonomy.things)),
            "map": bool((self._layer_indices >= 0).any()),
        }
        label_types = frozenset(label_type for label_type, is_available in availability.items() if is_available)
        self.info = replace(opened_source.info, taxonomy=taxonomy, grid=grid, labels=label_types)

    def __len__(self) -> int:
        return len(self._opened_source.frames)

    @cached_property
    def cache_key(self) -> str:
        tables = (self._point_label_table, self._box_label_table, self._surface_type_table, self._layer_indices)
        return compute_digest(
            _CACHE_VERSION,
            self._opened_source.frames.cache_key,
            None if self.reader else self._opened_source.source.path,
            self.info.cache_key,
            self._recenters_scans,
            *map(np.ndarray.tobytes, tables),
        )

    def frame_from_laser(self, index: int) -> np.ndarray:
        return self._opened_source.frames.frame_from_laser(index)

    def get_frame_metadata(self, index: int) -> FrameMetadata | None:
        return self._opened_source.frames.get_frame_metadata(index)

    def get_label_types(self, index: int) -> frozenset[LabelKind]:
        source = self._opened_source
        present_types = source.frames.get_label_types(index)
        missing_types = set(source.info.labels - present_types)
        if "semantic" in missing_types and source.derives_map:
            missing_types.add("map")
        if "boxes" in present_types:
            missing_types.discard("instance")
        return self.info.labels - missing_types

    def read_object_labels(self, index: int) -> np.ndarray | None:
        if (source_labels := self._opened_source.frames.read_object_labels(index)) is None:
            return None
        labels = self._point_label_table[source_labels]
        if "boxes" not in self.info.labels:
            return labels[self._is_thing[labels]]
        taxonomy = self.info.taxonomy
        box_classes = self._box_class_table[labels]
        return np.array(find_class_indices(taxonomy.box_classes, taxonomy.labels))[box_classes[box_classes >= 0]]

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        frames = self._opened_source.frames
        if (camera_settings := self.info.cameras) is None:
            return self.read_lidar_sample(index)
        if isinstance(frames, Dataset):
            sample = frames[index]
            return self._remap_sample(replace(sample, cameras=camera_settings.select_cameras(sample.cameras)))
        sample = self.read_lidar_sample(index)
        return attach_cameras(sample, frames.read_cameras(index, camera_settings))

    def read_lidar_sample(self, index: int) -> Sample:
        sample = self._opened_source.read_sample(range(len(self))[index])
        return self._remap_sample(replace(sample, cameras=()) if sample.cameras else sample)

    def list_camera_names(self) -> tuple[str, ...]:
        return self.info.camera_names

    def _remap_sample(self, sample: Sample) -> Sample:
        sample = sample.select_features(self.info.sensor.point_features)
        if self._recenters_scans:
            sample = recenter_on_sensor(sample, self.info.sensor)
        if sample.boxes is not None and self._annotated_classes is not None:
            sample = replace(sample, annotated_classes=self._annotated_classes)
        label_types = self.info.labels
        taxonomy = self.info.taxonomy
        semantic = None if sample.semantic is None else self._point_label_table.take(sample.semantic)
        instance = sample.instance
        boxes = sample.boxes
        if instance is not None and semantic is not None:
            instance = instance * self._is_thing.take(semantic)
        if boxes is not None:
            boxes = replace(boxes, label=self._box_label_table[boxes.label])
            if "semantic" in label_types - self._opened_source.info.labels:
                semantic = derived.derive_semantic_from_boxes(sample, boxes, taxonomy, self.info.sensor)
            boxes = replace(boxes, label=self._box_class_table[boxes.label])
            boxes = boxes[boxes.label != NO_BOX]
            if instance is None:
                instance = derived.derive_instances_from_boxes(sample.points, boxes, semantic, taxonomy)
        return replace(
            sample,
            sensor=self.info.sensor,
            semantic=semantic,
            instance=instance if "instance" in label_types else None,
            segment=sample.segment if self.keeps_segments else None,
            boxes=boxes if "boxes" in label_types else None,
            bev=self._build_map(sample) if "map" in label_types else None,
            reliable_headings=sample.reliable_headings and self._opened_source.source.reliable_headings is not False,
        )

    def _build_map(self, sample: Sample) -> Raster | None:
        bev = sample.bev
        grids = (self.info.grid, self._opened_source.info.grid)
        if self._opened_source.derives_map and sample.semantic is not None:
            # Cover at least the default grid, so that a model with a smaller grid is evaluated on the same cells.
            max_range = max(grid.max_range for grid in grids)
            bev = derived.derive_map_from_points(
                sample.points, self._surface_type_table.take(sample.semantic), max_range, self.info.sensor
            )
        if bev is None:
            return None
        values = bev.values[self._layer_indices]
        values[self._layer_indices < 0] = IGNORE
        return replace(bev, values=values)
