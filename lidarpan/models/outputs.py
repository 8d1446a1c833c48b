"""Declarations of the outputs that heads produce, and the rule that selects each output's producers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor

from lidarpan.errors import InputError

PointOutputKind = Literal["invariant", "vector", "view_dependent"]
OutputKind = Literal[PointOutputKind, "bev", "image", "boxes", "flag"]


@dataclass(frozen=True)
class OutputSpec:
    """One entry of `Head.outputs`. Test-time augmentation (TTA), results and export all follow this declaration."""

    name: str
    """The key in the result of `Head.decode`. A custom output has this name in `point_values`, `.npz` and ONNX."""
    kind: OutputKind = "invariant"
    """The layout, and the behavior under a change of frame. A custom output has one of the first three kinds:

    - "invariant": (N,) or (N, C) per-point values that do not depend on the frame. TTA averages them.
    - "vector": (N, 2) or (N, 3) per-point vectors along the model's axes. They are rotated with the frame.
    - "view_dependent": per-point values with no inverse transform. TTA keeps those of the untransformed scan.
    - "bev": (B, layers, H, W) values on the head's `bev_grid`.
    - "image": (B, cameras, H, W) values that span each camera's image. TTA averages them.
    - "boxes": a `BoxBatch`.
    - "flag": a boolean scalar. TTA takes the logical OR.
    """
    combine: Callable[[Sequence[Any]], Any] | None = None
    """Merges the values of several heads, given in config order. If None, a second producer is rejected."""
    is_fallback: bool = False
    """Whether the head produces this output only if no head declares it without `is_fallback`."""

    def to_fallback(self) -> Self:
        """Return this declaration with `is_fallback` set."""
        return replace(self, is_fallback=True)


BOXES = OutputSpec("boxes", "boxes")
BOXES_TRUNCATED = OutputSpec("boxes_truncated", "flag")
PROBABILITIES = OutputSpec("probabilities")
CENTER_OFFSETS = OutputSpec("center_offsets", "vector")
THING_LOGITS = OutputSpec("thing_logits")
BEV_MAP = OutputSpec("bev", "bev")
DEPTH_MAPS = OutputSpec("depth_maps", "image")
BUILT_IN_OUTPUTS = {
    output.name: output
    for output in (BOXES, BOXES_TRUNCATED, PROBABILITIES, CENTER_OFFSETS, THING_LOGITS, BEV_MAP, DEPTH_MAPS)
}
"""Each is the field of `Decoded` with the same name."""
RESERVED_NAMES = frozenset(
    {"semantic", "instance", "class_names", "bev_names", "bev_extent", "point_value_names"}
    | {"depth_map_names", "depth_map_intrinsics", "depth_maps_use_scored_points"}
    | {"points", "scores", "labels", "velocity", "boxes_cut", "voxels_cut", "to_centre", "thing", "all_probabilities"}
)
"""Keys of result files and ONNX files, which a custom output would overwrite."""


def average_tensors(values: Sequence[Tensor]) -> Tensor:
    """Return the element-wise mean of the equally shaped `values`, for `OutputSpec.combine`."""
    return torch.stack(list(values)).mean(0)


class Producers(NamedTuple):
    output: OutputSpec
    tasks: tuple[str, ...]
    """The names of the heads that produce `output`. More than one only if it has `combine`."""


def _check_declaration(task: str, output: OutputSpec) -> None:
    built_in = BUILT_IN_OUTPUTS.get(output.name)
    allowed_kinds = (built_in.kind,) if built_in else get_args(PointOutputKind)
    if output.kind not in allowed_kinds:
        raise InputError(
            f"the head '{task}' declares the output '{output.name}' with kind '{output.kind}'; "
            f"expected one of: {', '.join(allowed_kinds)}."
        )
    if output.name in RESERVED_NAMES or not output.name.isidentifier():
        raise InputError(
            f"the head '{task}' declares the output '{output.name}', which is reserved or is not an identifier. "
            "Rename that output."
        )


def select_producers(outputs_by_task: Mapping[str, Sequence[OutputSpec]]) -> dict[str, Producers]:
    """Return the producers of each output by output name, given the declarations of each head in `outputs_by_task`.

    Raises `InputError` for an invalid declaration, or for two producers that do not declare the same `combine`.
    """
    declarations = defaultdict[str, dict[str, OutputSpec]](dict)
    for task, outputs in outputs_by_task.items():
        for output in outputs:
            _check_declaration(task, output)
            declarations[output.name][task] = output

    producers = {}
    for name, by_task in declarations.items():
        selected = {task: output for task, output in by_task.items() if not output.is_fallback} or by_task
        first_output, *other_outputs = selected.values()
        if any(output.combine is None or output != first_output for output in other_outputs):
            raise InputError(
                f"the heads {' and '.join(map(repr, selected))} each produce '{name}', and do not declare a common "
                "OutputSpec.combine. Keep one of them, and set the others to null or list them in "
                "model.auxiliary_heads, which only trains them."
            )
        producers[name] = Producers(first_output, tuple(selected))
    return producers
