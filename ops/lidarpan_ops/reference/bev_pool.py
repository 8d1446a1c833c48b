"""BEV pooling as a scatter of the outer product."""

from torch import Tensor

BIN_CHUNK_SIZE = 8
"""The number of depth bins whose outer product with the features is stored at once."""


def pool_frustum(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    """Return the (`cell_count`, C) sums of (P, D) `depth` times (P, C) `features` at the (P, D) `cell_indices`."""
    safe_indices = cell_indices.long().where((cell_indices >= 0) & (cell_indices < cell_count), cell_count)
    sums = features.new_zeros(cell_count + 1, features.shape[1]).float()
    for start in range(0, depth.shape[1], BIN_CHUNK_SIZE):
        bins = slice(start, start + BIN_CHUNK_SIZE)
        products = (depth[:, bins, None].float() * features[:, None].float()).flatten(0, 1)
        sums = sums.scatter_add(0, safe_indices[:, bins].flatten()[:, None].expand_as(products), products)
    return sums[:-1].to(features.dtype)
