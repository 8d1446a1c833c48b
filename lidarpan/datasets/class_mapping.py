"""Maps each source's class names to the taxonomy of a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import format_names
from lidarpan.errors import InputError
from lidarpan.structures import IGNORE, Taxonomy
from lidarpan.structures.taxonomy import normalize_class_name

NO_BOX = -2
"""In a box label lookup table: the class is stuff in this run, so its boxes are dropped."""


@dataclass(frozen=True)
class ClassMapper:
    """Maps a source's labels by name: first by the native name in its files, then by its default class name."""

    source: Source
    native_classes: Mapping[str, str | None]
    taxonomy: Taxonomy
    has_labels: bool
    """If False, a class that is absent from the run's taxonomy is not an error, as no labels are lost."""

    def __post_init__(self) -> None:
        valid_names = {normalize_class_name(name) for name in (*self.native_classes, *self.taxonomy.labels)}
        for name in self.source.explicit_renames:
            if normalize_class_name(name) not in valid_names:
                raise InputError(
                    f"'rename' names '{name}', which is not one of its classes: "
                    f"{format_names(dict.fromkeys([*self.taxonomy.labels, *self.native_classes]), 80)}.",
                    source=self.source,
                )

    @cached_property
    def _normalized_renames(self) -> dict[str, str | None]:
        return {normalize_class_name(old_name): new_name for old_name, new_name in self.source.rename.items()}

    def get_aliases(self, name: str) -> list[str]:
        """Return `name`, followed by its default label unless that is ignored."""
        default_label = self.native_classes.get(name, name)
        return [name, default_label] if default_label is not None and default_label in self.taxonomy.labels else [name]

    def build_renamed_taxonomy(self) -> Taxonomy:
        """Return the source's default taxonomy with its `rename` setting applied."""
        source_taxonomy = self.taxonomy

        def apply_renames(names: Iterable[str]) -> tuple[str, ...]:
            return _deduplicate_names(
                filter(None, (self._normalized_renames.get(normalize_class_name(name), name) for name in names))
            )

        things = apply_renames(source_taxonomy.things)
        stuff = apply_renames(source_taxonomy.stuff)
        coarse = {
            new_name: apply_renames(members)
            for label, members in source_taxonomy.coarse.items()
            for new_name in apply_renames([label])
        }
        used_names = set(map(normalize_class_name, (*things, *stuff, *coarse)))
        added_names = [
            name
            for name in self.native_classes
            if normalize_class_name(name) in self._normalized_renames
            and not used_names & {*map(normalize_class_name, apply_renames([name]))}
        ]
        for name in added_names:
            if self.get_aliases(name)[-1] in source_taxonomy.stuff:
                stuff += apply_renames([name])
            else:
                things += apply_renames([name])
        coarse = {label: members for label, members in coarse.items() if members and label not in things + stuff}
        # Where a thing and a stuff class merge, the result has the type of the class whose name is kept.
        stuff = _deduplicate_names(name for name in stuff if name not in things or name not in source_taxonomy.things)
        things = _deduplicate_names(name for name in things if name not in stuff)
        boxes = (
            None
            if source_taxonomy.boxes is None
            else tuple(name for name in apply_renames(source_taxonomy.boxes) if name in (*things, *coarse))
        )
        values = {
            "things": things,
            "stuff": stuff,
            "coarse": coarse,
            "boxes": boxes,
            "map_layers": source_taxonomy.map_layers,
        }
        return Taxonomy.parse(values, f"{self.source}: 'rename'")

    def _resolve_target_label(self, name: str, taxonomy: Taxonomy) -> str | None:
        labels = {normalize_class_name(label): label for label in taxonomy.labels}
        aliases = self.get_aliases(name)
        choices = ", ".join(taxonomy.labels)
        for alias in map(normalize_class_name, aliases):
            if alias in self._normalized_renames:
                new_name = self._normalized_renames[alias]
                if new_name is not None and normalize_class_name(new_name) not in labels:
                    raise InputError(
                        f"'rename' maps '{alias}' to '{new_name}', but the classes are: {choices}.", source=self.source
                    )
                return new_name and labels[normalize_class_name(new_name)]
        for alias in map(normalize_class_name, aliases):
            if alias in labels:
                return labels[alias]
        if len(aliases) == 1 or not self.has_labels:
            return None
        if members := self.taxonomy.coarse.get(aliases[-1]):
            classes = {self._resolve_target_label(member, taxonomy) for member in members}
            for label in taxonomy.labels:
                if classes == set(taxonomy.coarse.get(label, (label,))):
                    return label
        raise InputError(
            f"its class '{aliases[-1]}' is not among the run's classes: {choices}. In its entry of "
            f"data.sources, write 'rename: {{{aliases[-1]}: CLASS}}', or 'rename: {{{aliases[-1]}: null}}' to skip it.",
            source=self.source,
        )

    def build_label_table(self, taxonomy: Taxonomy, names: Iterable[str]) -> np.ndarray:
        """Return a (len(names) + 1,) int32 table from `names` to indices into `taxonomy.labels`.

        The last entry maps label -1.
        """
        targets = [self._resolve_target_label(name, taxonomy) for name in names]
        return np.array([taxonomy.labels.index(name) if name else IGNORE for name in [*targets, None]], np.int32)


def _deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spellings.setdefault(normalize_class_name(name), name)
    return tuple(first_spellings.values())


def compute_thing_mask(taxonomy: Taxonomy) -> np.ndarray:
    """Return a (labels + 1,) bool mask of the labels of `taxonomy` that cover only things.

    The last entry is label -1.
    """
    return np.append(~taxonomy.build_membership_matrix(taxonomy.labels)[:, len(taxonomy.things) :].any(axis=1), False)


def build_box_class_table(taxonomy: Taxonomy) -> np.ndarray:
    """Return a (labels + 1,) int64 table from each label of `taxonomy` to the smallest box class that covers it.

    A label without one maps to -1, or to `NO_BOX` if it is stuff.
    """
    box_class_members = taxonomy.build_membership_matrix(taxonomy.box_classes)
    table = []
    for members in taxonomy.build_membership_matrix(taxonomy.labels):
        covering_indices = np.flatnonzero((box_class_members >= members).all(axis=1))
        fallback = IGNORE if members[: len(taxonomy.things)].any() else NO_BOX
        table.append(min(covering_indices, key=lambda box_class: box_class_members[box_class].sum(), default=fallback))
    return np.array([*table, IGNORE], np.int64)


def merge_taxonomies(taxonomies: Sequence[Taxonomy]) -> Taxonomy:
    """Return the union of `taxonomies`. A name that is a coarse label in one and a class in another stays coarse."""
    spellings = {normalize_class_name(name): name for taxonomy in reversed(taxonomies) for name in taxonomy.labels}

    def merge_names(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
        return _deduplicate_names(spellings[normalize_class_name(name)] for group in groups for name in group)

    coarse: dict[str, tuple[str, ...]] = {}
    for taxonomy in taxonomies:
        for label, members in taxonomy.coarse.items():
            coarse[spellings[normalize_class_name(label)]] = merge_names(
                [coarse.get(spellings[normalize_class_name(label)], ()), members]
            )
    things = tuple(name for name in merge_names(taxonomy.things for taxonomy in taxonomies) if name not in coarse)
    stuff = tuple(name for name in merge_names(taxonomy.stuff for taxonomy in taxonomies) if name not in coarse)
    if conflicts := set(things) & set(stuff):
        raise InputError(
            f"'{min(conflicts)}' is a thing in one source and stuff in another. Set data.classes to decide."
        )
    boxes = merge_names(taxonomy.box_classes for taxonomy in taxonomies)
    values = {
        "things": things,
        "stuff": stuff,
        "coarse": coarse,
        "boxes": None if boxes == things else boxes,
        "map_layers": _deduplicate_names(name for taxonomy in taxonomies for name in taxonomy.map_layers),
    }
    return Taxonomy.parse(values, "set data.classes, as the sources' classes do not merge")
