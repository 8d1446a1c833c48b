"""Reading PyTorch's pre-zip checkpoint format without running code from the file."""

import io
import os
import pickle
from contextlib import suppress

import numpy as np
import pytest
import torch

from lidarpan.errors import InputError
from lidarpan.inference.openpcdet.checkpoint import Checkpoint
from lidarpan.inference.openpcdet.legacy_format import FORMAT_VERSION, MAGIC_NUMBER, read_legacy_state


class PickledCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


def save_legacy(content, path, **options):
    torch.save(content, path, _use_new_zipfile_serialization=False, **options)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_bare", [False, True])
def test_read_legacy_state_restores_dtypes_and_views(path, protocol, is_bare):
    values = torch.arange(24.0).reshape(2, 3, 4)
    expected = torch.nn.BatchNorm1d(3).state_dict()
    expected |= {"permuted": values.permute(2, 0, 1), "slice": values[1, :, ::2], "empty": torch.empty(0, 3)}
    expected |= {"parameter": torch.nn.Parameter(values)}
    expected |= {str(dtype): values.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.bool)}
    optimizer_state = {"lr": np.float64(0.003), "state": {0: {"exp_avg": torch.ones(5)}}}
    content = expected if is_bare else {"optimizer_state": optimizer_state, "model_state": expected, "version": "0.6"}
    save_legacy(content, path, pickle_protocol=protocol)
    torch.testing.assert_close(read_legacy_state(path), dict(expected), rtol=0, atol=0)


def test_checkpoint_reads_cuda_storages_and_numpy_1_scalars(path):
    save_legacy({"model_state": {"weight": torch.ones(2)}, "lr": np.float64(0.003)}, path)
    data = path.read_bytes()
    for old, new in [(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"), (b"numpy._core", b"numpy.core")]:
        assert old in data
        data = data.replace(old, new)
    path.write_bytes(data)
    assert Checkpoint(path).pop_tensor("weight", [2]).tolist() == [1, 1]


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("function", [os.mkdir, io.FileIO, torch.load, torch.storage._load_from_bytes, np.load])
def test_checkpoint_refuses_other_callables(path, function, is_zip):
    marker_path = path.with_name("marker")
    content = {"model_state": {"weight": torch.ones(2)}, "extra": PickledCall(function, str(marker_path))}
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match=rf"would run \S+\.{function.__name__},"):
        Checkpoint(path)
    assert not marker_path.exists()


@pytest.mark.parametrize("pickle_index", [1, 2, 4])
def test_checkpoint_refuses_callables_outside_the_content_pickle(path, pickle_index):
    marker_path = path.with_name("marker")
    values = [MAGIC_NUMBER, FORMAT_VERSION, {}, {}, []]
    values[pickle_index] = PickledCall(os.mkdir, str(marker_path))
    path.write_bytes(b"".join(pickle.dumps(value, 2) for value in values))
    with pytest.raises(InputError, match=r"would run \w+\.mkdir"):
        Checkpoint(path)
    assert not marker_path.exists()


def test_checkpoint_refuses_every_truncation(path):
    save_legacy({"weight": torch.ones(2), "bias": torch.ones(3)}, path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(InputError):
            Checkpoint(path)


def test_checkpoint_refuses_a_view_beyond_its_storage(path):
    save_legacy({"weight": torch.ones(77)}, path)
    shape_opcodes = pickle.BININT1 + bytes([77]) + pickle.TUPLE1
    path.write_bytes(path.read_bytes().replace(shape_opcodes, pickle.BININT1 + bytes([78]) + pickle.TUPLE1))
    with pytest.raises(InputError, match="PyTorch checkpoint"):
        Checkpoint(path)


def test_corrupt_bytes_raise_only_input_error(path):
    save_legacy({"model_state": torch.nn.Linear(2, 2).state_dict(), "lr": np.float64(0.003)}, path)
    data = path.read_bytes()
    for index, value in enumerate(np.random.default_rng(0).integers(256, size=len(data))):
        path.write_bytes(data[:index] + bytes([value]) + data[index + 1 :])
        with suppress(InputError):
            Checkpoint(path)
