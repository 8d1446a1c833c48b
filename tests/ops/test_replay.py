"""Size buckets, padding and buffer growth of `Replays`, with CUDA graphs on a GPU and operator traces otherwise."""

import gc
from unittest.mock import MagicMock

import pytest
import torch

from lidarpan_ops import replay
from lidarpan_ops.conv import SparseConv3d
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import voxelize
from tests.support.cuda_emulation import DEVICE, track_graph_captures

pytestmark = pytest.mark.gpu


def make_forward_function(layer):
    def run_forward(points, batch_index, capacities=None):
        voxels = voxelize(points, (0, 0, 0), (1, 1, 1), (24, 24, 8), batch_index=batch_index, capacities=capacities)
        return layer(SparseTensor(voxels.points.mean(points), voxels.level)).dense()

    return run_forward


@torch.no_grad()
def test_replays_match_eager_for_varying_sizes_and_densities(monkeypatch):
    torch.manual_seed(0)
    compute = make_forward_function(SparseConv3d(3, 16).to(DEVICE))
    captures = track_graph_captures(monkeypatch)
    replays = replay.Replays(compute, (float("nan"), -1), DEVICE)

    def assert_matches_eager(point_count, extent):
        points = torch.rand(point_count, 3, device=DEVICE) * extent
        batch_index = torch.zeros(point_count, device=DEVICE).int()
        torch.testing.assert_close(replays(points, batch_index), compute(points, batch_index))

    for point_count in (1020, 1000, 900, 1010):
        assert_matches_eager(point_count, 3)
    assert len(captures) == 1
    for point_count, extent in [(1000, 8), (1000, 8), (1000, 3)]:  # same point count, many more voxels
        assert_matches_eager(point_count, extent)
    assert len(captures) == 2
    for point_count in (0, 0, 1, 10_000, 10_000, *range(100, 800, 64), 1000):
        assert_matches_eager(point_count, 8)
    assert len(replays._buckets) == replay.MAX_CACHED_BUCKETS


@torch.no_grad()
def test_rows_of_earlier_calls_become_padding(monkeypatch):
    track_graph_captures(monkeypatch)
    replays = replay.Replays(lambda values, capacities: values.clone(), [-1], DEVICE)
    for row_count in (40, 40, 64, 10, 10, 30, 0, 63):
        assert replays(torch.ones(row_count)).tolist() == [1] * row_count + [-1] * (64 - row_count)


def test_padding_is_restored_after_compute_has_modified_it(monkeypatch):
    track_graph_captures(monkeypatch)
    replays = replay.Replays(lambda values, capacities: (values.clone(), values.zero_()), [-1], DEVICE)
    for _ in range(3):
        actual = replays(torch.ones(40))[0].tolist()
    assert actual == [1] * 40 + [-1] * 24


@torch.no_grad()
def test_graph_stays_valid_after_another_is_recaptured(monkeypatch):
    torch.manual_seed(0)
    sparse_forward = make_forward_function(SparseConv3d(3, 16).to(DEVICE))
    weight = torch.randn(11 * 11 * 3 * 16, 64, device=DEVICE)

    def run_forward(*inputs):  # a matmul with a large inner dimension, which uses the cuBLAS workspace
        return sparse_forward(*inputs).flatten(1).expand(8, -1).contiguous() @ weight

    captures = track_graph_captures(monkeypatch)
    replays = replay.Replays(run_forward, (0, -1), DEVICE)
    for point_count, extent in [(1000, 3), (1000, 3), (4000, 3), (4000, 3), (1000, 8), (1000, 8), (4000, 3)]:
        points = torch.rand(point_count, 3, device=DEVICE) * extent
        batch_index = torch.zeros(point_count, device=DEVICE).int()
        torch.testing.assert_close(replays(points, batch_index), run_forward(points, batch_index))
    assert len(captures) == 3


def test_garbage_collection_is_paused_only_during_capture(monkeypatch):
    if DEVICE.type == "cpu":
        for name in ("CUDAGraph", "Stream", "current_stream", "stream", "graph"):
            monkeypatch.setattr(torch.cuda, name, MagicMock())
    values = torch.zeros(1, device=DEVICE)
    states = []
    replay.GraphRecorder(torch.device("cuda"))(lambda: states.append(gc.isenabled()) or values.add_(1))
    assert states == [True, False]  # the warm-up, then the capture
    assert gc.isenabled()


@torch.no_grad()
def test_capture_failure_falls_back_to_eager(monkeypatch, caplog):
    def raise_capture_error(*arguments):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(replay.GraphRecorder, "__call__", raise_capture_error)
    compute = make_forward_function(SparseConv3d(3, 16).to(DEVICE))
    replays = replay.Replays(compute, (0, -1), DEVICE)
    inputs = (torch.rand(99, 3) * 8, torch.zeros(99).int())
    for _ in range(3):
        torch.testing.assert_close(replays(*inputs), compute(*(values.to(DEVICE) for values in inputs)))
    assert caplog.text.count("without a CUDA graph") == 1
