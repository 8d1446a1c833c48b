"""Anchor settings, and default anchors by class name."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from lidarpan.config import Settings
from lidarpan.structures.taxonomy import normalize_class_name

IouThreshold = Annotated[float, Field(ge=0.05, le=1)]


class Anchor(Settings):
    size: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    """Length, width and height in meters."""
    bottom: float = 0.0
    """Height of the anchor's bottom face above the ground, in meters."""
    positive_iou: IouThreshold = 0.5
    negative_iou: IouThreshold = 0.35
    """An anchor whose IoU with a box of its class is between this and `positive_iou` is ignored in the loss."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.negative_iou > self.positive_iou:
            raise ValueError("'negative_iou' must not be above 'positive_iou'.")
        return self


_CAR_ANCHOR = Anchor(size=(4.4, 1.85, 1.65), positive_iou=0.6, negative_iou=0.45)
_ANCHORS_BY_KEYWORD = {
    "pedestrian person people human": Anchor(size=(0.8, 0.7, 1.73)),
    "cyclist bicyclist motorcyclist rider wheeler bicycle motorcycle bike scooter": Anchor(size=(1.85, 0.7, 1.6)),
    "cone bollard": Anchor(size=(0.45, 0.45, 1.0)),
    "barrier": Anchor(size=(0.5, 2.5, 1.0)),
    "bus trailer tram": Anchor(size=(11.0, 2.9, 3.6)),
    "truck lorry construction": Anchor(size=(6.7, 2.6, 3.0), positive_iou=0.55, negative_iou=0.4),
    "car vehicle van": _CAR_ANCHOR,
}
"""A class gets the first entry with a keyword that occurs in its name."""
FALLBACK_ANCHOR = Anchor(size=(2.0, 1.2, 1.6))


def get_default_anchor(class_name: str) -> Anchor:
    """Return the default anchor for `class_name`, or `FALLBACK_ANCHOR` if no keyword matches."""
    words = normalize_class_name(class_name).replace(".", "_").split("_")
    for keywords, anchor in _ANCHORS_BY_KEYWORD.items():
        if any(keyword + plural_suffix in words for keyword in keywords.split() for plural_suffix in ("", "s", "es")):
            return anchor
    return FALLBACK_ANCHOR
