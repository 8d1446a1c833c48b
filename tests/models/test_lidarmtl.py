"""LidarMTL's per-point tasks: their targets, metrics and heads."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from lidarpan.config import load_config
from lidarpan.errors import InputError
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.preprocessing import get_labeled_bounds
from lidarpan.io.results import write_result
from lidarpan.metrics import Scorer
from lidarpan.metrics.point_values import OUTPUT_NAMES, PointValueScores
from lidarpan.models.network import Network
from lidarpan.models.serialization import save_model
from lidarpan.structures import Boxes, Prediction, Raster, Sample, Sensor, Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.structures.point_targets import PointTargetGenerator
from lidarpan.training.settings import RunSettings
from tests.support import builders
from tests.support.overfitting import evaluate_network, overfit_model

NAN = math.nan
TAXONOMY = Taxonomy(
    things=("car",),
    stuff=("Road", "terrain", "wall"),
    coarse={"flat": ("Road", "terrain"), "any": ("Road", "wall")},
    map_layers=("walkway", "drivable_area"),
)
CAR, ROAD, TERRAIN, WALL, FLAT, ANY = range(6)
# Each row is x, y, z, time lag and label, then the expected foreground, drivable, ground and height.
POINT_CASES = np.array(
    [
        [10.0, 1.0, -1.0, 0, CAR, 1, 1, 0, 1.0],
        [10.5, 0.0, -1.5, 0, CAR, 1, 1, 0, 0.5],
        [11.05, 0.0, -1.0, 0, WALL, NAN, 1, 0, 1.0],  # just outside the car
        [10.0, 0.0, -1.0, 0.1, -1, NAN, 1, NAN, 1.0],  # from a past sweep
        [12.0, 0.0, -2.0, 0, ROAD, 0, 1, 1, 0],
        [30.1, 0.1, -1.0, 0, TERRAIN, 0, 0, 1, 0],
        [30.2, 0.2, -0.8, 0, FLAT, 0, 0, 1, 0],
        [30.3, 0.3, 2.1, 0, ANY, 0, 0, NAN, 3.0],
        [20.5, 5.0, 0.0, 0, CAR, NAN, NAN, 0, NAN],  # in an ignored box, on unknown map, far from any ground
        [-9.0, 0.0, 0.0, 0, WALL, NAN, NAN, 0, NAN],  # outside the annotated region
        [300.0, 0.0, -3.0, 0, ROAD, NAN, NAN, 1, 0],
    ]
)


def build_example_sample():
    points = np.insert(POINT_CASES[:, :4], 3, 0, axis=1).astype(np.float32)
    geometry = np.array([[10, 0, -1, 4, 2, 2, math.pi / 2], [20.5, 5, 0, 1, 1, 1, 0]], np.float32)
    region = Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 50, -50, 50))
    bev = Raster.from_extent(np.array([[[0, 0, 1]], [[1, -1, 0]]], np.int8), (5, 35, -10, 10))
    return Sample(
        "a", points, POINT_CASES[:, 4].astype(np.int32), None, None, Boxes(geometry, np.array([0, -1])), region, bev
    )


def compute_targets(batch, taxonomy=TAXONOMY):
    generator = PointTargetGenerator(taxonomy).to(batch.points.device)
    return {
        name: getattr(generator, f"compute_{name}")(batch).squeeze(1) for name in generator.get_available_targets(batch)
    }


def test_point_targets_match_hand_computed_values(device):
    actual = compute_targets(Batch.from_samples([build_example_sample()]).to(device))
    for column, name in enumerate(("foreground", "drivable", "ground", "height_above_ground"), start=5):
        np.testing.assert_allclose(actual[name].cpu(), POINT_CASES[:, column], atol=1e-6, err_msg=name)
    expected = [[0.75, 0.5, 0.5], [0.5, 0.25, 0.25], *[[NAN] * 3] * 9]  # the car faces +y, so +x is its right
    np.testing.assert_allclose(actual["part_location"].cpu(), expected, atol=1e-6)


def test_point_targets_are_independent_of_batch_and_nan_without_labels():
    sample = build_example_sample()
    unlabeled_sample = Sample("b", sample.points)
    raised_sample = replace(sample, points=sample.points + np.float32([0, 0, 5, 0, 0]))
    assert compute_targets(Batch.from_samples([unlabeled_sample])) == {}
    expected = compute_targets(Batch.from_samples([sample]))
    batched_targets = compute_targets(Batch.from_samples([raised_sample, unlabeled_sample, sample]))
    assert set(expected) == set(OUTPUT_NAMES)
    for name, values in batched_targets.items():
        _, unlabeled_targets, actual = values.chunk(3)
        assert unlabeled_targets.isnan().all()
        torch.testing.assert_close(actual, expected[name], equal_nan=True)


def test_height_target_follows_occluded_slope():
    rng = np.random.default_rng(0)
    xy = rng.uniform(-15, 15, (20000, 2))
    height = rng.uniform(0.3, 3, 20000)
    occluded_mask = (abs(xy - [5, 3]) < [2.3, 1]).all(1)
    z = 0.05 * xy[:, 0] - 0.03 * xy[:, 1] - 1.7 + height * occluded_mask
    points = np.column_stack([xy, z, np.zeros((20000, 2))]).astype(np.float32)
    actual = compute_targets(Batch.from_samples([Sample("a", points, np.where(occluded_mask, CAR, ROAD))]))[
        "height_above_ground"
    ]
    np.testing.assert_allclose(actual, height * occluded_mask, atol=0.06)


def test_point_targets_do_not_synchronize():
    actual = compute_targets(builders.build_batch().to(torch.device("meta")), builders.get_dataset().info.taxonomy)
    assert set(actual) == set(OUTPUT_NAMES)


def compute_metrics(sample, values):
    scorer = Scorer([PointValueScores(TAXONOMY, Sensor())])
    scorer.update(0, sample, Prediction(TAXONOMY, point_values=values))
    return scorer.compute()


def test_metrics_match_hand_computed_values():
    height = np.nan_to_num(POINT_CASES[:, 8], nan=99)
    height[[0, 1, 3, 4]] = NAN, 0.5 - 3, 50, 2  # errors of 1, 3 and 2 among 8 points; the past sweep is not scored
    values = {
        "foreground": np.array([0.9, 0.4, 1, 1, 0.5, 0, 0, 0, 1, 1, 1]),
        "part_location": np.full((11, 3), 0.5),
        "height_above_ground": height,
        "unrelated": np.zeros(2),
    }
    assert compute_metrics(build_example_sample(), values) == pytest.approx(
        {
            "foreground/IoU": 1 / 3,
            "foreground/accuracy": 4 / 6,
            "part_location/MAE": 0.75 / 6,
            "part_location/RMSE": (3 * 0.25**2 / 6) ** 0.5,
            "ground_height/MAE": 6 / 8,
            "ground_height/RMSE": (14 / 8) ** 0.5,
        }
    )
    assert set(compute_metrics(replace(build_example_sample(), boxes=None), values)) == {
        "ground_height/MAE",
        "ground_height/RMSE",
    }


def test_metrics_exclude_ego_vehicle_points():
    points = np.array([[0.5, 0, -1, 0, 0], [5, 0, -1, 0, 0]], np.float32)
    assert (
        compute_metrics(Sample("a", points, np.array([ROAD, ROAD])), {"ground": np.array([NAN, 1])})["ground/IoU"] == 1
    )


@pytest.mark.parametrize("shape", [(5,), (12,), (11, 2)])
def test_metrics_reject_values_of_wrong_shape(shape):
    with pytest.raises(InputError, match="a: 'ground' has the shape"):
        compute_metrics(build_example_sample(), {"ground": np.zeros(shape)})


def build_network(*overrides, **changes):
    torch.manual_seed(0)
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS["lidarmtl"], overrides), "test")
    return Network(settings.build_model_spec(replace(builders.get_dataset().info, **changes)))


@pytest.mark.parametrize(
    ("labels", "heads"),
    [
        ({"boxes"}, {"detection", "foreground", "part_location"}),
        ({"semantic", "map"}, {"drivable", "ground", "ground_height"}),
    ],
)
def test_heads_without_labels_are_omitted(labels, heads):
    model = build_network(labels=frozenset(labels))
    assert set(model.heads) == heads and (model.neck is not None) == ("detection" in heads)


@pytest.mark.parametrize(
    ("change", "message", "heads"),
    [
        ({"stuff": ("wall",)}, "need a class of ground", ["ground", "ground_height"]),
        ({"map_layers": ("walkway",)}, "needs the map layer 'drivable_area'", ["drivable"]),
    ],
)
def test_missing_class_raises_error_with_working_remedy(change, message, heads):
    taxonomy = builders.get_dataset().info.taxonomy.model_copy(update=change)
    with pytest.raises(InputError, match=message):
        build_network(taxonomy=taxonomy)
    assert len(build_network(*(f"model.heads.{head}=null" for head in heads), taxonomy=taxonomy).heads) == 6 - len(
        heads
    )


def test_voxel_target_is_mean_of_labeled_points():
    model = build_network()
    batch = builders.build_batch(0)
    batch = replace(batch, semantic=batch.semantic.where(torch.arange(len(batch.points)) % 3 > 0, -1))
    features = model.extract_features(batch, model.build_voxel_indices(batch))
    head = model.heads["ground"]
    logits = head(features)
    voxel_indices = features.voxels.points.rows
    point_targets = head.truth.compute_ground(batch)[:, 0]
    voxel_targets = torch.stack(
        [point_targets[voxel_indices == voxel_index].nanmean() for voxel_index in range(len(logits))]
    )
    voxel_losses = -(
        voxel_targets * logits[:, 0].sigmoid().log() + (1 - voxel_targets) * (-logits[:, 0]).sigmoid().log()
    )
    assert voxel_targets.isnan().any() and ((voxel_targets > 0) & (voxel_targets < 1)).any()
    torch.testing.assert_close(head.loss(logits, features)["cross_entropy"], voxel_losses.nanmean())


@torch.no_grad()
def test_lateral_decoder_shortcut_sums_adjacent_channels():
    model = build_network("model.backbone={widths: [4], blocks: [0]}").eval()
    batch = builders.build_batch(0)
    (lateral, merge, upsample) = model.backbone.decoder[0]
    stages = model.extract_features(batch, model.build_voxel_indices(batch)).stages
    concatenated = stages[0].replace_features(torch.cat([stages[0].features, lateral(stages[0]).features], 1))
    expected = upsample(
        concatenated.replace_features(merge(concatenated).features + concatenated.features.view(-1, 4, 2).sum(2))
    )
    torch.testing.assert_close(model.backbone.decode(stages, stages[-1]).features, expected.features)


def test_saved_predictions_score_same_as_model(lidarpan, tmp_path):
    model = build_network()
    dataset = builders.get_dataset()
    save_model(model, tmp_path / "model.safetensors")
    predictor = Predictor(model, "cpu")
    points = np.vstack([dataset[0].points, np.full((1, 5), NAN, np.float32)])
    values = predictor(points).point_values
    assert set(values) == set(OUTPUT_NAMES) and values["part_location"].shape == (len(points), 3)
    low, high = np.array(get_labeled_bounds(model.spec.grid)).T
    is_labeled = ((points[:, :3] >= low) & (points[:, :3] < high)).all(axis=1)
    assert is_labeled.mean() > 0.5
    for column in values.values():
        assert np.isnan(column[~is_labeled]).all() and np.isfinite(column[is_labeled]).all()
    # An untrained head predicts level ground at the sensor height below the origin.
    expected_heights = points[is_labeled, 2] + dataset.info.sensor.height
    np.testing.assert_allclose(values["height_above_ground"][is_labeled], expected_heights, atol=1e-5)

    for frame in range(len(dataset)):
        write_result(predictor(dataset[frame].points), tmp_path, dataset[frame].name)
    results = []
    for source in (["--model", "model.safetensors", "--device", "cpu"], ["--predictions", "."]):
        options = "--data", "simulated", "--split", "train", "--json", "scores.out", *builders.SMALL_DATA_OVERRIDES
        status, output, errors = lidarpan("evaluate", *source, *options)
        assert status == 0 and "ground_height" in output, errors
        metrics = json.loads((tmp_path / "scores.out").read_text())
        results.append({name: value for name, value in metrics.items() if not name.startswith("detection")})
    assert len(results[0]) == 10 and results[0] == results[1]


@pytest.mark.slow
def test_lidarmtl_overfits_point_tasks():
    metrics = evaluate_network(*overfit_model("lidarmtl")[:2])
    print({name: round(value, 3) for name, value in metrics.items() if name.count("/") == 1})
    assert min(metrics[f"{name}/IoU"] for name in ("foreground", "drivable", "ground")) > 0.9
    assert metrics["part_location/MAE"] < 0.08 and metrics["ground_height/MAE"] < 0.03
