"""One ONNX graph in ONNX Runtime or OpenVINO, with the padding that static shapes need."""

import json
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lidarpan.errors import InputError, MissingDependencyError

Backend = Literal["onnxruntime", "openvino"]
Arrays = dict[str, np.ndarray]


class Graph(NamedTuple):
    run: Callable[[Arrays], Arrays]
    """Maps inputs to outputs, both by name."""
    properties: Mapping[str, str]

    def read_metadata(self) -> dict[str, Any]:
        """Return the parsed JSON values of `properties`."""
        return {key: json.loads(value) for key, value in self.properties.items()}


def _load_with_onnxruntime(content: bytes, thread_count: int | None) -> Graph:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or 0
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Graph(
        lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)),
        session.get_modelmeta().custom_metadata_map,
    )


def _read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the protobuf integer at `offset` of `message`, and the offset after it."""
    value = shift = 0
    while message[offset] & 0x80:
        value |= (message[offset] & 0x7F) << shift
        shift += 7
        offset += 1
    return value | message[offset] << shift, offset + 1


def _iterate_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and content of each length-delimited field of `message`, whose other fields are integers."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        length, offset = _read_varint(message, offset)
        if tag & 7 == 2:
            yield tag >> 3, message[offset : offset + length]
            offset += length


def _read_properties(content: bytes) -> dict[str, str]:
    """Return `metadata_props`, field 14, of the serialized ModelProto `content`, without the onnx package."""
    entries = [dict(_iterate_fields(entry)) for number, entry in _iterate_fields(content) if number == 14]
    return {entry[1].decode(): entry[2].decode() for entry in entries}


def _load_with_openvino(content: bytes, thread_count: int | None) -> Graph:
    import openvino

    core = openvino.Core()
    model = core.read_model(content)
    # The default on recent CPUs is bfloat16, which cannot hold coordinates.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count or 0}
    compiled_model = core.compile_model(model, "CPU", options)

    def run_graph(inputs: Arrays) -> Arrays:
        results = compiled_model(inputs)
        return {name: results[port] for port in compiled_model.outputs for name in port.get_names()}

    return Graph(run_graph, _read_properties(content))


def load_graph(content: bytes, backend: Backend = "onnxruntime", thread_count: int | None = None) -> Graph:
    """Load the serialized ONNX model `content` on the CPU with `backend`, on `thread_count` threads or all cores."""
    loaders = {"onnxruntime": _load_with_onnxruntime, "openvino": _load_with_openvino}
    if backend not in loaders:
        raise InputError(f"`backend` is {backend!r}; expected one of: {', '.join(loaders)}.")
    if find_spec(backend) is None:
        raise MissingDependencyError(f"{backend} is not installed. Run: pip install {backend}")
    return loaders[backend](content, thread_count)


def get_refinement_path(path: Path) -> Path:
    """Return the path of the second stage's graph, for the exported model `path`."""
    return path.with_suffix(".refinement.onnx")


def pad_rows(values: np.ndarray, capacity: int | None, fill_value: float, description: str) -> np.ndarray:
    """Return `values` with rows of `fill_value` appended up to `capacity`, or unchanged if that is None.

    Raises `InputError` if there are more rows, which `description` names.
    """
    if capacity is None:
        return values
    if len(values) > capacity:
        raise build_overflow_error(f"the scan has {len(values):,} {description}, and the graph holds {capacity:,}")
    padding = np.full((capacity - len(values), *values.shape[1:]), fill_value, values.dtype)
    return np.concatenate([values, padding])


def build_overflow_error(cause: str) -> InputError:
    """Return the error for a scan that exceeds a static graph's capacity, as the clause `cause` describes."""
    return InputError(f"{cause}. Export again with this scan among those that set the capacities.")
