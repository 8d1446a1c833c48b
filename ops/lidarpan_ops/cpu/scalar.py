"""Integer and atomic operations that numba lacks."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """Return the number of set bits of the integer `word`."""
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])


def _define_atomic(operation: str, array: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.atomic_rmw(operation, builder.gep(data, [values[1]]), values[2], "monotonic")

    return array.dtype(array, types.int64, array.dtype), generate_ir


@intrinsic
def add_atomically(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Add `value` to `array[index]` of a contiguous integer array, and return the previous value."""
    return _define_atomic("add", array)


@intrinsic
def set_bits_atomically(_: Any, array: Any, index: Any, bits: Any) -> Any:
    """Set `bits` in `array[index]` of a contiguous integer array, and return the previous value."""
    return _define_atomic("or", array)
