import math
import subprocess
import sys

import numpy as np
import pytest
import shapely
import torch

from lidarpan_ops.boxes import iou_3d, iou_bev, nms, points_in_boxes
from lidarpan_ops.cpu.boxes import compute_bev_overlap, compute_iou_matrix, find_containing_boxes

# Triton's interpreter computes with NumPy, which warns about the NaN rows that these tests pass on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_random_boxes(*shape, extent=4.0):
    low = torch.tensor([-extent, -extent, -1, 0.3, 0.3, 0.3, -7])
    high = torch.tensor([extent, extent, 1, 5, 3, 3, 7])
    return low + (high - low) * torch.rand(*shape, 7)


def make_lattice_boxes(count):
    """Boxes that often share edges and corners, contain each other or coincide."""
    return torch.cat(
        [
            torch.randint(-2, 3, (count, 3)) / 2,
            torch.randint(1, 4, (count, 3)),
            torch.randint(-4, 5, (count, 1)) * math.pi / 2,
        ],
        dim=1,
    )


def to_bev_polygon(box):
    x, y, _, length, width, _, yaw = box.tolist()
    axis_aligned = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return shapely.affinity.translate(shapely.affinity.rotate(axis_aligned, yaw, (0, 0), use_radians=True), x, y)


def compute_reference_iou(a, b, use_3d=False):
    a = a.double()
    b = b.double()
    polygons_a, polygons_b = (np.array([to_bev_polygon(box) for box in boxes]) for boxes in (a, b))
    intersection = torch.from_numpy(shapely.area(shapely.intersection(polygons_a[:, None], polygons_b, grid_size=1e-9)))
    a = a[:, None]
    if use_3d:
        top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[:, 2] + b[:, 5] / 2)
        bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[:, 2] - b[:, 5] / 2)
        intersection = intersection * (top - bottom).clamp(min=0)
    sizes = slice(3, 5 + use_3d)
    return intersection / (a[..., sizes].prod(-1) + b[:, sizes].prod(-1) - intersection)


def compute_reference_nms(boxes, scores, threshold, groups, valid):
    valid_indices = valid.nonzero()[:, 0].tolist()
    iou = compute_reference_iou(boxes[valid_indices], boxes[valid_indices])
    suppresses = (iou > threshold) & (groups[valid_indices, None] == groups[valid_indices])
    kept_indices = []
    for index in sorted(range(len(valid_indices)), key=lambda index: -scores[valid_indices[index]]):
        if not suppresses[index, kept_indices].any():
            kept_indices.append(index)
    return sorted(valid_indices[index] for index in kept_indices)


def compute_reference_inside_mask(points, boxes, margin):
    """Return an (N, K) mask of which `points` are inside which `boxes`."""
    offset = points[:, None, :3].double() - boxes[:, :3]
    boxes = boxes.double()
    local_xy = torch.complex(offset[..., 0], offset[..., 1]) * torch.exp(-1j * boxes[:, 6])
    return (torch.stack([local_xy.real, local_xy.imag, offset[..., 2]], -1).abs() <= boxes[:, 3:6] / 2 + margin).all(-1)


def find_first_true(inside):
    return torch.where(inside.any(1), inside.int().argmax(1), -1).int()


@pytest.mark.parametrize("make_boxes", [make_random_boxes, make_lattice_boxes])
@pytest.mark.parametrize("translation", [0, 30_000])
def test_iou_matches_shapely(device, make_boxes, translation):
    a = make_boxes(30)
    b = make_boxes(23)
    a[:, :3] += translation
    b[:, :3] += translation
    for iou, use_3d in ((iou_bev, False), (iou_3d, True)):
        expected = compute_reference_iou(a, b, use_3d)
        assert (expected > 0).sum() > 50
        torch.testing.assert_close(iou(a.to(device), b.to(device)).cpu(), expected.float(), rtol=0, atol=2e-6)
        np.testing.assert_allclose(compute_iou_matrix(a.numpy(), b.numpy(), use_3d), expected, rtol=0, atol=1e-8)


def test_iou_matches_analytic_values(device):
    cube = [0, 0, 0, 2, 2, 2, 0]
    cases = [
        (cube, 1, 1),
        ([1, 0, 1, 2, 2, 2, 0], 1 / 3, 1 / 7),
        ([0, 0, 0, 2, 2, 2, math.pi / 4], 0.5**0.5, 0.5**0.5),
        ([0, 0, 0, 1, 1, 1, 0.3], 1 / 4, 1 / 8),
        ([2, 0, 0, 2, 2, 2, 0], 0, 0),
        ([0, 0, 2, 2, 2, 2, 0], 1, 0),
        ([0, 0, 0, 0, 0, 0, 0], 0, 0),
        ([0, 0, 0, -1, -1, 1, 0], 0, 0),
    ]
    boxes, expected_bev, expected_3d = (torch.tensor(column, device=device) for column in zip(*cases, strict=True))
    for iou, expected in ((iou_bev, expected_bev), (iou_3d, expected_3d)):
        torch.testing.assert_close(iou(boxes[:1], boxes)[0], expected)
        torch.testing.assert_close(iou(boxes, boxes[:1])[:, 0], expected)
        assert iou(boxes[-2:], boxes[-2:]).eq(0).all()
    assert compute_bev_overlap(np.array(cube, np.float32), np.array([1.5, 1, 9, 2, 2, 2, 0])) == 0.5


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-6, 1e-4])
def test_iou_is_near_one_for_nearly_identical_boxes(device, noise):
    a = make_random_boxes(200, extent=80)
    b = a + noise * torch.randn_like(a)
    b[::2, 6] += math.pi
    iou = iou_3d(a.to(device), b.to(device), aligned=True)
    assert iou.max() <= 1 and iou.min() > 1 - 1e-5 - 40 * noise


def test_iou_is_exactly_zero_for_disjoint_boxes(device):
    a = make_random_boxes(30)
    b = make_random_boxes(30)
    assert torch.equal(iou_bev(a.to(device), b.to(device)).cpu() == 0, compute_reference_iou(a, b) == 0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_iou_is_zero_for_non_finite_boxes(device, value):
    finite = torch.tensor([[0, 0, 0, 4, 2, 2, 0.5]], device=device)
    non_finite = finite.repeat(7, 1).fill_diagonal_(value)
    assert (
        iou_3d(non_finite, finite).eq(0).all()
        and iou_3d(finite, non_finite).eq(0).all()
        and iou_3d(non_finite, non_finite).eq(0).all()
    )


def test_batched_and_aligned_iou_match_reference(device):
    a = make_random_boxes(3, 5, extent=2).requires_grad_()
    b = make_random_boxes(3, 9, extent=2)
    expected = torch.stack([compute_reference_iou(*pair, True) for pair in zip(a.detach(), b, strict=True)]).float()
    a = a.to(device)
    b = b.to(device)
    actual = iou_3d(a, b)
    assert not actual.requires_grad
    torch.testing.assert_close(actual.cpu(), expected)
    torch.testing.assert_close(iou_3d(a, b[:, :5], aligned=True).cpu(), expected.diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize(("count", "threshold"), [(1, 0.5), (32, 0.0), (33, 0.3), (130, 0.1)])
def test_nms_matches_greedy_reference(device, count, threshold):
    boxes = make_random_boxes(2, count, extent=6)
    scores = torch.randint(20, (2, count)) / 20
    groups = torch.randint(2, (2, count))
    valid = torch.rand(2, count) < 0.85
    boxes[0, ~valid[0]] = scores[0, ~valid[0]] = math.nan
    keep_mask = nms(boxes.to(device), scores.to(device), threshold, groups.to(device), valid.to(device))
    for batch_index in range(2):
        expected = compute_reference_nms(
            boxes[batch_index], scores[batch_index], threshold, groups[batch_index], valid[batch_index]
        )
        assert keep_mask[batch_index].nonzero()[:, 0].tolist() == expected


def test_nms_suppressed_box_does_not_suppress_others(device):
    """Each box in the chain overlaps only its neighbors, and all scores are equal."""
    boxes = torch.tensor([[step, 0, 0, 1.8, 1, 1, 0] for step in range(70)], device=device)
    scores = torch.ones(70, device=device)
    assert nms(boxes, scores, 0.2).tolist() == [True, False] * 35
    assert nms(boxes, scores, 0.3).all()
    scores[0] = math.nan
    assert nms(boxes, scores, 0.2).tolist() == [False, True] * 35


def test_nms_threshold_is_strict(device):
    boxes = torch.tensor([[0, 0, 0, 2, 2, 2, 0], [0, 0, 0, 2, 1, 2, 0.0]], device=device)
    assert nms(boxes, torch.tensor([1.0, 2], device=device), 0.5).all()
    assert nms(boxes, torch.tensor([1.0, 2], device=device), 0.499).tolist() == [False, True]


@pytest.mark.parametrize("margin", [0.0, 0.3, -0.4])
def test_points_in_boxes_matches_brute_force(device, margin):
    points = torch.randn(300, 5) * torch.tensor([4, 4, 0.7, 1, 1])
    boxes = make_random_boxes(3, 40, extent=6)
    batch_index = torch.randint(-1, 3, (300,)).int()
    valid = torch.rand(3, 40) < 0.8
    boxes[0, ~valid[0]] = points[::17, 0] = points[::19, 2] = math.nan
    points[::23, 1] = boxes[1, 0, 3] = math.inf
    inside = torch.zeros(300, 40, dtype=torch.bool)
    for index in range(3):
        valid_mask = valid[index] & boxes[index].isfinite().all(1)
        inside |= (
            compute_reference_inside_mask(points, boxes[index], margin) & valid_mask & (batch_index == index)[:, None]
        )
    actual = points_in_boxes(points.to(device), boxes.to(device), batch_index.to(device), valid.to(device), margin)
    assert inside.any(1).sum() > 10
    assert torch.equal(actual.cpu(), find_first_true(inside))


def test_points_on_box_faces_are_inside(device):
    points = torch.tensor([[2, 1, 0.5], [2.01, 0, 0], [0, 0, -0.51]], device=device)
    box = torch.tensor([[0, 0, 0, 4, 2, 1, 0.0]], device=device)
    assert points_in_boxes(points, box).tolist() == [0, -1, -1]
    assert points_in_boxes(points, box, margin=0.02).tolist() == [0, 0, 0]


def test_spatial_hash_handles_huge_empty_and_distant_boxes():
    boxes = make_random_boxes(150, extent=900)
    boxes[75:] = boxes[:75] + 0.3
    boxes[3, :2] = 1e30
    boxes[5, 3:5] = 0
    boxes[-1, 3:5] = 1500
    points = boxes[torch.randint(150, (9000,)), :3] + torch.randn(9000, 3)
    expected = find_first_true(compute_reference_inside_mask(points, boxes, 0.1))
    assert torch.equal(points_in_boxes(points, boxes, margin=0.1), expected)
    np.testing.assert_array_equal(find_containing_boxes(points.numpy(), boxes.numpy(), 0.1), expected)

    boxes = boxes[6:]
    scores = torch.rand(144)
    valid = torch.ones(144, dtype=torch.bool)
    assert nms(boxes, scores, 0.0).nonzero()[:, 0].tolist() == compute_reference_nms(boxes, scores, 0.0, valid, valid)


def test_empty_inputs_give_correct_shapes(device):
    boxes = make_random_boxes(3).to(device)
    empty = torch.zeros(0, 7, device=device)
    assert iou_bev(empty, boxes).shape == (0, 3) and iou_3d(boxes, empty).shape == (3, 0)
    assert iou_bev(empty, empty, aligned=True).shape == (0,)
    assert nms(empty, empty[:, 0], 0.5).shape == (0,)
    assert nms(empty.expand(2, 0, 7), empty[:, 0].expand(2, 0), 0.5).shape == (2, 0)
    assert points_in_boxes(empty, boxes).shape == (0,)
    assert points_in_boxes(boxes, empty).tolist() == [-1] * 3
    assert find_containing_boxes(np.zeros((2, 3), np.float32), np.zeros((0, 7), np.float32), 0.0).tolist() == [-1] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda boxes: iou_bev(boxes[..., :5], boxes), "must be"),
        (lambda boxes: iou_bev(boxes[:1], boxes), "equal batch sizes"),
        (lambda boxes: iou_bev(boxes[:, :1], boxes, aligned=True), "equal shapes"),
        (lambda boxes: nms(boxes, boxes[0, :, 0], 0.5), "scores"),
        (lambda boxes: nms(boxes, boxes[..., 0], -1), "threshold"),
        (lambda boxes: points_in_boxes(boxes[0, :, :2], boxes[0]), "points"),
        (lambda boxes: points_in_boxes(boxes[0], boxes), "batch_index is required"),
        (lambda boxes: points_in_boxes(boxes[0], boxes, torch.zeros(2)), "batch_index must"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_random_boxes(2, 3))


def test_operators_pass_opcheck(device):
    boxes = make_random_boxes(2, 4).to(device)
    order = boxes[..., 0].argsort()
    valid = boxes[..., 1] > 0
    ops = torch.ops.lidarpan
    torch.library.opcheck(ops.compute_box_iou, (boxes, boxes[:, :3], True))
    torch.library.opcheck(ops.apply_box_nms, (boxes, order, order % 2, valid, 0.1))
    torch.library.opcheck(ops.locate_points_in_boxes, (boxes[0], boxes, order[0].int() % 2, valid, 0.1))


def test_torch_compile_matches_eager(device):
    def decode_boxes(boxes, scores, points):
        keep_mask = nms(boxes, scores, 0.1)
        return (
            keep_mask,
            iou_bev(boxes, boxes),
            iou_3d(boxes, boxes, True),
            points_in_boxes(points, boxes, valid=keep_mask),
        )

    inputs = make_random_boxes(12).to(device), torch.rand(12).to(device), torch.randn(40, 4).to(device)
    compiled = torch.compile(decode_boxes, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), decode_boxes(*inputs), rtol=0, atol=0)


def test_numpy_functions_need_neither_torch_nor_threads():
    script = """
import sys, numba, numpy as np
from lidarpan_ops.cpu.boxes import compute_iou_matrix, find_containing_boxes
boxes = np.ones((1, 7), np.float32)
assert compute_iou_matrix(boxes, boxes, True) == 1 and find_containing_boxes(boxes, boxes, 0.0) == 0
assert "torch" not in sys.modules
numba.threading_layer()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Threading layer is not initialized" in result.stderr


def test_float64_inputs_keep_their_precision_at_utm_coordinates(device):
    origin = torch.tensor([450_000.0, 5_400_000.0, 0], dtype=torch.float64)
    boxes = torch.tensor([[0, y, 0, 0.8, 0.6, 1.7, 0] for y in (0.26, 0.74)], dtype=torch.float64)
    boxes[:, :3] += origin
    points = origin + torch.tensor([[0, y, 0] for y in (-0.05, -0.03, 0.57, 1.03, 1.05)], dtype=torch.float64)
    boxes = boxes.to(device)
    assert iou_bev(boxes[:1], boxes[1:]).item() == pytest.approx(0.12 / 1.08, abs=1e-6)
    assert nms(boxes, torch.tensor([0.9, 0.8], device=device), 0.12).tolist() == [True, True]
    assert points_in_boxes(points.to(device), boxes).tolist() == [-1, 0, 1, 1, -1]
