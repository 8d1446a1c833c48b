"""The names of classes and map layers."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import model_validator

from lidarpan.config import Settings


def normalize_class_name(name: str) -> str:
    """Return `name` in lower case with underscores as separators, for comparison."""
    return name.strip().casefold().replace("-", "_").replace(" ", "_")


def find_class_indices(names: Iterable[str | None], vocabulary: Iterable[str]) -> list[int]:
    """Return the index in `vocabulary` of each of `names`, ignoring case and separators; -1 if absent or None."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(vocabulary)}
    return [index_by_name.get(normalize_class_name(name), -1) if name else -1 for name in names]


class Taxonomy(Settings):
    """Point labels index `labels`, predicted point classes index `classes`, and box labels index `box_classes`."""

    things: tuple[str, ...] = ()
    """Classes with instances."""
    stuff: tuple[str, ...] = ()
    coarse: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Superclass labels, each with the classes that it may stand for."""
    boxes: tuple[str, ...] | None = None
    """The things or coarse labels that boxes carry, where those are not simply `things`."""
    map_layers: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        for names in (self.labels, self.box_classes, self.map_layers):
            if duplicates := sorted(name for name, count in Counter(names).items() if count > 1):
                raise ValueError(f"'{duplicates[0]}' is listed twice.")
        for label, members in self.coarse.items():
            if not members or not set(members) <= set(self.classes):
                raise ValueError(f"the coarse label '{label}' must list some of: {', '.join(self.classes)}.")
        if unknown := set(self.box_classes) - {*self.things, *self.coarse}:
            raise ValueError(f"the box class '{min(unknown)}' is neither a thing nor a coarse label.")
        return self

    @property
    def classes(self) -> tuple[str, ...]:
        return self.things + self.stuff

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes + tuple(self.coarse)

    @property
    def box_classes(self) -> tuple[str, ...]:
        return self.things if self.boxes is None else self.boxes

    def build_membership_matrix(self, labels: tuple[str, ...]) -> np.ndarray:
        """Return a (len(labels), classes) bool matrix of the classes that each of `labels` may stand for."""
        membership = [[name in self.coarse.get(label, (label,)) for name in self.classes] for label in labels]
        return np.array(membership, dtype=bool).reshape(len(labels), len(self.classes))
