"""Pickling for loader workers that passes read-only memory-mapped arrays by file name, so that they stay shared."""

import mmap
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np


def _find_mapping(array: np.ndarray) -> np.memmap | None:
    """Return the read-only `np.memmap` that `array` is a view of, or None if there is none or its file is deleted."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode == "r":
        return array if array.filename and Path(array.filename).is_file() else None
    return None


class MappedArrayPickler(ForkingPickler):
    """Pickles a view of a read-only `np.memmap` as a reference to its file. Unpickling maps that file again."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.memmap) or not value.size or (mapping := _find_mapping(value)) is None:
            return NotImplemented
        if value is mapping:
            order = "F" if mapping.flags.fnc else "C"
            return np.memmap, (mapping.filename, mapping.dtype, "r", mapping.offset, mapping.shape, order)
        byte_offset = value.ctypes.data - mapping.ctypes.data
        return np.ndarray, (value.shape, value.dtype, mapping, byte_offset, value.strides)
