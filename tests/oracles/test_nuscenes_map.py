"""Ground-truth map rasters against nuscenes-devkit's, on a generated map of irregular, overlapping polygons."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.metrics import DEVKIT
from lidarpan.datasets import caching
from lidarpan.datasets.nuscenes.maps import LAYERS, CityMap
from tests.support.synthetic_datasets import build_pose, write_file

pytestmark = pytest.mark.skipif(not DEVKIT.exists(), reason="`make oracles` sets up nuscenes-devkit")


def generate_city_map(rng):
    unused = ["road_segment", "road_block", "lane", "traffic_light", "lane_connector"]
    city = {name: [] for name in ["node", "polygon", "line", *LAYERS[:-1], "road_divider", "lane_divider", *unused]}

    def add_record(table, **fields):
        city[table].append({"token": f"{table}{len(city[table])}", **fields})
        return city[table][-1]["token"]

    def add_nodes(positions):
        return [add_record("node", x=position.real, y=position.imag) for position in positions]

    def sample_position():
        return complex(*rng.uniform(900, 1200, 2))

    def sample_star_polygon(center, radius, vertex_count):
        return center + radius * rng.uniform(0.6, 1, vertex_count) * np.exp(
            2j * np.pi * np.arange(vertex_count) / vertex_count
        )

    def add_polygon(radius, vertex_count):
        center = sample_position()
        holes = [{"node_tokens": add_nodes(sample_star_polygon(center, radius / 4, 6))}] * int(vertex_count > 8) + [
            {"node_tokens": []}
        ]
        return add_record(
            "polygon", exterior_node_tokens=add_nodes(sample_star_polygon(center, radius, vertex_count)), holes=holes
        )

    for _ in range(4):
        add_record("drivable_area", polygon_tokens=[add_polygon(60, 80), add_polygon(25, 30)])
    for layer in LAYERS[1:-1]:
        for _ in range(60):
            self_intersecting = add_record(
                "polygon",
                exterior_node_tokens=add_nodes(sample_star_polygon(sample_position(), 5, 4)[[0, 2, 1, 3]]),
                holes=[],
            )
            for token in (add_polygon(rng.uniform(0.5, 12), rng.integers(4, 14)), self_intersecting):
                add_record(layer, polygon_token=token, stop_line_type="YIELD")
    for layer in ("road_divider", "lane_divider"):
        for count in [0, *rng.integers(2, 12, 40)]:
            steps = rng.uniform(1, 20, count) * np.exp(1j * (rng.uniform(0, 7) + rng.normal(0, 0.5, count).cumsum()))
            add_record(layer, line_token=add_record("line", node_tokens=add_nodes(sample_position() + steps.cumsum())))
    return city | {"version": "1.3", "canvas_edge": [2000, 2000], "arcline_path_3": {}, "connectivity": {}}


def test_map_raster_matches_devkit_in_every_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path / "cache")
    rng = np.random.default_rng(0)
    path = tmp_path / "maps" / "expansion" / "boston-seaport.json"
    write_file(path, json.dumps(generate_city_map(rng)))
    poses = [build_pose(*rng.uniform(950, 1150, 2), 1.8, rng.uniform(-np.pi, np.pi), 0.02) for _ in range(20)]
    poses.append(build_pose(100, 100))
    write_file(tmp_path / "poses.npy", poses)
    script = Path(__file__).with_name("nuscenes_map_official.py")
    subprocess.run([DEVKIT, script, tmp_path, tmp_path / "poses.npy", tmp_path / "masks.npy"], check=True)
    expected = np.load(tmp_path / "masks.npy")
    city_map = CityMap(path)
    assert (expected.mean(axis=(0, 2, 3)) > 0.01).all()
    actual = np.array([city_map.rasterize_patch(matrix).values for matrix in poses])
    assert (actual != expected).sum(axis=(0, 2, 3)).tolist() == [0] * len(LAYERS)
