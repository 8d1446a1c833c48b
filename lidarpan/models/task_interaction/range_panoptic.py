"""AOP-Net's range-view panoptic branch, and the three mechanisms by which it guides detection.

The branch outputs voxel features, so that points in the same pixel stay distinguishable and standard heads can follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.heads.refinement import BOX_MARGIN
from lidarpan.models.layers import build_conv_block, build_linear_block, flatten_bev
from lidarpan.models.losses import SegmentationLoss, masked_mean
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Exchange,
    Features,
    FeatureSpecs,
    HeadRequirements,
    Width,
    label_output_channels,
)
from lidarpan.models.task_interaction.range_view import PixelCoordinates, RangeDecoder, RangeEncoder, RangeView
from lidarpan.models.task_interaction.retrieval import InstanceRetrieval, InstanceVoxels, compute_cell_size
from lidarpan.structures import IGNORE, Taxonomy
from lidarpan_ops.boxes import points_in_boxes
from lidarpan_ops.scatter import Groups
from lidarpan_ops.sparse import Level

ImageSize = Annotated[int, Field(ge=1, le=8192)]
DEFAULT_VIEWPOINT_HEIGHT = 2.0
"""Projection height in meters if the frame's origin is on the ground, where the road would fall in one row."""


class RangePanopticSettings(Settings):
    image: tuple[ImageSize, ImageSize] = (32, 1024)
    """Rows and columns. Rows need not match the sensor's beams."""
    widths: tuple[Width, ...] = Field((32, 64, 128, 256), min_length=2)
    """Channels of each U-Net level. All but the first halve the image and merge a backbone stage, finest first."""
    retrieved_cells: tuple[Width, ...] = Field((25, 16), min_length=1)
    """Number of cells that each instance retrieves from the backbone's second stage, third stage, and so on."""
    retrieved_width: Width = 64
    """Channels of an instance's feature vector from each of those stages."""

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        multiple = 2 ** (len(self.widths) - 1)
        if any(side % multiple for side in self.image):
            raise ValueError(
                f"with {len(self.widths)} 'widths', both sides of 'image' must be multiples of {multiple}."
            )
        return self


@dataclass(frozen=True)
class ForegroundOutput:
    """Per-voxel positions and foreground predictions."""

    xyz: Tensor
    logits: Tensor
    """One logit for each box class, then one for background."""
    center_offsets: Tensor


def _compute_descriptors(points: Tensor) -> Tensor:
    """Return (N, C + 1) features of (N, C) `points`: log range, azimuth cosine and sine, z, and the other columns."""
    distance = points[:, :2].norm(dim=1, keepdim=True).clamp(min=0.1)
    return torch.cat([distance.log() - 2.5, points[:, :2] / distance, points[:, 2:3].asinh(), points[:, 3:]], 1)


def _merge_into_background(logits: Tensor, class_mask: Tensor) -> Tensor:
    """Return (V, C + 1) `logits` with the probability of the classes in (V, C) `class_mask` moved to the last class."""
    class_logits, background_logits = logits.split([logits.shape[1] - 1, 1], 1)
    merged_logits = torch.cat([class_logits.where(class_mask, -1e4), background_logits], 1).logsumexp(1, keepdim=True)
    return torch.cat([class_logits.where(~class_mask, -1e4), merged_logits], 1)


class DetectionGuidance(nn.Module):
    """Concatenates range-view and retrieved instance features to the BEV map, and gates it by foreground class.

    The foreground is supervised by boxes, so that it also works on data without point labels.
    """

    def __init__(self, settings: RangePanopticSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__()
        self.bev_grid = build_context.build_bev_grid(input_specs["bev"])
        width = settings.widths[0]
        classes = build_context.taxonomy.box_classes
        self.class_names = (*classes, "(none)")
        self.classify = nn.Linear(width, len(self.class_names))
        self.to_centre = nn.Linear(width, 2)
        self.criterion = SegmentationLoss(Taxonomy(stuff=self.class_names))
        self.gate = nn.Linear(len(classes), input_specs["bev"].channels)
        self.narrow = nn.ModuleList(
            build_conv_block(in_channels, width, 1) for in_channels in (2 * width, *settings.widths[1:])
        )
        self.cascade = nn.ModuleList(build_conv_block(width, width) for _ in settings.widths)
        self.stage_slice = slice(1, 1 + len(settings.retrieved_cells))
        self.retrieval = InstanceRetrieval(
            build_context.grid,
            self.bev_grid,
            [spec.channels for spec in input_specs.stages[self.stage_slice]],
            settings.retrieved_cells,
            settings.retrieved_width,
        )
        self.out_channels = input_specs["bev"].channels + width + self.retrieval.out_channels

    def forward(self, features: Features, xyz: Tensor, pixels: PixelCoordinates, images: Sequence[Tensor]) -> Features:
        """Return `features` with the guided BEV map. Each decoder supplies half of `features.voxel_features`.

        `xyz` and `pixels` are the voxels' 3D and range image positions. `images` are feature maps, finest first.
        """
        bev_grid = self.bev_grid
        (batch_size, _, row_count, column_count) = features.bev.shape
        semantic_features, instance_features = features.voxel_features.chunk(2, 1)
        foreground = ForegroundOutput(
            xyz, self.classify(semantic_features).float(), self.to_centre(instance_features).float()
        )
        cell_groups = Groups.from_indices(
            bev_grid.compute_batch_cell_indices(xyz, pixels.batch_index), batch_size * bev_grid.cell_count
        )

        fused: Tensor | int = 0
        for image, narrow, merge in zip(images, self.narrow, self.cascade, strict=True):
            pooled = cell_groups.mean(pixels.gather_values(narrow(image)))
            fused = merge(pooled.view(batch_size, row_count, column_count, -1).permute(0, 3, 1, 2) + fused)
        assert isinstance(fused, Tensor)

        gate = self.gate(cell_groups.max(foreground.logits.softmax(1)[:, :-1])).sigmoid_()
        box_labels = foreground.logits.argmax(1)
        box_labels = box_labels.where(box_labels < len(self.class_names) - 1, -1)
        instances = InstanceVoxels.from_predictions(
            features, bev_grid, len(self.class_names) - 1, xyz[:, :2], foreground.center_offsets.detach(), box_labels
        )
        retrieved = self.retrieval(features.stages[self.stage_slice], instances).to(fused.dtype)
        bev = torch.cat(
            [flatten_bev(features.bev).flatten(0, 1) * gate, flatten_bev(fused).flatten(0, 1), retrieved], 1
        )
        return replace(
            features,
            bev=bev.view(batch_size, row_count, column_count, -1).permute(0, 3, 1, 2),
            exchange_output=foreground,
        )

    def loss(self, features: Features) -> dict[str, Tensor]:
        foreground = features.exchange_output
        boxes = features.batch.boxes
        region = features.batch.annotated_region
        assert boxes is not None and region is not None
        batch_index = features.voxels.level.coordinates()[:, 0]
        voxel_indices = torch.arange(len(batch_index), device=batch_index.device)
        box_indices = points_in_boxes(foreground.xyz, boxes.geometry, batch_index, boxes.valid, BOX_MARGIN)
        background_labels = torch.where(
            region.sample_values(foreground.xyz[:, :2])[batch_index, 0, voxel_indices] == 1,
            len(self.class_names) - 1,
            IGNORE,
        )
        label = boxes.label[batch_index, box_indices].where(box_indices >= 0, background_labels)
        offset_error = (
            (foreground.xyz[:, :2] + foreground.center_offsets - boxes.geometry[batch_index, box_indices, :2])
            .abs()
            .sum(1)
        )
        logits = foreground.logits
        if (annotated_classes := features.batch.annotated_classes) is not None:
            logits = _merge_into_background(logits, ~annotated_classes[batch_index] & (box_indices < 0)[:, None])
        return self.criterion(logits, voxel_indices, label) | {
            "offset": masked_mean(offset_error, (box_indices >= 0) & (label >= 0))
        }


class RangePanoptic(Exchange):
    """The range-view branch. It guides detection if a head requires boxes and the model has a neck."""

    settings_class = RangePanopticSettings
    provided_features = frozenset({"voxel"})
    padding_safe = True

    def __init__(
        self,
        settings: RangePanopticSettings,
        build_context: BuildContext,
        input_specs: FeatureSpecs,
        head_requirements: HeadRequirements,
    ) -> None:
        super().__init__(settings, build_context, input_specs, head_requirements)
        widths = settings.widths
        width = settings.widths[0]
        stage_channels = [spec.channels for spec in input_specs.stages]
        if (required_stage_count := max(len(widths) - 1, len(settings.retrieved_cells) + 1)) > len(stage_channels):
            raise InputError(
                f"model.exchange: range_panoptic reads {required_stage_count} stages of the backbone, which has "
                f"{len(stage_channels)}. "
                "Give fewer 'widths' and 'retrieved_cells', or use sparse_encoder."
            )
        self.viewpoint_z = (
            0.0 if build_context.sensor.height > 0.1 else DEFAULT_VIEWPOINT_HEIGHT - build_context.sensor.height
        )
        descriptor_channels = input_specs["points"].channels + 1
        self.embed = build_linear_block(descriptor_channels, width)
        self.encoder = RangeEncoder(widths, stage_channels[: len(widths) - 1])
        self.decoders = nn.ModuleList(RangeDecoder(widths) for _ in range(2))
        self.to_voxels = nn.ModuleList(
            build_linear_block(width + stage_channels[0] + descriptor_channels + 1, width) for _ in range(2)
        )
        guides_detection = "boxes" in head_requirements.labels and "bev" in input_specs
        self.guidance = DetectionGuidance(settings, build_context, input_specs) if guides_detection else None
        if not (self.guidance or "voxel" in head_requirements.features):
            raise InputError(
                "model.exchange: range_panoptic needs a head that learns boxes or labels voxels. Set it to null."
            )
        self.output_specs["voxel"] = replace(input_specs["voxel"], channels=2 * width)
        if self.guidance:
            self.output_specs["bev"] = replace(input_specs["bev"], channels=self.guidance.out_channels)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        if self.guidance is None:
            return {}
        names = self.guidance.class_names
        return label_output_channels("guidance.classify", names) | {
            "guidance.gate.weight": AxisLabels(names[:-1], axis=1)
        }

    def _project_cells(self, view: RangeView, level: Level) -> PixelCoordinates:
        coordinates = level.coordinates()
        low = self.build_context.grid.low
        voxel_size = compute_cell_size(self.build_context.grid, level)
        return view.project_points(
            torch.stack([(coordinates[:, axis + 1] + 0.5) * voxel_size[axis] + low[axis] for axis in range(3)], 1),
            coordinates[:, 0],
        )

    def forward(self, features: Features) -> Features:
        batch = features.batch
        stages = features.stages
        view = RangeView.from_batch(batch, self.settings.image, self.viewpoint_z)
        point_pixels = view.project_points(batch.points, batch.batch_index)
        point_descriptors = _compute_descriptors(batch.points).where(point_pixels.batch_index[:, None] >= 0, 0)
        projected = [
            self._project_cells(view, stage.level).scatter_max(stage.features, level)
            for level, stage in enumerate(stages[: len(self.settings.widths) - 1], 1)
        ]
        levels = self.encoder(point_pixels.scatter_max(self.embed(point_descriptors)), projected)
        decoded = [decoder(levels) for decoder in self.decoders]

        means = features.voxels.points.mean(batch.points)
        voxel_pixels = view.project_points(means, features.voxels.level.coordinates()[:, 0])
        voxel_descriptors = _compute_descriptors(means)
        # A voxel's depth behind the nearest point in its pixel indicates whether the pixel's features describe it.
        occlusion_depth = features.voxels.points.mean(
            point_descriptors[:, :1] + point_pixels.gather_values(point_pixels.scatter_max(-point_descriptors[:, :1]))
        )
        voxel_descriptors = torch.cat([voxel_descriptors, (10 * occlusion_depth).tanh()], 1).to(decoded[0].dtype)
        branch_features = [
            layer(torch.cat([voxel_pixels.gather_values(image), stages[0].features, voxel_descriptors], 1))
            for layer, image in zip(self.to_voxels, decoded, strict=True)
        ]
        features = replace(features, voxel_features=torch.cat(branch_features, 1))
        if self.guidance is None:
            return features
        return self.guidance(features, means[:, :3], voxel_pixels, [torch.cat(decoded, 1), *levels[1:]])

    def loss(self, features: Features) -> dict[str, Tensor]:
        return self.guidance.loss(features) if self.guidance and features.batch.boxes is not None else {}
