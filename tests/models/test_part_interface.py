"""The interface for custom parts: declared features and outputs, and rejection of parts written for 0.2.0."""

import json
from dataclasses import replace
from textwrap import dedent

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lidarpan import InputError
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.tta import predict_with_tta
from lidarpan.models.heads.semantic import PointSemanticHead
from lidarpan.models.network import Network
from lidarpan.models.outputs import PROBABILITIES, OutputSpec, average_tensors, select_producers
from lidarpan.models.parts import Head, Part
from lidarpan.models.serialization import load_model
from lidarpan.models.task_interaction.cross_task import CrossTaskDecoder
from lidarpan.structures import Scan
from lidarpan.structures.batch import Batch
from tests.support import builders

CENTERED_GRID = "data.grid={low: [-12.8, -12.8, -3], high: [12.8, 12.8, 1.8]}"
SECOND_BOX_HEAD = "model.heads.second={type: anchor, min_score: 0.005}"


class CoordinateHead(Head):
    """Outputs each point's own coordinates under all three per-point kinds."""

    required_labels = frozenset()
    outputs = (OutputSpec("scalar_x"), OutputSpec("position", "vector"), OutputSpec("first_x", "view_dependent"))

    def forward(self, features):
        return features.batch.points

    def loss(self, outputs, features):
        return {}

    def decode(self, outputs, features):
        return {"scalar_x": outputs[:, 0], "position": outputs[:, :3], "first_x": outputs[:, 0]}


class IncompleteHead(CoordinateHead):
    outputs = (*CoordinateHead.outputs, OutputSpec("missing"))


class UndeclaredFeatureHead(CoordinateHead):
    def __init__(self, settings, build_context, input_specs):
        super().__init__(settings, build_context, input_specs)
        self.layer = nn.Linear(input_specs["voxel"].channels, 1)


class EnsembleHead(PointSemanticHead):
    outputs = (replace(PROBABILITIES, combine=average_tensors),)


def format_head(task, head_class):
    return f"model.heads.{task}={{type: '{__name__}:{head_class.__name__}'}}"


def extract_features(network, batch):
    return network.extract_features(batch, network.build_voxel_indices(batch))


@pytest.mark.parametrize("overrides", [[], ["model.exchange={type: cross_task, layers: 1, centres: 8}"]])
@torch.no_grad()
def test_feature_specs_match_computed_features(overrides):
    network = builders.build_network(*overrides).eval()
    features = extract_features(network, builders.build_batch(0))
    specs = network.feature_specs
    assert features.batch.points.shape[1] == specs["points"].channels
    assert features.voxel_features.shape[1] == specs["voxel"].channels
    assert features.bev.shape[1:] == (specs["bev"].channels, specs["bev"].shape[1], specs["bev"].shape[0])
    for index, (stage, spec) in enumerate(zip(features.stages, specs.stages, strict=True)):
        assert (stage.features.shape[1], 2**index, stage.level.shape) == (spec.channels, spec.stride, spec.shape)
    assert isinstance(network.exchange, CrossTaskDecoder) == bool(overrides)
    assert all(part.build_context is network.build_context for part in network.modules() if isinstance(part, Part))


def test_undeclared_feature_is_rejected_at_build():
    with pytest.raises(InputError, match=r"'voxel'.* required_features"):
        builders.build_network(format_head("custom", UndeclaredFeatureHead))


@torch.no_grad()
def test_decode_must_return_declared_outputs():
    network = builders.build_network(format_head("custom", IncompleteHead)).eval()
    with pytest.raises(InputError, match=r"model\.heads\.custom: decode returned .* 'missing'"):
        network(builders.build_batch(0))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (SECOND_BOX_HEAD, "'detection' and 'second' each produce 'boxes'"),
        ("model.heads.second={type: point_semantic}", "'semantic' and 'second' each produce 'probabilities'"),
        (format_head("second", EnsembleHead), "'semantic' and 'second' each produce 'probabilities'"),
        ("model.heads={a: {type: foreground}, b: {type: foreground}}", "'a' and 'b' each produce 'foreground'"),
        ("model.auxiliary_heads=[detector]", "there is no head 'detector'"),
    ],
)
def test_second_producer_is_rejected_at_load(override, message):
    with pytest.raises(InputError, match=message):
        builders.build_settings(override)


@pytest.mark.parametrize("output", [OutputSpec("semantic"), OutputSpec("depth", "bev"), OutputSpec("boxes")])
def test_output_that_results_cannot_hold_is_rejected(output):
    with pytest.raises(InputError, match=f"'custom' declares the output '{output.name}'"):
        select_producers({"custom": [output]})


@torch.no_grad()
def test_producers_are_merged_by_declared_combine():
    overrides = format_head("semantic", EnsembleHead), format_head("second", EnsembleHead), "model.refinement=null"
    network = builders.build_network(*overrides).eval()
    batch = builders.build_batch(0)
    features = extract_features(network, batch)
    first, second = (network.heads[task](features).softmax(1) for task in ("semantic", "second"))
    torch.testing.assert_close(network(batch).probabilities, features.voxels.points.spread((first + second) / 2))


@torch.no_grad()
def test_auxiliary_head_trains_and_leaves_boxes_unchanged():
    network = builders.build_calibrated_network(SECOND_BOX_HEAD, "model.auxiliary_heads=[second]")
    batch = builders.build_batch(0)
    assert "second" in network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    actual = network(batch).boxes
    del network.heads["second"]
    assert actual.valid.any()
    assert torch.equal(actual.geometry, network(batch).boxes.geometry)


@pytest.mark.parametrize(
    "override",
    ["model.heads.detection={type: foreground}", "model.heads={semantic: {type: ground}, bev_semantic: null}"],
)
def test_refinement_depends_on_outputs_not_labels(override):
    assert builders.build_network().refinement is not None
    assert builders.build_network(override).refinement is None


@torch.no_grad()
def test_tta_merges_custom_outputs_by_declared_kind():
    settings = builders.build_settings(format_head("custom", CoordinateHead), "model.tasks=[custom]", CENTERED_GRID)
    network = Network(settings.build_model_spec(open_dataset(settings.data, "train").info)).eval()
    points = torch.tensor([[3.0, -2, 0.5, 0, 0], [-7, 5, -1, 0, 0]])
    actual = predict_with_tta(network, Batch(points, torch.zeros(2).int(), 1), use_flips=True).point_values
    expected = {"scalar_x": torch.zeros(2), "position": points[:, :3], "first_x": points[:, 0]}
    torch.testing.assert_close(actual, expected)


def test_vector_output_is_returned_in_scan_frame():
    network = builders.build_network(format_head("custom", CoordinateHead), "model.tasks=[custom]")
    scan_sensor = network.spec.sensor.model_copy(update={"forward": "y"})
    points = np.float32([[3, -4, 0.5, 0, 0], [-7, 5, -1, 0, 0]])
    actual = Predictor(network, "cpu")(Scan(points, scan_sensor)).point_values
    np.testing.assert_allclose(actual["scalar_x"], points[:, 1], atol=1e-5)  # the model's x is the scan's y
    np.testing.assert_allclose(actual["position"], points[:, :3], atol=1e-5)


def test_format_1_model_with_two_box_heads_keeps_last_head(tmp_path):
    network = builders.build_network(SECOND_BOX_HEAD, "model.auxiliary_heads=[detection]")
    description = network.spec.model_dump(mode="json")
    del description["model"]["auxiliary_heads"]
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(tensors, path, {"format_version": "1", "model": json.dumps(description)})
    assert load_model(path).producers["boxes"].tasks == ("second",)


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("heads.old", "from lidarpan.models.parts import Head, Wiring", "cannot import name 'Wiring'"),
        ("heads.old", "from lidarpan.models.plane import Plane", "models.plane"),
        (
            "heads.old",
            """
            from lidarpan.models.parts import Head
            class Old(Head):
                needs = frozenset({"boxes"})
                reads_voxels = True
                def decode(self, outputs, features, decoded): ...
            """,
            "replace needs with required_labels; replace reads_voxels .* declare outputs; make decode",
        ),
        (
            "heads.old",
            """
            from lidarpan.models.heads.bev_map import MapHead
            class Old(MapHead):
                reads_voxels = True
            """,
            "replace reads_voxels with required_features",
        ),
        (
            "backbone",
            """
            from lidarpan.models.parts import Backbone
            class Old(Backbone):
                def __init__(self, settings, wiring): ...
            """,
            r"parameters \(settings, build_context, input_specs\)",
        ),
    ],
)
def test_part_for_old_interface_is_rejected_with_upgrade_step(key, source, message, tmp_path, monkeypatch):
    module_name = f"old_part_{tmp_path.name}"
    (tmp_path / f"{module_name}.py").write_text(dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=f"{message}.*Upgrading a custom part"):
        builders.build_settings(f"model.{key}={{type: '{module_name}:Old'}}")
