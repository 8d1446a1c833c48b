"""Augmentation beside a plain NumPy version of the same recipe, and the simulator. Times are CPU time on one core."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidarpan.augment.concatenation import remove_invalid_points
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.pipeline import Augmenter, AugmentSettings, PasteSettings
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.structures import IGNORE, Boxes, Sample, Sensor

POINT_COUNT = 264_000
SWEEP_COUNT = 10
FRAME_COUNT = 8
# Sweeps are not dropped, so that every step sees all the points.
RECIPE = AugmentSettings(drop_sweeps=0, object_shift=0.1, object_rotation=0.15)
EXTRAS = {"polar_mix": 0.5, "laser_mix": 0.5, "drop_beams": 1.0, "drop_points": 0.1, "intensity_gamma": 1.5}


def _add_sweeps(sample: Sample) -> Sample:
    """A keyframe and copies of it as past sweeps, `POINT_COUNT` in all. Point labels are added if it has none."""
    count = len(sample.points)
    points = np.resize(sample.points, (POINT_COUNT, 5))
    points[count:, 4] = 0.05 * np.linspace(1, SWEEP_COUNT, POINT_COUNT - count, endpoint=False).astype(int)
    points[count:, :2] += np.random.default_rng(0).normal(0, 0.05, (POINT_COUNT - count, 2))
    semantic = np.full(POINT_COUNT, IGNORE, np.int32)
    instance = np.zeros(POINT_COUNT, np.int32)
    if sample.semantic is not None:
        semantic[:count] = sample.semantic
    if sample.instance is not None:
        instance[:count] = sample.instance
    return replace(sample, points=points, semantic=semantic, instance=instance, segment=None)


def _build_rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], np.float32)


def _find_points_in_box(x: np.ndarray, points: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Prefilter on a contiguous copy of `x`, as an optimized NumPy implementation would."""
    candidate_indices = np.flatnonzero(np.abs(x - box[0]) < np.hypot(box[3], box[4]) / 2)
    local = points[candidate_indices, :3] - box[:3]
    local[:, :2] = local[:, :2] @ _build_rotation(-box[6])
    return candidate_indices[(np.abs(local) < box[3:6] / 2).all(axis=1)]


def _has_collision(box: np.ndarray, others: np.ndarray) -> bool:
    """Separating axes, against all the others at once."""
    offset = others[:, 0] - box[0] + 1j * (others[:, 1] - box[1])
    cos = np.abs(np.cos(others[:, 6] - box[6]))
    sin = np.abs(np.sin(others[:, 6] - box[6]))
    overlap_mask = np.ones(len(others), bool)
    for a, b in ((box, others.T), (others.T, box)):
        local = offset * np.exp(-1j * a[6])
        overlap_mask &= 2 * np.abs(local.real) < a[3] + b[3] * cos + b[4] * sin
        overlap_mask &= 2 * np.abs(local.imag) < a[4] + b[3] * sin + b[4] * cos
    return bool(overlap_mask.any())


def augment_with_numpy(
    sample: Sample, sensor: Sensor, augmenter: Augmenter, database: ObjectDatabase, seed: int
) -> Sample:
    """Ego point removal, object noise, GT sampling with ground alignment, and the global transform.

    It does slightly less than lidarpan: one attempt for each object, and no use of point labels.
    """
    assert sample.boxes is not None and sample.semantic is not None and sample.instance is not None
    rng = np.random.default_rng(seed)
    settings = augmenter.settings
    usable = sensor.compute_valid_mask(sample.points)
    points = sample.points[usable]
    semantic = sample.semantic[usable]
    instance = sample.instance[usable]
    geometry = sample.boxes.geometry.copy()
    labels = sample.boxes.label
    x = points[:, 0].copy()
    keep_mask = np.ones(len(points), bool)
    for index, old in enumerate(sample.boxes.geometry):
        new = old.copy()
        angle = rng.uniform(-1, 1) * settings.object_rotation
        new[:2] += rng.normal(0, settings.object_shift, 2)
        new[6] += angle
        if not _has_collision(new, np.delete(geometry, index, axis=0)):
            point_indices = _find_points_in_box(x, points, old)
            keep_mask[_find_points_in_box(x, points, new)] = False
            keep_mask[point_indices] = True
            geometry[index] = new
            points[point_indices, :2] = (points[point_indices, :2] - old[:2]) @ _build_rotation(angle) + new[:2]
    added = []
    for label, target in enumerate(augmenter.paste_target_counts):
        choices = np.flatnonzero(database.label == label)
        for object_index in rng.choice(choices, max(target - np.sum(labels == label), 0)) if len(choices) else ():
            old = database.geometry[object_index]
            angle = rng.uniform(-np.pi, np.pi)
            new = np.array([*old[:2] @ _build_rotation(angle), *old[2:6], old[6] + angle], np.float32)
            z = points[_find_points_in_box(x, points, new + np.array([0, 0, 0, 1, 1, 3, 0], np.float32)), 2]
            if len(z) and not _has_collision(new, geometry):
                new[2] = z.min() + new[5] / 2
                keep_mask[_find_points_in_box(x, points, new)] = False
                span = slice(database.starts[object_index], database.starts[object_index + 1])
                object_points = database.points[span].copy()
                object_points[:, :2], object_points[:, 2] = (
                    object_points[:, :2] @ _build_rotation(angle),
                    object_points[:, 2] + new[2] - old[2],
                )
                added.append(
                    (object_points, database.semantic[span], np.full(len(object_points), len(geometry) + 1, np.int32))
                )
                geometry = np.vstack([geometry, new])
                labels = np.append(labels, label)
    remaining = (points[keep_mask], semantic[keep_mask], instance[keep_mask])
    points, semantic, instance = map(np.concatenate, zip(remaining, *added, strict=True))
    transform = augmenter.sample_transform(rng).astype(np.float32)
    points[:, :3] = points[:, :3] @ transform[:3, :3].T + transform[:3, 3]
    return Sample(sample.name, points, semantic, instance, boxes=Boxes(geometry, labels).apply_transform(transform))


def _measure_thread_ms(workload: Callable[[int], object], repeats: int = 4 * FRAME_COUNT) -> float:
    times = []
    for index in range(repeats + FRAME_COUNT):
        start = time.thread_time()
        workload(index)
        times.append(time.thread_time() - start)
    return 1000 * float(np.median(times[FRAME_COUNT:]))


def run(data: Path | None) -> list[dict]:
    source = "simulated" if data is None else str(data / "nuscenes")
    dataset = open_dataset(DataSettings.parse({"sources": source, "simulator": {"beams": 32}}, source), "val")
    info = dataset.info
    frames = [_add_sweeps(dataset[index * len(dataset) // FRAME_COUNT]) for index in range(FRAME_COUNT)]
    database = ObjectDatabase.from_samples(
        (remove_invalid_points(frame, info.sensor) for frame in frames), info.taxonomy, 5, 2000
    )
    recipe = RECIPE.model_copy(update={"paste": PasteSettings(count=25 if data is None else 10)})
    basic_augmenter, full_augmenter = (
        Augmenter(s, info.taxonomy, info.grid) for s in (recipe, recipe.model_copy(update=EXTRAS))
    )

    def augment_sample(augmenter: Augmenter, index: int) -> Sample:
        def load_frame(offset: int = 3) -> Sample:
            return remove_invalid_points(frames[(index + offset) % FRAME_COUNT], info.sensor)

        return augmenter(load_frame(0), np.random.default_rng(index), load_frame, database)

    streets = SimulatedStreets("train", SimulatorSettings(scene_frames=1))
    peer_ms = _measure_thread_ms(
        lambda index: augment_with_numpy(frames[index % FRAME_COUNT], info.sensor, basic_augmenter, database, index)
    )
    rows = [
        (f"nuScenes recipe, 264k {info.layout} points", lambda index: augment_sample(basic_augmenter, index), peer_ms),
        (
            f"every step at once, 2 × 264k {info.layout} points",
            lambda index: augment_sample(full_augmenter, index),
            None,
        ),
        ("simulated scan, 64 × 2048, with its scene and labels", streets.__getitem__, None),
    ]
    return [
        {
            "case": case,
            "device": "cpu",
            "ours_ms": _measure_thread_ms(workload),
            "peer": "numpy" if ms else None,
            "peer_ms": ms,
        }
        for case, workload, ms in rows
    ]
