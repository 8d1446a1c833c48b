"""Runs a model over a dataset. Validation during training uses the same code."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from lidarpan.datasets.base import Dataset, Split
from lidarpan.datasets.layouts import detect_layout
from lidarpan.datasets.official import Scorer, scorer_for
from lidarpan.datasets.opening import DataSettings, GridSettings, open_dataset
from lidarpan.datasets.source import DataVersion, Source
from lidarpan.errors import InputError
from lidarpan.inference.predictor import PredictOptions, Predictor
from lidarpan.metrics.depth import compute_held_out_mask
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import CameraSettings, Prediction, Sample
from lidarpan.utils.logging import log_once

OPENPCDET_EGO_SIZE = (1.0, 1.0)
"""The ego region that OpenPCDet removes from past sweeps. A model that masks no points receives all other points."""
WITHOUT_IMAGES_PREFIX = "without_images/"
"""Precedes the name of each score that a fused model reaches from LiDAR alone."""


def get_source_layout(source: Source, version: DataVersion) -> str:
    """Return the layout name of `source`: its `type`, or else the one that data `version` detects from its files."""
    return source.type or detect_layout(source.model_copy(update={"version": version}))[0].layout


def _select_camera_settings(settings: CameraSettings | None, spec: ModelSpec) -> CameraSettings | None:
    """Return the camera settings of the model `spec`, restricted to any `names` in the data's `settings`."""
    if spec.cameras is None:
        return settings
    return spec.cameras.model_copy(update={"names": settings.names}) if settings and settings.names else spec.cameras


def open_for_model(settings: DataSettings, split: Split, spec: ModelSpec) -> Dataset:
    """Open `split` of the dataset in `settings` with the classes, sweeps, grid and cameras of the model `spec`.

    The class renames that training used for the same layout are applied.
    """
    renames = {"kitti_tracking": spec.renames.get("kitti", {})} | spec.renames
    ego_size = None if spec.model.masks_points else OPENPCDET_EGO_SIZE
    sources = tuple(
        source.inherit_renames(renames.get(get_source_layout(source, settings.version), {})).model_copy(
            update={"sweep_carrier": source.sweep_carrier or ego_size}
        )
        for source in settings.sources
    )
    update = {"sources": sources, "classes": spec.taxonomy, "sweeps": settings.sweeps or spec.sensor.sweeps}
    grid = GridSettings(**spec.grid.model_dump() | settings.grid.model_dump(exclude_none=True))
    cameras = _select_camera_settings(settings.cameras, spec)
    update |= {"grid": grid, "point_features": spec.sensor.point_features, "cameras": cameras}
    dataset = open_dataset(
        settings.model_copy(update=update), split, scoring=True, requires_labels=not spec.is_pretraining
    )
    if spec.is_camera_only and not dataset.info.camera_names:
        raise InputError(f"the model is camera-only, but the {split} split has no image for it. Give data with images.")
    return dataset


def has_scores_without_images(spec: ModelSpec, dataset: Dataset) -> bool:
    """Return whether the model `spec` fuses LiDAR with images of `dataset`, and so is also scored without them."""
    return spec.model.neck_reads_cameras and not spec.is_camera_only and bool(dataset.info.camera_names)


def prefix_scores_without_images(scores: Mapping[str, float]) -> dict[str, float]:
    """Return `scores`, which were computed without images, with `WITHOUT_IMAGES_PREFIX` before each name."""
    return {WITHOUT_IMAGES_PREFIX + name: value for name, value in scores.items()}


def select_scores_without_images(scores: Mapping[str, float]) -> dict[str, float]:
    """Return those of `scores` that have `WITHOUT_IMAGES_PREFIX`, with that prefix removed."""
    prefix = WITHOUT_IMAGES_PREFIX
    return {name.removeprefix(prefix): value for name, value in scores.items() if name.startswith(prefix)}


def predict_samples(
    predictor: Predictor,
    dataset: Dataset,
    indices: Iterable[int],
    min_score: float | None = 0.0,
    *,
    use_images: bool = True,
) -> Iterator[tuple[int, Sample, Prediction]]:
    """Yield (index, sample, prediction) of `predictor` at `min_score`, for `indices` of `dataset`.

    Without `use_images`, no image is read. A camera-only model skips the frames that have none.
    """
    options: PredictOptions = {"min_score": min_score} if use_images else {"min_score": min_score, "use_images": False}
    for index in indices:
        sample = dataset[index] if use_images else dataset.read_lidar_sample(index)
        if predictor.spec.is_camera_only and use_images and not sample.cameras:
            log_once("The model is camera-only, so frames without images are skipped and are not scored.")
            continue
        yield index, sample, predictor(replace(sample, sensor=dataset.info.sensor), **options)


def predict_samples_for_scoring(
    predictor: Predictor, dataset: Dataset, indices: Iterable[int], *, use_images: bool = True
) -> Iterator[tuple[int, Sample, Prediction]]:
    """Yield what `predict_samples` does for `predictor`, `dataset`, `indices` and `use_images`, with scorable depth.

    A model that reads LiDAR predicts its depth maps in a second pass, without the held-out points. All other results
    come from the whole scan. No image is read for a model without a camera branch.
    """
    use_images = use_images and predictor.spec.cameras is not None
    for index, sample, prediction in predict_samples(predictor, dataset, indices, use_images=use_images):
        if prediction.depth is not None and prediction.depth.uses_scored_points:
            reduced_sample = sample.select_points(np.flatnonzero(~compute_held_out_mask(sample.points)))
            depth = predictor(replace(reduced_sample, sensor=dataset.info.sensor), min_score=1.0).depth
            assert depth is not None
            prediction = replace(prediction, depth=replace(depth, uses_scored_points=False))
        yield index, sample, prediction


def evaluate_predictor(
    predictor: Predictor, dataset: Dataset, indices: Iterable[int], *, use_images: bool = True
) -> Scorer:
    """Run `predictor` on `indices` of `dataset`, with images if `use_images`, and return the updated `Scorer`."""
    scorer = scorer_for(dataset)
    for frame in predict_samples_for_scoring(predictor, dataset, indices, use_images=use_images):
        scorer.update(*frame)
    return scorer
