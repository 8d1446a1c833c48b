"""spconv 2's interface over the kernels of `lidarpan_ops`.

Use `import lidarpan_ops.spconv.pytorch as spconv`, or call `install()` before unedited code imports spconv. Public
modules, classes and parameters have spconv's names.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from lidarpan_ops.spconv import constants, core, pytorch, tensorview, utils
from lidarpan_ops.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "constants", "core", "install", "pytorch", "utils"]

__version__ = "2.3.8"
"""The spconv release whose interface this is. OpenPCDet parses it as a number, so it has no suffix."""


def install() -> None:
    """Make `import spconv` give this package in the current process, and `cumm.tensorview` its array wrapper.

    Repeated calls have no further effect. Raises RuntimeError if another `spconv` is already imported.
    """
    package = sys.modules[__name__]
    if sys.modules.get("spconv") not in (None, package):
        raise RuntimeError(
            f"{sys.modules['spconv']!r} is already imported; call lidarpan_ops.spconv.install() before importing it"
        )
    for name, module in list(sys.modules.items()):
        if module is package or name.startswith(f"{__name__}."):
            sys.modules[name.removeprefix("lidarpan_ops.")] = module
    if "cumm" not in sys.modules:
        cumm = module_from_spec(ModuleSpec("cumm", None, is_package=True))
        vars(cumm).update(tensorview=tensorview)
        sys.modules.update({"cumm": cumm, "cumm.tensorview": tensorview})
