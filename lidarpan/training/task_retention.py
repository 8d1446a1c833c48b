"""Keeps the point and map tasks of a model that is fine-tuned on boxes alone, by distilling them from that model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lidarpan.datasets.base import DatasetInfo
from lidarpan.inference.predictor import resolve_model_path
from lidarpan.models.serialization import load_model
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import IGNORE, Taxonomy
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan.structures.boxes import BOTTOM_TRIM
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name
from lidarpan.training.distillation import Teacher
from lidarpan.training.run_directory import RunDirectory
from lidarpan.training.settings import RunSettings
from lidarpan_ops.boxes import points_in_boxes

logger = logging.getLogger(__name__)


def _list_replaced_classes(spec: ModelSpec, taxonomy: Taxonomy) -> set[str]:
    """Return the classes of the model `spec` that the data's `taxonomy` has, by name or by the model's renames."""
    data_names = set(map(normalize_class_name, taxonomy.labels))
    renames = [(name, label) for table in spec.renames.values() for name, label in table.items() if label]
    return data_names | {
        normalize_class_name(label) for name, label in renames if normalize_class_name(name) in data_names
    }


class RetentionTeacher(Teacher):
    """The initial model as a teacher of the tasks that the data has no labels for. True boxes override it.

    It never supplies boxes, and a point inside a true box takes that box's class, so it need not know those classes.
    """

    def _extend_taxonomy(self, dataset_info: DatasetInfo) -> DatasetInfo:
        taxonomy = dataset_info.taxonomy
        update: dict[str, object] = {}
        if "semantic" in self.label_types:
            replaced_names = _list_replaced_classes(self.spec, taxonomy)
            for field in ("things", "stuff"):
                names = getattr(self.spec.taxonomy, field)
                added_names = (name for name in names if normalize_class_name(name) not in replaced_names)
                update[field] = (*getattr(taxonomy, field), *added_names)
            update["boxes"] = taxonomy.box_classes
        if "map" in self.label_types - dataset_info.labels:
            update["map_layers"] = self.spec.taxonomy.map_layers
        return replace(dataset_info, taxonomy=taxonomy.model_copy(update=update))

    def _drop_unsupported_labels(self) -> None:
        taxonomy = self.student_info.taxonomy
        if not taxonomy.stuff or IGNORE in find_class_indices(taxonomy.stuff, self.spec.taxonomy.classes):
            self.label_types -= {"semantic", "instance"}
        if not taxonomy.map_layers or "map" in self.student_info.labels:
            self.label_types.discard("map")
        self.label_types.add("boxes")  # the true ones, which a second stage needs beside the point classes

    def _add_pseudo_boxes(self, batch: Batch, predictions: BoxBatch, teacher_from_student: Tensor) -> Batch:
        return batch

    @torch.no_grad()
    def generate_pseudo_labels(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        pseudo_batch, soft_targets = super().generate_pseudo_labels(batch)
        boxes = batch.boxes
        pseudo_batch = replace(
            pseudo_batch, boxes=boxes, annotated_region=batch.annotated_region, has_velocity=batch.has_velocity
        )
        if boxes is None or pseudo_batch.semantic is None or soft_targets is None:
            return pseudo_batch, soft_targets
        trim = boxes.geometry.new_tensor(BOTTOM_TRIM)
        box_index = points_in_boxes(batch.points, boxes.geometry + trim, batch.batch_index, boxes.valid).long()
        is_inside = box_index >= 0
        taxonomy = self.student_info.taxonomy
        class_table = boxes.label.new_tensor([*find_class_indices(taxonomy.box_classes, taxonomy.labels), IGNORE])
        box_class = class_table[boxes.label[batch.batch_index.long(), box_index]]
        pseudo_batch = replace(pseudo_batch, semantic=torch.where(is_inside, box_class.int(), pseudo_batch.semantic))
        if pseudo_batch.instance is not None:
            instance = torch.where(is_inside, pseudo_batch.instance_count + 1 + box_index, pseudo_batch.instance)
            pseudo_batch = self._add_pseudo_instances(pseudo_batch, instance)
        return pseudo_batch, soft_targets.where(~is_inside[:, None], 0)


def _find_retained_model(settings: RunSettings, dataset_info: DatasetInfo, directory: RunDirectory) -> Path | None:
    if directory.state_path.exists():
        return directory.teacher_path if directory.teacher_path.exists() else None
    train = settings.train
    if train.init is None or "boxes" not in dataset_info.labels or "semantic" in dataset_info.labels:
        return None
    path = resolve_model_path(train.init)
    added_labels = load_model(path, train.allow_import).spec.labels & ({"semantic", "map"} - dataset_info.labels)
    heads = settings.model.get_head_classes().values()
    return path if any(head.required_labels & added_labels for head in heads) else None


def build_teacher(
    settings: RunSettings, dataset_info: DatasetInfo, device: torch.device, directory: RunDirectory
) -> Teacher | None:
    """Return the teacher on `device` for a run of `settings` on the data that `dataset_info` describes, if it has one.

    That is `train.teacher`, or else the `train.init` model if the data has only boxes. A run that was saved in
    `directory` uses its own copy of the latter.
    """
    if settings.train.teacher is not None:
        return Teacher(settings, dataset_info, device)
    if not settings.train.keep_tasks or (path := _find_retained_model(settings, dataset_info, directory)) is None:
        return None
    train = settings.train.model_copy(update={"teacher": str(path)})
    teacher = RetentionTeacher(settings.model_copy(update={"train": train}), dataset_info, device)
    if not teacher.label_types & {"semantic", "map"}:
        return None
    logger.info(
        "The data has only boxes, so %s supervises the other tasks. Set train.keep_tasks=false to drop them.",
        settings.train.init,
    )
    return teacher
