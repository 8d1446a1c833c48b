"""The deterministic sequence of augmented samples that a training run consumes."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidarpan import augment
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.pipeline import Augmenter, AugmentSettings, PasteSettings
from lidarpan.augment.regions import sample_keypoints
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.caching import compute_digest, load_or_build_arrays
from lidarpan.datasets.concat import ConcatDataset
from lidarpan.datasets.recentering import crop_to_grid, sample_tile
from lidarpan.datasets.sampling import FrameSampler, count_objects, load_valid_sample, uses_tiles
from lidarpan.errors import InputError
from lidarpan.structures import Sample
from lidarpan.utils.logging import iterate_with_progress, log_once

logger = logging.getLogger(__name__)


_CANDIDATES_PER_OBJECT = 3
"""Annotations that are read per database slot, since many objects have fewer than `min_points` points."""


def _select_database_frames(dataset: Dataset, settings: PasteSettings, max_frames: int) -> np.ndarray:
    """Return up to `max_frames` frame indices in random order, skipping frames that have only abundant classes."""
    indices = np.random.default_rng(0).permutation(len(dataset))
    if settings.database_frames is None and dataset.read_object_labels(0) is not None:
        counts = count_objects(dataset)[indices]
        is_needed = counts.cumsum(axis=0) - counts < _CANDIDATES_PER_OBJECT * settings.database_objects
        indices = indices[(is_needed & (counts > 0)).any(axis=1)]
    return indices[:max_frames]


def load_object_database(dataset: Dataset, settings: PasteSettings, sample_count: int | None = None) -> ObjectDatabase:
    """Return the GT sampling database of `dataset`, built on first use and memory-mapped from the cache.

    Unless `settings` has `database_frames`, a run of `sample_count` samples reads at most that many frames for it.
    """
    max_frames = min(settings.database_frames or sample_count or len(dataset), len(dataset))

    def build_arrays() -> dict[str, np.ndarray]:
        indices = _select_database_frames(dataset, settings, max_frames).tolist()
        description = "Finding objects to paste"
        logger.info(
            "%s in up to %d %s frames. Later runs reuse the result.", description, len(indices), dataset.info.layout
        )
        samples = (load_valid_sample(dataset, index) for index in iterate_with_progress(indices, description))
        return vars(
            ObjectDatabase.from_samples(samples, dataset.info.taxonomy, settings.min_points, settings.database_objects)
        )

    code_paths = [*sorted(Path(augment.__file__).parent.glob("*.py")), Path(__file__)]
    limits = settings.min_points, settings.database_frames, settings.database_objects, max_frames
    key = compute_digest(dataset.cache_key, limits, *map(Path.read_bytes, code_paths))
    database = ObjectDatabase(**load_or_build_arrays(f"objects-{key}", build_arrays))
    if not len(database.label):
        logger.warning("The %s frames have no boxes or instances to paste.", dataset.info.layout)
    return database


class TrainingSamples:
    """A sequence of `total` samples of `dataset`, augmented with `settings` and drawn in the order of `sampler`.

    Each sample depends only on `seed` and its index, so a run can resume at any step. Mixing and GT sampling stay
    within one source of a `ConcatDataset`, because the sources' sensors differ.
    """

    def __init__(
        self, dataset: Dataset, settings: AugmentSettings, seed: int, total: int, sampler: FrameSampler | None = None
    ) -> None:
        if dataset.info.cameras and not dataset.info.camera_names and settings.regions is None:
            raise InputError(
                "no source has images, so the camera branch cannot be trained. Add images and their calibration, or "
                "use a LiDAR-only config.",
                key="data.cameras",
            )
        concatenated = dataset if isinstance(dataset, ConcatDataset) else ConcatDataset([dataset])
        self._datasets = concatenated.datasets
        self._locate_frame = concatenated.locate_frame
        self._seed = seed
        self._sample_count = total
        self.camera_phase_start = total
        """In pre-training, the index of the first sample that has images instead of a second view."""
        self._augmenter = Augmenter(settings, dataset.info.taxonomy, dataset.info.grid, dataset.info.cameras)
        if dataset.info.camera_names and self._augmenter.scene_edits:
            log_once(
                f"augment.{', augment.'.join(self._augmenter.scene_edits)}: applied only to samples without images, "
                "because the images would not show the edited objects."
            )
        self._sampler = sampler or FrameSampler(dataset, settings, seed)
        self.epoch_length = self._sampler.epoch_length
        self._gt_sampling_end = (1 - settings.paste.fade) * total if self._augmenter.paste_target_counts.any() else 0
        self._databases = [
            load_object_database(source_dataset, settings.paste, total)
            for source_dataset in self._datasets
            if self._gt_sampling_end
        ]

    def __len__(self) -> int:
        return self._sample_count

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < self._sample_count:
            raise IndexError(f"index {index} is out of range for {self._sample_count} training samples.")
        rng = np.random.default_rng([self._seed, 1, index])
        frame_index, tile_index = self._sampler.get_item(index)
        is_camera_phase = index >= self.camera_phase_start
        return self.augment_frame(frame_index, rng, index < self._gt_sampling_end, tile_index, is_camera_phase)

    def augment_frame(
        self,
        index: int,
        rng: np.random.Generator,
        use_gt_sampling: bool = True,
        tile_index: int | None = None,
        is_camera_phase: bool = False,
    ) -> Sample:
        """Return frame `index` of the dataset, augmented with `rng`, and with pasted objects if `use_gt_sampling`.

        A cloud that exceeds the grid gives its tile `tile_index`, or a random one. With `regions` in the settings, the
        sample has keypoints, and either a second view or, if `is_camera_phase`, its images.
        """
        dataset_index, frame_index = self._locate_frame(index)
        dataset = self._datasets[dataset_index]
        regions = self._augmenter.settings.regions
        with_cameras = regions is None or is_camera_phase
        sample, is_tile = self._load_sample(dataset, frame_index, rng, tile_index, with_cameras)

        def augment_view(view: Sample) -> Sample:
            augmented = self._augmenter(
                view,
                rng,
                load_partner=lambda: self._load_sample(dataset, int(rng.integers(len(dataset))), rng)[0],
                database=self._databases[dataset_index] if use_gt_sampling and self._databases else None,
                frame_from_laser=dataset.frame_from_laser(frame_index),
            )
            return crop_to_grid(augmented, dataset.info.grid) if is_tile else augmented

        if regions is None:
            return augment_view(sample)
        sample = replace(sample, keypoints=sample_keypoints(sample.points, dataset.info.grid, regions, rng))
        if is_camera_phase:  # without labels, so that no supervised head updates the frozen LiDAR branch
            return augment_view(replace(sample, semantic=None, instance=None, boxes=None, bev=None))
        return replace(augment_view(sample), second_view=augment_view(sample))

    def _load_sample(
        self,
        dataset: Dataset,
        index: int,
        rng: np.random.Generator,
        tile_index: int | None = None,
        with_cameras: bool = False,
    ) -> tuple[Sample, bool]:
        """Return frame `index` of `dataset`, or a tile if it is a large cloud, and whether it is a tile."""
        sample = load_valid_sample(dataset, index, with_cameras=with_cameras)
        info = dataset.info
        is_tiled = uses_tiles(dataset, self._augmenter.settings)
        tile = sample_tile(sample, info.grid, info.sensor, rng, tile_index) if is_tiled else None
        return tile or sample, tile is not None
