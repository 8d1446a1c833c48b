"""Knowledge distillation. Teacher predictions become pseudo-labels, so its architecture and grid are unconstrained."""

import logging
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lidarpan.datasets.base import DatasetInfo
from lidarpan.datasets.caching import compute_digest
from lidarpan.errors import InputError
from lidarpan.inference.ego import EgoRegion
from lidarpan.inference.predictor import Predictor, resolve_model_path
from lidarpan.inference.preprocessing import AlignmentTensors, compute_in_bounds_mask, get_labeled_bounds
from lidarpan.models.network import Network
from lidarpan.models.outputs import PROBABILITIES
from lidarpan.models.parts import Decoded, Features
from lidarpan.models.serialization import load_model
from lidarpan.structures import IGNORE, LabelKind, Raster
from lidarpan.structures.batch import Batch, BoxBatch, RasterBatch
from lidarpan.structures.point_features import BASE_COLUMNS, find_feature_columns
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name
from lidarpan.training.settings import RunSettings

logger = logging.getLogger(__name__)

PSEUDO_LABEL_THRESHOLD = 0.5
"""The minimum probability for a point's class to become a pseudo-label."""
PSEUDO_BOX_THRESHOLD = 0.3
"""The minimum score of a pseudo-label box, even if the teacher's `min_score` is lower (0 or 0.1 once converted)."""


def _filter_class_names(names: tuple[str, ...], vocabulary: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if normalize_class_name(name) in map(normalize_class_name, vocabulary))


class Teacher:
    """Supervises each task for which it predicts all student classes.

    Missing classes would be labeled as background.
    """

    def __init__(self, settings: RunSettings, dataset_info: DatasetInfo, device: torch.device) -> None:
        assert settings.train.teacher is not None
        self.name = settings.train.teacher
        self.weight = settings.train.teacher_weight
        self.device = device
        network = load_model(resolve_model_path(self.name), settings.train.allow_import)
        self.file_content = resolve_model_path(self.name).read_bytes()
        self.digest = compute_digest(self.file_content)
        self.spec = network.spec
        self.reads_images = bool(
            self.spec.cameras
            and dataset_info.cameras
            and self.spec.cameras.image_size == dataset_info.cameras.image_size
        )
        if self.spec.cameras and self.spec.is_camera_only and not self.reads_images:
            raise InputError(
                f"train.teacher: {self.name} is camera-only. "
                f"Set data.cameras.image_size to its input size, {list(self.spec.cameras.image_size)}."
            )
        self._feature_columns = find_feature_columns(
            dataset_info.sensor.point_features, self.spec.sensor.point_features, "train.teacher"
        )
        self._network = Predictor(network, device).network
        self.label_types = self._detect_label_types()
        self.student_info = dataset_info if settings.data.classes else self._extend_taxonomy(dataset_info)
        """The student's dataset info, plus the teacher's label types and any classes that the dataset lacks."""
        self._drop_unsupported_labels()
        heads = settings.model.get_head_classes().values()
        if not any(head.required_labels and head.required_labels <= self.label_types for head in heads):
            raise InputError(
                f"train.teacher: {self.name} can supervise none of this model's heads. "
                "Give a teacher that was trained for these tasks, with these classes."
            )
        self.student_info = replace(self.student_info, labels=dataset_info.labels | self.label_types)
        self._teacher_from_student = self.spec.sensor.compute_transform_from(dataset_info.sensor)
        # The ego vehicle's points were removed before augmentation moved the scan.
        self._alignment = AlignmentTensors.from_arrays(np.eye(4), self._teacher_from_student, EgoRegion((0, 0)), device)

    @torch.no_grad()
    def _predict_batch(self, batch: Batch) -> Decoded:
        with torch.autocast(self.device.type, torch.float16, enabled=self.device.type == "cuda"):
            return self._network(batch)

    def _detect_label_types(self) -> set[LabelKind]:
        """Return the predicted label types, from a trial forward pass.

        A head need not predict the labels it trains on.
        """
        points = torch.ones(1, self.spec.sensor.point_channels)
        predictions = self._predict_batch(Batch(points, torch.zeros(1, dtype=torch.int32), 1).to(self.device))
        outputs: dict[LabelKind, object] = {
            "semantic": predictions.probabilities,
            "boxes": predictions.boxes,
            "map": predictions.bev,
        }
        outputs["instance"] = None if predictions.probabilities is None else predictions.instance
        return {label_type for label_type, output in outputs.items() if output is not None}

    def _extend_taxonomy(self, dataset_info: DatasetInfo) -> DatasetInfo:
        teacher_taxonomy = self.spec.taxonomy
        data_taxonomy = dataset_info.taxonomy
        added_types = self.label_types - dataset_info.labels
        update = {}
        if (
            "semantic" in added_types
            and not data_taxonomy.stuff
            and _filter_class_names(data_taxonomy.things, teacher_taxonomy.classes) == data_taxonomy.things
        ):
            update["stuff"] = tuple(
                name for name in teacher_taxonomy.stuff if not _filter_class_names((name,), data_taxonomy.labels)
            )
        if "boxes" in added_types and (
            common_classes := _filter_class_names(data_taxonomy.box_classes, teacher_taxonomy.box_classes)
        ):
            update["boxes"] = common_classes
        if "map" in added_types:
            update["map_layers"] = teacher_taxonomy.map_layers
        return replace(dataset_info, taxonomy=data_taxonomy.model_copy(update=update))

    def _drop_unsupported_labels(self) -> None:
        label_types_by_field: dict[str, set[LabelKind]] = {
            "classes": {"semantic", "instance"},
            "box_classes": {"boxes"},
        }
        for field, label_types in (label_types_by_field | {"map_layers": {"map"}}).items():
            student_classes = getattr(self.student_info.taxonomy, field)
            teacher_classes = getattr(self.spec.taxonomy, field)
            missing_classes = [name for name in student_classes if not _filter_class_names((name,), teacher_classes)]
            if missing_classes and label_types & self.label_types:
                task = {"classes": "point classes", "box_classes": "boxes", "map_layers": "map"}[field]
                logger.warning(
                    "Teacher %s cannot supervise %s: it does not predict %s.",
                    self.name,
                    task,
                    ", ".join(missing_classes),
                )
            if missing_classes or not student_classes:
                self.label_types -= label_types

    def _to_student_raster(self, values: Tensor, extent: tuple[float, float, float, float]) -> RasterBatch:
        """Convert (B, layers, y, x) `values` over `extent` from the teacher's frame to a student's raster."""
        raster = Raster.from_extent(np.empty((0, *values.shape[2:])), extent)
        cell_from_xy = raster.apply_transform(np.linalg.inv(self._teacher_from_student)).cell_from_xy[:2]
        return RasterBatch(
            values.to(torch.int8), values.new_tensor(cell_from_xy, dtype=torch.float32).expand(len(values), 2, 3)
        )

    def _add_pseudo_boxes(self, batch: Batch, predictions: BoxBatch, teacher_from_student: Tensor) -> Batch:
        """Return `batch` with pseudo-label boxes. Low-score boxes and classes that the student lacks are ignored."""
        assert predictions.score is not None
        score_threshold = max(self.spec.model.fusion.min_score, PSEUDO_BOX_THRESHOLD)
        low = self.spec.grid.low
        high = self.spec.grid.high
        valid = predictions.valid & (predictions.score >= score_threshold / 2)
        top_slice = slice(max(int(valid.sum(1).max()), 1))  # boxes are sorted by descending score
        geometry = predictions.geometry[:, top_slice].float().clone()
        valid = valid[:, top_slice]
        geometry[..., :3] = (geometry[..., :3] - teacher_from_student[:3, 3]) @ teacher_from_student[:3, :3]
        geometry[..., 6] -= torch.atan2(teacher_from_student[1, 0], teacher_from_student[0, 0])
        velocity = torch.full_like(geometry[..., :2], torch.nan)
        if predictions.velocity is not None and self.student_info.sensor.sweeps > 1:
            velocity = predictions.velocity[:, top_slice].float() @ teacher_from_student[:2, :2]
        student_labels = predictions.label.new_tensor(
            find_class_indices(self.spec.taxonomy.box_classes, self.student_info.taxonomy.box_classes)
        )
        label = student_labels[predictions.label[:, top_slice]].where(
            valid & (predictions.score[:, top_slice] >= score_threshold), IGNORE
        )
        region = self._to_student_raster(
            geometry.new_ones(batch.batch_size, 1, 1, 1), (low[0], high[0], low[1], high[1])
        )
        boxes = BoxBatch(geometry.where(valid[..., None], 1), label, valid, velocity)
        return replace(batch, boxes=boxes, annotated_region=region, annotated_classes=None)

    def _add_pseudo_instances(self, batch: Batch, instance: Tensor) -> Batch:
        assert batch.semantic is not None
        thing_mask = (instance > 0) & (batch.semantic >= 0)
        unique_ids, inverse_indices = (instance.long() * batch.batch_size + batch.batch_index)[thing_mask].unique(
            return_inverse=True
        )
        instance_ids = batch.semantic.clamp(max=0).masked_scatter(thing_mask, inverse_indices.int() + 1)
        return replace(batch, instance=instance_ids, instance_count=len(unique_ids))

    @torch.no_grad()
    def generate_pseudo_labels(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """Return the points of `batch` with the teacher's pseudo-labels, and (N, student classes) soft targets or None.

        The soft targets omit the probability of other classes, and are 0 outside the teacher's grid.
        """
        features = [batch.points[:, column] for column in self._feature_columns]
        points = torch.column_stack([batch.points[:, : len(BASE_COLUMNS)], *features])
        cameras = batch.cameras if self.reads_images else None
        inputs = Batch(points, batch.batch_index, batch.batch_size, cameras=cameras)
        teacher_batch = self._alignment.preprocess_batch(inputs, self.spec)
        predictions = self._predict_batch(teacher_batch)

        pseudo_batch = Batch(batch.points, batch.batch_index, batch.batch_size, cameras=batch.cameras)
        soft_targets = None
        if "semantic" in self.label_types and predictions.probabilities is not None:
            in_range = compute_in_bounds_mask(teacher_batch.points, get_labeled_bounds(self.spec.grid))
            class_indices = find_class_indices(self.student_info.taxonomy.classes, self.spec.taxonomy.classes)
            soft_targets = (
                F.pad(predictions.probabilities, (0, 1))[:, class_indices]  # index -1: a class that the teacher lacks
                .float()
                .where((in_range & (batch.batch_index >= 0))[:, None], 0)
            )
            confidence, semantic = soft_targets.max(1)
            pseudo_batch = replace(
                pseudo_batch, semantic=semantic.where(confidence >= PSEUDO_LABEL_THRESHOLD, IGNORE).int()
            )
            if "instance" in self.label_types and predictions.instance is not None:
                pseudo_batch = self._add_pseudo_instances(pseudo_batch, predictions.instance)
        if "boxes" in self.label_types and predictions.boxes is not None:
            pseudo_batch = self._add_pseudo_boxes(pseudo_batch, predictions.boxes, self._alignment.model_from_leveled)
        if "map" in self.label_types and predictions.bev is not None and predictions.bev_grid is not None:
            layer_indices = find_class_indices(self.student_info.taxonomy.map_layers, self.spec.taxonomy.map_layers)
            pseudo_batch = replace(
                pseudo_batch,
                bev=self._to_student_raster(predictions.bev[:, layer_indices] > 0.5, predictions.bev_grid.extent),
            )
        return pseudo_batch, soft_targets

    def compute_distillation_losses(
        self, student: Network, features: Features, pseudo_batch: Batch, soft_targets: Tensor | None
    ) -> dict[str, dict[str, Tensor]]:
        """Return the weighted distillation losses of `student` on `features`, by task and term name.

        They are its usual losses on `pseudo_batch`, plus the KL divergence of its point classes from `soft_targets`.
        A head that requires no labels, such as the depth head, has none.
        """
        features = replace(features, batch=pseudo_batch)
        terms = student.compute_losses(features)
        for task, head in student.heads.items():
            if not head.required_labels:
                terms.pop(task, None)
        if soft_targets is not None and (head_outputs := student.run_heads(features, PROBABILITIES.name)):
            probabilities = student.decode_outputs(head_outputs, features).get_output(PROBABILITIES.name)
            task = next(iter(head_outputs))
            terms.setdefault(task, {})["divergence"] = _compute_kl_divergence(soft_targets, probabilities)
        return {task: {f"teacher_{name}": self.weight * terms[task][name] for name in terms[task]} for task in terms}


def _compute_kl_divergence(target: Tensor, probabilities: Tensor) -> Tensor:
    """Return the KL divergence of (N, classes) `probabilities` from `target`, weighted by each target's sum."""
    mass = target.sum(1, keepdim=True)
    log_ratio = (target / mass.clamp(min=1e-12)).clamp(min=1e-12).log() - probabilities.float().clamp(min=1e-12).log()
    return (target * log_ratio).sum() / mass.sum().clamp(min=1)
