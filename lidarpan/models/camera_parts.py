"""Base classes for the parts of the camera branch. A custom part subclasses one of them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from lidarpan.models.layers import ConvNormAct, build_conv_block
from lidarpan.models.parts import BuildContext, FeatureSpec, FeatureSpecs, Part
from lidarpan.structures.batch import Batch

CAMERA_FEATURES = frozenset({"image", "camera_bev", "depth"})
"""The features that the camera branch provides in `Features.camera`."""


def build_camera_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> ConvNormAct:
    """Build a padded convolution from `in_channels` to `out_channels` with `kernel_size` and `stride`, a BatchNorm
    with the eps of published image models, and ReLU.
    """
    block = build_conv_block(in_channels, out_channels, kernel_size, stride)
    block.norm.eps = 1e-5
    return block


class ImageBackbone(Part):
    """Images to multi-scale features. Reads "pixels", and calls `declare_stages`.

    In the specs of image features, `stride` is in pixels and `shape` is (width, height, 1).
    """

    pixel_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    pixel_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    """With `pixel_mean`, the normalization of RGB values in [0, 1] that precedes `forward`. By default ImageNet's."""

    def declare_stages(self, channels: Sequence[int], strides: Sequence[int]) -> None:
        """Declare the maps that `forward` returns, finest first, with their `channels` and `strides` in pixels."""
        width, height, _ = self.input_specs["pixels"].shape
        for index, (channel_count, stride) in enumerate(zip(channels, strides, strict=True)):
            shape = -(-width // stride), -(-height // stride), 1
            self.output_specs[f"image_stage_{index}"] = FeatureSpec(channel_count, stride, shape)

    def load_pretrained_weights(self) -> None:
        """Load the weights that the settings name, if any. Called only when a training run starts from step 0."""

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Return (M, C, h, w) maps, finest first, for normalized, channels-last (M, 3, H, W) `images`."""


class ImageNeck(Part):
    """Multi-scale image features to one map. Reads `input_specs.image_stages`, and declares "image"."""

    @abstractmethod
    def forward(self, stages: list[Tensor]) -> Tensor:
        """Return the (M, C, h, w) features of M images from the backbone's `stages`, finest first."""


class LiftedFeatures(NamedTuple):
    """The result of a view transform."""

    bev: Tensor
    """(B, C, rows, columns) on the transform's `bev_grid`."""
    depth_logits: Tensor | None = None
    """(B, N, D, h, w) logits over D depth bins, for each pixel of the image features."""
    depth_edges: Tensor | None = None
    """(D + 1,) edges of those bins, in meters along the camera's z axis."""


class ViewTransform(Part):
    """Image features to a BEV map. Reads "image", and calls `declare_outputs`."""

    def __init__(self, settings: Any, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.bev_grid = build_context.build_bev_grid(input_specs.stages[-1])
        """The cells of the neck's input: the coarsest LiDAR stage, or in a camera-only model the grid's voxels."""

    def declare_outputs(self, bev_channels: int, depth_bin_count: int = 0) -> None:
        """Declare "camera_bev" with `bev_channels` and, unless `depth_bin_count` is 0, "depth"."""
        stride = self.input_specs.stages[-1].stride
        self.output_specs["camera_bev"] = FeatureSpec(bev_channels, stride, (*self.bev_grid.shape, 1))
        if depth_bin_count:
            self.output_specs["depth"] = replace(self.input_specs["image"], channels=depth_bin_count)

    @abstractmethod
    def forward(self, image_features: Tensor, batch: Batch) -> LiftedFeatures:
        """Transform the (B × N, C, h, w) `image_features` of `batch.cameras`, which is not None.

        A camera that is not `valid` has arbitrary finite features, which must not contribute to the map.
        """
