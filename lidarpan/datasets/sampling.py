"""The order in which a training run draws frames: source weights, class balancing and unlabeled frames."""

import logging
from collections.abc import Sequence, Set

import numpy as np

from lidarpan.augment.concatenation import remove_invalid_points
from lidarpan.augment.objects import find_objects
from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.caching import compute_digest, load_or_build_arrays
from lidarpan.datasets.concat import AlignedDataset, ConcatDataset
from lidarpan.datasets.point_labels import get_file_size
from lidarpan.datasets.recentering import compute_tile_centers
from lidarpan.errors import InputError
from lidarpan.structures import LabelKind, Sample
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)

_CACHE_VERSION = 1
_PROBE_COUNT = 4


def load_valid_sample(dataset: Dataset, index: int, *, with_cameras: bool = False) -> Sample:
    """Return frame `index` of `dataset` without non-finite points, no-returns and points on the ego vehicle.

    Images are read only `with_cameras`.
    """
    sample = dataset[index] if with_cameras else dataset.read_lidar_sample(index)
    return remove_invalid_points(sample, dataset.info.sensor)


def _find_object_labels(dataset: Dataset, index: int) -> np.ndarray:
    """Return the labels of the objects in frame `index`, by reading all of it."""
    sample = load_valid_sample(dataset, index)
    taxonomy = dataset.info.taxonomy
    labels = find_objects(sample, taxonomy).label
    if sample.semantic is None:
        return labels
    return np.concatenate([labels, np.setdiff1d(sample.semantic[sample.semantic < len(taxonomy.things)], labels)])


def count_objects(dataset: Dataset, *, read_points: bool = False) -> np.ndarray:
    """Return the cached (frames, labels) number of objects of each label of the taxonomy in each frame of `dataset`.

    Only annotations are read, unless `read_points` is set or the dataset has no `read_object_labels`. A class that is
    annotated by point labels alone may count as one object.
    """

    def build_arrays() -> dict[str, np.ndarray]:
        logger.info("Counting classes in %d %s frames. Later runs reuse the result.", len(dataset), dataset.info.layout)
        counts = np.zeros((len(dataset), len(dataset.info.taxonomy.labels)), np.int32)
        for index in iterate_with_progress(range(len(dataset)), "Counting classes"):
            labels = None if read_points else dataset.read_object_labels(index)
            if labels is None:
                labels = _find_object_labels(dataset, index)
            counts[index] = np.bincount(labels[labels >= 0], minlength=counts.shape[1])
        return {"counts": counts}

    key = compute_digest(_CACHE_VERSION, dataset.cache_key, read_points)
    return load_or_build_arrays(f"classes-{key}", build_arrays)["counts"]


def uses_tiles(dataset: Dataset, settings: AugmentSettings) -> bool:
    """Return whether training with `settings` splits those frames of `dataset` that exceed its grid into tiles."""
    return dataset.info.layout == "folder" and settings.sampler_version > 1


def _select_probe_frames(dataset: Dataset) -> list[int]:
    """Return a few evenly spaced frames of `dataset`, and those with the largest scan files."""
    indices = np.linspace(0, len(dataset) - 1, _PROBE_COUNT, dtype=int).tolist()
    if reader := (dataset.dataset if isinstance(dataset, AlignedDataset) else dataset).reader:
        sizes = [get_file_size(reader.get_frame_files(index)[0]) for index in range(len(dataset))]
        indices += np.argsort(sizes, kind="stable")[-_PROBE_COUNT:].tolist()
    return sorted(set(indices))


def _count_tiles(dataset: Dataset) -> np.ndarray:
    """Return the cached (frames,) number of tiles in each frame of `dataset`; 0 for a frame that fits in the grid.

    All frames are read only if a probed one exceeds the grid.
    """

    def count_frame_tiles(index: int) -> int:
        return len(compute_tile_centers(load_valid_sample(dataset, index), dataset.info.grid))

    def build_arrays() -> dict[str, np.ndarray]:
        indices = iterate_with_progress(range(len(dataset)), "Counting tiles")
        return {"counts": np.array(list(map(count_frame_tiles, indices)))}

    if not any(map(count_frame_tiles, _select_probe_frames(dataset))):
        return np.zeros(len(dataset), int)
    return load_or_build_arrays(f"tiles-{compute_digest(_CACHE_VERSION, dataset.cache_key)}", build_arrays)["counts"]


def _compute_item_probabilities(
    dataset: Dataset,
    settings: AugmentSettings,
    required_labels: Sequence[Set[LabelKind]] | None,
    item_counts: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Return the sampling probability of each item of one source, and the number of its draws in an epoch.

    An item is a frame or one of its tiles, and `item_counts` has their number for each frame.
    """
    is_usable = np.ones(len(dataset), bool)
    if required_labels is not None and settings.sampler_version > 1:
        for index in range(len(dataset)):
            label_types = dataset.get_label_types(index)
            is_usable[index] = any(head_labels <= label_types for head_labels in required_labels)
    frame_count = int(is_usable.sum())
    if frame_count < len(dataset):
        logger.info(
            f"Training on {frame_count:,} of {len(dataset):,} {dataset.info.layout} frames; "
            "the others have labels for none of the model's heads."
        )
    is_usable = is_usable.repeat(item_counts)
    draw_count = int(is_usable.sum())
    uniform = is_usable / max(draw_count, 1)
    if not settings.balance:
        return uniform, draw_count
    object_counts = count_objects(dataset, read_points=settings.sampler_version == 1).repeat(item_counts, axis=0)
    is_present = (object_counts > 0) & is_usable[:, None]
    is_present = is_present[:, is_present.any(axis=0)]
    if not is_present.size:
        return uniform, draw_count
    class_balanced = (is_present / is_present.sum(axis=0)).mean(axis=1)
    if settings.extend_epoch:
        draw_count = round((1 - settings.balance) * draw_count + settings.balance * int(is_present.sum()))
    return (1 - settings.balance) * uniform + settings.balance * class_balanced, draw_count


class FrameSampler:
    """An endless sequence of frame indices into `dataset`, which depends only on `seed` and the position in it.

    `settings` selects class balancing. `required_labels` holds the label types that each head of the model needs; a
    frame that has them for no head is not drawn. A cloud that exceeds the grid is drawn once for each of its tiles.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: AugmentSettings,
        seed: int,
        required_labels: Sequence[Set[LabelKind]] | None = None,
    ) -> None:
        concatenated = dataset if isinstance(dataset, ConcatDataset) else ConcatDataset([dataset])
        for source in concatenated.datasets:
            if not len(source):
                raise InputError(f"the {source.info.layout} training split is empty. Give it scenes.")
        tile_counts = [
            _count_tiles(source) if uses_tiles(source, settings) else np.zeros(len(source), int)
            for source in concatenated.datasets
        ]
        self._tile_counts = np.concatenate(tile_counts)
        item_counts = self._tile_counts.clip(min=1)
        self._first_items = item_counts.cumsum() - item_counts
        probabilities, draw_counts = zip(
            *(
                _compute_item_probabilities(source, settings, required_labels, counts.clip(min=1))
                for source, counts in zip(concatenated.datasets, tile_counts, strict=True)
            ),
            strict=True,
        )
        self.epoch_length: int = sum(draw_counts)
        if not self.epoch_length:
            raise InputError("no training frame has the labels that a head of the model requires.")
        weights = np.array(concatenated.weights or draw_counts, float) * np.sign(draw_counts)
        weighted = [weight * probability for weight, probability in zip(weights, probabilities, strict=True)]
        self._repeat_factors = np.concatenate(weighted) * self.epoch_length / weights.sum()
        self._source_sizes = list(map(len, probabilities))
        self._seed = seed
        self._cached_order = (-1, np.zeros(0, np.int64))

    def _compute_epoch_order(self, epoch: int) -> np.ndarray:
        """Return the item indices of `epoch`. Systematic sampling rounds each item's repeat factor up or down."""
        rng = np.random.default_rng([self._seed, 0, epoch])
        index_ranges = zip(np.cumsum([0, *self._source_sizes]), self._source_sizes, strict=False)
        item_indices = np.concatenate([start + rng.permutation(size) for start, size in index_ranges])
        item_indices = item_indices[self._repeat_factors[item_indices] > 0]
        cumulative_repeats = np.cumsum(self._repeat_factors[item_indices])[:-1]
        positions = np.searchsorted(cumulative_repeats, np.arange(self.epoch_length) + rng.random())
        return rng.permutation(item_indices[positions])

    def get_frame_index(self, position: int) -> int:
        """Return the frame that is drawn at `position`, counted from the start of the run."""
        return self.get_item(position)[0]

    def get_item(self, position: int) -> tuple[int, int | None]:
        """Return the frame that is drawn at `position`, and the index of its tile if it was counted as tiles."""
        epoch, epoch_offset = divmod(position, self.epoch_length)
        cached_order = self._cached_order
        if cached_order[0] != epoch:
            self._cached_order = cached_order = (epoch, self._compute_epoch_order(epoch))
        item_index = cached_order[1][epoch_offset]
        frame_index = int(np.searchsorted(self._first_items, item_index, "right")) - 1
        return frame_index, int(item_index - self._first_items[frame_index]) if self._tile_counts[frame_index] else None
