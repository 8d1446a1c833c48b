"""Imports a peer's modules from its source checkout."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch


def import_from_checkout(module_name: str, checkout: Path) -> ModuleType:
    """Import `module_name` from the directory `checkout`.

    The `__init__.py` of its parent packages are skipped, as they load compiled CUDA extensions.
    """
    parts = module_name.split(".")
    for depth in range(1, len(parts)):
        package = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(checkout.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return import_module(module_name)


def enable_spconv_cpu_backward() -> AbstractContextManager[object]:
    """Return a context in which spconv's backward pass runs on the CPU. It asks for a CUDA stream, but uses none."""
    return patch("spconv.pytorch.ops.get_current_stream", return_value=0)


def unload_packages(*package_names: str) -> dict[str, ModuleType]:
    """Remove the modules of the top-level packages `package_names` from `sys.modules`, and return them by name."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in package_names}


def load_on_both_libraries[Result](
    load: Callable[[], Result], package_names: Collection[str], peer: str = "spconv"
) -> tuple[Result, Result]:
    """Return the results of `load` with `lidarpan_ops.spconv` and with the package `peer` as `spconv`.

    The packages `package_names`, which `load` imports, are imported again for each.
    """
    sys.modules.update({f"spconv{suffix}": import_module(peer + suffix) for suffix in ("", ".pytorch")})
    unload_packages(*package_names)
    peer_result = load()
    peer_modules = unload_packages("spconv")
    unload_packages(*package_names)
    import_module("lidarpan_ops.spconv").install()
    adapter_result = load()
    unload_packages("spconv")
    sys.modules.update(peer_modules)
    return adapter_result, peer_result
