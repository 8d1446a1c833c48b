"""Training on a GPU: steps do not synchronize with the host, and scores match those on the CPU."""

import json
from statistics import fmean

import pytest
import torch

from lidarpan.config import load_config
from lidarpan.training.best_model import PRIMARY_METRICS
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import RunSettings
from lidarpan.training.trainer import BALANCERS, FIRST_GRADIENT_LOG_STEP, Trainer
from tests.models.test_family import build_small_network
from tests.support import builders
from tests.support.cuda_emulation import DEVICE, requires_gpu

pytestmark = [pytest.mark.gpu, requires_gpu]


@pytest.mark.parametrize(
    ("name", "balancer"),
    [*((name, "dtp") for name in builders.SMALL_MODELS), *(("lidarmultinet", balancer) for balancer in BALANCERS)],
)
def test_step_does_not_synchronize(name, balancer, caplog):
    trainer = Trainer(
        build_small_network(name).spec, builders.build_settings(f"train.balancer={balancer}").train, 100, DEVICE
    )
    batch = builders.build_batch().to(DEVICE)
    trainer.step(0, batch)
    for step in (1, FIRST_GRADIENT_LOG_STEP):
        voxels = trainer.build_step_indices(step, [batch])
        torch.cuda.set_sync_debug_mode("error")
        try:
            step_metrics = trainer.step(step, batch, voxels=voxels)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not step_metrics["skipped"]
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.slow
def test_bfloat16_run_matches_float32_score(tmp_path):
    def train_and_score(device):
        config = load_config("lidarmultinet-tiny", [f"train={{device: {device}, validations: 1}}"])
        TrainingRun(RunSettings.parse(config, "test"), tmp_path / device).train()
        last_record = json.loads((tmp_path / device / "metrics.jsonl").read_text().splitlines()[-1])
        return fmean(last_record[name] for name in PRIMARY_METRICS if name in last_record)

    assert train_and_score("cuda") == pytest.approx(train_and_score("cpu"), abs=0.03)
