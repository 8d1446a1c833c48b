"""Traces a module to an ONNX model with PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from io import StringIO
from typing import Any

import torch
from torch import nn

from lidarpan.errors import InputError

OPSET = 18
"""The first opset in which ScatterElements supports max reduction."""
_SHOULD_FOLD = {"Reshape": True, "Slice": True, "Squeeze": True, "Transpose": True, "Expand": False}
"""Whether an operator on constants is folded at any size, or never. Others are folded if their inputs are small."""


@contextmanager
def suppress_exporter_output() -> Iterator[None]:
    """Suppress the exporter's logs, warnings and stderr, which mention unneeded packages or dump the whole graph."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _optimize_model(model: Any) -> None:
    """Simplify the `onnx_ir.Model` `model` in place, so that each layer's weight is an initializer.

    The exporter's own optimizer applies all rewrite rules. They take longer than tracing, and runtimes have their own.
    """
    from onnx_ir.passes import Sequential, common
    from onnxscript.optimizer import fold_constants
    from onnxscript.rewriter import RewritePass
    from onnxscript.rewriter.rules.common import no_op_transpose_rule

    Sequential(common.InlinePass(), common.RemoveUnusedNodesPass())(model)
    fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=1 << 31,
        should_fold=lambda node: _SHOULD_FOLD.get(node.op_type),
    )
    Sequential(
        RewritePass([no_op_transpose_rule]),  # `index_add` exports with these, and ONNX Runtime would copy
        common.RemoveUnusedNodesPass(),
        common.IdentityEliminationPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _name_dynamic_axes(graph: Any, axis_names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output):
        if (axes := value.type.tensor_type.shape.dim) and axes[0].dim_param:
            axes[0].dim_param = axis_names.get(value.name, "points")


def finalize_model(model: Any) -> None:
    """Mark the ModelProto `model` as lidarpan's, and remove the exporter's metadata, which contains local paths."""
    graph = model.graph
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del item.metadata_props[:]
    model.producer_name = "lidarpan"
    model.producer_version = version("lidarpan")
    model.ir_version = 8  # matches OPSET; older runtimes reject later IR versions


def trace_to_onnx(
    module: nn.Module,
    example_input: Any,
    dynamic_shapes: Any,
    input_names: Sequence[str],
    output_names: Sequence[str],
    axis_names: Mapping[str, str],
) -> Any:
    """Return the ModelProto of `module`, whose one argument is like `example_input`: a tensor or a dict of tensors.

    `dynamic_shapes` is that argument's entry for `torch.export`. The graph has `input_names` and `output_names`, and
    `axis_names` gives the name of a value's dynamic first axis, which is "points" by default.
    """
    with suppress_exporter_output(), torch.no_grad():
        try:
            program = torch.export.export(module, (example_input,), dynamic_shapes=(dynamic_shapes,), strict=False)
            onnx_program = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=output_names,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except RuntimeError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise InputError(
                f"this model cannot be exported: PyTorch cannot trace one of its parts ({cause})."
            ) from error
        assert onnx_program is not None
        _optimize_model(onnx_program.model)
        model = onnx_program.model_proto
    _name_dynamic_axes(model.graph, axis_names)
    finalize_model(model)
    return model
