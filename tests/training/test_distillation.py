"""Distillation, with the starter model as the teacher."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import lidarpan
from lidarpan import InputError
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.evaluation import evaluate_predictor
from lidarpan.inference.predictor import STARTER_MODEL_PATH, Predictor
from lidarpan.models.postprocessing.panoptic import FusionSettings
from lidarpan.models.serialization import load_model, save_model
from lidarpan.structures import Scan, Sensor, Taxonomy
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan.training.distillation import Teacher, _compute_kl_divergence
from lidarpan.training.trainer import Trainer
from tests.support import training

CPU = torch.device("cpu")
CLASSES = "data.classes={things: [pedestrian, vehicle], stuff: [building, road, terrain], map_layers: [drivable_area]}"
DROPPED_CLASSES = ("two_wheeler", "sidewalk", "vegetation", "fence", "pole")
SOURCE = f"data.sources=[{{type: simulated, rename: {{{', '.join(f'{name}: null' for name in DROPPED_CLASSES)}}}}}]"
DISTILLATION_OVERRIDES = "train.teacher=starter", CLASSES, SOURCE


def test_pseudo_labels_match_teacher_predictions_in_student_frame_and_classes():
    settings = training.build_settings(*DISTILLATION_OVERRIDES, "data.simulator={beams: 32, columns: 512}")
    dataset = open_dataset(settings.data, "train")
    sensor = Sensor(forward="y", height=2.5)
    student_from_dataset = sensor.compute_transform_from(dataset.info.sensor)
    points = dataset[0].points.copy()
    points = points[dataset.info.sensor.compute_valid_mask(points) & (abs(points[:, :2]).max(1) < 60)]
    points[:, :3] = points[:, :3] @ student_from_dataset[:3, :3].T + student_from_dataset[:3, 3]
    teacher = Teacher(settings, replace(dataset.info, sensor=sensor), CPU)
    student_taxonomy = dataset.info.taxonomy
    duplicated = torch.from_numpy(points).repeat(2, 1), torch.arange(2).int().repeat_interleave(len(points))
    pseudo_batch, _ = teacher.generate_pseudo_labels(Batch(*duplicated, 2))

    network = load_model(STARTER_MODEL_PATH)
    network.spec = network.spec.model_copy(
        update={"model": network.spec.model.model_copy(update={"finds_ground": False, "quarter_turns": False})}
    )
    expected = Predictor(network, CPU)(Scan(points, sensor))
    label = pseudo_batch.semantic[: len(points)].numpy()
    names = np.array(expected.class_names)[expected.semantic]
    assert (np.array(student_taxonomy.classes)[label] == names)[label >= 0].mean() > 0.99 and (label >= 0).mean() > 0.3
    assert (label[np.isin(names, DROPPED_CLASSES)] < 0).mean() > 0.98

    boxes = expected.boxes[np.isin(np.array(expected.box_names)[expected.boxes.label], student_taxonomy.things)]
    label_mask = pseudo_batch.boxes.label[1] >= 0
    geometry = pseudo_batch.boxes.geometry[1, label_mask].numpy()
    assert len(boxes) > 1
    np.testing.assert_allclose(geometry[:, :6], boxes.geometry[:, :6], atol=0.02)
    np.testing.assert_allclose(np.cos(geometry[:, 6] - boxes.yaw), 1, atol=1e-3)
    assert [student_taxonomy.things[class_index] for class_index in pseudo_batch.boxes.label[1, label_mask]] == [
        expected.box_names[class_index] for class_index in boxes.label
    ]

    first_ids, second_ids = (
        set(sample_ids[sample_ids > 0].tolist()) for sample_ids in pseudo_batch.instance.view(2, -1)
    )
    assert (
        first_ids
        and not first_ids & second_ids
        and first_ids | second_ids == set(range(1, pseudo_batch.instance_count + 1))
    )

    x_min, x_max, y_min, y_max = expected.bev_extent
    road = expected.bev[expected.bev_names.index("drivable_area")] > 0.5
    cells = np.stack(np.meshgrid(np.arange(road.shape[1]), np.arange(road.shape[0])), -1).reshape(-1, 2) + 0.5
    xy = cells / road.shape[::-1] * (x_max - x_min, y_max - y_min) + (x_min, y_min)
    actual = pseudo_batch.bev.sample_values(torch.from_numpy(xy).float())[0, 0].numpy() == 1
    assert (actual & road.ravel()).sum() > 0.98 * (actual | road.ravel()).sum()


def test_pseudo_box_threshold_applies_when_teacher_min_score_is_zero():
    settings = training.build_settings(*DISTILLATION_OVERRIDES)
    teacher = Teacher(settings, open_dataset(settings.data, "train").info, CPU)
    model = teacher.spec.model.model_copy(update={"fusion": FusionSettings(min_score=0)})
    teacher.spec = teacher.spec.model_copy(update={"model": model})
    valid_mask = torch.ones(1, 3, dtype=torch.bool)
    predictions = BoxBatch(
        torch.ones(1, 3, 7), torch.zeros(1, 3).long(), valid_mask, None, torch.tensor([[0.5, 0.2, 0.01]])
    )
    boxes = teacher._add_pseudo_boxes(Batch(torch.zeros(0, 5), torch.zeros(0), 1), predictions, torch.eye(4)).boxes
    assert boxes.valid.tolist() == [[True, True]] and (boxes.label >= 0).tolist() == [[True, False]]


def test_kl_divergence_matches_manual_calculation():
    target = torch.tensor([[0.5, 0.5], [0.25, 0], [0, 0]])
    probabilities = torch.tensor([[0.25, 0.75], [0.5, 0.5], [1, 0]])
    expected = (0.5 * np.log(2) + 0.5 * np.log(2 / 3) + 0.25 * np.log(2)) / 1.25
    assert _compute_kl_divergence(target, probabilities) == pytest.approx(expected)


@pytest.mark.slow
def test_student_learns_point_classes_from_box_only_frames():
    sizes = "model.backbone={widths: [16, 16], decoder_widths: [16, 16]}", "model.encoder.width=16"
    settings = training.build_settings(*DISTILLATION_OVERRIDES, *sizes, "data.simulator={beams: 32, columns: 512}")
    dataset = open_dataset(settings.data, "train")
    teacher = Teacher(settings, replace(dataset.info, labels=frozenset({"boxes"})), CPU)
    trainer = Trainer(settings.build_model_spec(teacher.student_info), settings.train, 80, CPU, teacher=teacher)
    batch = Batch.from_samples([replace(dataset[0], semantic=None, instance=None, bev=None)])
    for step in range(80):
        step_metrics = trainer.step(step, batch)
    assert "semantic/cross_entropy" not in step_metrics
    assert evaluate_predictor(Predictor(trainer.network, CPU), dataset, [0]).compute()["semantic/accuracy"] > 0.85


def test_teacher_adds_its_tasks_to_box_only_dataset(caplog):
    settings = training.build_settings("train.teacher=starter")
    info = open_dataset(settings.data, "train").info
    starter = lidarpan.load(device="cpu").spec.taxonomy
    boxes_only = replace(info, labels=frozenset({"boxes"}), taxonomy=Taxonomy(things=("vehicle",)))
    student = Teacher(settings, boxes_only, CPU).student_info
    assert (student.taxonomy.stuff, student.taxonomy.map_layers) == (starter.stuff, starter.map_layers)
    assert list(settings.build_model_spec(student).model.heads) == ["detection", "semantic", "instance", "map"]

    with_forklifts = replace(boxes_only, taxonomy=Taxonomy(things=("vehicle", "forklift")))
    assert Teacher(settings, with_forklifts, CPU).label_types == {"map"}
    assert "Teacher starter cannot supervise boxes: it does not predict forklift." in caplog.messages
    with pytest.raises(InputError, match="can supervise none of this model's heads"):
        Teacher(training.build_settings("train.teacher=starter", "model.tasks=[detection]"), with_forklifts, CPU)


def test_distillation_resumes_exactly_and_requires_same_teacher(tmp_path):
    teacher_path = tmp_path / "teacher.safetensors"
    copy_path = tmp_path / "moved.safetensors"
    save_model(training.create_trainer("data.grid.voxel=[0.5, 0.5, 0.4]").network, teacher_path)
    shutil.copy(teacher_path, copy_path)
    training.create_run(tmp_path / "uninterrupted", f"train={{steps: 2, teacher: {teacher_path}}}").train()
    training.create_run(tmp_path / "resumed", f"train={{steps: 2, teacher: {teacher_path}}}").train(
        lambda step, loss: False
    )
    save_model(training.create_trainer().network, teacher_path)
    for name, message in ((teacher_path, "teacher.safetensors is another model"), ("null", "none is given now")):
        with pytest.raises(InputError, match=message):
            training.create_run(tmp_path / "resumed", f"train={{steps: 2, teacher: {name}}}", resume=True)
    training.create_run(tmp_path / "resumed", f"train={{steps: 2, teacher: {copy_path}}}", resume=True).train()
    training.assert_identical(
        training.load_last_weights(tmp_path / "resumed"), training.load_last_weights(tmp_path / "uninterrupted")
    )
    assert "semantic/teacher_divergence" in (tmp_path / "resumed" / "metrics.jsonl").read_text()
