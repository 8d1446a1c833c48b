"""Containers, and modules that act on the features of a `SparseConvTensor`."""

from typing import Any

from torch import Tensor, nn

from lidarpan_ops.spconv.pytorch.core import SparseConvTensor


class SparseModule(nn.Module):
    """A module, with an optional `name`, that receives the whole `SparseConvTensor` inside a `SparseSequential`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def _apply_to_features(function: Any, value: Any) -> Any:
    return value.replace_feature(function(value.features)) if isinstance(value, SparseConvTensor) else function(value)


class SparseBatchNorm(nn.BatchNorm1d):
    """`BatchNorm1d` of a dense tensor or of the features of a sparse one."""

    def forward(self, input: Any) -> Any:
        return _apply_to_features(super().forward, input)


class SparseReLU(nn.ReLU):
    """`ReLU` of a dense tensor or of the features of a sparse one."""

    def forward(self, input: Any) -> Any:
        return _apply_to_features(super().forward, input)


_SPARSE_MODULE_TYPES = SparseModule, SparseBatchNorm, SparseReLU


def is_spconv_module(module: nn.Module) -> bool:
    """Return whether `module` takes a `SparseConvTensor`."""
    return isinstance(module, _SPARSE_MODULE_TYPES)


class SparseSequential(SparseModule, nn.Sequential):
    """Runs `modules` (or one OrderedDict of them), then `named_modules`.

    An ordinary module receives the features of a sparse tensor, and is skipped if there are no rows.
    """

    def __init__(self, *modules: Any, **named_modules: nn.Module) -> None:
        nn.Sequential.__init__(self, *modules)
        self.name = None
        for name, module in named_modules.items():
            self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append `module` under `name`, which defaults to its index."""
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"SparseSequential already has a module named {name!r}")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module):
                input = module(input)
            elif not isinstance(input, SparseConvTensor) or input.features.shape[0]:
                input = _apply_to_features(module, input)
        return input


class ToDense(SparseModule):
    """Converts a sparse tensor to a (batch, C, *spatial_shape) tensor."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return input.dense()
