"""The warning that explains the latency of a first call."""

import logging
from functools import cache


@cache
def log_compilation_once(processor: str) -> None:
    """Log, once per process, that kernels are being compiled for `processor` ("CPU" or "GPU")."""
    logging.getLogger(__name__).warning("Compiling kernels for this %s. Later runs reuse them.", processor)
