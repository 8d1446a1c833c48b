"""numba compilation, with a disk cache keyed by the source of each module and of its compiled callees."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache, InTreeCacheLocator
from numba.core.runtime import rtsys

from lidarpan_ops.cache import get_cache_directory
from lidarpan_ops.notices import log_compilation_once

Function = TypeVar("Function", bound=Callable[..., Any])

# OpenMP shares its threads with torch and may be entered from several Python threads; workqueue may not.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


class _CompilationListener(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"].__module__.startswith("lidarpan"):
            log_compilation_once("CPU")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


class _SourceHashLocator(InTreeCacheLocator):
    """Locates a function's cache by its source alone, so all environments and checkouts share compiled code."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        self._cache_path = str(get_cache_directory(Path("numba", _compute_source_hash(function.__module__))))


class _SourceHashCacheImpl(CompileResultCacheImpl):
    _locator_classes = [_SourceHashLocator]  # noqa: RUF012


class _TolerantCache(FunctionCache):
    """numba's cache of one function, in which a corrupt entry is a miss and a failed write is ignored."""

    _impl_class = _SourceHashCacheImpl

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            # numba would first import all of its compiler's implementations and SciPy, which cached code does not need.
            rtsys.initialize(target_context)
            with self._guard_against_spurious_io_errors():
                return self._load_overload(signature, target_context)
        except Exception:  # unpickling a corrupt file can raise any exception
            with suppress(OSError):
                self.flush()  # saving reads the index, so replace it with an empty one
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # a full disk, or an index that could not be flushed
            super().save_overload(signature, compile_result)


@cache
def _compute_source_hash(module_name: str) -> str:
    """Hash the module `module_name` and every module whose compiled functions it imports by name."""
    module = sys.modules[module_name]
    compiled_functions = (value for value in vars(module).values() if type(value).__module__.startswith("numba."))
    callee_modules = {getattr(value, "__module__", "numba") for value in compiled_functions} - {module_name}
    digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
    for name in sorted(name for name in callee_modules if not name.startswith("numba")):
        digest.update(_compute_source_hash(name).encode())
    return digest.hexdigest()[:16]


def jit(**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit` with `options`, releasing the GIL and caching under `get_cache_directory()`.

    Code that runs in a data loader worker must not pass `parallel=True`: OpenMP is not fork-safe.
    """

    def compile_function(function: Function) -> Function:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # no cache directory is writable
            dispatcher._cache = _TolerantCache(function)
        return dispatcher

    return compile_function


def inline_jit[Callee: Callable[..., Any]](function: Callee) -> Callee:
    """Compile `function`, which allocates nothing and is called only from compiled code, for inlining.

    It has no reference counting, for which threads would contend, and no Python wrapper, which is slow to compile.
    """
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", _nrt=False, forceinline=True, **wrappers)(function)
