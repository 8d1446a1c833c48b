"""Static INT8 quantization of an exported model with `onnxruntime.quantization`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lidarpan.datasets.opening import DataSettings
from lidarpan.deploy.comparison import read_sample
from lidarpan.deploy.compression.samples import open_training_sources
from lidarpan.deploy.onnx_tracing import finalize_model, suppress_exporter_output
from lidarpan.deploy.onnx_verification import align_scans
from lidarpan.deploy.runtime.graph import get_refinement_path, load_graph, pad_rows
from lidarpan.deploy.runtime.model import ExportedModel
from lidarpan.errors import InputError
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Scan
from lidarpan.training.validation import select_evenly_spaced_indices
from lidarpan.utils.filesystem import write_atomically

CALIBRATION_FRAME_COUNT = 16
_LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def read_calibration_scans(data: DataSettings, spec: ModelSpec) -> list[Scan]:
    """Return about `CALIBRATION_FRAME_COUNT` scans for the model `spec`, from the training split of `data`."""
    datasets = open_training_sources(data, spec)
    samples = (
        read_sample(dataset, index)
        for dataset in datasets
        for index in select_evenly_spaced_indices(len(dataset), -(-CALIBRATION_FRAME_COUNT // len(datasets)))
    )
    return [Scan(sample.points, sample.sensor, feature_names=sample.feature_names) for sample in samples]


def _select_nodes(graph: Any) -> list[Any]:
    """Return the nodes of `graph` that run in INT8: hidden dense convolutions, and sparse ones with their gathers.

    The first layer reads coordinates, and a head's last convolution writes box codes. Both need more than 8 bits.
    """
    weight_names = {tensor.name for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    consumers = defaultdict[str, list[Any]](list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    hidden_names = set[str]()
    nodes = []
    for node in graph.node:
        is_layer = node.op_type in _LAYER_OPERATORS and node.input[1] in weight_names
        if is_layer or (node.op_type != "Shape" and hidden_names.intersection(node.input)):
            hidden_names.update(node.output)
        if not is_layer or node.input[0] not in hidden_names:
            continue
        readers = consumers[node.output[0]]
        if node.op_type == "Conv" and [reader.op_type for reader in readers] == ["Relu"]:
            nodes += [node, *readers]
        elif node.op_type == "MatMul":
            nodes.append(node)
            reshape = producers[node.input[0]]
            # Quantizing before the gather converts each voxel once, and gathers a quarter of the bytes.
            if reshape.op_type == "Reshape" and (gather := producers[reshape.input[0]]).op_type == "Gather":
                nodes += [gather, reshape]
    return nodes


def _calibrate_ranges(source_path: Path, nodes: Sequence[Any], clouds: Sequence[np.ndarray], cache_path: Path) -> None:
    """Write the ranges of the activations of `nodes`, when `source_path` runs on `clouds`, to `cache_path`."""
    from onnxruntime.quantization import calibrate

    tensor_names = {name for node in nodes for name in (node.input[0], node.output[0])}

    class Calibrator(calibrate.MinMaxCalibrater):
        def select_tensors_to_calibrate(self, model: Any) -> tuple[set[str], Any]:
            """Leave out the other tensors of those operator types, which may be empty or hold NaN."""
            names, value_infos = super().select_tensors_to_calibrate(model)
            return names & tensor_names, value_infos

    class Reader(calibrate.CalibrationDataReader):
        inputs = iter(clouds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return None if (points := next(self.inputs, None)) is None else {"points": points}

    calibrator = Calibrator(source_path, None, str(cache_path.with_name("augmented.onnx")))
    calibrator.augment_graph()
    calibrator.create_inference_session()
    calibrator.collect_data(Reader())
    calibrate.save_tensors_data(calibrator.compute_data(), cache_path)


def quantize_onnx(source_path: Path, path: Path, spec: ModelSpec, scans: Sequence[Scan] = ()) -> None:
    """Write the INT8 form of `source_path`, which `export_onnx` wrote for a model with `spec`, to `path`.

    Activation ranges are calibrated on `scans`, or on simulated scans if it is empty. A second stage stays in float32.
    """
    metadata = ExportedModel(source_path).metadata
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    model = onnx.load(source_path)
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        raise InputError("is already quantized. Give the float32 export.", path=source_path)
    if not (nodes := _select_nodes(model.graph)):
        raise InputError("this model has no hidden convolution to quantize.")
    clouds = [pad_rows(points, metadata["max_points"], np.nan, "points") for points in align_scans(scans, spec)]
    with TemporaryDirectory() as directory, suppress_exporter_output():
        float_path, cache_path, int8_path = (Path(directory, name) for name in ("a.onnx", "ranges.json", "b.onnx"))
        onnx.save(model, float_path)  # the library writes temporary files beside its input
        _calibrate_ranges(float_path, nodes, clouds, cache_path)
        quantize_static(
            float_path,
            int8_path,
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            reduce_range=True,  # on x86 without VNNI, sums of full-range products saturate
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"], "ForceQuantizeNoInputCheck": True},
            calibration_cache_path=cache_path,
        )
        quantized = onnx.load(int8_path)
    onnx.helper.set_model_props(quantized, {entry.key: entry.value for entry in model.metadata_props})
    finalize_model(quantized)
    contents = {path: quantized.SerializeToString()}
    outputs = load_graph(contents[path]).run({"points": clouds[0]})
    if not all(np.isfinite(outputs[name]).all() for name in ("boxes", "all_probabilities", "bev") if name in outputs):
        raise InputError("the INT8 model's outputs are not finite, so nothing was written. Calibrate on other scans.")
    if metadata["refinement"]:
        contents[get_refinement_path(path)] = get_refinement_path(source_path).read_bytes()
    with ExitStack() as stack:
        for output_path, content in contents.items():
            stack.enter_context(write_atomically(output_path)).write_bytes(content)
