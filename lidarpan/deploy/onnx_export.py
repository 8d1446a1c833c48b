"""Exports a network to verified ONNX files."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidarpan.deploy.onnx_capacities import (
    DEFAULT_CAPACITY_FACTOR,
    MAX_CAPACITY_FACTOR,
    StaticShapes,
    measure_static_shapes,
    scale_count,
)
from lidarpan.deploy.onnx_graph import (
    BOX_OUTPUTS,
    RAW_OUTPUT_PREFIX,
    ExportableNetwork,
    ExportableRefinement,
    compute_outputs,
    compute_refined_probabilities,
)
from lidarpan.deploy.onnx_metadata import build_metadata
from lidarpan.deploy.onnx_tracing import trace_to_onnx
from lidarpan.deploy.onnx_verification import VerificationReport, build_verification_inputs, verify_outputs
from lidarpan.deploy.runtime.boxes import select_by_nms
from lidarpan.deploy.runtime.graph import Arrays, Graph, get_refinement_path, load_graph, pad_rows
from lidarpan.deploy.runtime.refinement import build_refinement_inputs
from lidarpan.deploy.validation import check_lidar_only
from lidarpan.errors import InputError, MissingDependencyError
from lidarpan.models.heads.refinement import BOX_MARGIN, BoxRefinement
from lidarpan.models.network import Network
from lidarpan.structures import Scan
from lidarpan.utils.filesystem import write_atomically
from lidarpan_ops.reference.errors import MissingReferenceError

REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_MIN_STATIC_BOXES = 512
_MIN_STATIC_BOX_POINTS = 16384
_VERIFICATION_BOX_COUNT = 64
"""The second stage is verified on this many of the best boxes, whatever their scores."""
_FIRST_AXIS = {0: torch.export.Dim.DYNAMIC}


@contextmanager
def _report_failed_check() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"the check failed, so nothing was written: {error} Check that the model's own results are finite."
        ) from error


def _to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _load_checked_graph(model: Any) -> Graph:
    import onnx

    onnx.checker.check_model(model)
    return load_graph(model.SerializeToString(), thread_count=torch.get_num_threads())


def _build_exportable_network(network: Network, points: np.ndarray, shapes: StaticShapes | None) -> ExportableNetwork:
    """Return the exportable form of `network`, after running it on some `points` to find unsupported operators."""
    if network.refinement is not None and type(network.refinement) is not BoxRefinement:
        raise InputError("this model cannot be exported: model.refinement is a custom part, not box_refinement.")
    module = ExportableNetwork(network, shapes.buffer_sizes if shapes else None)
    try:
        module(torch.from_numpy(points[:: len(points) // 1000 + 1]))
    except MissingReferenceError as error:
        raise InputError(f"this model cannot be exported: {error}.") from error
    return module


def _export_first_stage(
    module: ExportableNetwork, clouds: Sequence[np.ndarray], expected: Sequence[Mapping[str, Tensor]], is_static: bool
) -> tuple[Any, list[VerificationReport]]:
    """Return the ModelProto of `module`, and its comparison with the `expected` outputs for each of `clouds`."""
    output_names = ["overflow"] * is_static + list(expected[0])
    example_points = torch.zeros(len(clouds[0]) if is_static else 997, clouds[0].shape[1])
    axis_names = dict.fromkeys(BOX_OUTPUTS, "candidates")
    model = trace_to_onnx(
        module, example_points, None if is_static else _FIRST_AXIS, ["points"], output_names, axis_names
    )
    graph = _load_checked_graph(model)
    flags = {"overflow": torch.tensor(False)} if is_static else {}
    with _report_failed_check():
        reports = [
            verify_outputs(_to_tensors(graph.run({"points": points})), {**flags, **outputs}, len(points))
            for points, outputs in zip(clouds, expected, strict=True)
        ]
    del model.graph.output[sum(not name.startswith(RAW_OUTPUT_PREFIX) for name in output_names) :]
    return model, reports


def _export_second_stage(
    network: Network,
    clouds: Sequence[np.ndarray],
    first_stage_outputs: Sequence[Mapping[str, Tensor]],
    capacity_factor: float | None,
) -> tuple[bytes, dict[str, Any]]:
    """Return the verified graph of `network.refinement` and its metadata entry. It is static if `capacity_factor`."""
    refinement = network.refinement
    assert isinstance(refinement, BoxRefinement)
    settings: dict[str, Any] = {"margin": BOX_MARGIN, "max_points": None, "max_boxes": None}

    def build_inputs() -> Iterator[Arrays]:
        for points, tensors in zip(clouds, first_stage_outputs, strict=True):
            outputs = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
            indices = select_by_nms(outputs["boxes"], 0.1)
            confident_count = np.count_nonzero(outputs["scores"][indices] >= network.spec.model.fusion.min_score)
            geometry = outputs["boxes"][indices[: max(confident_count, _VERIFICATION_BOX_COUNT)]]
            point_indices, inputs = build_refinement_inputs(points[:, :3], outputs, geometry, settings)
            if len(point_indices):
                yield inputs

    cases = list(build_inputs())
    if not cases:
        raise InputError("no box contains a point, so the second stage cannot be checked. Give a `scan` with objects.")
    example = _to_tensors(cases[0])
    dynamic_shapes: dict[str, Any] = dict.fromkeys(example)
    if capacity_factor:
        for key, name, min_size in (
            ("max_points", "xyz", _MIN_STATIC_BOX_POINTS),
            ("max_boxes", "boxes", _MIN_STATIC_BOXES),
        ):
            settings[key] = scale_count(max(len(inputs[name]) for inputs in cases), capacity_factor, min_size)
        cases = list(build_inputs())
        example = _to_tensors(cases[0])
    else:
        row_counts = {name: 13 if name == "boxes" else 997 for name in example if name != "bev_features"}
        example |= {
            name: example[name].new_zeros(count, *example[name].shape[1:]) for name, count in row_counts.items()
        }
        dynamic_shapes |= dict.fromkeys(row_counts, _FIRST_AXIS)
    module = ExportableRefinement(refinement)
    model = trace_to_onnx(module, example, dynamic_shapes, list(example), ["probabilities"], {"boxes": "box_count"})
    graph = _load_checked_graph(model)
    with _report_failed_check():
        for inputs in cases:
            expected = {"probabilities": compute_refined_probabilities(refinement, _to_tensors(inputs))}
            verify_outputs(_to_tensors(graph.run(inputs)), expected, len(inputs["xyz"]))
    content = model.SerializeToString()
    return content, settings | {"sha256": hashlib.sha256(content).hexdigest()}


@torch.no_grad()
def export_onnx(
    network: Network,
    path: Path,
    scans: Sequence[Scan] = (),
    *,
    static_shapes: bool = False,
    capacity_factor: float = DEFAULT_CAPACITY_FACTOR,
) -> list[VerificationReport]:
    """Write `network` to `path` as ONNX, and any second stage beside it. Returns one verification report per input.

    Nothing is written unless ONNX Runtime matches PyTorch on `scans`, or on simulated scans if it is empty, and a box
    head yields candidates on them. With `static_shapes`, each buffer holds `capacity_factor` times the rows that those
    scans require.
    """
    check_lidar_only(network.spec)
    if not 1 <= capacity_factor <= MAX_CAPACITY_FACTOR:
        raise InputError(f"`capacity_factor` must be from 1 to {MAX_CAPACITY_FACTOR}, not {capacity_factor}.")
    if not all(map(find_spec, REQUIRED_PACKAGES)):
        raise MissingDependencyError(f"exporting needs more packages. Run: pip install {' '.join(REQUIRED_PACKAGES)}")
    import onnx

    reference = deepcopy(network).cpu().eval()
    clouds = build_verification_inputs(scans, network.spec)
    point_counts = list(map(len, clouds))
    shapes = measure_static_shapes(reference, clouds, capacity_factor) if static_shapes else None
    module = _build_exportable_network(reference, clouds[0], shapes)
    max_points = shapes.max_points if shapes else None
    clouds = [pad_rows(points, max_points, np.nan, "points") for points in clouds]
    expected = [compute_outputs(reference, torch.from_numpy(points)) for points in clouds]
    if "boxes" in expected[0] and not any(len(outputs["boxes"]) for outputs in expected):
        raise InputError(
            "the model yields no candidate box on the scans, so the export cannot be checked. "
            "Give a `scan` on which it detects objects."
        )

    model, reports = _export_first_stage(module, clouds, expected, static_shapes)
    contents = {}
    refinement_settings = None
    if reference.refinement is not None:
        contents[get_refinement_path(path)], refinement_settings = _export_second_stage(
            reference, clouds, expected, capacity_factor if static_shapes else None
        )
    onnx.helper.set_model_props(model, build_metadata(reference, max_points, refinement_settings))
    contents[path] = model.SerializeToString()
    with ExitStack() as stack:
        for output_path, content in contents.items():
            stack.enter_context(write_atomically(output_path)).write_bytes(content)
    return [report._replace(point_count=count) for report, count in zip(reports, point_counts, strict=True)]
