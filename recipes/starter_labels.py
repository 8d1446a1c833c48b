"""Pseudo-label the starter's real training frames with an earlier model: `starter_labels.py MODEL`.

The real sources of configs/starter-base.yaml have boxes or semantic labels, not both. The model adds the missing label
type where it is confident and consistent with the frame's annotations. The outputs are datasets in the `folder` layout
under data/completed, which the later starter configs read. Their scans are symbolic links to the original files.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer
import yaml

import lidarpan
from lidarpan.augment.concatenation import concatenate_boxes
from lidarpan.config import load_config
from lidarpan.datasets.concat import AlignedDataset, ConcatDataset
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.remapped import RemappedDataset
from lidarpan.inference.tta import predict_with_tta
from lidarpan.models.network import Network
from lidarpan.structures import IGNORE, Boxes, Sample, Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.utils.logging import iterate_with_progress
from lidarpan_ops.cpu.boxes import find_containing_boxes

MIN_CLASS_PROBABILITY = 0.8
MIN_AGREEMENT_FRACTION = 0.7
MIN_BOX_SCORE = 0.4
MIN_POINTS = 5
COVERAGE_MARGIN = 0.3
GROUND_CLEARANCE = 0.25
SCAN_FORMATS = {
    "semantickitti": {"columns": 4, "intensity_max": 1},
    "kitti": {"columns": 4, "intensity_max": 1},
    "nuscenes": {"columns": 5, "intensity_max": 255},
    "nuscenes_11class": {"columns": 4, "intensity_max": 255},
}
IGNORE_BOX_SIZES = {"vehicle": 3.0, "pedestrian": 1.0, "two_wheeler": 1.5}
"""Side lengths in meters of the ignored boxes that cover thing points without a box."""


def refine_coarse_labels(labels: np.ndarray, probabilities: np.ndarray, taxonomy: Taxonomy) -> np.ndarray:
    """Replace each coarse label in (N,) `labels` with a member class of `taxonomy` if (N, C) `probabilities` are
    confident.
    """
    member_probabilities = probabilities * taxonomy.build_membership_matrix(taxonomy.labels)[labels]
    is_confident = (labels >= len(taxonomy.classes)) & (
        member_probabilities.max(axis=1) > MIN_CLASS_PROBABILITY * member_probabilities.sum(axis=1)
    )
    return np.where(is_confident, member_probabilities.argmax(axis=1), labels).astype(np.int32)


def _to_ignored_boxes(boxes: Boxes) -> Boxes:
    return Boxes(boxes.geometry, np.full(len(boxes), IGNORE))


def generate_pseudo_boxes(sample: Sample, predicted_boxes: Boxes, taxonomy: Taxonomy) -> Boxes:
    """Return the `predicted_boxes` that the point labels of `sample` confirm, and ignored boxes over possible false
    negatives.

    Labels index into `taxonomy`.
    """
    assert sample.semantic is not None and predicted_boxes.score is not None
    raised_geometry = predicted_boxes.geometry + np.array(
        [0, 0, GROUND_CLEARANCE / 2, 0, 0, -GROUND_CLEARANCE, 0], np.float32
    )
    votes = np.zeros((len(predicted_boxes) + 1, len(taxonomy.labels) + 1))
    np.add.at(votes, (find_containing_boxes(sample.points, raised_geometry, 0.0), sample.semantic), 1)
    agreeing_counts = votes[np.arange(len(predicted_boxes)), predicted_boxes.label]
    point_counts = votes[:-1].sum(axis=1)
    is_confirmed = (
        (agreeing_counts >= MIN_POINTS)
        & (agreeing_counts >= MIN_AGREEMENT_FRACTION * point_counts)
        & (predicted_boxes.score >= MIN_BOX_SCORE)
    )
    is_unlabeled = (votes[:-1, IGNORE] > point_counts / 2) & (predicted_boxes.score >= MIN_BOX_SCORE)
    boxes = concatenate_boxes(
        Boxes(predicted_boxes.geometry, predicted_boxes.label)[is_confirmed],
        _to_ignored_boxes(predicted_boxes[is_unlabeled]),
    )

    uncovered_mask = find_containing_boxes(sample.points, predicted_boxes.geometry[is_confirmed], COVERAGE_MARGIN) < 0
    for name, side_length in IGNORE_BOX_SIZES.items():
        xyz = sample.points[uncovered_mask & (sample.semantic == taxonomy.labels.index(name)), :3]
        _, first_indices = np.unique(np.floor(xyz[:, :2] / side_length), axis=0, return_index=True)
        geometry = np.column_stack(
            [
                xyz[first_indices],
                np.tile(np.array([side_length, side_length, 1.5, 0], np.float32), (len(first_indices), 1)),
            ]
        )
        boxes = concatenate_boxes(boxes, Boxes(geometry, np.full(len(first_indices), IGNORE)))
    return boxes


def complete_labels(sample: Sample, network: Network) -> Sample:
    """Return `sample` with its missing boxes or semantic labels predicted by `network`."""
    taxonomy = network.spec.taxonomy
    with torch.inference_mode():
        decoded = predict_with_tta(network, Batch.from_samples([sample]), use_flips=False)
    assert decoded.boxes and decoded.boxes.score is not None and decoded.probabilities is not None
    assert sample.semantic is not None
    geometry, label, score = (
        column[decoded.boxes.valid].numpy()
        for column in (decoded.boxes.geometry, decoded.boxes.label, decoded.boxes.score)
    )
    predicted_boxes = Boxes(geometry, label, score)
    probabilities = decoded.probabilities.numpy()
    semantic = sample.semantic
    boxes = sample.boxes
    if boxes is None:
        boxes = generate_pseudo_boxes(sample, predicted_boxes, taxonomy)
    elif (region := sample.annotated_region) is not None:
        # The `folder` layout stores no annotated region, so predictions outside it become ignored boxes.
        boxes = concatenate_boxes(
            boxes, _to_ignored_boxes(predicted_boxes[region.sample_values(predicted_boxes.center[:, :2])[0] != 1])
        )
        is_stuff = probabilities[:, len(taxonomy.things) :].sum(axis=1) > 0.95
        is_unannotated = (region.sample_values(sample.points[:, :2])[0] != 1) & (semantic == IGNORE)
        semantic = np.where(is_unannotated & is_stuff, taxonomy.labels.index("any_stuff"), semantic)
    return replace(
        sample, semantic=refine_coarse_labels(semantic, probabilities, taxonomy), boxes=boxes, annotated_region=None
    )


def write_labels(dataset: AlignedDataset, index: int, network: Network, path_stem: Path) -> None:
    """Complete frame `index` of `dataset` with `network`, and write its labels to `path_stem`.npy and .txt.

    Point labels cover every point of the scan file, and boxes are in that file's frame.
    """
    sample = dataset[index]
    valid_indices = np.flatnonzero(dataset.info.sensor.compute_valid_mask(sample.points))
    completed = complete_labels(sample.select_points(valid_indices), network)
    assert completed.boxes is not None and completed.semantic is not None
    labels = np.tile(np.array([IGNORE, 0], np.int16), (len(sample.points), 1))
    labels[valid_indices, 0] = completed.semantic
    if completed.instance is not None:
        labels[valid_indices, 1] = completed.instance
    np.save(path_stem.with_suffix(".npy"), labels)

    boxes = completed.boxes.apply_transform(dataset.dataset.info.sensor.compute_transform_from(dataset.info.sensor))
    class_names = [*dataset.info.taxonomy.box_classes, "unsure"]
    annotations = zip(boxes.geometry, boxes.label, strict=True)
    lines = [f"{' '.join(map(str, geometry))} {class_names[label]}\n" for geometry, label in annotations]
    path_stem.with_suffix(".txt").write_text("".join(lines), encoding="utf-8")


def write_dataset(dataset: AlignedDataset, network: Network, output_directory: Path) -> None:
    """Write `dataset`, pseudo-labeled by `network`, to `output_directory`, which is named after its source."""
    source_dataset = dataset.dataset
    assert isinstance(source_dataset, RemappedDataset) and source_dataset.reader is not None
    points_directory = output_directory / "train" / "points"
    labels_directory = output_directory / "train" / "labels"
    for directory in (points_directory, labels_directory):
        directory.mkdir(parents=True)
    for index in iterate_with_progress(range(len(dataset)), output_directory.name):
        scan_path = source_dataset.reader.get_frame_files(index)[0]
        link_target = scan_path.absolute().relative_to(points_directory.absolute(), walk_up=True)
        (points_directory / f"{index:06}.bin").symlink_to(link_target)
        write_labels(dataset, index, network, labels_directory / f"{index:06}")
    metadata = {
        "labels": [*dataset.info.taxonomy.labels, "unsure"],
        "sensor": source_dataset.info.sensor.model_dump(mode="json"),
        "reliable_headings": "boxes" in dataset.info.labels,  # the direction of a predicted box is not a label
        **SCAN_FORMATS[output_directory.name],
    }
    (output_directory / "dataset.yaml").write_text(yaml.safe_dump(metadata), encoding="utf-8")


def main(model: Path) -> None:
    """Pseudo-label the real training sources of the starter-base config with the checkpoint `model`."""
    network = lidarpan.load(model, device="cpu").network
    settings = DataSettings(**load_config("starter-base")["data"])
    dataset = open_dataset(settings, "train")
    assert isinstance(dataset, ConcatDataset)
    for source, source_dataset in zip(settings.sources, dataset.datasets, strict=True):
        if source.path is not None:
            assert isinstance(source_dataset, AlignedDataset)
            write_dataset(source_dataset, network, Path("data/completed", Path(source.path).name))


if __name__ == "__main__":
    typer.run(main)
