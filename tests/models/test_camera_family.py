"""Tests that every shipped camera model must pass. A model needs a file in small_cameras/ and an `EXPECTED` entry."""

import json
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import lidarpan as library
from lidarpan.datasets.opening import open_dataset
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.structures.batch import Batch
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from tests.models.test_family import (
    NAN,
    NoHostTensors,
    assert_predictions_close,
    get_model_overrides,
    run_backward,
    run_backward_on_meta_device,
)
from tests.support import builders
from tests.support.overfitting import evaluate_network, overfit_model

SMALL_IMAGE_OVERRIDE = "data.cameras={image_size: [32, 64]}"


class Expectation(NamedTuple):
    results: set[str]
    """The fields of a `Prediction` that are not None."""
    min_scores: dict[str, float]
    """The metrics that validation reports, each with the score that overfitting must exceed."""
    overfitting_overrides: tuple[str, ...] = (SMALL_IMAGE_OVERRIDE,)


BOXES_AND_MAP = {"detection/mAP": 0.8, "bev/mIoU": 0.8}
DEPTH = {"depth/delta1": 0.7}
EXPECTED = {
    "bevfusion": Expectation({"boxes", "instance", "bev"}, BOXES_AND_MAP),
    # The training targets themselves score a delta1 of 0.58 on the small images, and 0.86 at the config's image size.
    "bevfusion-tiny": Expectation({"boxes", "instance", "bev", "depth"}, BOXES_AND_MAP | DEPTH, ()),
    "lss": Expectation({"boxes", "instance", "bev"}, BOXES_AND_MAP),
    "matrixvt": Expectation({"boxes", "instance", "depth"}, {"detection/mAP": 0.8} | DEPTH),
    "m2bev": Expectation({"boxes", "instance", "bev"}, BOXES_AND_MAP),
    "lidarmultinet-fusion": Expectation(
        {"boxes", "semantic", "instance", "bev"}, BOXES_AND_MAP | {"semantic/mIoU": 0.8, "panoptic/PQ": 0.8}
    ),
}
parametrize_models = pytest.mark.parametrize("name", builders.SMALL_CAMERA_MODELS)


def get_overrides(name):
    return [*get_model_overrides(name), SMALL_IMAGE_OVERRIDE, "data.simulator.camera_count=2"]


def build_network_and_samples(name):
    settings = library.load_settings(builders.get_small_config_path(name), *get_overrides(name))
    dataset = open_dataset(settings.data, "train")
    torch.manual_seed(0)
    return library.build_model(settings), [replace(dataset[0], cameras=dataset[0].cameras[:1]), dataset[2]]


@parametrize_models
def test_model_trains_evaluates_saves_loads_and_predicts(name, lidarpan, tmp_path):
    config_path = builders.get_small_config_path(name)
    status, _, errors = lidarpan("train", config_path, "--steps", 2, "--out", "run", *get_overrides(name))
    assert status == 0, errors
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    scores = [record for record in records if record["split"] == "val"][-1]
    assert EXPECTED[name].min_scores.keys() <= scores.keys()
    predictor = library.load(tmp_path / "run/last.safetensors", device="cpu")
    assert predictor.spec.camera_names == ("camera_0", "camera_1")
    assert any(key.startswith("without_images/") for key in scores) != predictor.spec.is_camera_only
    sample = library.build_dataset(library.load_settings(config_path, *get_overrides(name)), "val")[0]
    prediction = predictor(sample, min_score=0)
    results = {key for key in ("boxes", "semantic", "instance", "bev", "depth") if getattr(prediction, key) is not None}
    assert results == EXPECTED[name].results
    batch = Batch.from_samples([sample])
    inverted_batch = replace(batch, cameras=replace(batch.cameras, images=255 - batch.cameras.images))
    assert not torch.equal(*(predictor.network.extract_features(inputs).bev for inputs in (batch, inverted_batch)))


@parametrize_models
def test_backward_reaches_camera_branch_without_synchronizing(name):
    network, samples = build_network_and_samples(name)
    batch = Batch.from_samples(samples)
    run_backward(network, batch)
    gradients = {key: parameter.grad for key, parameter in network.named_parameters() if "camera" in key}
    assert [key for key, gradient in gradients.items() if gradient is None or not gradient.any()] == []
    network.zero_grad()
    run_backward_on_meta_device(network, batch)


@parametrize_models
@torch.no_grad()
def test_norm_fusion_batching_and_padding_preserve_predictions(name, monkeypatch):
    network, samples = build_network_and_samples(name)
    builders.calibrate_batch_norms(network, Batch.from_samples(samples))
    single_batch, pair_batch = (
        Batch(batch.points, batch.batch_index, batch.batch_size, cameras=batch.cameras)
        for batch in (Batch.from_samples(samples[:1]), Batch.from_samples(samples))
    )
    expected = network.eval()(single_batch)
    fuse_batch_norms(network)
    assert_predictions_close(network(pair_batch), expected, pair_batch.batch_index == 0)
    assert network.padding_safe
    padded = replace(
        single_batch,
        points=torch.cat([single_batch.points, torch.full((37, 5), NAN)]),
        batch_index=torch.cat([single_batch.batch_index, single_batch.batch_index.new_full((37,), -1)]),
    )
    capacities = Capacities()
    with monkeypatch.context() as patch:
        patch.setattr(SparseTensor, "__post_init__", lambda x: x.features.masked_fill_(x.level.keys[:, None] < 0, NAN))
        assert_predictions_close(capacities.run(lambda: network(padded, capacities)), expected, slice(-37))
    network = network.to("meta")
    padded = padded.to("meta")
    with NoHostTensors():
        network(padded, Capacities())


@pytest.mark.slow
@parametrize_models
def test_model_overfits_all_tasks(name):
    network, scans, _ = overfit_model(name, *EXPECTED[name].overfitting_overrides)
    scores = evaluate_network(network, scans)
    min_scores = EXPECTED[name].min_scores
    print(name, {key: scores[key] for key in min_scores})
    assert {key: scores[key] for key, min_score in min_scores.items() if not scores[key] > min_score} == {}


@pytest.mark.slow
@parametrize_models
def test_full_size_model_runs_forward_and_backward_on_meta_device(name):
    pytest.importorskip("timm")
    settings = library.load_settings(name)
    network = library.build_model(settings)
    run_backward_on_meta_device(network, Batch.from_samples([open_dataset(settings.data, "train")[0]]))
    assert [key for key, parameter in network.named_parameters() if parameter.grad is None] == []
