"""Operator registration with `torch.library`, and dispatch to numba or Triton."""

import operator
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar, cast, get_type_hints

import numba
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("lidarpan", "DEF")
_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    Tensor: lambda tensor: tensor.contiguous(),
    Tensor | None: lambda tensor: None if tensor is None else tensor.contiguous(),
    bool: bool,
    int: operator.index,
    float: float,
    list[int]: lambda values: list(map(operator.index, values)),
    list[float]: lambda values: list(map(float, values)),
}
"""By parameter annotation: the conversion of a Triton launcher's argument. For scalars it equals the dispatcher's."""

triton_on_cpu = False
"""Send CPU tensors to the Triton kernels, to run them under `TRITON_INTERPRET=1`."""


def uses_triton(tensor: Tensor) -> bool:
    """Return whether operators on `tensor` dispatch to the Triton kernels."""
    return tensor.is_cuda or triton_on_cpu


@cache
def _load_kernel(backend: str, module_name: str, name: str) -> Callable[..., None]:
    module = import_module(f"lidarpan_ops.{backend}.{module_name}")
    if backend == "gpu":
        import_module("lidarpan_ops.gpu.launch").install_cached_launchers()
    return getattr(module, name)


def _is_dispatcher_observed() -> bool:
    """Return whether a compiler, tracer, profiler or mode is active, which must see each call as an operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
    )


def _can_launch_directly(arguments: tuple[Any, ...]) -> bool:
    """Return whether the dispatcher would pass `arguments` unchanged to a Triton kernel, and record no gradient."""
    first_tensor = arguments[0]
    return (
        (first_tensor.is_cuda or (triton_on_cpu and first_tensor.is_cpu))
        and type(first_tensor) is Tensor
        and not torch.overrides.has_torch_function(arguments)
        and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments))
    )


def _upcast_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _to_numba_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _upcast_half(value).numpy(force=True)
    return tuple(value) if isinstance(value, list) else value


def run_cpu_kernel(module_name: str, name: str, arguments: list[Any], outputs: tuple[Tensor, ...]) -> None:
    """Call the kernel `name` of `cpu/<module_name>.py` with `arguments` and the `outputs` to fill."""
    kernel = _load_kernel("cpu", module_name, name)
    thread_count = torch.get_num_threads()
    if numba.get_num_threads() != thread_count:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != thread_count:  # starting numba's pool resets the OpenMP setting that they share
        torch.set_num_threads(thread_count)
    buffers = [_upcast_half(output) for output in outputs]
    kernel(*map(_to_numba_argument, (*arguments, *buffers)))
    for output, buffer in zip(outputs, buffers, strict=True):
        if buffer is not output:
            output.copy_(buffer)


def register_operator(module_name: str, *, strided_argument: int | None = None) -> Callable[[Function], Function]:
    """Return a decorator that registers an output-allocating function as the operator `torch.ops.lidarpan.<name>`.

    The function of the same name in `cpu/<module_name>.py` or `gpu/<module_name>.py` receives the same arguments, made
    contiguous, followed by the outputs to fill. On the CPU it receives NumPy arrays, with half precision upcast to
    float32, and tuples for lists. The first argument is a tensor and determines the device. No argument has a default.
    The argument at the index `strided_argument` keeps its strides.

    On a GPU, the decorated function bypasses torch's dispatcher where the result is the same, to save host time.
    """

    def register_allocator(allocate: Function) -> Function:
        name = allocate.__name__.lstrip("_")
        annotations = [annotation for key, annotation in get_type_hints(allocate).items() if key != "return"]
        converters = [_CONVERTERS.get(annotation, lambda value: value) for annotation in annotations]
        if strided_argument is not None:
            converters[strided_argument] = lambda tensor: tensor

        def run_triton_kernel(*raw_arguments: Any) -> Any:
            first_tensor = raw_arguments[0]
            if first_tensor.is_cuda and first_tensor.get_device() != torch._C._cuda_getDevice():
                with torch.cuda.device_of(first_tensor):
                    return run_triton_kernel(*raw_arguments)
            arguments = list(map(operator.call, converters, raw_arguments))
            result = allocate(*arguments)
            _load_kernel("gpu", module_name, name)(*arguments, *(result if type(result) is tuple else (result,)))
            return result

        def dispatch_kernel(*raw_arguments: Any) -> Any:
            if uses_triton(raw_arguments[0]):
                return run_triton_kernel(*raw_arguments)
            arguments = [
                value.contiguous() if isinstance(value, Tensor) and index != strided_argument else value
                for index, value in enumerate(raw_arguments)
            ]
            result = allocate(*arguments)
            run_cpu_kernel(module_name, name, arguments, result if isinstance(result, tuple) else (result,))
            return result

        _LIBRARY.define(name + torch.library.infer_schema(allocate, mutates_args=()))
        for dispatch_key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, dispatch_kernel, dispatch_key)
        _LIBRARY.impl(name, allocate, "Meta")
        overload = getattr(torch.ops.lidarpan, name).default

        def call_operator(*arguments: Any) -> Any:
            if _is_dispatcher_observed() or not _can_launch_directly(arguments):
                return overload(*arguments)
            return run_triton_kernel(*arguments)

        call_operator.__name__ = name
        return cast(Function, call_operator)

    return register_allocator


def register_gradient(op: Any, setup_context: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Register `backward` as the autograd formula of `op`, with `setup_context` saving the tensors that it needs."""
    torch.library.register_autograd(f"lidarpan::{op.__name__}", backward, setup_context=setup_context, lib=_LIBRARY)
