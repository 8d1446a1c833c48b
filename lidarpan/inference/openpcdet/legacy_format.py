"""A reader for PyTorch's pre-zip checkpoint format, which OpenPCDet's trainer writes and `weights_only=True` refuses.

A file holds five pickles (magic number, format version, system information, content, storage keys), then each
storage as an int64 element count and little-endian elements. Unpickling imports nothing: each allowed global resolves
to `OrderedDict` or to a stand-in that only records its arguments. Tensors are built afterwards from those records.
"""

import pickle
import struct
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
FORMAT_VERSION = 1001

_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_DISCARDED_GLOBALS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype", "_codecs.encode")
"""The globals of the NumPy scalars in the optimizer's state, which conversion does not use."""


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The file names a class or function outside the allowlist. The message is its qualified name."""


class _StorageRecord(NamedTuple):
    key: str
    dtype: torch.dtype
    element_count: int


class _TensorRecord(NamedTuple):
    storage: _StorageRecord
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _DiscardedValue:
    def __setstate__(self, state: object) -> None:
        """Ignore the `state` that follows a NumPy dtype."""


# The C unpickler sizes its memo by an index from the file, so one corrupt byte can make it allocate 64 GiB.
class _RestrictedUnpickler(pickle._Unpickler):
    def __init__(self, stream: BytesIO) -> None:
        super().__init__(stream, encoding="latin1")  # decodes the binary strings of Python 2
        self.storages: dict[str, _StorageRecord] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Resolve a global. Each stand-in is a new function, because a pickle can set attributes on it."""
        match qualified_name := f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _TensorRecord(storage, offset, shape, strides)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case _ if qualified_name in _STORAGE_DTYPES:
                return qualified_name
            case _ if qualified_name in _DISCARDED_GLOBALS:
                return lambda *_: _DiscardedValue()
        raise ForbiddenGlobalError(qualified_name)

    def persistent_load(self, persistent_id: Any) -> _StorageRecord:
        match persistent_id:
            case ("storage", str(storage_type), str(key), _, int(element_count), None) if element_count >= 0:
                record = _StorageRecord(key, _STORAGE_DTYPES[storage_type], element_count)
                if self.storages.setdefault(key, record) == record:
                    return record
        raise pickle.UnpicklingError("A persistent ID is not a valid storage reference.")


def is_legacy_checkpoint(path: Path) -> bool:
    """Whether the file at `path` starts with the pickled magic number of the pre-zip format."""
    with path.open("rb") as file:
        header = file.read(32)
    return header.startswith(pickle.PROTO) and MAGIC_NUMBER.to_bytes(10, "little") in header


def _read_storage(stream: BytesIO, record: _StorageRecord) -> Tensor:
    (element_count,) = struct.unpack("<q", stream.read(8))
    byte_count = record.element_count * record.dtype.itemsize
    data = bytearray(stream.read(byte_count))
    if element_count != record.element_count or len(data) != byte_count:
        raise pickle.UnpicklingError(f"Storage {record.key} does not hold {record.element_count} elements.")
    return torch.frombuffer(data, dtype=record.dtype) if data else torch.empty(0, dtype=record.dtype)


def read_legacy_state(path: Path) -> dict[Any, Any] | None:
    """Read the 'model_state' of the checkpoint at `path`, or its whole content if it is a bare state dict.

    Returns that dict with CPU tensors, or None if it is not a dict. Raises `ForbiddenGlobalError` if the file names
    any class or function that OpenPCDet's trainer does not write.
    """
    stream = BytesIO(path.read_bytes())
    magic_number, version, _ = (_RestrictedUnpickler(stream).load() for _ in range(3))
    if (magic_number, version) != (MAGIC_NUMBER, FORMAT_VERSION):
        raise pickle.UnpicklingError(f"The header is not that of format version {FORMAT_VERSION}.")
    unpickler = _RestrictedUnpickler(stream)
    content = unpickler.load()
    storage_keys = _RestrictedUnpickler(stream).load()
    storages = {key: _read_storage(stream, unpickler.storages[key]) for key in storage_keys}

    def build_tensor(record: _TensorRecord) -> Tensor:
        """`as_strided` raises if the view exceeds its storage."""
        return storages[record.storage.key].as_strided(record.shape, record.strides, record.offset)

    state = content.get("model_state", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        return None
    return {name: build_tensor(value) if isinstance(value, _TensorRecord) else value for name, value in state.items()}
