"""Selects the scenes of each split."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import chain, combinations
from pathlib import Path

from lidarpan.datasets.base import Split
from lidarpan.datasets.paths import resolve_child_path
from lidarpan.datasets.source import Source
from lidarpan.datasets.split_lists import SceneMatcher, read_scene_list
from lidarpan.errors import InputError
from lidarpan.utils.logging import log_once

_SPLITS: tuple[Split, ...] = ("train", "val", "test")
_MAX_GAP_FRAMES = 50
"""Five seconds at 10 Hz."""
_MAX_RECORDING_COUNT = 12
_SPLIT_REMEDY = "Set data.val_scenes to choose."
_OVERLAP_REMEDY = "Make the lists disjoint, or name the scenes in both data.train_scenes and data.val_scenes."


class EmptySplitError(InputError):
    """A split has no frames. The dataset's files may still be valid."""


def format_names(names: Collection[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` for a message, followed by the count of those omitted."""
    joined_names = ", ".join(list(names)[:max_count]) or "none"
    return joined_names if len(names) <= max_count else f"{joined_names} and {len(names) - max_count} more"


def read_split_lists(
    root: Path, available_scenes: Sequence[str], parse_file_name: Callable[[str], str] | None = None
) -> dict[Split, list[str]]:
    """Read `ImageSets/train.txt`, `val.txt` and `test.txt` in `root`, matching each name to `available_scenes`.

    `parse_file_name` is passed to `SceneMatcher`.
    """
    matcher = SceneMatcher(available_scenes, parse_file_name)
    paths = {split: resolve_child_path(resolve_child_path(root, "ImageSets"), f"{split}.txt") for split in _SPLITS}
    return {split: read_scene_list(path, matcher) for split, path in paths.items() if path.is_file()}


def _split_by_drive(frames: Sequence[str], boundary: int) -> tuple[int, int]:
    """Return the end of the train split and the start of the val split in sorted `frames`, near index `boundary`.

    Frames whose names differ only in their last number form a drive. The val split starts where a drive does, if that
    gives it 10% to 50% of the frames. The frames just before it are in neither split, as they may be adjacent to it.
    """
    drives = [re.sub(r"\d+(?=\D*$)", "", name) for name in frames]
    drive_starts = [
        index
        for index in range(1, len(frames))
        if drives[index] != drives[index - 1] and 0.5 <= index / len(frames) <= 0.9
    ]
    val_start = min(drive_starts, key=lambda index: abs(index - boundary), default=boundary)
    return val_start - min(len(frames) // 50, _MAX_GAP_FRAMES), val_start


def _split_by_recording(frames: Sequence[str], recordings: Sequence[Hashable]) -> dict[Split, list[str]] | None:
    """Divide `frames` between their `recordings`, so that val has as close to 20% as possible, and from 5% to 50%.

    Returns None if there is no such division, or if the recordings are so many that they may be parts of one drive.
    """
    frame_counts = Counter(recordings)
    if len(frame_counts) > _MAX_RECORDING_COUNT:
        return None
    fractions = {
        subset: sum(frame_counts[recording] for recording in subset) / len(frames)
        for size in range(1, len(frame_counts))
        for subset in combinations(frame_counts, size)
    }
    subsets = [subset for subset, fraction in fractions.items() if 0.05 <= fraction <= 0.5]
    if not subsets:
        return None
    val_recordings = min(subsets, key=lambda subset: abs(fractions[subset] - 0.2))
    splits: dict[Split, list[str]] = {"train": [], "val": []}
    for frame, recording in zip(frames, recordings, strict=True):
        splits["val" if recording in val_recordings else "train"].append(frame)
    return splits


def complete_default_splits(
    available_scenes: Sequence[str],
    source: Source,
    listed_scenes: Mapping[Split, list[str]],
    remedy: str = "",
    *,
    are_frames: bool = True,
    get_recording: Callable[[str], Hashable] | None = None,
) -> dict[Split, list[str]]:
    """Return default splits of `available_scenes` that complete `listed_scenes`.

    One unlisted split gets the unlisted scenes, where train and val take precedence over test. If neither train nor val
    is listed and `source` selects no scenes, val is about the last 20% of them, with a notice that ends with `remedy`.
    `are_frames` is False if each scene is a whole drive. For frames in random order, `get_recording` returns a value
    that all frames of a drive share, and val then consists of whole recordings.
    """
    assigned_scenes = set(chain(*listed_scenes.values()))
    remaining_scenes = [name for name in available_scenes if name not in assigned_scenes]
    if listed_scenes.keys() & {"train", "val"}:
        unlisted_splits = [split for split in _SPLITS if split not in listed_scenes]
        return {**listed_scenes, **dict.fromkeys(unlisted_splits[:1], remaining_scenes)}
    if source.val_scenes is not None:
        return {**listed_scenes, "train": remaining_scenes}
    if source.train_scenes is not None:
        return {**listed_scenes, "val": remaining_scenes}
    recordings = list(map(get_recording, remaining_scenes)) if get_recording and source.version > 1 else []
    if splits := _split_by_recording(remaining_scenes, recordings):
        log_once(
            f"{source} has no ImageSets/train.txt or val.txt, so {len(splits['val'])} of {len(remaining_scenes)} "
            f"frames form the val split, from other recordings than the train split. {remedy or _SPLIT_REMEDY}"
        )
        return {**listed_scenes, **splits}
    val_count = max(len(remaining_scenes) // 5, len(remaining_scenes) > 1)
    train_end = val_start = len(remaining_scenes) - val_count
    if are_frames and source.version > 1:
        train_end, val_start = _split_by_drive(remaining_scenes, val_start)
    if remaining_scenes:
        gap_text = f", and the {val_start - train_end} before them are unused" if train_end < val_start else ""
        log_once(
            f"{source} has no ImageSets/train.txt or val.txt, so its last {len(remaining_scenes) - val_start} of "
            f"{len(remaining_scenes)} {'frames' if are_frames else 'scenes'} form the val split{gap_text}. "
            + (remedy or _SPLIT_REMEDY)
        )
    return {**listed_scenes, "train": remaining_scenes[:train_end], "val": remaining_scenes[val_start:]}


def _resolve_scene_names(
    scenes: Sequence[str | int], key: str, available_scenes: Sequence[str], source: Source
) -> list[str]:
    scene_names = set(available_scenes)
    matcher = SceneMatcher(available_scenes)

    def resolve_scene(scene: str | int, error_context: str) -> str:
        if (scene_name := matcher.find_scene(str(scene))) is None:
            raise InputError(
                f"{error_context}: {source} has no scene or list file '{scene}'. It has: "
                f"{format_names(available_scenes)}."
            )
        return scene_name

    selected_scenes = []
    for scene in scenes:
        candidate_paths = [Path(str(scene)).expanduser(), Path(source.path or "").expanduser() / str(scene)]
        if str(scene) not in scene_names and (list_path := next(filter(Path.is_file, candidate_paths), None)):
            selected_scenes += [resolve_scene(name, str(list_path)) for name in read_scene_list(list_path, matcher)]
        else:
            selected_scenes.append(resolve_scene(scene, key))
    return selected_scenes


def _build_empty_split_error(split: Split, available_scenes: Sequence[str], source: Source) -> EmptySplitError:
    problem = f"{source} has no scenes in its {split} split. It has: {format_names(available_scenes)}."
    if split == "test" or not available_scenes:
        return EmptySplitError(f"{problem} Check the path, or use another split.")
    train_scenes = ",".join(available_scenes[:-1] or available_scenes) if len(available_scenes) <= 6 else "LIST_FILE"
    overrides = f"data.train_scenes={train_scenes} data.val_scenes={available_scenes[-1]}"
    return EmptySplitError(f"{problem} Choose the splits, as in: {overrides}")


def _remove_claimed_scenes(
    default_scenes: set[str], claims: Mapping[str, Collection[str]], source: Source, split: Split
) -> set[str]:
    """Return `default_scenes` of `split` without those in `claims`, which maps a description to its scenes."""
    for claimant, claimed_scenes in claims.items():
        if overlap := default_scenes.intersection(claimed_scenes):
            default_scenes = default_scenes - overlap
            is_requested = claimant.startswith("data.")
            problem = f"{source}: {claimant} takes {format_names(sorted(overlap))} out of the {split} split."
            if not is_requested and not default_scenes:
                raise EmptySplitError(f"{problem} None remain. {_OVERLAP_REMEDY}")
            log_once(problem, logging.INFO if is_requested else logging.WARNING)
    return default_scenes


def select_scenes(
    available_scenes: Sequence[str], defaults: Mapping[Split, Collection[str]], source: Source, split: Split
) -> list[str]:
    """Return the `available_scenes` in `split`, as set in `source` or else in `defaults`.

    Splits are disjoint, unless `source` names a scene in both train and val. A scene that `source` names leaves the
    other defaults, and one in several defaults stays in test, or else in val. Raises `EmptySplitError` if none remains.
    """
    requested_scenes = {"train": source.train_scenes, "val": source.val_scenes}
    explicit_splits = {
        name: set(_resolve_scene_names(scenes, f"data.{name}_scenes", available_scenes, source))
        for name, scenes in requested_scenes.items()
        if scenes is not None
    }
    if split in explicit_splits:
        split_scenes = explicit_splits[split]
        if overlap := explicit_splits.get("train", set()) & explicit_splits.get("val", set()):
            log_once(
                f"{source}: as requested, both the train and the val split hold {format_names(sorted(overlap))}, "
                "which inflates the metrics."
            )
    else:
        claims: dict[str, Collection[str]] = {f"data.{name}_scenes": scenes for name, scenes in explicit_splits.items()}
        for later_split in _SPLITS[_SPLITS.index(split) + 1 :]:
            if later_split not in explicit_splits:
                claims[f"the {later_split} split"] = defaults.get(later_split, ())
        split_scenes = _remove_claimed_scenes(set(defaults.get(split, ())), claims, source, split)
    selected_scenes = [scene for scene in available_scenes if scene in split_scenes]
    if not selected_scenes:
        raise _build_empty_split_error(split, available_scenes, source)
    if missing_scenes := sorted(split_scenes.difference(available_scenes)):
        log_once(
            f"{source}: {len(missing_scenes)} of the {split} split's {len(split_scenes)} are not on disk: "
            f"{format_names(missing_scenes, 3)}."
        )
    return selected_scenes


def select_scenes_by_directory(
    root: Path,
    available_scenes: Sequence[str],
    directory_splits: Mapping[Split, list[str]],
    source: Source,
    split: Split,
    parse_file_name: Callable[[str], str] | None = None,
) -> list[str]:
    """Return the `available_scenes` in `split`, for a layout that stores each split's drives in its own directory.

    `directory_splits` gives the scenes of those directories. The lists in `root`/ImageSets override it, and `source`
    overrides both. `parse_file_name` is passed to `SceneMatcher`.
    """
    defaults = directory_splits
    listed_scenes = read_split_lists(root, available_scenes, parse_file_name)
    if listed_scenes or not defaults:
        listed_names = set(chain(*listed_scenes.values()))
        unlisted_scenes = {name: [*set(scenes) - listed_names] for name, scenes in defaults.items()}
        defaults = complete_default_splits(available_scenes, source, unlisted_scenes | listed_scenes, are_frames=False)
    return select_scenes(available_scenes, defaults, source, split)
