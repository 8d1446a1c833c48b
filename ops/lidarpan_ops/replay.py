"""CUDA graph capture of a padded forward pass, with one graph per input size bucket, so that a call is one launch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from threading import Lock
from weakref import WeakSet

import torch
from torch import Tensor

from lidarpan_ops.capacity import Capacities, round_up_to_bucket
from lidarpan_ops.garbage_collection import pause_garbage_collection
from lidarpan_ops.streams import IndexStreams

logger = logging.getLogger(__name__)

MAX_CACHED_BUCKETS = 6
"""Each bucket holds its inputs and outputs. Buckets are about 20% apart, so one sensor uses two or three."""


class GraphRecorder:
    """Captures CUDA graphs that never run concurrently, and so share one memory pool for all but their outputs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()
        self.has_failed = False
        """Whether a `try_capture` has failed. It then captures no more."""

    def try_capture[Result](self, compute: Callable[[], Result]) -> Callable[[], Result] | None:
        """Capture `compute` as a call does. If that fails, log the cause and return None."""
        try:
            return None if self.has_failed else self(compute)
        except RuntimeError as error:
            logger.warning("Running without a CUDA graph, which is slower: %s", str(error).partition("\n")[0])
            self.has_failed = True
            return None

    def __call__[Result](self, compute: Callable[[], Result], *, warm_up: bool = True) -> Callable[[], Result]:
        """Capture `compute` and return a function that replays its device work on the same memory.

        With `warm_up`, it first runs `compute` once eagerly. On the CPU, returns `compute` itself.
        """
        if (stream := self._stream) is None:
            return compute
        graph = torch.cuda.CUDAGraph()
        caller_stream = torch.cuda.current_stream(stream.device)
        existing_graph = next(iter(self._graphs), None)  # a pool is freed with its last graph
        pool = None if existing_graph is None else existing_graph.pool()
        # Warm up, since libraries initialize on first use. On the capture stream, cuBLAS would allocate its
        # workspace outside the pool, and torch would free it with any one graph while the others still write to it.
        if warm_up:
            compute()
        stream.wait_stream(caller_stream)
        # Other threads, such as a data loader's, may use the GPU during capture.
        with (
            pause_garbage_collection(),  # destroying an unreferenced graph would invalidate the capture
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            result = compute()
        caller_stream.wait_stream(stream)
        self._graphs.add(graph)

        def replay_graph() -> Result:
            graph.replay()
            return result

        return replay_graph


@dataclass
class _Bucket[Result]:
    inputs: list[Tensor]
    capacities: Capacities = field(default_factory=Capacities)
    replay: Callable[[], tuple[Result, Tensor]] | None = None
    is_calibrated: bool = False
    """Whether an eager pass has set the buffer sizes, of which there may be none."""


class Replays[Result]:
    """A CUDA graph cache: calls `compute(*inputs, capacities)` with each input's rows padded with its value in `fills`.

    The first input must have a fill value. An input whose fill is None has the same shape in every call. Further
    inputs, beyond `fills`, are optional and not padded; each combination of their shapes has its own graphs. `compute`
    must not synchronize with the host or use autocast's cache. The next call overwrites a result, so threads hold
    `lock` until they have copied it.
    """

    def __init__(self, compute: Callable[..., Result], fills: Sequence[float | None], device: torch.device) -> None:
        self._compute = compute
        self._fills = fills
        self._device = device
        self._buckets: dict[tuple[object, ...], _Bucket[Result]] = {}
        self._recorder = GraphRecorder(device)
        self._streams = IndexStreams(device) if device.type == "cuda" else None
        self._launched: tuple[_Bucket[Result], tuple[Result, Tensor] | None] | None = None
        self.lock = Lock()

    def _get_bucket(self, inputs: Sequence[Tensor]) -> _Bucket[Result]:
        row_count = round_up_to_bucket(inputs[0].shape[0])
        key = row_count, *(tensor.shape for tensor in inputs[len(self._fills) :])
        entry = self._buckets.pop(key, None) or _Bucket(
            [
                torch.empty_like(tensor, device=self._device)
                if fill is None
                else tensor.new_empty((row_count, *tensor.shape[1:]), device=self._device)
                for tensor, fill in zip_longest(inputs, self._fills)
            ]
        )
        self._buckets[key] = entry
        if len(self._buckets) > MAX_CACHED_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        return entry

    def _capture_graph(self, entry: _Bucket[Result]) -> Callable[[], tuple[Result, Tensor]] | None:
        compute = self._compute
        inputs = entry.inputs
        capacities = entry.capacities
        streams = self._streams
        no_counts = torch.zeros(0, dtype=torch.int32)

        def compute_with_counts() -> tuple[Result, Tensor]:
            capacities.required_counts = []
            capacities.streams = streams
            try:
                result = compute(*inputs, capacities)
            finally:
                capacities.streams = None
                if streams is not None:
                    streams.join()
            return result, torch.stack(capacities.required_counts) if capacities.required_counts else no_counts

        return self._recorder.try_capture(compute_with_counts)

    def launch(self, *inputs: Tensor) -> Result | None:
        """Pad `inputs` to their size bucket and start its CUDA graph, without waiting for the device.

        Returns the graph's outputs, or None if the bucket has no graph yet. Only `wait` returns a valid result.
        """
        entry = self._get_bucket(inputs)
        for buffer, tensor, fill in zip_longest(entry.inputs, inputs, self._fills):
            if fill is None:
                buffer.copy_(tensor, non_blocking=buffer.is_cuda)
            else:
                rows, padding = buffer.tensor_split([tensor.shape[0]])
                rows.copy_(tensor, non_blocking=buffer.is_cuda)
                padding.fill_(fill)  # in every call, since `compute` may have modified it
        if entry.replay is None and entry.is_calibrated:  # capture from the second call in a bucket
            entry.replay = self._capture_graph(entry)
        if entry.replay is None:
            self._launched = entry, None
            return None
        result, counts = entry.replay()
        self._launched = entry, (result, counts.to("cpu", non_blocking=True))  # valid once `wait` has synchronized
        return result

    def cancel(self) -> None:
        """Drop the result of the last `launch`, if `wait` has not returned it, once the current stream has finished."""
        if self._launched is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._launched = None

    def wait(self) -> Result:
        """Return the result for the last `launch`: its graph's, unless there is none or a buffer overflowed.

        It first synchronizes the current stream.
        """
        assert self._launched is not None, "wait needs a preceding launch"
        entry, outputs = self._launched
        self.cancel()
        if outputs is not None:
            result, counts = outputs
            if all(
                count <= buffer_size
                for count, buffer_size in zip(counts.tolist(), entry.capacities.buffer_sizes, strict=True)
            ):
                return result
            entry.replay = None
        result = entry.capacities.run(lambda: self._compute(*entry.inputs, entry.capacities))
        entry.is_calibrated = True
        return result

    def __call__(self, *inputs: Tensor) -> Result:
        """Return the result of `compute` for `inputs`, by `launch` and `wait`."""
        self.launch(*inputs)
        return self.wait()
