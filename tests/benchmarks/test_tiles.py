import json
import time
from multiprocessing.pool import ThreadPool

import pytest
import torch

from benchmarks import tiles as sweep
from benchmarks.tile_candidates import CHANNEL_PAIRS, Candidate, list_candidates
from lidarpan_ops.sparse import Level
from lidarpan_ops.tiles import MIN_LARGE_ROWS, ConvolutionTiles, gpu_tiles

PORTABLE, PORTABLE_GRADIENT = gpu_tiles(16, 16, 2)
TALL = PORTABLE._replace(rows=128)


def test_portable_sizes_of_every_channel_pair_come_first():
    first_candidates = list_candidates(132)[: 2 * len(CHANNEL_PAIRS)]
    assert [(channels, variants[0]) for channels, variants in first_candidates] == [
        (channels, tiles) for channels in CHANNEL_PAIRS for tiles in gpu_tiles(*channels, 2)
    ]


def test_written_table_is_read_by_gpu_tiles(tmp_path, monkeypatch):
    path = tmp_path / "tables" / "sm_90.json"
    timings = {PORTABLE: {100: 1.0, MIN_LARGE_ROWS: 9.0}, TALL: {100: 2.0, MIN_LARGE_ROWS: 5.0}}
    rows = sweep.write_table({((16, 16), "convolution"): timings}, path)
    assert [(row["ours_ms"], row["peer_ms"]) for row in rows] == [(1.0, 1.0), (5.0, 9.0)]
    monkeypatch.setattr("lidarpan_ops.tiles.get_table_path", lambda device: path)
    actual = [gpu_tiles.__wrapped__(16, 16, 2, torch.device("cuda"), is_large) for is_large in (False, True)]
    assert actual == [(PORTABLE, PORTABLE_GRADIENT), (TALL, PORTABLE_GRADIENT)]


def test_size_class_without_a_level_uses_the_nearest_level(tmp_path):
    timings = {PORTABLE: {100: 1.0, 200: 3.0}, TALL: {100: 2.0, 200: 2.5}}
    sweep.write_table({((16, 16), "convolution"): timings}, tmp_path / "table.json")
    table = json.loads((tmp_path / "table.json").read_text())
    assert ConvolutionTiles(**table["16 to 16, large"]["convolution"]) == TALL


def test_results_after_the_deadline_are_dropped():
    with ThreadPool(1) as pool:
        results = pool.imap_unordered(time.sleep, [0, 1.0])
        assert list(sweep._iterate_until(results, time.monotonic() + 0.5)) == [None]


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_failed_candidates_are_skipped(device, monkeypatch, caplog):
    if device.type == "cpu":
        monkeypatch.setattr(sweep, "_build_timer", lambda: lambda workload: 1.0)
    level = Level.from_keys(torch.arange(0, 60, 6, device=device), (20, 1, 3), 1)[0]
    compiled = [
        (Candidate((16, 16), [PORTABLE._replace(warps=2)]), "compiler error"),
        (Candidate((16, 16), [PORTABLE._replace(block_in=24)]), None),  # not a power of two
        (Candidate((16, 16), [TALL]), None),
    ]
    timings = sweep._measure_candidates(iter(compiled), [[level]])
    assert list(timings[(16, 16), "convolution"]) == [TALL]
    assert "did not compile: compiler error" in caplog.text and "block_in=24" in caplog.text
