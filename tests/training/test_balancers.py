"""Each balancer on a small problem whose answer is known."""

import math
from itertools import permutations, product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from lidarpan import InputError
from lidarpan.training.trainer import BALANCERS


def create_balancer(name, *prior):
    return BALANCERS[name](torch.tensor(prior, dtype=torch.float32))


def test_uncertainty_variance_converges_to_loss():
    balancer = create_balancer("uncertainty", 1, 1, 1, 3, 1)
    optimizer = torch.optim.SGD(balancer.parameters(), 0.5)
    for _ in range(100):
        balancer.observe_losses(torch.tensor([4, 0.1, 0, 4, 1e-6]), None)
        optimizer.step()
    assert balancer.get_weights().tolist() == pytest.approx([1 / 8, 5, 0.5, 3 / 8, math.exp(4) / 2], rel=1e-3)


@pytest.mark.parametrize(("loss_ratio", "expected_ratio"), [(1.0, 4.0), (0.25, 4 * 4**1.5)])
def test_gradnorm_equalizes_norms_and_favors_slower_task(loss_ratio, expected_ratio):
    """The second task has four times the first's gradient, and its loss falls to `loss_ratio`. The third is absent."""
    balancer = create_balancer("gradnorm", 1, 1, 1)
    ratios = []
    for step in range(400):
        norms = balancer.get_weights() * torch.tensor([1.0, 4, 0])
        balancer.observe_losses(torch.tensor([2.0, 5 * (loss_ratio if step >= 10 else 1), 0]), torch.diag(norms**2))
        ratios.append(float(balancer.get_weights()[0] / balancer.get_weights()[1]))
    assert np.mean(ratios[-100:]) == pytest.approx(
        expected_ratio, rel=0.05
    )  # sign updates oscillate around the optimum
    assert balancer.get_weights().sum() == pytest.approx(3) and balancer.logits.value[2] == 0


def test_task_priority_gives_focal_weights():
    balancer = create_balancer("dtp", 1, 1)
    for step in range(300):
        balancer.observe_losses(torch.tensor([10.0, 1] if step < 10 else [2, 0.5]), None)
    focal = np.array([-0.2 * math.log(0.8), -0.5 * math.log(0.5)])
    assert balancer.get_weights().tolist() == pytest.approx(focal / focal.mean(), rel=1e-3)


def test_famo_equalizes_loss_decrease_rates():
    """Each loss is scale × exp(-speed × x) with a separate x, so its logarithm decreases by weight × speed²."""
    balancer = create_balancer("famo", 1, 1)
    x = torch.zeros(2)
    scale = torch.tensor([1000.0, 1])
    speed = torch.tensor([1.0, 2])
    balancer.WEIGHT_DECAY = 0
    balancer.observe_losses(scale, None)
    for _ in range(400):
        before = scale * torch.exp(-speed * x)
        x = x + 1e-3 * balancer.get_weights() * speed * before
        after = scale * torch.exp(-speed * x)
        balancer.observe_losses(before, None)
        balancer.observe_loss_change(before, after)
    log_decrease = (before / after).log()
    assert log_decrease[0] / log_decrease[1] == pytest.approx(1, rel=0.05)
    assert balancer.logits.value.softmax(0).tolist() == pytest.approx([0.8, 0.2], abs=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_mgda_finds_min_norm_combination(seed):
    rng = np.random.default_rng(seed)
    gradients = (rng.normal(size=(5, 4)) + np.array([2, 0, 0, 0])) * rng.uniform(0.01, 100, (5, 1))
    unit_gradients = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    simplex = {"bounds": [(0, 1)] * 5, "constraints": {"type": "eq", "fun": lambda a: a.sum() - 1}, "tol": 1e-12}
    expected = minimize(lambda a: ((a @ unit_gradients) ** 2).sum(), np.full(5, 0.2), **simplex).x @ unit_gradients
    with_absent = torch.tensor(np.vstack([gradients, np.zeros(4)])).float()
    actual = (
        create_balancer("mgda", *[1] * 6).compute_gradient_weights(with_absent @ with_absent.T) @ with_absent
    ).numpy()
    np.testing.assert_allclose(actual / np.linalg.norm(gradients, axis=1).sum(), expected, atol=1e-3)
    assert (gradients @ actual > 0).all()


def test_mgda_accepts_equal_gradients_and_rejects_too_many_tasks():
    assert create_balancer("mgda", 1, 1).compute_gradient_weights(torch.ones(2, 2)).sum() == pytest.approx(2)
    with pytest.raises(InputError, match="up to 12 tasks"):
        create_balancer("mgda", *[1] * 13)


def test_pcgrad_equals_projection_in_some_order():
    gradients = torch.tensor([[1.0, 0, 0.2], [-1, 1, 0], [-0.5, -2, 1]])

    def project_gradient(task, order):
        gradient = gradients[task]
        for other in gradients[list(order)]:
            gradient = gradient - min(gradient @ other, 0) / (other @ other) * other
        return gradient

    choices = [[project_gradient(task, order) for order in permutations({0, 1, 2} - {task})] for task in range(3)]
    candidates = torch.stack([sum(combination) for combination in product(*choices)])
    seen_indices = set()
    for seed in range(20):
        torch.manual_seed(seed)
        distance, nearest_index = (
            (
                create_balancer("pcgrad", 1, 1, 1).compute_gradient_weights(gradients @ gradients.T) @ gradients
                - candidates
            )
            .norm(dim=1)
            .min(0)
        )
        assert distance < 1e-5
        seen_indices.add(int(nearest_index))
    assert len(seen_indices) > 1


@pytest.mark.parametrize("name", BALANCERS)
@pytest.mark.parametrize("task_count", [1, 3])
def test_step_without_labels_keeps_weights(name, task_count):
    balancer = create_balancer(name, *[1] * task_count)
    zero_losses = torch.zeros(task_count)
    before = balancer.get_weights().clone()
    assert balancer.compute_gradient_weights(zero_losses.diag()).isfinite().all()
    balancer.observe_losses(zero_losses, zero_losses.diag())
    balancer.observe_loss_change(zero_losses, zero_losses)
    assert torch.equal(balancer.get_weights(), before)


@pytest.mark.parametrize("name", BALANCERS)
def test_balancer_does_not_synchronize_with_device(name):
    """Reading a value from a meta tensor would raise."""
    balancer = create_balancer(name, 1, 1, 1).to("meta")
    losses = torch.ones(3, device="meta")
    balancer.observe_losses(losses, losses.diag())
    balancer.observe_loss_change(losses, losses)
    assert (balancer.get_weights() * balancer.compute_gradient_weights(losses.diag())).shape == (3,)
