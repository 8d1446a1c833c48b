from pathlib import Path

import pytest
import safetensors.torch
import torch

from lidarpan.errors import FileError
from lidarpan.models.serialization import read_tensors, write_tensors

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "stored" / "format1"
FILES = pytest.mark.parametrize(("name", "file_kind"), [("last", "model"), ("resume", "resume")])


@FILES
def test_one_changed_byte_fails_checksum(name, file_kind, tmp_path):
    tensors, description = read_tensors(FORMAT_1_DIRECTORY / f"{name}.safetensors", file_kind)
    path = tmp_path / "copy.safetensors"
    write_tensors(path, tensors, file_kind, description)
    torch.testing.assert_close(read_tensors(path, file_kind)[0], tensors, rtol=0, atol=0)
    contents = bytearray(path.read_bytes())
    contents[-1000] ^= 1
    path.write_bytes(contents)
    with pytest.raises(FileError, match="checksum"):
        read_tensors(path, file_kind)


@FILES
@pytest.mark.parametrize(("value", "message"), [(0.0, "all zeros"), (float("nan"), "not finite")])
def test_overwritten_weights_are_rejected_without_checksum(name, file_kind, value, message, tmp_path):
    source = FORMAT_1_DIRECTORY / f"{name}.safetensors"
    with safetensors.safe_open(source, "pt") as file:
        metadata = file.metadata()
    tensors = {
        key: tensor.clone().fill_(value) if tensor.is_floating_point() else tensor
        for key, tensor in safetensors.torch.load_file(source).items()
    }
    safetensors.torch.save_file(tensors, tmp_path / "copy.safetensors", metadata)
    with pytest.raises(FileError, match=message):
        read_tensors(tmp_path / "copy.safetensors", file_kind)
