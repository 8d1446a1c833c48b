"""Samples collated into tensors. Points are concatenated; boxes and rasters are padded to the largest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lidarpan.errors import InputError
from lidarpan.geometry.bev import locate_cells
from lidarpan.structures.boxes import Boxes
from lidarpan.structures.camera import CameraImage
from lidarpan.structures.keypoints import Keypoints
from lidarpan.structures.raster import Raster
from lidarpan.structures.sample import IGNORE, LabelKind, Sample


@dataclass(frozen=True)
class _TensorContainer:
    def to(self, device: torch.device | str) -> Self:
        """Return a copy with all tensors, including nested ones, on `device`."""
        return self._map_tensors(lambda tensor: tensor.to(device))

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped: dict[str, Any] = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), Tensor):
                mapped[field.name] = function(value)
            elif isinstance(value, _TensorContainer):
                mapped[field.name] = value._map_tensors(function)
        return replace(self, **mapped)


@dataclass(frozen=True)
class BoxBatch(_TensorContainer):
    """The fields of `Boxes`, padded to leading dimensions (B, K). `valid` is False for padding."""

    geometry: Tensor
    label: Tensor
    valid: Tensor
    velocity: Tensor | None = None
    score: Tensor | None = None
    has_direction: Tensor | None = None
    """Bool, in ground truth: False where the yaw may be off by π. None means True for every box."""

    @classmethod
    def from_boxes(cls, boxes_per_sample: Sequence[Boxes | None]) -> Self:
        """Pad and stack `boxes_per_sample`, in which None is a sample without box labels."""
        shape = len(boxes_per_sample), max(1, *(len(boxes or ()) for boxes in boxes_per_sample))
        geometry = np.ones((*shape, 7), np.float32)
        velocity = np.full((*shape, 2), np.nan, np.float32)
        label = np.full(shape, IGNORE, np.int64)
        valid = np.zeros(shape, bool)
        for batch_index, boxes in enumerate(boxes_per_sample):
            if boxes is not None:
                index = batch_index, slice(len(boxes))
                geometry[index] = boxes.geometry
                label[index] = boxes.label
                valid[index] = True
                if boxes.velocity is not None:
                    velocity[index] = boxes.velocity
        return cls(*map(torch.from_numpy, (geometry, label, valid, velocity)))


@dataclass(frozen=True)
class RasterBatch(_TensorContainer):
    values: Tensor
    """(B, layers, rows, columns) int8, as in `Raster`."""
    cell_from_xy: Tensor
    """(B, 2, 3)."""

    @classmethod
    def from_rasters(cls, rasters: Sequence[Raster | None]) -> Self:
        """Pad `rasters` with `IGNORE` to the largest shape and stack them; None is a sample without a raster."""
        shape = np.max([raster.values.shape for raster in rasters if raster is not None], axis=0)
        values = np.full((len(rasters), *shape), IGNORE, np.int8)
        cell_from_xy = np.zeros((len(rasters), 2, 3), np.float32)
        for batch_index, raster in enumerate(rasters):
            if raster is not None:
                values[batch_index, :, : raster.values.shape[1], : raster.values.shape[2]] = raster.values
                cell_from_xy[batch_index] = raster.cell_from_xy[:2]
        return cls(torch.from_numpy(values), torch.from_numpy(cell_from_xy))

    def sample_values(self, xy: Tensor) -> Tensor:
        """Return the (B, layers, N) values at `xy`, (N, 2) or (B, N, 2) positions in meters; `IGNORE` out of bounds."""
        batch_index = torch.arange(len(self.values), device=xy.device)[:, None]
        return self.sample_points(xy, batch_index).transpose(1, 2).contiguous()

    def sample_points(self, xy: Tensor, batch_index: Tensor) -> Tensor:
        """Return the (..., layers) values at `xy`, (..., 2+) positions in meters; `IGNORE` out of bounds.

        `batch_index` selects each position's sample, and broadcasts against the leading dimensions of `xy`.
        """
        row, column, in_bounds = locate_cells(xy, self.cell_from_xy[batch_index], self.values.shape)
        values = self.values[batch_index, :, row.where(in_bounds, 0).long(), column.where(in_bounds, 0).long()]
        return values.where(in_bounds[..., None], IGNORE)


@dataclass(frozen=True)
class CameraBatch(_TensorContainer):
    """The fields of `CameraImage`, padded to leading dimensions (B, N) with black images and identity matrices."""

    images: Tensor
    """(B, N, 3, height, width) uint8 RGB."""
    intrinsics: Tensor
    """(B, N, 3, 3) float32."""
    camera_from_lidar: Tensor
    """(B, N, 4, 4) float32."""
    lidar_from_pixel: Tensor
    """(B, N, 4, 4) float32, inverted in float64: maps (u·depth, v·depth, depth, 1) to the frame of the points."""
    valid: Tensor
    """(B, N) bool, False for padding."""

    @classmethod
    def from_cameras(cls, cameras_per_sample: Sequence[Sequence[CameraImage]], min_count: int = 0) -> Self:
        """Stack `cameras_per_sample`, padded to at least `min_count` cameras. It needs an image, and all of one size.

        `images` keeps the channels-last memory layout, which the camera branch uses and which needs no transposition.
        """
        image_sizes = sorted({camera.image_size for cameras in cameras_per_sample for camera in cameras})
        if len(image_sizes) != 1:
            raise InputError(
                f"the images of a batch have the sizes {image_sizes}; expected one size. Resize them with "
                "lidarpan.structures.camera.fit_camera."
            )
        shape = len(cameras_per_sample), max(min_count, *map(len, cameras_per_sample))
        images = np.zeros((*shape, *image_sizes[0], 3), np.uint8)
        intrinsics = np.tile(np.eye(3, dtype=np.float32), (*shape, 1, 1))
        camera_from_lidar = np.tile(np.eye(4, dtype=np.float32), (*shape, 1, 1))
        lidar_from_pixel = camera_from_lidar.copy()
        valid = np.zeros(shape, bool)
        for batch_index, cameras in enumerate(cameras_per_sample):
            for camera_index, camera in enumerate(cameras):
                index = batch_index, camera_index
                images[index] = camera.image
                intrinsics[index] = camera.intrinsics
                camera_from_lidar[index] = camera.camera_from_lidar
                lidar_from_pixel[index] = camera.lidar_from_pixel
                valid[index] = True
        arrays = np.moveaxis(images, -1, 2), intrinsics, camera_from_lidar, lidar_from_pixel, valid
        return cls(*map(torch.from_numpy, arrays))

    def apply_transform(self, new_from_old: Tensor) -> Self:
        """Return the cameras for points that were moved by (3, 4) `new_from_old`, whose linear part is orthogonal.

        The products are element-wise, because a matmul might run in TF32 or in half precision.
        """
        linear = new_from_old[:, :3]
        translation = new_from_old[:, 3]
        camera_linear = (self.camera_from_lidar[..., None, :3] * linear).sum(-1)
        camera_translation = self.camera_from_lidar[..., 3] - (camera_linear * translation).sum(-1)
        lidar_rows = (new_from_old[..., None] * self.lidar_from_pixel[..., None, :, :]).sum(-2)
        return replace(
            self,
            camera_from_lidar=torch.cat([camera_linear, camera_translation[..., None]], -1),
            lidar_from_pixel=torch.cat([lidar_rows, self.lidar_from_pixel[..., 3:, :]], -2),
        )


@dataclass(frozen=True)
class KeypointBatch(_TensorContainer):
    """The fields of `Keypoints`, padded to leading dimensions (B, K). `valid` is False for padding."""

    xyz: Tensor
    region: Tensor
    valid: Tensor
    is_paired: bool
    """Whether the second half of the batch holds the second views of the first half, in the same order."""

    @classmethod
    def from_keypoints(cls, keypoints_per_sample: Sequence[Keypoints], is_paired: bool) -> Self:
        """Pad and stack `keypoints_per_sample`. `is_paired` is the field of that name."""
        shape = len(keypoints_per_sample), max(2, *(len(keypoints.xyz) for keypoints in keypoints_per_sample))
        xyz = np.zeros((*shape, 3), np.float32)
        region = np.full(shape, IGNORE, np.int64)
        valid = np.zeros(shape, bool)
        for batch_index, keypoints in enumerate(keypoints_per_sample):
            index = batch_index, slice(len(keypoints.xyz))
            xyz[index] = keypoints.xyz
            region[index] = keypoints.region
            valid[index] = True
        return cls(torch.from_numpy(xyz), torch.from_numpy(region), torch.from_numpy(valid), is_paired)


def _stack_class_masks(masks: Sequence[np.ndarray | None]) -> Tensor | None:
    """Stack (C,) `masks` into (B, C), where None is all True. Returns None if all are None."""
    template = next((mask for mask in masks if mask is not None), None)
    if template is None:
        return None
    return torch.from_numpy(np.stack([np.ones_like(template) if mask is None else mask for mask in masks]))


_FULLY_ANNOTATED_REGION = Raster(np.ones((1, 1, 1), np.int8), np.diag([0.0, 0.0, 1.0]))


@dataclass(frozen=True)
class Batch(_TensorContainer):
    """Collated samples. A label field is None if no sample has it; if only some do, the others hold `IGNORE`."""

    points: Tensor
    """(N, 5 + K), as in `Scan`."""
    batch_index: Tensor
    """(N,) int32: the index of each point's sample; -1 for a point that is masked out of the network's input."""
    batch_size: int
    semantic: Tensor | None = None
    instance: Tensor | None = None
    """(N,) instance ids from 1 to `instance_count`, unique across the batch; 0 for none."""
    instance_count: int = 0
    boxes: BoxBatch | None = None
    annotated_region: RasterBatch | None = None
    bev: RasterBatch | None = None
    has_velocity: bool = False
    """Whether any box has a velocity label. `boxes.velocity` is NaN for those that have none."""
    annotated_classes: Tensor | None = None
    """(B, box classes) bool, as in `Sample`. None means that every sample annotates every class."""
    cameras: CameraBatch | None = None
    """None if no sample has a camera."""
    keypoints: KeypointBatch | None = None
    """None unless every sample has keypoints."""

    @property
    def label_types(self) -> set[LabelKind]:
        is_paired = self.keypoints is not None and self.keypoints.is_paired
        labels_by_type: dict[LabelKind, object] = {
            "semantic": self.semantic,
            "instance": self.instance,
            "boxes": self.boxes,
            "velocity": self.boxes if self.has_velocity else None,
            "map": self.bev,
            "paired_regions": self.keypoints if is_paired else None,
            "camera_regions": None if is_paired or self.cameras is None else self.keypoints,
        }
        return {label_type for label_type, value in labels_by_type.items() if value is not None}

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        """Collate `samples` into one batch on the CPU, renumbering instance ids to be unique across it.

        If every sample has a `second_view`, those follow the samples, which doubles `batch_size`.
        """
        second_views = [sample.second_view for sample in samples if sample.second_view]
        if is_paired := len(second_views) == len(samples):
            samples = [*samples, *second_views]
        keypoints = [sample.keypoints for sample in samples if sample.keypoints]
        for sample in samples:
            if sample.feature_names != samples[0].feature_names:
                raise InputError(
                    f"{sample.name} has the point features {list(sample.feature_names)}, but {samples[0].name} has "
                    f"{list(samples[0].feature_names)}. Give all samples of a batch the same features."
                )
        point_counts = [len(sample.points) for sample in samples]

        def concatenate_labels(label_arrays: Sequence[np.ndarray | None]) -> Tensor | None:
            if all(array is None for array in label_arrays):
                return None
            filled_arrays = [
                np.full(point_count, IGNORE) if labels is None else labels
                for labels, point_count in zip(label_arrays, point_counts, strict=True)
            ]
            return torch.from_numpy(np.concatenate(filled_arrays, dtype=np.int32))

        instance_count = 0
        renumbered_instances = []
        for instance in (sample.instance for sample in samples):
            if instance is not None:
                instance, thing_mask = instance.copy(), instance > 0
                unique_ids, inverse_indices = np.unique(instance[thing_mask], return_inverse=True)
                instance[thing_mask] = inverse_indices + instance_count + 1
                instance_count += len(unique_ids)
            renumbered_instances.append(instance)

        regions = [
            None if sample.boxes is None else sample.annotated_region or _FULLY_ANNOTATED_REGION for sample in samples
        ]
        cameras_per_sample = [sample.cameras for sample in samples]
        bev_maps = [sample.bev for sample in samples]
        boxes = BoxBatch.from_boxes([sample.boxes for sample in samples]) if any(regions) else None
        if boxes is not None and not all(reliable_headings := [sample.reliable_headings for sample in samples]):
            boxes = replace(boxes, has_direction=boxes.valid & torch.tensor(reliable_headings)[:, None])
        return cls(
            points=torch.from_numpy(np.concatenate([sample.points for sample in samples])),
            batch_index=torch.from_numpy(np.arange(len(samples), dtype=np.int32).repeat(point_counts)),
            batch_size=len(samples),
            semantic=concatenate_labels([sample.semantic for sample in samples]),
            instance=concatenate_labels(renumbered_instances),
            instance_count=instance_count,
            boxes=boxes,
            annotated_region=RasterBatch.from_rasters(regions) if any(regions) else None,
            bev=RasterBatch.from_rasters(bev_maps) if any(bev_maps) else None,
            annotated_classes=_stack_class_masks([sample.annotated_classes for sample in samples]),
            cameras=CameraBatch.from_cameras(cameras_per_sample) if any(cameras_per_sample) else None,
            keypoints=KeypointBatch.from_keypoints(keypoints, is_paired) if len(keypoints) == len(samples) else None,
            has_velocity=any(
                sample.boxes and sample.boxes.velocity is not None and np.isfinite(sample.boxes.velocity).any()
                for sample in samples
            ),
        )
