"""Model files: one .safetensors file with the weights, the spec and a format version. Loading executes no code."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lidarpan.errors import FileError
from lidarpan.models.network import Network
from lidarpan.models.spec import ModelSpec
from lidarpan.utils.filesystem import write_atomically

FORMAT_VERSION = "1"


def _compute_checksum(tensors: Mapping[str, Tensor], description_json: str) -> str:
    checksum = zlib.crc32(description_json.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"crc32:{checksum:08x}"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], file_kind: str, description: object) -> None:
    """Write `tensors` to `path` atomically, with `description` as JSON under the metadata key `file_kind`."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    description_json = json.dumps(description)
    checksum = _compute_checksum(cpu_tensors, description_json)
    metadata = {"format_version": FORMAT_VERSION, "checksum": checksum, file_kind: description_json}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(cpu_tensors, metadata))


def _find_corruption(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], file_kind: str) -> str | None:
    """Describe what is wrong with a file's contents. Files of 0.2.0 and earlier have no checksum."""
    if "checksum" in metadata and metadata["checksum"] != _compute_checksum(tensors, metadata[file_kind]):
        return "the contents do not match the checksum"
    for name, tensor in tensors.items():
        if not np.isfinite(tensor.float().numpy()).all():
            return f"tensor '{name}' is not finite"
        if "checksum" not in metadata and name.endswith(".running_var") and not tensor.any():
            return f"tensor '{name}' is all zeros"
    return None


def read_tensors(path: Path, file_kind: str) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors in `path` and the JSON description under the metadata key `file_kind`."""
    if not path.is_file():
        raise FileError(f"no such file. Give a {file_kind} file, which ends in .safetensors.", path=path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if file_kind not in metadata:
                raise FileError(f"not a lidarpan {file_kind} file. Give one that training wrote.", path=path)
            if (version := metadata.get("format_version")) != FORMAT_VERSION:
                raise FileError(f"format version {version} is not {FORMAT_VERSION}. Upgrade lidarpan.", path=path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        description = json.loads(metadata[file_kind])
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        message = "truncated or invalid .safetensors file. Give one that training wrote, or copy it again."
        raise FileError(message, path=path) from error
    if corruption := _find_corruption(tensors, metadata, file_kind):
        raise FileError(f"{corruption}, so the file is corrupt. Copy it again, or use an earlier one.", path=path)
    return tensors, description


def save_model(network: Network, path: str | Path) -> None:
    """Write the weights and the spec of `network` to `path`."""
    write_tensors(Path(path), network.state_dict(), "model", network.spec.model_dump(mode="json"))


def load_model(path: str | Path, allow_import: Sequence[str] = ()) -> Network:
    """Load the network in the model file `path`.

    Its parts must be built in or come from the modules in `allow_import`.
    """
    tensors, description = read_tensors(Path(path), "model")
    network = Network(ModelSpec.parse(description, path, context=tuple(allow_import)))
    expected_tensors = network.state_dict()
    for name in sorted(expected_tensors.keys() | tensors.keys()):
        actual_shape, expected_shape = (
            tuple(state_dict[name].shape) if name in state_dict else "absent"
            for state_dict in (tensors, expected_tensors)
        )
        if actual_shape != expected_shape:
            raise FileError(
                f"tensor '{name}' is {actual_shape}; expected {expected_shape}. The file was altered.", path=path
            )
    network.load_state_dict(tensors)
    return network
