"""Substitution of the reference forms for the registered operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lidarpan_ops.capacity import Capacities
from lidarpan_ops.reference import bev_pool, conv, keys, maps, scatter, voxelize
from lidarpan_ops.reference.errors import MissingReferenceError

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    voxelize.compute_point_keys,
    keys.find_unique_keys,
    maps.compute_output_keys,
    maps.build_kernel_map,
    conv.convolve_features,
    scatter.group_rows,
    scatter.reduce_rows,
    scatter.take_rows,
    scatter.place_rows,
    bev_pool.pool_frustum,
)
REFERENCE_OPERATORS = {function.__name__: function for function in _FUNCTIONS}


def _compute_atan2(y: Tensor, x: Tensor) -> Tensor:
    """Return the angle of (`x`, `y`). OpenVINO evaluates the exporter's own form of atan2 as 0."""
    angle = (y / x.abs().clamp(min=1e-30)).atan()
    return angle.where(x >= 0, torch.where(y < 0, -torch.pi, torch.pi) - angle)


class ReferenceMode(TorchFunctionMode):
    """A context manager that dispatches each `torch.ops.lidarpan` operator to its entry in `REFERENCE_OPERATORS`.

    Without `static_shapes`, it prefers faster forms whose intermediate shapes depend on the data.
    """

    def __init__(self, *, static_shapes: bool = False) -> None:
        super().__init__()
        self._operators = dict(REFERENCE_OPERATORS)
        if not static_shapes:
            self._operators["reduce_rows"] = scatter.reduce_rows_in_chunks
            self._operators["convolve_features"] = conv.CompactedConvolution()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "namespace", None) == "lidarpan":
            name = function.name().removeprefix("lidarpan::")
            if name not in self._operators:
                raise MissingReferenceError(f"the operator '{name}'")
            function = self._operators[name]
        elif function is Tensor.atan2:
            function = _compute_atan2
        elif function is Tensor.sort and kwargs and torch.compiler.is_exporting():
            # The exporter lacks the stable sort, but ONNX's TopK is stable.
            kwargs = {key: value for key, value in kwargs.items() if key != "stable"}
        return function(*args, **(kwargs or {}))


class DynamicCapacities(Capacities):
    """For tracing in `ReferenceMode`: levels have exactly one row per voxel, and no branch depends on a count."""

    def reserve_buffer(self, estimated_count: int) -> int:
        return keys.EXACT_CAPACITY

    def request_buffer(self, count: Tensor, estimated_count: int) -> int:
        """Return no limit, so that the caller's own upper bound applies."""
        return 1 << 62
