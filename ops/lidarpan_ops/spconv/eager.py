"""Keeps index bookkeeping out of `torch.compile`."""

from collections.abc import Callable
from functools import wraps

import torch


def exclude_from_compilation[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Return `function` as one graph break. Unlike `torch.compiler.disable`, it does not import the compiler.

    Tracing the data-dependent shapes and the caches of the kernel maps would recompile for each layer and input.
    """
    eager_function: Callable[Parameters, Result] = torch._disable_dynamo(function)

    @wraps(function)
    def call_function(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        return (eager_function if torch.compiler.is_compiling() else function)(*arguments, **options)

    return call_function
