import logging
from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.models.heads.semantic import PointSemanticHead, SemanticSettings
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.network import Network
from lidarpan.models.parts import Part
from lidarpan.models.serialization import load_model, read_tensors, save_model, write_tensors
from lidarpan.models.spec import ModelSettings, ModelSpec
from lidarpan.structures import Grid
from lidarpan.structures.batch import Batch
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from tests.support import builders

TASKS = ("detection", "semantic", "instance", "bev_semantic", "map")
NAN = float("nan")


def run_backward(network, batch):
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    total = sum(term for terms in losses.values() for term in terms.values())
    total.backward()
    assert total.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)
    return losses


@pytest.mark.parametrize(
    "tasks", [subset for size in range(1, 6) for subset in combinations(TASKS, size)], ids="+".join
)
def test_every_subset_of_heads_trains_and_predicts(tasks):
    network = builders.build_network(f"model.tasks={list(tasks)}")
    batch = builders.build_batch(0)
    has_point_classes = bool({"semantic", "bev_semantic"} & set(tasks))
    assert set(run_backward(network, batch)) == {*tasks, *["refinement"] * ("detection" in tasks and has_point_classes)}
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    with torch.no_grad():
        decoded = network.eval()(batch)
    assert (decoded.boxes is not None) == ("detection" in tasks)
    assert (decoded.semantic is not None) == has_point_classes
    assert (decoded.instance is not None) == bool({"detection", "instance"} & set(tasks))
    assert (decoded.bev is not None) == ("map" in tasks)


def test_heads_without_labels_are_omitted_and_logged(caplog):
    with caplog.at_level(logging.INFO, "lidarpan"):
        network = builders.build_network(labels={"semantic", "instance"})
    assert list(network.heads) == ["semantic", "instance", "bev_semantic"] and network.refinement is None
    assert "detection head: the data has no box labels" in caplog.text and "map head" in caplog.text
    with pytest.raises(InputError, match="asks for 'map'"):
        builders.build_network("model.tasks=[map]", labels={"boxes"})


def test_unlabeled_sample_changes_no_loss():
    network = builders.build_calibrated_network()
    labeled_sample = builders.get_dataset()[0]
    unlabeled_sample = replace(builders.get_dataset()[2], semantic=None, instance=None, boxes=None, bev=None)
    expected, actual = (
        run_backward(network, Batch.from_samples(samples))
        for samples in ([labeled_sample], [unlabeled_sample, labeled_sample])
    )
    assert set(expected) == {*TASKS, "refinement"}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    boxes_only = Batch.from_samples([replace(labeled_sample, semantic=None, bev=None)])
    assert set(run_backward(network, boxes_only)) == {"detection"}


@pytest.mark.parametrize("point_count", [0, 1])
def test_network_handles_frame_without_boxes_and_at_most_one_point(point_count):
    sample = builders.get_dataset()[0].select_points(np.arange(point_count))
    network = builders.build_network()
    batch = Batch.from_samples([replace(sample, boxes=sample.boxes[:0])])
    run_backward(network, batch)
    assert all(buffer.isfinite().all() for buffer in network.buffers())
    with torch.no_grad():
        assert network.eval()(batch).semantic.shape == (point_count,)


def assert_same_results(actual, expected, point_selection, batch_index=0):
    actual_valid = actual.boxes.valid[batch_index].cpu()
    expected_valid = expected.boxes.valid[0]
    assert expected_valid.sum() > 3 and expected.instance.unique().numel() > 3
    tolerances = {"rtol": 1e-3, "atol": 1e-3, "check_device": False}
    torch.testing.assert_close(
        actual.boxes.geometry[batch_index].cpu()[actual_valid], expected.boxes.geometry[0][expected_valid], **tolerances
    )
    torch.testing.assert_close(actual.probabilities[point_selection], expected.probabilities, **tolerances)
    torch.testing.assert_close(actual.bev[batch_index], expected.bev[0], **tolerances)
    pairs = torch.stack([actual.instance[point_selection].cpu(), expected.instance]).unique(dim=1)
    assert len(pairs[0].unique()) == len(pairs[1].unique()) == pairs.shape[1]


@torch.no_grad()
def test_norm_fusion_and_batching_preserve_predictions():
    network = builders.build_calibrated_network()
    expected = network(builders.build_batch(2))
    fuse_batch_norms(network)
    assert not any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in network.modules())
    batch = builders.build_batch(0, 2)
    assert_same_results(network(batch), expected, batch.batch_index == 1, batch_index=1)


@torch.no_grad()
def test_nan_padding_preserves_predictions(device, monkeypatch):
    """Every sparse tensor gets NaN in its padding."""
    full_batch = builders.build_batch(2)
    batch = Batch(full_batch.points[::8].clone(), full_batch.batch_index[::8].clone(), 1)
    with monkeypatch.context() as patch:
        patch.setattr("lidarpan_ops.registry.triton_on_cpu", False)
        network = builders.build_calibrated_network("model.backbone.blocks=[0, 0, 1]")
        fuse_batch_norms(network)
        expected = network(batch)
    monkeypatch.setattr(
        SparseTensor, "__post_init__", lambda x: x.features.masked_fill_(x.level.keys[:, None] < 0, NAN)
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    points = torch.cat([batch.points, torch.full((37, 5), NAN)])
    padded = Batch(points, torch.cat([batch.batch_index, torch.full((37,), -1, dtype=torch.int32)]), 1).to(device)
    capacities = Capacities()
    actual = capacities.run(lambda: network.to(device)(padded, capacities))
    assert_same_results(actual, expected, slice(-37))
    assert (actual.semantic[-37:] == -1).all() and (actual.instance[-37:] == 0).all()


@torch.no_grad()
def test_undersized_buffers_grow():
    network = builders.build_calibrated_network()
    batch = builders.build_batch(2)
    capacities = Capacities()
    capacities.run(lambda: network(batch, capacities))
    capacities.buffer_sizes = [1] * len(capacities.buffer_sizes)
    assert_same_results(capacities.run(lambda: network(batch, capacities)), network(batch), slice(None))


@torch.no_grad()
def test_padded_pass_does_not_synchronize():
    """Tensors on the meta device have no values, so any step that depended on one would raise."""
    network = builders.build_network().eval()
    meta = torch.device("meta")
    fuse_batch_norms(network)
    batch = builders.build_batch().to(meta)
    assert network.to(meta)(batch, Capacities()).instance.shape == (len(batch.points),)


def test_full_size_lidarmultinet_has_expected_parameter_count():
    info = builders.get_dataset().info
    model = ModelSettings.parse(load_config("lidarmultinet")["model"], "test")
    waymo_grid = Grid(low=(-75.2, -75.2, -2), high=(75.2, 75.2, 4), voxel=(0.1, 0.1, 0.15))
    network = Network(
        ModelSpec(model=model, taxonomy=info.taxonomy, grid=waymo_grid, sensor=info.sensor, labels=info.labels)
    )
    assert network.feature_specs.stages[-1].shape == (188, 188, 5) and network.feature_specs["bev"].channels == 512
    assert 22e6 < sum(parameter.numel() for parameter in network.parameters()) < 30e6


class CustomSettings(SemanticSettings):
    gain: float = 1.0


class CustomHead(PointSemanticHead):
    settings_class = CustomSettings


CUSTOM_HEAD_OVERRIDE = f"model.heads.semantic={{type: '{__name__}:CustomHead', gain: 2}}"


def test_padding_safe_is_not_inherited():
    assert builders.build_network().padding_safe and not Part.padding_safe
    assert not builders.build_network(CUSTOM_HEAD_OVERRIDE).padding_safe


@torch.no_grad()
def test_saved_model_gives_same_predictions(tmp_path):
    network = builders.build_calibrated_network()
    batch = builders.build_batch(2)
    save_model(network, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors").eval()
    assert loaded.spec == network.spec
    assert torch.equal(loaded(batch).probabilities, network(batch).probabilities)


def test_load_model_imports_only_allowed_modules(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(builders.build_network(CUSTOM_HEAD_OVERRIDE), path)
    with pytest.raises(InputError, match=rf"allow_import=\['{__name__}'\]"):
        load_model(path, ["tests"])
    assert load_model(path, [__name__]).heads["semantic"].settings.gain == 2


def test_load_model_rejects_corrupt_files(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(InputError, match="no such file"):
        load_model(path)
    save_model(builders.build_network(), path)
    file_bytes = path.read_bytes()
    (tensors, spec) = deepcopy(read_tensors(path, "model"))
    name = "heads.semantic.classify.bias"
    for content, message in [
        (file_bytes[:-9], "truncated or invalid"),
        (b"hello", "truncated or invalid"),
        (file_bytes.replace(b'"format_version":"1"', b'"format_version":"9"'), "format version 9"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_model(path)
    for altered in ({key: tensors[key] for key in tensors.keys() - {name}}, tensors | {name: torch.zeros(3)}):
        write_tensors(path, altered, "model", spec)
        with pytest.raises(InputError, match=name):
            load_model(path)
