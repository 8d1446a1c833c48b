"""BEV pooling: the sum of depth-weighted image features within each grid cell.

The outer product of the depth distributions and the features is never stored. All sums are deterministic, all shapes
are fixed, and nothing is read back from the device.
"""

from typing import Any

from torch import Tensor

from lidarpan_ops.registry import register_gradient, register_operator


@register_operator("bev_pool")
def _pool_frustum(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    return features.new_empty(cell_count, features.shape[1])


@register_operator("bev_pool")
def _compute_frustum_gradients(
    gradient: Tensor, depth: Tensor, features: Tensor, cell_indices: Tensor
) -> tuple[Tensor, Tensor]:
    return depth.new_empty(depth.shape), features.new_empty(features.shape)


def pool_bev(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    """Sum `depth[p, d] * features[p]` into the cell `cell_indices[p, d]`, over P pixels and D depth bins.

    Args:
        depth: (P, D) weight of each depth bin of each pixel.
        features: (P, C) features of each pixel.
        cell_indices: (P, D) integer cell of each frustum point. One outside [0, `cell_count`), such as -1, is dropped.
        cell_count: The number of cells, over all samples of a batch.

    Returns:
        (`cell_count`, C) sums in the dtype of `features`, accumulated in float32. Gradients flow to `depth` and
        `features`.
    """
    if (
        depth.ndim != 2
        or features.ndim != 2
        or cell_indices.shape != depth.shape
        or features.shape[0] != depth.shape[0]
    ):
        raise ValueError(
            f"depth, features and cell_indices have shapes {tuple(depth.shape)}, {tuple(features.shape)} and "
            f"{tuple(cell_indices.shape)}; expected (P, D), (P, C) and (P, D)."
        )
    if cell_indices.is_floating_point():
        raise ValueError(f"cell_indices has dtype {cell_indices.dtype}; expected an integer dtype.")
    return _pool_frustum(depth, features, cell_indices, cell_count)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_frustum_gradients(gradient, *ctx.saved_tensors), None, None


register_gradient(_pool_frustum, _save_context, _compute_gradients)
