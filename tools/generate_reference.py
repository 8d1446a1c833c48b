#!/usr/bin/env python3
"""Write docs/api.md from the docstrings, and docs/commands.md from the command-line options."""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import lidarpan
from lidarpan.cli import COMMANDS

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
HEADER_NOTE = "`python tools/generate_reference.py` writes this page from the source. Do not edit it."
NAMES_BY_MODULE = {
    "lidarpan": [name for name in lidarpan.__all__ if name not in ("__version__", "InputError")],
    "lidarpan.errors": ["InputError", "FileError", "OutputConflictError", "ConfigError", "MissingDependencyError"],
    "lidarpan.structures": ["Scan", "Sample", "Prediction", "Boxes", "Raster", "Grid", "Sensor", "Taxonomy"],
    "lidarpan.structures.depth": ["DepthMaps"],
    "lidarpan.structures.batch": ["Batch", "BoxBatch", "CameraBatch"],
    "lidarpan.structures.camera": ["CameraImage", "CameraSettings", "fit_camera"],
    "lidarpan.geometry.cameras": ["project_points", "Distortion"],
    "lidarpan.io.images": ["read_camera", "build_camera", "CameraCalibration"],
    "lidarpan.io.scans": ["read_scan", "scan_from_array", "write_scan", "scan_name"],
    "lidarpan.io.results": ["write_result", "read_result", "result_taxonomy"],
    "lidarpan.io.labelled": ["write_labelled"],
    "lidarpan.io.bags.reader": ["Bag"],
    "lidarpan.viz.picture": ["save_picture"],
    "lidarpan.viz.cameras": ["draw_camera", "draw_prediction"],
    "lidarpan.inference.predictor": ["PredictOptions"],
    "lidarpan.inference.ground": ["SensorPose"],
    "lidarpan.inference.stream": ["Stream"],
    "lidarpan.inference.sequence": [
        "predict_files", "predict_dataset", "write_submission", "ReadOptions", "WriteOptions", "InferenceListener",
    ],
    "lidarpan.inference.evaluation": ["open_for_model"],
    "lidarpan.inference.openpcdet.conversion": ["convert"],
    "lidarpan.deploy.onnx_export": ["export_onnx"],
    "lidarpan.deploy.onnx_quantization": ["quantize_onnx"],
    "lidarpan.deploy.runtime.model": ["ExportedModel", "ExportedPrediction"],
    "lidarpan.datasets.base": ["Dataset", "DatasetInfo"],
    "lidarpan.datasets.opening": ["open_dataset", "DataSettings"],
    "lidarpan.datasets.camera_files": ["read_scan_cameras"],
    "lidarpan.datasets.calibration_files": ["read_calibrations"],
    "lidarpan.datasets.official": ["scorer_for", "score_saved", "submission_for", "save_plots"],
    "lidarpan.models.network": ["Network"],
    "lidarpan.models.parts": [
        "BuildContext", "FeatureSpec", "FeatureSpecs", "Features", "CameraFeatures",
        "Part", "Encoder", "Backbone", "Neck", "Exchange", "Head", "Refinement",
    ],
    "lidarpan.models.camera_parts": ["ImageBackbone", "ImageNeck", "ViewTransform", "LiftedFeatures"],
    "lidarpan.models.outputs": ["OutputSpec"],
    "lidarpan_ops.voxelize": ["voxelize", "pillarize", "Voxels"],
    "lidarpan_ops.sparse": ["SparseTensor", "Level"],
    "lidarpan_ops.conv": ["SubmanifoldConv3d", "SparseConv3d", "InverseConv3d"],
    "lidarpan_ops.scatter": ["Groups", "take_rows", "place_rows"],
    "lidarpan_ops.norm": ["batch_norm"],
    "lidarpan_ops.boxes": ["iou_bev", "iou_3d", "nms", "points_in_boxes"],
    "lidarpan_ops.cluster": ["connected_components"],
    "lidarpan_ops.assignment": ["assign"],
    "lidarpan_ops.bev_pool": ["pool_bev"],
    "lidarpan_ops.attention": ["Windows", "window_attention"],
    "lidarpan_ops.capacity": ["Capacities"],
    "lidarpan_ops.replay": ["Replays"],
}  # fmt: skip


def _format_signature(function: ast.FunctionDef) -> str:
    name = function.name
    if any(ast.unparse(decorator) in ("property", "cached_property") for decorator in function.decorator_list):
        return f"{name}: {ast.unparse(function.returns)}" if function.returns else name
    function.args.args = [argument for argument in function.args.args if argument.arg not in ("self", "cls")]
    result = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    return f"{name}({ast.unparse(function.args)}){result}"


def _format_member(declaration: str, docstring: str | None) -> str:
    return f"- `{declaration}`" + (f"<br>{' '.join(docstring.split())}" if docstring else "")


def _parse_definition(value: Any) -> ast.ClassDef | ast.FunctionDef:
    """Parse the source of the class or function `value`, which keeps its annotations as they are written."""
    definition = ast.parse(inspect.getsource(value)).body[0]
    assert isinstance(definition, ast.ClassDef | ast.FunctionDef)
    return definition


def _render_members(definition: ast.ClassDef | ast.FunctionDef) -> Iterator[tuple[str, str]]:
    """Yield the name and the list item of each public field and method of the class `definition`."""
    for node, following in zip(definition.body, [*definition.body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            docstring = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else None
            yield ast.unparse(node.target), _format_member(ast.unparse(node), docstring)
        elif isinstance(node, ast.FunctionDef) and (node.name in ("__init__", "__call__") or node.name[0] != "_"):
            yield node.name, _format_member(_format_signature(node), ast.get_docstring(node))


def _render_definition(module_name: str, name: str) -> Iterator[str]:
    """Yield the paragraphs for `name` in `module_name`. A class includes the members of its private base classes."""
    value = pkgutil.resolve_name(f"{module_name}:{name}")
    definition = _parse_definition(value)
    yield f"### `{name}`"
    if isinstance(definition, ast.FunctionDef):
        yield f"`{_format_signature(definition)}`"
        yield ast.get_docstring(definition) or ""
        return
    if base_names := [ast.unparse(base) for base in definition.bases if not ast.unparse(base).startswith("_")]:
        yield f"`class {name}({', '.join(base_names)})`"
    yield ast.get_docstring(definition) or ""
    private_bases = [_parse_definition(base) for base in value.__mro__[::-1] if base.__name__.startswith("_")]
    members = dict(member for source in [*private_bases, definition] for member in _render_members(source))
    yield "\n".join(members.values())


def render_api_page() -> Iterator[str]:
    """Yield the paragraphs of the API reference."""
    yield "# API reference"
    yield f"{HEADER_NOTE}\n[The library](library.md) has examples."
    yield "\n".join(
        f"- [`{module_name}`](#{module_name.replace('.', '')}): {', '.join(names)}"
        for module_name, names in NAMES_BY_MODULE.items()
    )
    for module_name, names in NAMES_BY_MODULE.items():
        yield f"## `{module_name}`"
        for name in names:
            yield from _render_definition(module_name, name)


def _format_parameter_row(parameter: Any, context: Any) -> str:
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    else:
        usage = ", ".join([*parameter.opts, *parameter.secondary_opts])
        if not parameter.is_flag:
            usage += f" {parameter.metavar or parameter.display_type(context).replace(' range', '')}"
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    default_text = "required" if parameter.required else "" if default is None or default is False else str(default)
    cells = [f"`{usage}`", parameter.help or "", default_text]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_command_page() -> Iterator[str]:
    """Yield the paragraphs of the command reference."""
    yield "# Command reference"
    yield HEADER_NOTE
    yield (
        "In a clone, `tools/train.py`, `tools/infer_pcd.py` and `tools/evaluate.py` are `lidarpan train`, `infer` and\n"
        "`evaluate`. `lidarpan --version` prints the version. An option that takes a list may be repeated."
    )
    for name, function in COMMANDS.items():
        app = typer.Typer(add_completion=False)
        app.command()(function)
        command = typer.main.get_command(app)
        yield f"## `lidarpan {name}`"
        yield command.help or ""
        rows = [_format_parameter_row(parameter, typer.Context(command)) for parameter in command.params]
        yield "\n".join(["| Argument | Meaning | Default |", "|---|---|---|", *rows])


def render_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    pages = {"api.md": render_api_page(), "commands.md": render_command_page()}
    return {DOCS_DIRECTORY / name: "\n\n".join(filter(None, paragraphs)) + "\n" for name, paragraphs in pages.items()}


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")
