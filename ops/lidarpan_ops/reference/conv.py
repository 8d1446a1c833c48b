"""Sparse convolution as a gather and a matrix product."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PLANE_OFFSET_COUNT = 9
"""The number of offsets in one z layer of a 3 × 3 × Z kernel."""


def _prepend_zero_row(features: Tensor) -> Tensor:
    return torch.cat([features.new_zeros(1, features.shape[1]), features])


def _apply_epilogue(output: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
    output = output if bias is None else output + bias
    output = output if residual is None else output + residual
    return output.relu() if relu else output


def convolve_features(
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    tiles: Tensor,
    row_count: int,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    transposed: bool,
    mirrored: bool,
) -> Tensor:
    """Convolve (M, in) `features` with (offsets, in, out) `weight` over a map from `reference.maps.build_kernel_map`.

    Returns (`row_count`, out) features after the optional `bias`, `residual` and `relu`. `transposed` swaps the
    channel axes of `weight`, and `mirrored` reverses its offsets.
    """
    weight = weight.mT if transposed else weight
    weight = weight.flip(0) if mirrored else weight
    offset_count, _, out_channels = weight.shape
    padded_features = _prepend_zero_row(features)
    if targets.ndim == 1:
        output = nn.functional.embedding(sources, padded_features).flatten(1) @ weight.flatten(0, 1)
    else:  # an inverse convolution has fewer inputs than outputs, so it multiplies first
        products = (padded_features @ weight.transpose(0, 1).flatten(1)).view(-1, out_channels)
        gathered = nn.functional.embedding((sources * offset_count + targets).T, products)
        first_term, *other_terms = gathered.unbind(0)
        output = sum(other_terms, first_term)
    return _apply_epilogue(output, bias, residual, relu)


class _OffsetGroup(NamedTuple):
    """The part of a kernel map that uses one group of T offsets."""

    sources: Tensor
    """(M, T) the inputs of the M outputs that have any in this group."""
    targets: Tensor
    """(M,) the indices of those outputs. They are unique, so the ScatterND that adds to them has no data race."""


def _split_offsets(sources: Tensor, group_count: int) -> list[_OffsetGroup]:
    """Split the (N, J) map `sources` into `group_count` groups. Offset j is in group j % `group_count`."""
    by_offset = sources.T.unflatten(0, (-1, group_count))
    is_first = torch.arange(by_offset.shape[2], device=sources.device) == 0  # INT8 calibration rejects an empty group
    group_targets = [mask.nonzero()[:, 0] for mask in (by_offset.sum(0) > 0) | is_first]
    return [
        _OffsetGroup(group_sources.index_select(0, targets), targets)
        for group_sources, targets in zip(by_offset.permute(1, 2, 0), group_targets, strict=True)
    ]


class CompactedConvolution:
    """Computes `convolve_features` faster, with data-dependent shapes. An instance caches its maps for one pass.

    About 70% of a voxel's neighbors are absent. So each group of offsets multiplies only the outputs that have an input
    in it. A group is one offset of a 3 × 3 × 3 kernel, and a z layer of a larger one, which keeps the graph small.
    """

    def __init__(self) -> None:
        self._groups_by_map_id: dict[int, tuple[Tensor, list[_OffsetGroup]]] = {}
        """An entry holds its map, so that the id is not reused."""

    def __call__(self, features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor, *options: Any) -> Tensor:
        """Return `convolve_features` of `features`, `weight`, `sources`, `targets` and its remaining `options`."""
        _, _, bias, residual, relu, transposed, mirrored = options
        kernel_depth, remainder = divmod(weight.shape[0], PLANE_OFFSET_COUNT)
        if targets.ndim > 1 or remainder or kernel_depth < 3 or transposed or mirrored:
            return convolve_features(features, weight, sources, targets, *options)
        group_count = weight.shape[0] if kernel_depth == 3 else kernel_depth
        if id(sources) not in self._groups_by_map_id:
            self._groups_by_map_id[id(sources)] = sources, _split_offsets(sources, group_count)
        group_weights = weight.unflatten(0, (-1, group_count)).transpose(0, 1).flatten(1, 2)
        padded_features = _prepend_zero_row(features)
        output = (weight.new_zeros(weight.shape[2]) if bias is None else bias).expand(sources.shape[0], -1)
        for group, group_weight in zip(self._groups_by_map_id[id(sources)][1], group_weights, strict=True):
            products = nn.functional.embedding(group.sources, padded_features).flatten(1) @ group_weight
            output = output.index_add(0, group.targets, products)
        return _apply_epilogue(output, None, residual, relu)
