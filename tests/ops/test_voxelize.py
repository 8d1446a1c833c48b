from functools import partial

import pytest
import torch
from scipy import ndimage

from lidarpan_ops.capacity import Capacities
from lidarpan_ops.cluster import connected_components
from lidarpan_ops.scatter import Groups, take_rows
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import pillarize, voxelize
from tests.support import reference_ops

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # the interpreter, on the point at -3e38
LOW = (-3.0, -2.0, -1.0)
VOXEL_SIZE = (0.3, 0.4, 0.5)
SHAPE = (20, 11, 4)


def make_point_cloud(count):
    generator = torch.Generator().manual_seed(count)
    points = torch.randn(count, 5, generator=generator) * torch.tensor([2.0, 1.5, 0.7, 1, 1])
    points[::3] = (points[::3] * 10).round() / 10  # on voxel boundaries
    points[5::50, 0] = float("nan")
    points[6::50, 2] = float("inf")
    points[7::50, 1] = -3e38
    return points, torch.tensor([0, 2, 0, 2, 2, -1])[torch.arange(count) % 6]  # sample 1 is empty


def assert_voxels_equal(voxels, expected):
    actual = voxels.level.coordinates()[voxels.level.keys >= 0], voxels.points.rows, voxels.points.rank
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.tolist() == expected_tensor.tolist()


@pytest.mark.parametrize("count", [0, 1, 900])
@pytest.mark.parametrize("clamp", [False, True])
def test_coordinates_indices_and_ranks_match_reference(device, count, clamp):
    points, batch_index = make_point_cloud(count)
    voxels = voxelize(
        points.to(device), LOW, VOXEL_SIZE, SHAPE, batch_index=batch_index.to(device), batch_size=3, clamp=clamp
    )
    assert_voxels_equal(voxels, reference_ops.voxelize_points(points, batch_index, LOW, VOXEL_SIZE, SHAPE, clamp))
    assert (voxels.level.keys >= 0).all()


def test_pillars_have_no_height_limit(device):
    points, batch_index = make_point_cloud(400)
    points[:, 2] *= 1000
    pillars = pillarize(
        points.to(device), LOW[:2], VOXEL_SIZE[:2], SHAPE[:2], batch_index=batch_index.to(device), batch_size=3
    )
    flattened_points = points * torch.tensor([1, 1, 0, 1, 1])
    assert_voxels_equal(
        pillars,
        reference_ops.voxelize_points(
            flattened_points, batch_index, LOW, (*VOXEL_SIZE[:2], 2.0), (*SHAPE[:2], 1), False
        ),
    )


def test_memory_scales_with_voxel_count_not_grid_size(device):
    points, batch_index = make_point_cloud(300)
    grid = (-10.0, -10.0, -5.0), (0.001, 0.001, 0.001), (20_000, 20_000, 10_000)
    voxels = voxelize(points.to(device), *grid, batch_index=batch_index.to(device), batch_size=3)
    assert_voxels_equal(voxels, reference_ops.voxelize_points(points, batch_index, *grid, False))
    assert voxels.level.keys.max() > 2**40
    assert voxels.level.key_set.table.nbytes < 2**21


@pytest.mark.parametrize("scale", [1, 100])
def test_overflowed_buffer_grows_without_dropping_voxels(device, scale):
    points, batch_index = make_point_cloud(900)
    grid = LOW, tuple(size / scale for size in VOXEL_SIZE), tuple(size * scale for size in SHAPE)
    capacities = Capacities()

    def voxelize_prefix(count):
        options = {"batch_index": batch_index[:count].to(device), "batch_size": 3, "capacities": capacities}
        return capacities.run(lambda: voxelize(points[:count].to(device), *grid, **options))

    initial_capacity = voxelize_prefix(10).level.voxel_count
    expected = reference_ops.voxelize_points(points, batch_index, *grid, False)
    assert len(expected[0]) > 4 * initial_capacity
    assert_voxels_equal(voxelize_prefix(900), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("member_count", "group_count", "channels"), [(0, 0, 3), (0, 2, 3), (1, 1, 1), (300, 150, 70), (500, 3, 5)]
)
def test_group_reductions_and_gradients_match_reference(device, reduce, member_count, group_count, channels):
    torch.manual_seed(0)
    indices = torch.randint(-1, max(group_count, 1), (member_count,), dtype=torch.int32)
    values = (
        (torch.randn(member_count, channels) * 4).round().masked_fill(indices[:, None] < 0, float("nan"))
    )  # with ties
    output_gradient = torch.randn(group_count, channels)
    actual_input = values.clone().to(device).requires_grad_()
    reference_input = values.clone().requires_grad_()
    actual = getattr(Groups.from_indices(indices.to(device), group_count), reduce)(actual_input)
    expected = reference_ops.reduce_groups(reference_input, indices, group_count, reduce.replace("max", "amax"))
    torch.testing.assert_close(actual.cpu(), expected)
    actual.backward(output_gradient.to(device))
    expected.backward(output_gradient)
    torch.testing.assert_close(actual_input.grad.cpu(), reference_input.grad)


@pytest.mark.parametrize(("member_count", "group_count"), [(0, 2), (300, 256), (300, 40), (300, 3), (2100, 255)])
def test_groups_are_a_stable_sort_with_ungrouped_members_last(device, member_count, group_count):
    indices = torch.randint(-2, group_count + 1, (member_count,), generator=torch.Generator().manual_seed(0))
    indices[::15] = 1  # one group that is much larger than the mean
    groups = Groups.from_indices(indices.to(device), group_count)
    sort_keys = indices.where((indices >= 0) & (indices < group_count), group_count)
    assert groups.order.tolist() == sort_keys.argsort(stable=True).tolist()
    assert groups.starts.tolist() == [int((sort_keys < group).sum()) for group in range(group_count + 1)]
    expected_ranks = (sort_keys[:, None] == sort_keys).tril(-1).sum(1).where(sort_keys < group_count, -1)
    assert groups.rank.tolist() == expected_ranks.tolist()


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("member_count", [2, 40])
def test_group_max_propagates_nan(device, member_count):
    values = torch.ones(member_count, 2, device=device)
    values[1, 0] = float("nan")
    maximum = Groups.from_indices(torch.zeros(member_count, dtype=torch.int32, device=device), 1).max(values)
    assert maximum.isnan().tolist() == [[True, False]]


def test_calibration_pass_sizes_a_level_by_its_voxels():
    points = torch.rand(50_000, 3, generator=torch.Generator().manual_seed(0)) * 10
    capacities = Capacities()
    voxels = capacities.run(partial(voxelize, points, (0, 0, 0), (1, 1, 1), (10, 10, 10), capacities=capacities))
    assert voxels.level.voxel_count == 1024


def test_capacities_calibrate_once_and_never_shrink():
    points = torch.rand(50_000, 3, generator=torch.Generator().manual_seed(0)) * 10
    capacities = Capacities()
    for count in (50_000, 10):
        capacities.run(partial(voxelize, points[:count], (0, 0, 0), (1, 1, 1), (10, 10, 10), capacities=capacities))
        assert capacities.buffer_sizes == [1280]


def test_take_rows_accumulates_gradients_of_duplicate_indices(device):
    values = torch.arange(6.0, device=device).view(3, 2).requires_grad_()
    actual = take_rows(values, torch.tensor([2, -1, 2, 0], device=device))
    assert actual.tolist() == [[4, 5], [0, 0], [4, 5], [0, 1]]
    actual.backward(torch.arange(8.0, device=device).view(4, 2))
    assert values.grad.tolist() == [[6, 7], [0, 0], [4, 6]]


def test_group_mean_is_deterministic(device):
    points, _ = make_point_cloud(3000)
    points = points.nan_to_num(0, 0, 0).to(device)
    first, second = (voxelize(points, LOW, (2.0, 2.0, 2.0), (3, 2, 1)).points.mean(points) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("count", [0, 1, 200])
def test_dense_round_trip_preserves_features_and_gradients(device, count):
    coordinates = reference_ops.make_random_coordinates(count, SHAPE, batch_indices=(0, 2))
    coordinates = coordinates[torch.randperm(len(coordinates))]
    features = torch.randn(len(coordinates), 3, device=device, requires_grad=True)
    sparse = SparseTensor.from_coordinates(features, coordinates.to(device), SHAPE, 3)
    dense = sparse.dense()
    assert torch.equal(
        dense.permute(0, 4, 2, 1, 3).cpu(), reference_ops.to_dense(features.cpu(), coordinates, SHAPE, 3)
    )
    restored = SparseTensor.from_dense(dense, sparse.level).features
    assert torch.equal(restored, sparse.features)
    restored.square().sum().backward()
    torch.testing.assert_close(features.grad, 2 * features.detach())


def test_from_coordinates_returns_inverse_permutation(device):
    coordinates = reference_ops.make_random_coordinates(50, SHAPE, batch_indices=(0, 2)).flip(0).to(device)
    features = torch.randn(len(coordinates), 3, device=device)
    sparse, inverse_indices = SparseTensor.from_coordinates(features, coordinates, SHAPE, 3, return_inverse=True)
    assert torch.equal(sparse.features[inverse_indices], features)
    assert torch.equal(sparse.level.coordinates()[inverse_indices], coordinates)


@pytest.mark.parametrize("coordinates", [[[0, 1, 1, 1], [0, 1, 1, 1]], [[0, 20, 0, 0], [0, 1, 1, 1]]])
def test_duplicate_or_out_of_range_coordinates_raise_value_error(coordinates):
    with pytest.raises(ValueError, match="coordinates"):
        SparseTensor.from_coordinates(torch.ones(2, 1), torch.tensor(coordinates), SHAPE)


@pytest.mark.parametrize(("count", "shape"), [(0, SHAPE), (150, SHAPE), (500, (30, 25, 1))])
def test_connected_components_match_scipy(device, count, shape):
    coordinates = reference_ops.make_random_coordinates(count, shape, batch_indices=(0, 1))
    level = SparseTensor.from_coordinates(
        torch.ones(len(coordinates), 1, device=device), coordinates.to(device), shape, 2
    ).level
    connectivity = torch.zeros(3, 3, 3, 3).index_fill(0, torch.tensor(1), 1)
    labels, _ = ndimage.label(
        reference_ops.to_dense(torch.ones(len(coordinates), 1), coordinates, shape, 2)[:, 0], connectivity
    )
    components = labels[tuple(coordinates.T.numpy())].tolist()
    assert connected_components(level).tolist() == [components.index(component) for component in components]


def test_float64_points_keep_their_precision_at_utm_coordinates(device):
    low = (450_000.0, 5_400_000.0, 0.0)
    points = torch.tensor([[low[0] + 0.05, low[1] + y, 0.05] for y in (0.05, 0.15, 0.25)], dtype=torch.float64)
    voxels = voxelize(points.to(device), low, (0.1, 0.1, 0.1), (4, 4, 4))
    assert voxels.level.coordinates()[:, 2].tolist() == [0, 1, 2]
