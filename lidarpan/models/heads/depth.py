"""The depth head: BEVDepth's supervision of the view transform's depth distribution with projected LiDAR points."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import DEPTH_MAPS
from lidarpan.models.parts import Features, Head
from lidarpan.models.view_transforms.geometry import render_depth_images

LIKELIHOOD_EPSILON = 1e-12


class DepthSettings(Settings):
    weight: NonNegativeFloat = 3.0
    """The factor on the loss."""


class DepthHead(Head):
    """It has no parameters, and needs no labels: its targets are the points of the keyframe."""

    settings_class = DepthSettings
    required_labels = frozenset()
    required_features = frozenset({"depth"})
    outputs = (DEPTH_MAPS,)
    padding_safe = True

    def forward(self, features: Features) -> Tensor:
        """Return the (B, N, h, w, D) float32 probability of each depth bin for the images of `features`."""
        assert features.camera is not None and features.camera.depth_logits is not None
        return features.camera.depth_logits.movedim(2, -1).softmax(-1, dtype=torch.float32)

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        """Return the binary cross-entropy of `outputs` against the bin of each pixel's nearest point of `features`.

        It is summed over bins, and averaged over the pixels whose nearest point is within the bins.
        """
        edges = _get_depth_edges(features)
        batch = features.batch
        depth = render_depth_images(batch, batch.points[:, 4] == 0, self.input_specs["depth"].stride)[..., None]
        is_in_bin = (depth >= edges[:-1]) & (depth < edges[1:])
        # torch's binary_cross_entropy raises on NaN, where a training step must be skipped instead.
        likelihoods = outputs.where(is_in_bin, 1 - outputs)
        pixel_losses = -(likelihoods + LIKELIHOOD_EPSILON).log().sum(-1)
        return {"cross_entropy": self.settings.weight * masked_mean(pixel_losses, is_in_bin.any(-1))}

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        """Return the expectation of the bin centers of `features` under the probabilities `outputs`."""
        edges = _get_depth_edges(features)
        return {DEPTH_MAPS.name: (outputs * ((edges[:-1] + edges[1:]) / 2)).sum(-1)}


def _get_depth_edges(features: Features) -> Tensor:
    assert features.camera is not None and features.camera.depth_edges is not None
    return features.camera.depth_edges
