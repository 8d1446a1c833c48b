"""Channel pruning and distillation."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import lidarpan as lidarpan_api
from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.simulated.export import write_unlabeled_frames
from lidarpan.deploy.compression import layers
from lidarpan.deploy.compression.matching import compute_residuals, compute_task_outputs
from lidarpan.deploy.compression.pruning import prune_network
from lidarpan.deploy.compression.reconstruction import fit_correction
from lidarpan.deploy.compression.recovery import distill_network
from lidarpan.deploy.compression.samples import InterleavedSamples
from lidarpan.deploy.compression.selection import rank_channels
from lidarpan.deploy.compression.soap import Soap
from lidarpan.deploy.compression.widths import FlopModel, allocate_widths, build_narrow_network, find_width_settings
from lidarpan.models.network import Network
from lidarpan.models.serialization import load_model, save_model
from lidarpan.structures.camera import CameraSettings
from lidarpan.training.settings import RunSettings, TrainSettings
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.sparse import Level, SparseTensor
from tests.support import builders

SMALL_UNET = (
    "model.backbone={widths: [16, 32], blocks: [0, 1], decoder_widths: [32, 16]}",
    "model.neck={widths: [32], depths: [2], up_width: 24}",
)
REDUNDANT_MODELS = {
    "lidarmultinet": [*SMALL_UNET, "model.heads.detection={width: 24, separate_branches: true}"],
    "minkunet": ["model.backbone={widths: [16, 48], blocks: [0, 2], decoder_widths: [32]}"],
    "second": ["model.neck={widths: [32, 24], depths: [1, 1]}"],
    "multitask-pillars": ["model.encoder.width=24", "model.backbone.width=24", "model.neck.widths=[24, 24, 24]"],
}


def compute_outputs(network, batch):
    with torch.no_grad():
        return compute_task_outputs(network, network.extract_features(batch), network.heads)


@pytest.mark.parametrize("kind", ["submanifold", "strided", "inverse", "dense", "linear"])
@torch.no_grad()
def test_source_rows_and_kernel_reproduce_layer(kind):
    torch.manual_seed(0)
    level, _ = Level.from_keys(torch.randperm(2 * 6 * 7 * 5)[:150], (6, 7, 5), 2)
    fine = SparseTensor(torch.randn(150, 3), level)
    layer, *arguments = {
        "submanifold": (SubmanifoldConv3d(3, 4), fine),
        "strided": (SparseConv3d(3, 4, (3, 3, 5), (1, 2, 5), (1, 1, 0)), fine),
        "inverse": (InverseConv3d(3, 4, 3, 2, 1), SparseConv3d(3, 3, 3, 2, 1)(fine), level),
        "dense": (nn.Conv2d(3, 4, (3, 2), 2, (1, 0), bias=False), torch.randn(2, 3, 7, 6)),
        "linear": (nn.Linear(3, 4, bias=False), torch.randn(9, 3)),
    }[kind]
    expected = layers.to_rows(layer(*arguments))
    indices = torch.arange(1, len(expected) - 2, 2)
    sources = layers.find_source_rows(layer, tuple(arguments), indices)
    patches = (layers.to_rows(arguments[0])[sources] * (sources >= 0)[..., None]).flatten(1)
    torch.testing.assert_close(patches @ layers.get_kernel(layer).flatten(0, -2), expected[indices])


def test_ranking_errors_equal_least_squares_residuals():
    rng = np.random.default_rng(0)
    activations = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    weight = rng.normal(size=(6, 4))
    ranking = rank_channels(torch.tensor(activations.T @ activations)[None], torch.tensor(weight @ weight.T)[None])
    targets = activations @ weight
    order = ranking.order.numpy()
    expected = [np.linalg.lstsq(activations[:, order[:count]], targets)[1].sum() for count in range(1, 6)]
    np.testing.assert_allclose(ranking.errors[1:6], expected, rtol=0.01, atol=0.01)
    single_errors = [np.linalg.lstsq(np.delete(activations, channel, 1), targets)[1].sum() for channel in range(6)]
    assert ranking.order[-1] == np.argmin(single_errors)


def test_correction_recovers_linear_map_and_rejects_noise():
    torch.manual_seed(0)
    inputs = torch.randn(1200, 300)
    weight = torch.randn(300, 2)
    assert (fit_correction(inputs, inputs @ weight) - weight).abs().max() < 0.05
    assert fit_correction(inputs, torch.randn(1200, 40)).abs().max() == 0


@pytest.mark.parametrize("name", REDUNDANT_MODELS)
def test_pruning_finds_dead_channels_and_preserves_outputs(name):
    torch.manual_seed(0)
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], REDUNDANT_MODELS[name]), name)
    network = Network(settings.build_model_spec(builders.get_dataset().info))
    builders.calibrate_batch_norms(network, builders.build_batch(0))
    network.eval().requires_grad_(False)
    expected_widths = {}
    for key, setting in find_width_settings(network).items():
        expected_widths[key] = setting.candidates[1]
        is_dead = torch.randperm(setting.width) >= expected_widths[key]
        for layer_name, slope in setting.slopes.items():
            if slope[1]:
                norm = network.get_submodule(layer_name.removesuffix("layer") + "norm")
                norm.weight[is_dead.repeat(slope[1])] = 0
                norm.bias[is_dead.repeat(slope[1])] = 0
    expected_network = build_narrow_network(network, expected_widths).eval()
    samples = [builders.get_dataset()[index] for index in (0, 1, 3)]
    fraction = max(
        layers.count_sample_flops(expected_network, sample) / layers.count_sample_flops(network, sample)
        for sample in samples
    )
    assert fraction < 0.8

    pruned = prune_network(network, samples, fraction * 1.001)
    assert pruned.spec == expected_network.spec
    batch = builders.build_batch(2)
    torch.testing.assert_close(compute_outputs(pruned, batch), compute_outputs(network, batch), atol=0.02, rtol=0.02)

    if name == "multitask-pillars":  # the recalibrated running statistics equal those of the calibration batch
        batch = builders.build_batch(0, 1, 3)
        expected = compute_outputs(pruned, batch)
        torch.testing.assert_close(compute_outputs(pruned.train(), batch), expected, atol=0.02, rtol=0.02)


def test_second_stage_fixes_the_widths_that_it_reads():
    overrides = *SMALL_UNET, "model.backbone.decoder_widths=[32, 32]"
    with_stage, without_stage = (
        set(map(str, find_width_settings(builders.build_network(*overrides, *extra))))
        for extra in ([], ["model.refinement=null"])
    )
    assert without_stage - with_stage == {"backbone.decoder_widths[1]", "neck.up_width"}


def select_backbone_and_neck_settings(network):
    """Return two settings of width 32 that size no common layer: one of sparse layers, then one of dense layers."""
    settings = {str(key): (key, setting) for key, setting in find_width_settings(network).items()}
    return dict(settings[name] for name in ("backbone.decoder_widths[0]", "neck.widths[1]"))


@pytest.mark.parametrize("has_separate_frames", [False, True])
def test_allocation_prefers_sparse_layers_and_meets_budget_on_every_frame(has_separate_frames):
    network = builders.build_network(*SMALL_UNET, "model.neck.widths=[32, 32]", "model.neck.depths=[1, 1]")
    settings = select_backbone_and_neck_settings(network)
    # Both layers have 32 × 32 channels, so either setting saves the same FLOPs at the same loss.
    sparse_counts = Counter({"backbone.decoder.0.1.layer": 100})
    dense_counts = Counter({"neck.levels.1.0.layer": 100})
    pair_counts = [sparse_counts, dense_counts] if has_separate_frames else [sparse_counts + dense_counts]
    errors = dict.fromkeys(settings, np.arange(32, -1, -1.0))
    widths = allocate_widths(network, FlopModel(network, settings, pair_counts), errors, 0.75)
    assert list(widths.values()) == ([16, 24] if has_separate_frames else [16, 32])


def test_class_loss_weights_dense_voxels_and_rare_classes_more():
    network = builders.build_network(*SMALL_UNET)
    labels = torch.tensor([0] * 1000 + [1] * 10)
    targets = 8 * nn.functional.one_hot(labels, 3).float()
    point_counts = torch.ones(len(labels))
    point_counts[0] = 10
    outputs = {"output": torch.zeros_like(targets), "point_counts": point_counts}
    losses = compute_residuals(network, "semantic", outputs, {"output": targets})["classes"].square().sum(1)
    assert losses[0] > 4 * losses[1]
    assert losses[-1] > 4 * losses[1]


def test_soap_solves_ill_conditioned_regression_and_skips_nonfinite_step():
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    inputs = torch.randn(200, 12) * torch.logspace(0, -2, 12) @ rotation
    expected = torch.randn(4, 12)
    layer = nn.Linear(12, 4, bias=False)
    optimizer = Soap(layer, TrainSettings(learning_rate=0.1, schedule="polynomial", warmup=0.05), 300)
    for step in range(300):
        layer.zero_grad()
        (layer(inputs) - inputs @ expected.T).square().mean().backward()
        previous_weight = layer.weight.detach().clone()
        is_finite = step != 100
        if not is_finite:
            layer.weight.grad.fill_(torch.nan)
        optimizer.step(step, torch.tensor(is_finite))
        assert torch.equal(layer.weight, previous_weight) != is_finite
    torch.testing.assert_close(layer.weight.detach(), expected, atol=0.02, rtol=0)


def test_distillation_reduces_distance_on_unseen_frame():
    network = builders.build_calibrated_network(*SMALL_UNET)
    student = builders.build_calibrated_network(*SMALL_UNET)
    for name, parameter in student.named_parameters():
        parameter.data += 0.1 * name.endswith("bias")
    batch = builders.build_batch(3)
    targets = compute_outputs(network, batch)

    def compute_distance(candidate):
        outputs = compute_outputs(candidate, batch)
        residuals = [compute_residuals(network, task, outputs[task], targets[task]) for task in targets]
        return sum(residual.square().sum() for terms in residuals for residual in terms.values())

    data = builders.build_settings("data.simulator.train_frames=3").data
    samples = InterleavedSamples(data, network.spec, 10, 0)
    assert compute_distance(network) < 1e-9
    distilled = distill_network(student, network, samples, 3e-3, torch.device("cpu"))
    assert compute_distance(distilled) < 0.7 * compute_distance(student)


def test_samples_are_read_from_a_directory_without_labels(tmp_path):
    write_unlabeled_frames(tmp_path, [builders.get_dataset()[index] for index in range(4)])
    data = DataSettings.parse({"sources": [tmp_path]}, "test")
    samples = InterleavedSamples(data, builders.build_network().spec, 6, 0)
    assert all(len(samples[index].points) > 100 for index in range(6))


def test_samples_accept_classes_with_map_layers_that_one_source_lacks(tmp_path):
    write_unlabeled_frames(tmp_path, [builders.get_dataset()[index] for index in range(4)])
    spec = builders.build_network().spec
    assert spec.taxonomy.map_layers
    data = DataSettings.parse({"sources": [tmp_path], "classes": spec.taxonomy.model_dump()}, "test")
    assert len(InterleavedSamples(data, spec, 1, 0)[0].points) > 100


def test_compress_command_writes_smaller_model_and_compares_it(lidarpan, tmp_path):
    network = builders.build_calibrated_network(*SMALL_UNET, "model.heads.detection.max_candidates=50")
    save_model(network, tmp_path / "model.safetensors")
    arguments = ["compress", "model.safetensors", "--data", "simulated", builders.SMALL_DATA_OVERRIDES[1]]
    exit_code, stdout, stderr = lidarpan(
        *arguments, "--flops", 0.6, "--steps", 2, "--batch-size", 2, "--calibration-frames", 2
    )
    assert exit_code == 0, stderr
    assert all(name in stdout for name in ("file size", "latency", "semantic/mIoU", "detection/mAP", "point labels"))
    assert 0.4 < float(re.search(r"GFLOPs.*× ([\d.]+)", stdout)[1]) < 0.65
    compressed = load_model(tmp_path / "model-compressed.safetensors")
    assert compressed.spec.model != network.spec.model
    assert compressed.spec.model_copy(update={"model": network.spec.model}) == network.spec

    for options, message in [
        (["--flops", 0.01], "Raise the budget"),
        (["--flops", 50], "below 1"),
        (["--batch-size", 0], "at least 1"),
        (["--steps", 10**9], "at most 10,000,000"),
        (["--calibration-frames", 0], "from 1 to"),
        (["--out", "model.safetensors"], "one of the inputs"),
        (["--out", "model.onnx"], "ends in .safetensors"),
    ]:
        exit_code, _, stderr = lidarpan(*arguments, *options)
        assert exit_code == 1 and message in stderr and len(stderr.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model-compressed.safetensors", "model.safetensors"]


def test_compression_and_export_reject_camera_model(tmp_path):
    from lidarpan.deploy.onnx_export import export_onnx

    network = builders.build_network(*SMALL_UNET)
    network.spec = network.spec.model_copy(update={"cameras": CameraSettings()})
    with pytest.raises(InputError, match="reads camera images"):
        lidarpan_api.compress_model(network, "simulated")
    with pytest.raises(InputError, match="reads camera images"):
        export_onnx(network, tmp_path / "model.onnx")
