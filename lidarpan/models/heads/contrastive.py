"""CALICO's pre-training heads (Sun et al., 2023): point-region contrast, and region-aware distillation.

Both compare BEV features at keypoints. Negatives are the other keypoints of the same frame.
"""

from typing import NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.layers import build_linear_block, flatten_bev
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import OutputSpec
from lidarpan.models.parts import BuildContext, Features, FeatureSpecs, Fraction, Head, Width
from lidarpan.models.precision import disable_autocast
from lidarpan.structures import IGNORE
from lidarpan.structures.batch import CameraBatch

EMBEDDING = OutputSpec("embedding")
_MASKED_LOGIT = -1e4


def sample_bev_features(bev: Tensor, bev_grid: BevGrid, xyz: Tensor) -> tuple[Tensor, Tensor]:
    """Sample the (B, C, H, W) map `bev` on `bev_grid` bilinearly at (B, K, 3) `xyz` in meters.

    Returns (B, K, C) float32 features, and a (B, K) mask of the positions inside the grid.
    """
    cells = bev_grid.to_cells(xyz)
    normalized = torch.stack([2 * cells[..., axis] / bev_grid.shape[axis] - 1 for axis in range(2)], -1)
    features = nn.functional.grid_sample(bev.float(), normalized[:, None], padding_mode="border", align_corners=False)
    return features[:, :, 0].mT, bev_grid.ravel_coordinates(cells) >= 0


def append_region_maxima(features: Tensor, region: Tensor) -> Tensor:
    """Append to (B, K, C) `features` the maximum over each keypoint's (B, K) `region`, or its own where that is -1."""
    batch_size, keypoint_count, channels = features.shape
    singleton_groups = torch.arange(keypoint_count, 2 * keypoint_count, device=region.device)
    groups = region.where(region >= 0, singleton_groups)[..., None].expand_as(features)
    maxima = features.new_full((batch_size, 2 * keypoint_count, channels), -torch.inf)
    return torch.cat([features, maxima.scatter_reduce(1, groups, features, "amax").gather(1, groups)], 2)


def compute_visibility_mask(xyz: Tensor, cameras: CameraBatch) -> Tensor:
    """Return a (B, K) mask of the (B, K, 3) positions `xyz` that project into a valid image of `cameras`."""
    with disable_autocast():
        pixel_from_lidar = cameras.intrinsics @ cameras.camera_from_lidar[..., :3, :]
        scaled_u, scaled_v, depth = (pixel_from_lidar @ nn.functional.pad(xyz, (0, 1), value=1).mT[:, None]).unbind(2)
    height, width = cameras.images.shape[-2:]
    is_inside = (scaled_u >= 0) & (scaled_u < width * depth) & (scaled_v >= 0) & (scaled_v < height * depth)
    return (is_inside & cameras.valid[..., None]).any(1)


class Similarities(NamedTuple):
    """The similarities of each frame's K anchors (rows) to the same K keypoints in another view (columns)."""

    logits: Tensor
    """(frames, K, K) float32, very low in the rows and columns of invalid keypoints."""
    region: Tensor
    """(frames, K), -1 for keypoints that are invalid or outside every region. Those are not anchors."""

    def swap_views(self) -> "Similarities":
        """Return the similarities with the keypoints of the other view as anchors."""
        return Similarities(self.logits.mT, self.region)

    def compute_region_losses(self) -> tuple[Tensor, Tensor]:
        """Return each anchor's mean cross-entropy over the keypoints of its region, and their count: (frames, K)."""
        is_positive = self.region[:, :, None] == self.region[:, None]
        positive_counts = is_positive.sum(2)
        return self.logits.logsumexp(2) - (self.logits * is_positive).sum(2) / positive_counts, positive_counts

    def compute_point_losses(self) -> Tensor:
        """Return each anchor's (frames, K) cross-entropy with the same keypoint as the only positive."""
        return self.logits.logsumexp(2) - self.logits.diagonal(dim1=1, dim2=2)

    def compute_accuracy(self, target_cells: Tensor) -> Tensor:
        """Return the fraction of the anchors whose most similar keypoint is in their own region.

        `target_cells` is the (frames, K, 2) position of each column's keypoint, in BEV cells. Background keypoints
        within one cell of an anchor's region, such as the ground under it, sample its features and are ignored.
        """
        anchor_mask = self.region >= 0
        is_same_region = self.region[:, :, None] == self.region[:, None]
        is_near_region = is_same_region.float() @ (torch.cdist(target_cells, target_cells) < 1).float() > 0
        match_indices = self.logits.masked_fill(is_near_region & ~anchor_mask[:, None], _MASKED_LOGIT).argmax(2)
        return masked_mean((self.region.gather(1, match_indices) == self.region).float(), anchor_mask)


class Projector(nn.Sequential):
    """A two-layer MLP from (..., `in_channels`) features to float32 unit vectors of `width`."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__(build_linear_block(in_channels, width), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        projected = super().forward(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])
        return nn.functional.normalize(projected.float(), dim=-1)


class ContrastiveSettings(Settings):
    width: Width = 128
    """Channels of the projectors."""
    temperature: PositiveFloat = 0.07


class ContrastiveHead(Head):
    """A head whose `forward` returns `Similarities` by loss term. Validation scores the accuracy of "region"."""

    def compare_views(self, anchors: Tensor, targets: Tensor, region: Tensor, valid_mask: Tensor) -> Similarities:
        """Compare (frames, K, C) unit vectors `anchors` and `targets`, with (frames, K) `region` and `valid_mask`."""
        with disable_autocast():
            logits = anchors / self.settings.temperature @ targets.mT
        logits = logits.where(valid_mask[:, :, None] & valid_mask[:, None], _MASKED_LOGIT)
        return Similarities(logits, region.where(valid_mask, IGNORE))


class RegionContrastSettings(ContrastiveSettings):
    region_weight: Fraction = 0.5
    """The weight of the region term. The point term has the remainder."""


class RegionContrastHead(ContrastiveHead):
    """Trains the BEV map to match regions, and points within them, across two augmented views of a frame."""

    settings_class = RegionContrastSettings
    required_labels = frozenset({"paired_regions"})
    required_features = frozenset({"bev"})
    outputs = (EMBEDDING,)
    padding_safe = True

    def __init__(
        self, settings: RegionContrastSettings, build_context: BuildContext, input_specs: FeatureSpecs
    ) -> None:
        super().__init__(settings, build_context, input_specs)
        self.region_projector = Projector(input_specs["bev"].channels, settings.width)
        self.point_projector = Projector(2 * input_specs["bev"].channels, settings.width)

    def forward(self, features: Features) -> dict[str, Similarities]:
        keypoints = features.batch.keypoints
        if keypoints is None or not keypoints.is_paired:
            return {}
        sampled, inside_mask = sample_bev_features(features.bev, self.bev_grid, keypoints.xyz)
        valid_mask = torch.logical_and(*(keypoints.valid & inside_mask).chunk(2))
        region = keypoints.region.chunk(2)[0].where(valid_mask, IGNORE)
        embeddings = {
            "region": self.region_projector(sampled),
            "point": self.point_projector(append_region_maxima(sampled, region.repeat(2, 1))),
        }
        pairs = {name: embedding.chunk(2) for name, embedding in embeddings.items()}
        return {name: self.compare_views(first, second, region, valid_mask) for name, (first, second) in pairs.items()}

    def loss(self, outputs: dict[str, Similarities], features: Features) -> dict[str, Tensor]:
        """Return both terms, each averaged over the anchors of both views."""
        by_region = outputs["region"]
        by_point = outputs["point"]
        region_losses = by_region.compute_region_losses()[0] + by_region.swap_views().compute_region_losses()[0]
        point_losses = by_point.compute_point_losses() + by_point.swap_views().compute_point_losses()
        anchor_mask = by_region.region >= 0
        region_weight = self.settings.region_weight
        return {
            "region": region_weight / 2 * masked_mean(region_losses, anchor_mask),
            "point": (1 - region_weight) / 2 * masked_mean(point_losses, anchor_mask),
        }

    def decode(self, outputs: dict[str, Similarities], features: Features) -> dict[str, Tensor]:
        """Return the (N, width) region embedding of each point's BEV cell; zeros outside the grid."""
        cell_embeddings = self.region_projector(flatten_bev(features.bev)).flatten(0, 1)
        batch = features.batch
        cell_indices = self.bev_grid.compute_batch_cell_indices(batch.points[:, :2], batch.batch_index)
        return {EMBEDDING.name: cell_embeddings[cell_indices.clamp(min=0)].where(cell_indices[:, None] >= 0, 0)}


class RegionDistillationHead(ContrastiveHead):
    """Trains the camera BEV map to match the regions of the LiDAR BEV map, which receives no gradient."""

    settings_class = ContrastiveSettings
    required_labels = frozenset({"camera_regions"})
    required_features = frozenset({"bev", "camera_bev"})
    outputs = ()
    padding_safe = True

    def __init__(self, settings: ContrastiveSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.camera_bev_grid = build_context.build_bev_grid(input_specs["camera_bev"])
        self.camera_projector = Projector(input_specs["camera_bev"].channels, settings.width)
        self.lidar_projector = Projector(input_specs["bev"].channels, settings.width)

    def forward(self, features: Features) -> dict[str, Similarities]:
        keypoints = features.batch.keypoints
        cameras = features.batch.cameras
        assert keypoints is not None and cameras is not None and features.camera is not None
        student, inside_mask = sample_bev_features(features.camera.bev, self.camera_bev_grid, keypoints.xyz)
        teacher, _ = sample_bev_features(features.bev.detach(), self.bev_grid, keypoints.xyz)
        valid_mask = keypoints.valid & inside_mask & compute_visibility_mask(keypoints.xyz, cameras)
        anchors = self.camera_projector(student)
        return {"region": self.compare_views(anchors, self.lidar_projector(teacher), keypoints.region, valid_mask)}

    def loss(self, outputs: dict[str, Similarities], features: Features) -> dict[str, Tensor]:
        """Return the mean over regions of the mean over their anchors, so that large regions do not dominate."""
        losses, region_sizes = outputs["region"].compute_region_losses()
        weights = (outputs["region"].region >= 0) / region_sizes
        return {"region": (weights * losses).sum() / weights.sum().clamp(min=1)}
