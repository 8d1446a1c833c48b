"""CPU emulation of CUDA graph capture and of GPU-only code paths, for machines without a GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lidarpan_ops.replay import GraphRecorder

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
requires_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


class _OperatorTrace(TorchDispatchMode):
    """Emulates a CUDA graph: replays the operators on the same memory, with Python values frozen at capture."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:
                return operator.decompose(*arguments, **options or {})
        has_bool_argument = any(
            value.dtype == torch.bool for value in tree_leaves(arguments[1:]) if torch.is_tensor(value)
        )
        assert torch.Tag.data_dependent_output not in operator.tags, operator
        if torch.Tag.dynamic_output_shape in operator.tags:
            assert operator is torch.ops.aten.index.Tensor and not has_bool_argument, operator
        result = operator(*arguments, **options or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases keep the current shapes, which a later in-place view, such as matmul's `squeeze_`, changes.
            self.calls.append(tree_map_only(torch.Tensor, torch.detach, (operator, arguments, options or {}, result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, result in self.calls:
            for captured_output, new_output in zip(
                tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True
            ):
                if captured_output is not new_output:
                    captured_output.copy_(new_output)


def _capture_trace(recorder, compute, **options):
    with _OperatorTrace() as trace:
        result = compute()
    return lambda: trace.replay() or result


def track_graph_captures(monkeypatch):
    """Return a list that grows by one for each captured graph. Without a GPU, operator traces replace the graphs."""
    captures = []
    capture = GraphRecorder.__call__ if DEVICE.type == "cuda" else _capture_trace
    monkeypatch.setattr(
        GraphRecorder, "__call__", lambda *arguments, **options: (capture(*arguments, **options), captures.append(1))[0]
    )
    return captures


@contextmanager
def force_gpu_code_paths():
    """Make CPU tensors take the GPU code paths, which keep unused rows to avoid a host synchronization."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        yield
