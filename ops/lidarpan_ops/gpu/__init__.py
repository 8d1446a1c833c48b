"""Triton kernels. Each launcher fills the outputs that the operator of the same name allocated."""

import os
from typing import Any

import triton

from lidarpan_ops.gpu.cache import configure_triton_cache, install_triton_key_cache
from lidarpan_ops.notices import log_compilation_once


def _log_compilation(*, src: Any, cache_hit: bool, **details: Any) -> None:
    if not cache_hit and getattr(src, "fn", src).__module__.startswith(__name__):
        log_compilation_once("GPU")


configure_triton_cache()
install_triton_key_cache()
if triton.knobs.compilation.listener is None:
    triton.knobs.compilation.listener = _log_compilation

# The kernels are tuned and tested with fused multiply-adds, which Triton 3.10 no longer generates by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
