"""Fixed buffer sizes for forward passes that run without host synchronization."""

from collections.abc import Callable

import torch
from torch import Tensor

from lidarpan_ops.streams import IndexStreams


def round_up_to_bucket(row_count: int) -> int:
    """Round `row_count` up to one of four buckets for each power of two, so that similar scans have equal shapes."""
    step = max(64, 1 << max(row_count.bit_length() - 3, 0))
    return max(-(-row_count // step), 1) * step


class Capacities:
    """The row capacity of each buffer of a forward pass, in the order that the pass requests them.

    Rows past a buffer's count are padding: their values are arbitrary and never affect another row.
    """

    def __init__(self) -> None:
        self.buffer_sizes: list[int] = []
        self.required_counts: list[Tensor] = []
        """Row counts that the current pass required, on the device. After an overflow, later ones are lower bounds."""
        self.streams: IndexStreams | None = None
        """Set while the pass is captured as a CUDA graph."""
        self.is_training = False
        """Whether the pass computes batch statistics and gradients, which must then exclude the padding rows."""
        self._is_running = False

    def is_next_buffer_measured(self) -> bool:
        """Return whether `run` is calibrating the next buffer, so that the caller may synchronize to count its rows."""
        return self._is_running and len(self.required_counts) == len(self.buffer_sizes)

    def reserve_buffer(self, estimated_count: int) -> int:
        """Return the size of the next buffer, initialized from `estimated_count` in the first pass."""
        if len(self.required_counts) == len(self.buffer_sizes):
            self.buffer_sizes.append(round_up_to_bucket(estimated_count))
        return self.buffer_sizes[len(self.required_counts)]

    def request_buffer(self, count: Tensor, estimated_count: int) -> int:
        """Record that the next buffer requires `count` rows, and return its size, initially from `estimated_count`."""
        buffer_size = self.reserve_buffer(estimated_count)
        self.required_counts.append(count.int())
        return buffer_size

    def run[Result](self, compute: Callable[[], Result]) -> Result:
        """Return the result of `compute`, repeating it with larger buffers until none overflows. Each call synchronizes
        once, and the first also once for each level.
        """
        calibrated_count = len(self.buffer_sizes)
        while True:
            self.required_counts = []
            self._is_running = True
            try:
                result = compute()
            finally:
                self._is_running = False
            counts = torch.stack(self.required_counts).tolist() if self.required_counts else []
            overflowed_indices = [index for index, count in enumerate(counts) if count > self.buffer_sizes[index]]
            # Measured counts replace the initial overestimates once. After that, buffers only grow.
            for index in overflowed_indices or range(calibrated_count, len(counts)):
                self.buffer_sizes[index] = round_up_to_bucket(counts[index] + counts[index] // 8)
            if not overflowed_indices:
                return result


def get_buffer_size(count: Tensor, estimated_count: int, capacities: Capacities | None) -> int:
    """Return the size of a buffer that requires `count` rows.

    Without `capacities` it is exactly `count`. With them it is a padded size, initially from `estimated_count`.
    """
    return int(count) if capacities is None else capacities.request_buffer(count, estimated_count)
