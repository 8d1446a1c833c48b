"""C allocator settings. They apply to the whole process, so commands set them and the library does not."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def configure_allocator() -> None:
    """Make glibc reuse large freed blocks.

    By default it unmaps each one, and the next allocation incurs page faults.
    """
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
