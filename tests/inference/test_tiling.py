"""Large clouds are predicted in tiles. A geometric rule replaces the network, so the expected result is known."""

import numpy as np
import pytest

import lidarpan
from lidarpan.inference.predictor import Predictor
from lidarpan.structures import Boxes, Prediction
from tests.support import builders

ORIGIN = np.array([4e5, 5e6, 300])
CAR_X = np.arange(-145, 146, 5.9)
SLOPE = 0.03


def build_strip():
    """Return a sloped 300 m strip as (N, 4) points, and each point's car index or -1. Intensity encodes that index."""
    rng = np.random.default_rng(0)
    car_indices = np.concatenate([np.full(30_000, -1), np.arange(len(CAR_X)).repeat(200)])
    points = rng.uniform([-150, -10, 0, 0], [150, 10, 0.01, 0], (len(car_indices), 4))
    is_car = car_indices >= 0
    points[is_car, :3] = rng.uniform([-2, -1, 1], [2, 1, 1.5], (is_car.sum(), 3))
    points[is_car, 0] += CAR_X[car_indices[is_car]]
    points[:, 2] += SLOPE * points[:, 0]
    points[:, 3] = (car_indices + 1) / 100
    return points, car_indices


def predict_by_rule(points, alignment, *_):
    """Label points by their height in the model's frame. Cars with an odd number get a box; the map marks y > 0."""
    spec = alignment.spec
    xyz = points[:, :3] @ alignment.model_from_scan[:3, :3].T + alignment.model_from_scan[:3, 3]
    assert (abs(points[:, :2]) <= spec.grid.high[:2]).all()
    is_car = xyz[:, 2] + spec.sensor.height > 0.5
    numbers = np.rint(points[:, 3] * 100).astype(int)
    boxed_numbers = [number for number in np.unique(numbers) if number % 2]
    instance = np.where(numbers > 0, numbers + len(boxed_numbers), 0).astype(np.int32)
    geometry = np.tile(np.float32([0, 0, 0, 4, 2, 1.5, 0]), (len(boxed_numbers), 1))
    for index, number in enumerate(boxed_numbers):
        instance[numbers == number] = index + 1
        geometry[index, :3] = xyz[numbers == number].mean(axis=0)
    boxes = Boxes(geometry, np.zeros(len(geometry), int), np.linspace(0.9, 0.5, len(geometry), dtype=np.float32))
    bev = np.float32(np.arange(64) >= 32)[None, :, None].repeat(64, axis=2)
    extent = (spec.grid.low[0], spec.grid.high[0], spec.grid.low[1], spec.grid.high[1])
    return Prediction(spec.taxonomy, boxes, np.where(is_car, 0, 3).astype(np.int32), instance, bev, extent)


def test_tiles_merge_into_one_box_and_one_instance_per_object(monkeypatch):
    predictor = Predictor(builders.load_starter(finds_ground=True), "cpu")
    monkeypatch.setattr(predictor, "_run_network", predict_by_rule)
    points, car_indices = build_strip()
    points[0] = np.nan
    result = predictor(points + np.append(ORIGIN, 0))

    assert result.semantic[0] == -1
    np.testing.assert_array_equal(result.semantic[1:], np.where(car_indices >= 0, 0, 3)[1:])
    assert (np.diff(result.boxes.score) <= 0).all()
    centers = result.boxes.center - ORIGIN
    np.testing.assert_allclose(np.sort(centers[:, 0]), CAR_X[::2], atol=0.4)
    np.testing.assert_allclose(centers[:, 2], SLOPE * centers[:, 0] + 1.25, atol=0.1)
    car_ids = result.instance[car_indices >= 0].reshape(len(CAR_X), -1)
    assert (car_ids == car_ids[:, :1]).all() and not result.instance[car_indices < 0].any()
    assert sorted(car_ids[:, 0]) == list(range(1, len(CAR_X) + 1))
    np.testing.assert_allclose(centers[car_ids[::2, 0] - 1, 0], CAR_X[::2], atol=0.4)
    x_min, x_max, y_min, y_max = np.subtract(result.bev_extent, ORIGIN[[0, 0, 1, 1]])
    assert x_min < -150 and x_max > 150
    row_y = np.linspace(y_min, y_max, result.bev.shape[1])
    assert result.bev[0, row_y > 3].all() and not result.bev[0, row_y < -3].any()


def detect_cars_by_rule(points, alignment, *_):
    """Return a box for each car in the grid. Intensity is a car's number divided by 1,000, and 0 for the ground."""
    xyz = points[:, :3] @ alignment.model_from_scan[:3, :3].T + alignment.model_from_scan[:3, 3]
    in_grid = (abs(xyz[:, :2]) < alignment.spec.grid.high[:2]).all(axis=1)
    numbers = np.rint(points[:, 3] * 1000).astype(int) * in_grid
    centers = [xyz[numbers == number].mean(axis=0) for number in np.unique(numbers) if number]
    geometry = np.float32([[*center, 4, 2, 1.5, 0] for center in centers]).reshape(-1, 7)
    boxes = Boxes(geometry, np.zeros(len(geometry), int), np.full(len(geometry), 0.9, np.float32))
    return Prediction(alignment.spec.taxonomy, boxes)


def test_parking_lot_larger_than_the_grid_keeps_all_861_cars(monkeypatch):
    predictor = Predictor(builders.load_starter(finds_ground=True), "cpu")
    monkeypatch.setattr(predictor, "_run_network", detect_cars_by_rule)
    rng = np.random.default_rng(0)
    centers = np.stack(np.meshgrid(np.arange(-10, 11) * 6.1, np.arange(-20, 21) * 3.1), axis=-1).reshape(-1, 2)
    cars = rng.uniform([-2, -0.9, -1.2, 0], [2, 0.9, -0.3, 0], (len(centers), 60, 4))
    cars[..., :2] += centers[:, None]
    cars[..., 3] = np.arange(1, len(centers) + 1)[:, None] / 1000
    ground = rng.uniform([-65, -65, -1.8, 0], [65, 65, -1.79, 0], (40_000, 4))
    boxes = predictor(np.vstack([ground, *cars])).boxes
    assert len(boxes) == len(centers) == 861
    assert np.linalg.norm(centers[:, None] - boxes.center[:, :2], axis=2).min(axis=1).max() < 1


def test_tile_option_labels_the_distant_points_of_a_scan():
    predictor = Predictor(builders.build_calibrated_network(), "cpu")
    points = builders.get_dataset()[2].points
    single, tiled = (predictor(points, tile=tile, probabilities=True) for tile in (None, True))
    assert (tiled.semantic >= 0).mean() > max(0.9, (single.semantic >= 0).mean())
    np.testing.assert_allclose(tiled.probabilities.sum(axis=1), tiled.semantic >= 0, atol=1e-4)


@pytest.mark.parametrize("scale", [100, 1000])
def test_cloud_in_another_unit_is_refused(scale):
    predictor = Predictor(builders.load_starter(), "cpu")
    for points in (build_strip()[0], builders.get_dataset()[2].points):
        with pytest.raises(lidarpan.InputError, match="millimeters"):
            predictor(points[:, :3] * scale)
