"""Reads the tensors of a checkpoint file without executing pickled code."""

import pickle
import re
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidarpan.errors import FileError
from lidarpan.inference.openpcdet.legacy_format import ForbiddenGlobalError, is_legacy_checkpoint, read_legacy_state

_COUNTER_SUFFIXES = ("global_step", "num_batches_tracked")
_LOAD_ERRORS = (
    *(pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, TypeError, OSError, struct.error),
    *(AttributeError, OverflowError, MemoryError),
)
_REMEDY = "Give the preset or config that it was trained with."


def _list_safe_numpy_globals() -> list[Any]:
    """Return the globals needed to unpickle the optimizer state, under their NumPy 1 and NumPy 2 names."""
    scalar = np.float64(0).__reduce__()[0]
    aliases = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [*aliases, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


def _load_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise FileError("no such file. Give an OpenPCDet checkpoint, which ends in .pth.", path=path)
    try:
        if is_legacy_checkpoint(path):
            return read_legacy_state(path)
        with torch.serialization.safe_globals(_list_safe_numpy_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except _LOAD_ERRORS as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        if global_name := (str(error) if isinstance(error, ForbiddenGlobalError) else match and match[1]):
            raise FileError(
                f"loading it would run {global_name}, so it was not read. "
                "If you trust it, save only its 'model_state' to a new file with torch.save.",
                path=path,
            ) from error
        raise FileError("not a whole PyTorch checkpoint. Copy or download it again.", path=path) from error


class Checkpoint:
    """The state dict of the checkpoint at `path`.

    Tensors are removed as they are read, so unused ones can be reported.
    """

    def __init__(self, path: Path) -> None:
        content = _load_checkpoint(path)
        state = content.get("model_state", content) if isinstance(content, dict) else None
        if not (isinstance(state, dict) and state and all(isinstance(value, Tensor) for value in state.values())):
            raise FileError("has no 'model_state' of tensors. Give a checkpoint that OpenPCDet saved.", path=path)
        self.path = path
        self.tensors: dict[str, Tensor] = {
            str(name).removeprefix("module."): value
            for name, value in state.items()
            if not str(name).endswith(_COUNTER_SUFFIXES)
        }

    def pop_tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        """Remove the tensor `name` and return it as float32 of `shape`.

        Trailing axes of size 1, as in a pointwise convolution, are dropped.
        """
        if name not in self.tensors:
            raise FileError(f"has no tensor '{name}'. {_REMEDY}", path=self.path)
        tensor = self.tensors.pop(name)
        if tensor.shape[: len(shape)] != tuple(shape) or set(tensor.shape[len(shape) :]) - {1}:
            raise FileError(f"'{name}' is {tuple(tensor.shape)}, not {tuple(shape)}. {_REMEDY}", path=self.path)
        if not tensor.isfinite().all():
            raise FileError(f"'{name}' is not finite, so its training diverged. Give an earlier epoch.", path=self.path)
        return tensor.float().reshape(tuple(shape))

    def require_all_used(self) -> None:
        """Raise InputError if any tensor was not read."""
        if self.tensors:
            raise FileError(f"these tensors were not used: {', '.join(self.tensors)}. {_REMEDY}", path=self.path)
