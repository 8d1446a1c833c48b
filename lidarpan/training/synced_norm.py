"""BatchNorm synchronized across ranks, on CPU and GPU, where a rank may lack the labels of some tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lidarpan.models.layers import SyncBatchNorm, SyncGroup
from lidarpan.training.distributed import DistributedContext


def find_batch_norms(*parts: nn.Module | None) -> list[Any]:
    """Return the BatchNorm layers in `parts` that track running statistics. None entries are skipped."""
    modules = (module for part in parts if part is not None for module in part.modules())
    return [module for module in modules if isinstance(module, _BatchNorm) and module.track_running_stats]


def convert_sync_batch_norms(network: nn.Module) -> SyncGroup:
    """Replace the BatchNorm layers of `network` with `SyncBatchNorm`, and return their group.

    Parameters, their order and `state_dict` keys stay. A subclass that overrides `forward` is not replaced.
    """
    group = SyncGroup()
    replacements = {
        norm: SyncBatchNorm(norm, group)
        for norm in find_batch_norms(network)
        if type(norm).forward is _BatchNorm.forward
    }
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in replacements:
            network.set_submodule(name, replacements[module])
    return group


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, dependency_token: Tensor, dist_context: DistributedContext
    ) -> tuple[Tensor, Tensor]:
        ctx.dist_context = dist_context
        return dist_context.all_reduce_sum(values.clone()), dependency_token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, token_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return (
            ctx.dist_context.all_reduce_sum(gradient.clone(memory_format=torch.contiguous_format)),
            token_gradient,
            None,
        )


class SyncedNorms:
    """Synchronizes layers of `group` for one forward pass. `dependency_token` is a zero chained through all-reduces.

    A loss that includes the token backpropagates through all of them in the same order on every rank, even through
    layers that only another rank's labels use.
    """

    def __init__(self, group: SyncGroup, dist_context: DistributedContext, device: torch.device) -> None:
        self._group = group
        self._dist_context = dist_context
        self.dependency_token = torch.zeros((), device=device)

    @contextmanager
    def synchronize_layers(self, norms: Sequence[Any]) -> Iterator[None]:
        """Synchronize `norms` within the block. Every rank must run them equally often."""
        self._group.reducers = {norm: self._reduce_statistics for norm in norms if norm.training}
        try:
            yield
        finally:
            self._group.reducers = {}

    def _reduce_statistics(self, row_count: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = mean.double()  # the variance is computed as a difference of squares, which needs float64
        sums = row_count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        sums, self.dependency_token = _AllReduceSum.apply(sums, self.dependency_token, self._dist_context)
        row_count = sums[0].detach().clamp(min=1)
        mean = sums[1] / row_count
        return row_count.float(), mean.float(), (sums[2] / row_count - mean.square()).clamp(min=0).float()
