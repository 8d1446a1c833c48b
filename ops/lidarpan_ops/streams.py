"""Side streams that build levels and kernel maps while the main stream convolves, as branches of one CUDA graph."""

from collections.abc import Callable
from typing import Literal

import torch

type StreamName = Literal["levels", "maps", "heads"]


class IndexStreams:
    """Index kernels are small and limited by latency, so running them beside the convolutions hides most of them."""

    def __init__(self, device: torch.device) -> None:
        self._streams = {name: torch.cuda.Stream(device, priority=-1) for name in ("levels", "maps", "heads")}
        self._active_streams: set[torch.cuda.Stream] = set()
        self._retained: list[object] = []
        self.bev_event: torch.cuda.Event | None = None
        """Marks the completion of the BEV map in the pass being captured, for heads that run beside the decoder."""

    def run[Result](
        self, name: StreamName, compute: Callable[[], Result], inputs: object, *dependencies: torch.cuda.Event
    ) -> tuple[Result, torch.cuda.Event]:
        """Call `compute` on the stream `name` after `dependencies`, and return its result and completion event.

        `inputs` and the result stay allocated until `join`, because the allocator orders reuse only within one stream.
        """
        stream = self._streams[name]
        for event in dependencies:
            stream.wait_event(event)
        self._active_streams.add(stream)
        with torch.cuda.stream(stream):
            result = compute()
        self._retained += inputs, result
        return result, stream.record_event()

    def join(self) -> None:
        """Make the current stream wait for all work that `run` has queued."""
        while self._active_streams:
            stream = self._active_streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        self._retained.clear()
        self.bev_event = None
