"""Connected components of occupied voxels."""

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator
from lidarpan_ops.sparse import Level


@register_operator("cluster")
def _label_components(keys: Tensor, table: Tensor, tiers: list[int], shape: list[int]) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.int32)


def connected_components(level: Level) -> Tensor:
    """Label each voxel of `level` with the lowest row index of its 26-connected component, as (voxel_count,) int32."""
    return _label_components(level.keys, level.key_set.table, level.key_set.tiers, list(level.shape))
