"""Dense PyTorch reference implementations of the sparse operators."""

import torch
import torch.nn.functional as F


def voxelize_points(points, batch_index, low, voxel_size, shape, clamp):
    """Return voxel coordinates (batch index, x, y, z) in key order, and each point's voxel index and rank in that
    voxel.
    """
    point_coordinates = ((points[:, :3] - torch.tensor(low)) / torch.tensor(voxel_size)).floor().double()
    grid_size = torch.tensor(shape)
    if clamp:
        point_coordinates = point_coordinates.clamp(min=0).minimum(grid_size - 1)
    valid_mask = (
        points[:, :3].isfinite().all(1)
        & (batch_index >= 0)
        & ((point_coordinates >= 0) & (point_coordinates < grid_size)).all(1)
    )
    x, y, z = point_coordinates[valid_mask].long().unbind(1)
    voxel_coordinates, inverse = torch.stack([batch_index[valid_mask].long(), y, x, z], 1).unique(
        dim=0, return_inverse=True
    )
    indices = torch.full((len(points),), -1).masked_scatter(valid_mask, inverse)
    rank = (indices[:, None] == indices[None, :]).tril(-1).sum(1)
    return voxel_coordinates[:, [0, 2, 1, 3]], indices, rank.where(valid_mask, -1)


def reduce_groups(values, indices, group_count, reduce):
    valid_mask = indices >= 0
    index = indices[valid_mask].long()[:, None].expand(-1, values.shape[1])
    is_empty = torch.bincount(index[:, 0], minlength=group_count)[:, None] == 0
    initial_values = values.new_full((group_count, values.shape[1]), float("inf"))
    return initial_values.scatter_reduce(0, index, values[valid_mask], reduce, include_self=False).masked_fill(
        is_empty, 0
    )


def to_dense(features, coordinates, shape, batch_size):
    """Scatter `features` at `coordinates` into a (batch, C, x, y, z) tensor."""
    dense = features.new_zeros(batch_size, *shape, features.shape[1])
    return dense.index_put(tuple(coordinates.T), features).permute(0, 4, 1, 2, 3)


def gather_features(dense, coordinates):
    return dense.permute(0, 2, 3, 4, 1)[tuple(coordinates.T)]


def convolve_dense(dense, weight, window):
    return F.conv3d(dense, weight.permute(4, 3, 0, 1, 2), stride=window.stride, padding=window.padding)


def convolve_dense_transposed(dense, weight, window, shape):
    full = F.conv_transpose3d(dense, weight.permute(3, 4, 0, 1, 2), stride=window.stride)
    (x, y, z) = shape
    (px, py, pz) = window.padding
    return F.pad(full, (0, z, 0, y, 0, x))[..., px : px + x, py : py + y, pz : pz + z]


def compute_output_coordinates(coordinates, shape, batch_size, window):
    """Return the coordinates of the voxels that a strided convolution activates, in key order."""
    occupied = to_dense(torch.ones(len(coordinates), 1), coordinates, shape, batch_size)
    input_counts = convolve_dense(occupied, torch.ones(*window.kernel, 1, 1), window)[:, 0]
    return input_counts.transpose(1, 2).nonzero()[:, [0, 2, 1, 3]]


def make_random_coordinates(count, shape, batch_indices=(0,), seed=0):
    """Return unique (batch index, x, y, z) in key order, including two opposite grid corners if `count` > 2."""
    generator = torch.Generator().manual_seed(seed)
    coordinates = torch.stack(
        [torch.randint(size, (count,), generator=generator) for size in (len(batch_indices), *shape)], 1
    )
    if count > 2:
        coordinates[0] = 0
        coordinates[1] = torch.tensor([len(batch_indices), *shape]) - 1
    coordinates[:, 0] = torch.tensor(batch_indices)[coordinates[:, 0]]
    return coordinates[:, [0, 2, 1, 3]].unique(dim=0)[:, [0, 2, 1, 3]]
