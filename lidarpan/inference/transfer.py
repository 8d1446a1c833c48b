"""Copies several tensors from a device to the host in one transfer."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_WORD_SIZE = 4


class PackedTensors:
    """Concatenates the named `tensors` on their device, as part of the CUDA graph if one is being captured.

    `is_reused` means that their memory is overwritten later, as a graph's is. Otherwise CPU tensors are not copied.
    """

    def __init__(self, tensors: Mapping[str, Tensor], is_reused: bool) -> None:
        self._unpacked: dict[str, np.ndarray] = {}
        self._layout: list[tuple[str, np.dtype, tuple[int, ...]]] = []
        self._host_words: Tensor | None = None
        self._words: Tensor | None = None
        self._is_copy_queued = False
        if not tensors or (not is_reused and all(tensor.is_cpu for tensor in tensors.values())):
            self._unpacked = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
            return
        words = []
        remainders = []
        for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):  # keeps every array aligned
            tensor = tensors[name]
            self._layout.append((name, np.dtype(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape)))
            if tensor.numel():
                values = tensor.contiguous().as_strided((tensor.numel(),), (1,))
                if tensor.element_size() < _WORD_SIZE:
                    remainders.append(values.view(torch.uint8))
                else:
                    words.append(values.view(torch.int32))
        padding_size = _WORD_SIZE - sum(map(len, remainders)) % _WORD_SIZE
        padding = tensor.new_empty(padding_size, dtype=torch.uint8)
        self._words = torch.cat([*words, torch.cat([*remainders, padding]).view(torch.int32)])

    def queue_copy(self) -> None:
        """Start the transfer on the current stream. The caller synchronizes that stream before `to_arrays`."""
        if self._words is not None:
            if self._host_words is None:
                self._host_words = torch.empty(self._words.shape, dtype=torch.int32, pin_memory=self._words.is_cuda)
            self._host_words.copy_(self._words, non_blocking=True)
            self._is_copy_queued = True

    def to_arrays(self, row_counts: Mapping[str, int] | None = None) -> dict[str, np.ndarray]:
        """Return the tensors as arrays by name. No later transfer or replay overwrites them.

        A tensor that is named in `row_counts` is truncated to that many rows.
        """
        row_counts = row_counts or {}
        if self._words is None:
            return {
                name: array[: row_counts[name]] if name in row_counts else array
                for name, array in self._unpacked.items()
            }
        words = self._host_words if self._is_copy_queued and self._host_words is not None else self._words
        self._is_copy_queued = False
        buffer = words.numpy(force=True)
        arrays = {}
        offset = 0
        for name, dtype, shape in self._layout:
            array = np.ndarray(shape, dtype, buffer, offset)
            arrays[name] = (array[: row_counts[name]] if name in row_counts else array).copy()
            offset += array.nbytes
        return arrays
