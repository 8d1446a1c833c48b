"""One training step, against plain autograd and PyTorch's optimizers."""

import weakref
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from lidarpan import InputError
from lidarpan.structures.batch import Batch
from lidarpan.training.muon import Muon
from lidarpan.training.optimizer import Optimizer
from lidarpan.training.settings import TrainSettings
from lidarpan.training.trainer import BALANCERS, FIRST_GRADIENT_LOG_STEP
from tests.support import builders, training
from tests.support.training import assert_identical, clone_trainer_state


def compute_task_losses(network, batch):
    return {
        task: sum(terms.values())
        for task, terms in network.compute_batch_losses(batch, network.build_voxel_indices(batch)).items()
    }


def compute_flat_gradient(loss, parameters):
    gradients = torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("step", [0, FIRST_GRADIENT_LOG_STEP])
def test_accumulation_averages_each_task_over_its_labeled_batches(step):
    trainer = training.create_trainer("train={balancer: fixed, task_weights: {detection: 3}, gradient_clip: 1.0e+9}")
    reference_network = deepcopy(trainer.network)
    batches = [builders.build_batch(0), Batch.from_samples([training.get_box_only_sample(2)])]
    full_losses, box_losses = (compute_task_losses(reference_network, batch) for batch in batches)
    losses = full_losses | {"detection": (full_losses["detection"] + box_losses["detection"]) / 2}
    expected = compute_flat_gradient(sum(losses.values()) + 2 * losses["detection"], reference_network.parameters())
    step_metrics = trainer.step(step, *batches)
    actual = torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert (step_metrics["detection/loss"], step_metrics["detection/weight"]) == pytest.approx(
        (losses["detection"].item(), 3)
    )
    if step == FIRST_GRADIENT_LOG_STEP:
        shared_parameters = [
            weight
            for part in (reference_network.encoder, reference_network.backbone, reference_network.neck)
            for weight in part.parameters()
        ]
        detection_gradient, semantic_gradient = (
            compute_flat_gradient(losses[task], shared_parameters) for task in ("detection", "semantic")
        )
        assert step_metrics["detection/gradient_norm"] == pytest.approx(detection_gradient.norm().item(), rel=1e-4)
        assert step_metrics["cosine/detection/semantic"] == pytest.approx(
            torch.cosine_similarity(detection_gradient, semantic_gradient, 0).item(), abs=1e-4
        )


def test_mgda_changes_shared_gradients_but_not_head_gradients():
    trainer = training.create_trainer(
        "train={balancer: mgda, gradient_clip: 1.0e+9}", "model.tasks=[detection, semantic]"
    )
    reference_network = deepcopy(trainer.network)
    batch = builders.build_batch(0)
    losses = compute_task_losses(reference_network, batch)
    trainer.step(0, batch)

    def get_flat_gradient(*parts):
        return torch.cat(
            [parameter.grad.flatten() for name in parts for parameter in getattr(trainer.network, name).parameters()]
        )

    shared_parameters = [
        parameter
        for part in (reference_network.encoder, reference_network.backbone, reference_network.neck)
        for parameter in part.parameters()
    ]
    detection_gradient, semantic_gradient = (
        compute_flat_gradient(losses[task], shared_parameters) for task in ("detection", "semantic")
    )
    bisector = (
        (detection_gradient / detection_gradient.norm() + semantic_gradient / semantic_gradient.norm())
        / 2
        * (detection_gradient.norm() + semantic_gradient.norm())
    )
    torch.testing.assert_close(get_flat_gradient("encoder", "backbone", "neck"), bisector, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(
        get_flat_gradient("heads"), compute_flat_gradient(sum(losses.values()), reference_network.heads.parameters())
    )


@pytest.mark.parametrize("balancer", BALANCERS)
def test_each_balancer_resumes_exactly_in_bfloat16_with_missing_labels(balancer):
    def create_bfloat16_trainer():
        trainer = training.create_trainer(f"train={{balancer: {balancer}, ema: 0.9}}", training.STOCHASTIC_HEAD)
        trainer.objective.use_bfloat16 = True
        return trainer

    boxes = Batch.from_samples([training.get_box_only_sample(0)])
    points = Batch.from_samples([training.get_point_only_sample(2)])
    steps = [(boxes, boxes), (builders.build_batch(1), points), (points, boxes)]
    uninterrupted = create_bfloat16_trainer()
    resumed = create_bfloat16_trainer()
    unused = uninterrupted.network.heads["semantic"].unused.weight.clone()
    for step in range(2):
        assert not uninterrupted.step(step, *steps[step])["skipped"]
    resumed.load_state_dict(
        {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in uninterrupted.state_dict().items()
        }
    )
    for trainer in (uninterrupted, resumed):
        assert not trainer.step(4, *steps[2])["skipped"]
    assert_identical(clone_trainer_state(resumed), clone_trainer_state(uninterrupted))
    assert_identical(uninterrupted.network.heads["semantic"].unused.weight, unused)


@pytest.mark.parametrize("balancer", BALANCERS)
def test_non_finite_step_leaves_state_unchanged(balancer):
    trainer = training.create_trainer(f"train.balancer={balancer}")
    batch = builders.build_batch(0)
    trainer.step(0, batch)
    before = clone_trainer_state(trainer)
    points = batch.points.clone()
    points[::7, 3] = torch.nan
    assert trainer.step(4, batch, replace(batch, points=points))["skipped"]
    assert_identical(clone_trainer_state(trainer), before)


def test_step_releases_kernel_maps():
    """On a GPU the loader holds a step's voxels until the next has begun."""
    trainer = training.create_trainer()
    batch = builders.build_batch(0)
    (voxels,) = trainer.build_step_indices(0, [batch])
    trainer.network.extract_features(batch, voxels)
    maps = [
        weakref.ref(kernel_map)
        for level in (voxels.level, *voxels.level._downsampled_levels.values())
        for kernel_map in level._kernel_maps.values()
    ]
    trainer.step(0, batch, voxels=[voxels])
    assert len(maps) > 2 and not any(kernel_map() for kernel_map in maps)


def test_unlabeled_batch_leaves_weights_unchanged():
    trainer = training.create_trainer()
    batch = builders.build_batch(0)
    before = [parameter.clone() for parameter in trainer.network.parameters()]
    assert trainer.step(0, Batch(batch.points, batch.batch_index, 1))["loss"] == 0
    assert_identical(list(trainer.network.parameters()), before)


def test_ema_matches_reference_recurrence():
    trainer = training.create_trainer("train.ema=0.2")
    batch = builders.build_batch(0)
    expected = deepcopy(trainer.network.state_dict())
    for step, decay in enumerate([0.1, 2 / 11, 0.2]):
        trainer.step(step, batch)
        expected = {
            key: decay * expected[key] + (1 - decay) * value for key, value in trainer.network.state_dict().items()
        }
    for name, tensor in trainer.evaluation_model.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, expected[name])


def test_adamw_matches_torch():
    model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    reference_model = deepcopy(model)
    optimizer = Optimizer(model, TrainSettings(weight_decay=0.5), 3)
    reference_optimizer = torch.optim.AdamW(
        [{"params": reference_model.weight, "weight_decay": 0.5}, {"params": reference_model.bias}], weight_decay=0
    )
    for step in range(3):
        for weight, reference_weight in zip(model.parameters(), reference_model.parameters(), strict=True):
            weight.grad = reference_weight.grad = torch.randn_like(weight)
        learning_rate, momentum = optimizer.compute_schedule(step)
        for group in reference_optimizer.param_groups:
            group.update(lr=learning_rate, betas=(momentum, 0.99))
        optimizer.step(step, torch.tensor(True))
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_muon_matches_torch():
    """`torch.optim.Muon` computes in bfloat16 and accepts only matrices."""
    torch.manual_seed(0)
    output_axes = {torch.randn(12, 5): 0, torch.randn(12, 5): 0, torch.randn(3, 1, 2, 4, 6): -1}

    def to_matrix(tensor):
        return (tensor if tensor.ndim == 2 else tensor.flatten(0, -2).T).clone()

    initial_weights = [to_matrix(weight) for weight in output_axes]
    reference_weights = [to_matrix(weight) for weight in output_axes]
    muon = Muon(output_axes, 0.1)
    reference_optimizer = torch.optim.Muon(reference_weights, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for weight, reference_weight in zip(output_axes, reference_weights, strict=True):
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = to_matrix(weight.grad)
        muon.step(0.1, torch.tensor(True))
        reference_optimizer.step()
    for weight, reference_weight, initial_weight in zip(output_axes, reference_weights, initial_weights, strict=True):
        assert (to_matrix(weight) - reference_weight).norm() < 0.03 * (reference_weight - initial_weight).norm()


def test_weight_for_unknown_task_is_rejected():
    with pytest.raises(InputError, match=r"train\.task_weights: there is no task 'detect'"):
        training.build_settings("train.task_weights={detect: 2}")
