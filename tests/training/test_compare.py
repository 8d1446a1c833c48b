"""Joint models against single-task ones."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path
from signal import signal as set_handler

import numpy as np
import pytest
import torch
from PIL import Image

from lidarpan.config import load_config, read_yaml
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.evaluation import evaluate_predictor
from lidarpan.inference.predictor import Predictor
from lidarpan.models.network import Network
from lidarpan.structures import Prediction, Sample, Taxonomy
from lidarpan.training.compare.report import Report, RunResult
from lidarpan.training.compare.tasks import (
    INSTANCE_METRIC,
    Task,
    _ClassAgnosticPanopticQuality,
    compute_task_scores,
    find_scored_tasks,
)
from lidarpan.training.settings import RunSettings
from lidarpan.training.trainer import Trainer
from tests.support import builders

COMPARE = (
    "compare",
    "compare-streets",
    *builders.SMALL_DATA_OVERRIDES,
    "model.tasks=[semantic, map]",
    "augment.paste.count=0",
)
COMPARE += ("--steps", 3)
CPU = torch.device("cpu")


@pytest.fixture
def recorded_steps(monkeypatch):
    """For each step of training, the model's heads, its seed, the step and the sum of its points."""
    records = []
    original_step = Trainer.step

    def record_step(trainer, step_index, batch, **options):
        records.append((tuple(trainer.network.heads), trainer.settings.seed, step_index, float(batch.points.sum())))
        return original_step(trainer, step_index, batch, **options)

    monkeypatch.setattr(Trainer, "step", record_step)
    return records


def read_comparison(directory="comparisons/compare-streets"):
    return json.loads(Path(directory, "comparison.json").read_text())


def test_find_scored_tasks_returns_heads_with_a_metric():
    assert find_scored_tasks(builders.build_network().spec) == [
        Task("detection", "detection/mAP"),
        Task("semantic", "semantic/mIoU", ("bev_semantic",)),
        Task("instance", INSTANCE_METRIC),
        Task("map", "bev/mIoU"),
    ]
    bev_only_spec = builders.build_network("model.tasks=[detection, bev_semantic]").spec
    assert find_scored_tasks(bev_only_spec)[1] == Task("bev_semantic", "semantic/mIoU")


def test_task_score_is_independent_of_other_heads():
    network = builders.build_calibrated_network()
    dataset = builders.get_dataset()
    tasks = find_scored_tasks(network.spec)
    joint_scores = compute_task_scores(network, tasks, dataset, [0], CPU)
    assert joint_scores["semantic"] and joint_scores["map"]
    assert (
        evaluate_predictor(Predictor(network), dataset, [0]).compute()["semantic/mIoU"] != joint_scores["semantic"]
    ), "the second stage"
    for task in tasks:
        broken_network = builders.build_calibrated_network()
        for name, part in [*broken_network.heads.items(), ("second stage", broken_network.refinement)]:
            if name != task.head:
                part.forward = None
        assert compute_task_scores(broken_network, [task], dataset, [0], CPU) == {task.head: joint_scores[task.head]}


def test_instance_score_is_class_agnostic():
    taxonomy = Taxonomy(things=("car", "person"), stuff=("road",), coarse={"any": ("car", "road")})
    semantic = np.repeat(np.int32([0, 1, 2, 3, -1]), 20)
    sample = Sample("a", np.ones((100, 5), np.float32), semantic, np.repeat(np.int32([1, 2, 0, 0, 0]), 20))
    predicted_ids = np.repeat(np.int32([7, 0, 3, 0, 8, 9]), [20, 5, 15, 20, 20, 20])
    metric = _ClassAgnosticPanopticQuality(taxonomy)
    metric.update(0, sample, Prediction(taxonomy, instance=predicted_ids))
    assert metric.compute() == {INSTANCE_METRIC: (1 + 0.75) / 2}, "8 and 9 lie on points that may or may not be things"
    metric.update(0, sample, Prediction(taxonomy, instance=np.where(semantic == 2, 5, 0)))
    assert metric.compute() == {INSTANCE_METRIC: pytest.approx(1.75 / (2 + (2 + 1) / 2))}


@pytest.mark.parametrize("name", builders.SMALL_MODELS)
def test_single_task_model_builds_for_every_shipped_task(name):
    simulator = builders.SMALL_DATA_OVERRIDES[1]
    grid = "data.grid={low: [-12.8, -12.8, -3], high: [12.8, 12.8, 1.8]}"
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], [simulator, grid]), name)
    dataset = open_dataset(settings.data, "val")
    spec = settings.build_model_spec(dataset.info)
    tasks = find_scored_tasks(spec)
    assert tasks
    for task in tasks if len(tasks) > 1 else ():
        single_task_settings = RunSettings.parse(
            dict(settings) | {"model": task.to_single_task_model(spec.model).model_dump()}, name
        )
        network = Network(single_task_settings.build_model_spec(dataset.info))
        assert set(network.heads) == {task.head, *task.auxiliary_heads} and network.refinement is None
        assert 0 <= compute_task_scores(network, [task], dataset, [0], CPU)[task.head] <= 1


def test_report_gains_and_costs_match_manual_calculation(tmp_path):
    def build_result(a, b, cost):
        return RunResult(scores={"a": a, "b": b}, frames=9, steps=5, training_s=cost, parameters=cost, latency_ms=cost)

    tasks = [Task("a", "A"), Task("b", "B")]
    joint = {"famo": [build_result(0.6, 0.2, 20), build_result(0.4, 0.07, 30)]}
    report = Report(tasks, [0, 1], [build_result(0.5, 0.2, 40), build_result(0.4, 0.1, 60)], joint)
    assert report.compute_gains("famo") == pytest.approx([0.1, -0.15])
    row = "|".join(cell.strip() for cell in report.to_markdown().splitlines()[3].split("|"))
    assert row == "|famo|50.0 ± 14.1|13.5 ± 9.2|−2.5 ± 17.7|25 s (0.50×)|25 (0.50×)|25 ms (0.50×)|"

    report = replace(report, single_task_results=[build_result(0.5, 0, 40), build_result(0.4, 0.1, 60)])
    assert report.compute_gains("famo") == pytest.approx([0.2, 0]) and "It excludes `b`" in report.to_markdown()
    report = replace(report, single_task_results=[build_result(0, 0, 40)] * 2)
    assert "n/a" in report.save_files(tmp_path)[0].read_text(encoding="utf-8") and read_comparison(tmp_path)[
        "gains"
    ] == {"famo": []}


def test_compare_reuses_finished_runs(lidarpan, recorded_steps, monkeypatch):
    status, stdout, _ = lidarpan(*COMPARE, "--seeds", 1, "--balancers", "fixed")
    assert status == 0 and Path("comparisons/compare-streets/comparison.md").read_text(encoding="utf-8") in stdout
    first = read_comparison()
    assert [heads for heads, *_ in recorded_steps[::3]] == [("semantic",), ("map",), ("semantic", "map")]
    assert len({record[1:] for record in recorded_steps}) == 3, "all three saw the same samples"
    single_task_results = [read_yaml(path) for path in Path("comparisons").glob("*/seed-0/alone-*/outcome.yaml")]
    (single_task_total,), (joint,) = first["models"].values()
    assert (
        joint["parameters"]
        < single_task_total["parameters"]
        == sum(result["parameters"] for result in single_task_results)
    )
    assert joint["training_s"] > 0 and joint["latency_ms"] > 0 and joint["frames"] == 2
    assert Image.open("comparisons/compare-streets/comparison.png").width > 800

    recorded_steps.clear()
    assert lidarpan(*COMPARE, "--seeds", 2, "--balancers", "Fixed, pcgrad")[0] == 0
    assert [(len(heads), seed) for heads, seed, *_ in recorded_steps[::3]] == [(2, 0), (1, 1), (1, 1), (2, 1), (2, 1)]
    second = read_comparison()
    assert second["models"]["fixed"][0] == joint and second["models"]["fixed"][1]["scores"] != joint["scores"]
    assert second["models"]["pcgrad"][0]["scores"] != joint["scores"]

    monkeypatch.setattr("lidarpan.training.compare.comparison.TimedRun.__init__", None)
    assert lidarpan(*COMPARE, "--seeds", 2, "--balancers", "fixed,pcgrad")[0] == 0 and read_comparison() == second
    status, _, stderr = lidarpan(*COMPARE, "train.learning_rate=0.5", "--seeds", 3)
    assert status == 1 and "train.learning_rate was 0.012, and is now 0.5" in stderr and read_comparison() == second


def test_resumed_comparison_matches_uninterrupted(lidarpan, recorded_steps, monkeypatch):
    assert lidarpan(*COMPARE, "--seeds", 1, "--out", "uninterrupted")[0] == 0
    expected_steps = list(recorded_steps)
    original_step = Trainer.step
    recorded_steps.clear()

    def step_with_sigterm(*arguments, **options):
        if len(recorded_steps) in (2, 6):  # a run's last step, and another's first
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(*arguments, **options)

    monkeypatch.setattr(Trainer, "step", step_with_sigterm)
    monkeypatch.setattr(signal, "signal", set_handler)
    handler = signal.getsignal(signal.SIGTERM)
    assert [lidarpan(*COMPARE, "--seeds", 1, "--out", "resumed")[0] for _ in range(3)] == [143, 143, 0]
    assert recorded_steps == expected_steps and signal.getsignal(signal.SIGTERM) == handler
    for uninterrupted, resumed in zip(
        *(read_comparison(name)["models"].values() for name in ("uninterrupted", "resumed")), strict=True
    ):
        assert uninterrupted[0]["scores"] == resumed[0]["scores"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--balancers", "fixed,best"], "some of fixed,uncertainty"),
        (["model.tasks=[semantic, bev_semantic]"], "has only 'semantic'"),
        (["--data", "gone"], "gone"),
    ],
)
def test_invalid_arguments_fail_before_writing(lidarpan, arguments, message):
    status, _, stderr = lidarpan(*COMPARE, *arguments)
    assert status == 1 and message in stderr and not list(Path().iterdir())
