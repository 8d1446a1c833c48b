"""Renders one labeled frame before and after augmentation."""

from pathlib import Path

import numpy as np

from lidarpan.augment.cameras import CameraDropoutSettings
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.pipeline import Augmenter, AugmentSettings
from lidarpan.datasets.base import DatasetInfo
from lidarpan.datasets.sampling import load_valid_sample
from lidarpan.datasets.survey import SplitStatistics
from lidarpan.structures import Prediction, Sample, Scan
from lidarpan.viz.cameras import save_projections
from lidarpan.viz.picture import save_picture

_MAP_CELL_COUNT = 400
_DATABASE_FRAME_COUNT = 32
"""The preview's GT sampling database uses this many frames, as building the full database is slow."""


def convert_labels_to_prediction(sample: Sample, info: DatasetInfo) -> Prediction:
    """Return the labels of `sample` as a `Prediction` for rendering, with the taxonomy and grid extent of `info`."""
    bev = extent = None
    if sample.bev is not None:
        low = np.array(info.grid.low[:2])
        high = np.array(info.grid.high[:2])
        x, y = (low + (np.arange(_MAP_CELL_COUNT)[:, None] + 0.5) / _MAP_CELL_COUNT * (high - low)).T
        values = sample.bev.sample_values(np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2))
        bev = (values == 1).astype(np.float32).reshape(-1, _MAP_CELL_COUNT, _MAP_CELL_COUNT)
        extent = (low[0], high[0], low[1], high[1])
    return Prediction(info.taxonomy, sample.boxes, sample.semantic, sample.instance, bev, extent)


def save_preview(
    statistics: SplitStatistics, settings: AugmentSettings, seed: int, output_directory: Path
) -> list[Path]:
    """Write `before.png` and `after.png` to `output_directory` and return their paths.

    The frame is drawn with `seed` from the readable frames in `statistics` that have the most label types, and among
    those the most images, and is augmented with `settings`. If it has images, `before_cameras.png` and
    `after_cameras.png` show its points and boxes on them.
    """
    dataset = statistics.dataset
    info = statistics.dataset.info
    rng = np.random.default_rng(seed)
    ranks = list(zip(statistics.label_type_counts, statistics.camera_counts, strict=True))
    best_rank = max(ranks)
    frame_indices = rng.permutation(np.array(statistics.read_indices)[[rank == best_rank for rank in ranks]]).tolist()
    # Camera dropout is disabled, as it could leave no image to draw.
    settings = settings.model_copy(update={"drop_cameras": CameraDropoutSettings()})
    augmenter = Augmenter(settings, info.taxonomy, info.grid, info.cameras)
    database = None
    paste_settings = settings.paste
    if augmenter.paste_target_counts.any():
        database_samples = (load_valid_sample(dataset, index) for index in frame_indices[-_DATABASE_FRAME_COUNT:])
        database = ObjectDatabase.from_samples(
            database_samples, info.taxonomy, paste_settings.min_points, paste_settings.database_objects
        )
    before = load_valid_sample(dataset, frame_indices[0], with_cameras=True)
    after = augmenter(
        before,
        rng,
        lambda: load_valid_sample(dataset, frame_indices[-1]),
        database,
        dataset.frame_from_laser(frame_indices[0]),
    )
    paths = []
    for stage, sample in (("before", before), ("after", after)):
        title = f"{stage.title()} augmentation: {before.name}"
        labels = convert_labels_to_prediction(sample, info)
        paths.append(output_directory / f"{stage}.png")
        save_picture(Scan(sample.points[:, :5]), labels, paths[-1], title)
        if sample.cameras:
            paths.append(output_directory / f"{stage}_cameras.png")
            save_projections(sample.cameras, sample.points[sample.points[:, 4] == 0], labels, paths[-1], title)
    return paths
