"""Disabling mixed precision for values that half precision cannot represent."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Disable autocast on CPU and CUDA, so that operators keep the dtype of their inputs."""
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield
