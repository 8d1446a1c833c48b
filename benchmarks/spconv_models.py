"""Untimed comparisons of other projects' unedited models on spconv's CPU build and on `lidarpan_ops.spconv`.

`python -m benchmarks.spconv_backbones --extra-models` runs them. Each builder imports from a project's `checkout`, and
returns its models by name, with their inputs made of (N, 4) `features` and (N, 4) `indices` (batch index, z, y, x).
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.checkouts import enable_spconv_cpu_backward, import_from_checkout, load_on_both_libraries
from benchmarks.inputs import transform_scan
from benchmarks.spconv_adapter import compute_voxel_means

GRID = (0.05, 0.05, 0.1), (12.8, -12.8, -3, 38.4, 12.8, 1)
GRID_SIZE = np.array([512, 512, 40])
"""Cell counts of `GRID` along x, y and z."""
SPARSE_SHAPE = [41, 512, 512]
BATCH_SIZE = 2
RELOADED_PACKAGES = "pcdet", "pointcept", "det3d", "model", "mmdet3d", "mmdet", "mmcv", "mmengine"
"""They import spconv, or have registries that reject a second class of one name."""


class Model(NamedTuple):
    network: nn.Module
    build_arguments: Callable[[], tuple[Any, ...]]
    """Returns new arguments for each pass, as some networks modify them."""


class Comparison(NamedTuple):
    output_difference: float
    """The largest absolute difference."""
    max_output: float
    """The largest absolute value of spconv's floating-point outputs."""
    gradient_difference: float
    """The result of `compute_gradient_difference`."""


type ModelBuilder = Callable[[Path, Tensor, Tensor], dict[str, Model]]


def _scatter_rows(values: Tensor, index: Tensor, dim: int = 0, reduce: str = "mean") -> Tensor:
    output = values.new_zeros(int(index.max()) + 1, *values.shape[1:])
    index = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return output.scatter_reduce(dim, index, values, {"max": "amax"}.get(reduce, reduce), include_self=False)


def _reduce_segments(values: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    return _scatter_rows(values, torch.repeat_interleave(offsets.diff()), reduce=reduce)


class _PositionEncoding(nn.Linear):
    """Replaces SphereFormer's CUDA attention. It uses `xyz`, which the U-Net downsamples with `indice_pairs`."""

    def __init__(self, channels: int, *arguments: Any, **options: Any) -> None:
        super().__init__(3, channels)

    def forward(self, features: Tensor, xyz: Tensor, batch: Tensor) -> Tensor:  # type: ignore[override]
        return features + super().forward(xyz)


SUBSTITUTES: dict[str, Any] = {
    "SharedArray": SimpleNamespace(),
    "timm.layers": SimpleNamespace(trunc_normal_=nn.init.trunc_normal_, DropPath=nn.Identity),
    "torch_geometric.utils": SimpleNamespace(scatter=None),
    "torch_scatter": SimpleNamespace(scatter_mean=_scatter_rows, segment_csr=_reduce_segments),
    "mmcv._ext": MagicMock(__spec__=MagicMock()),
    "model.spherical_transformer": SimpleNamespace(SphereFormer=_PositionEncoding),
    "pointcept.engines.hooks": SimpleNamespace(HookBase=object),
    "pointcept.models.point_prompt_training": SimpleNamespace(PDNorm=None),
}
"""For modules that need compiled extensions, or that are imported and not used in inference."""


def build_openpcdet_models(checkout: Path, features: Tensor, indices: Tensor) -> dict[str, Model]:
    pillar_indices, inverse_indices = indices[:, [0, 2, 3]].unique(dim=0, return_inverse=True)
    pillar_features = (_scatter_rows(features, inverse_indices)[:, :, None] * torch.arange(1, 9)).flatten(1).sin()
    inputs = {"pillar_features": pillar_features, "pillar_coords": pillar_indices, "batch_size": BATCH_SIZE}
    models = {}
    for module_name, class_name in (
        ("spconv_backbone_2d", "PillarBackBone8x"),
        ("spconv_backbone_2d", "PillarRes18BackBone8x"),
        ("spconv_backbone_voxelnext2d", "VoxelResBackBone8xVoxelNeXt2D"),
    ):
        module = import_from_checkout(f"pcdet.models.backbones_3d.{module_name}", checkout)
        models[class_name] = Model(getattr(module, class_name)({}, 32, GRID_SIZE), lambda: (dict(inputs),))
    return models


def build_pointcept_models(checkout: Path, features: Tensor, indices: Tensor) -> dict[str, Model]:
    module = import_from_checkout("pointcept.models.point_transformer_v3.point_transformer_v3m1_base", checkout)
    network = module.PointTransformerV3(4, enable_flash=False, enc_patch_size=[64] * 5, dec_patch_size=[64] * 4)
    network.register_forward_hook(lambda _network, _arguments, point: point.feat)
    inputs = {"feat": features, "coord": features[:, :3], "grid_coord": indices[:, 1:], "batch": indices[:, 0].long()}
    return {"PointTransformerV3": Model(network, lambda: (dict(inputs),))}


def build_mmdetection3d_models(checkout: Path, features: Tensor, indices: Tensor) -> dict[str, Model]:
    with patch.object(sys, "path", [str(checkout), *sys.path]):
        import_module("mmdet3d.models")
    import_module("mmengine").init_default_scope("mmdet3d")
    build_network = import_module("mmdet3d.registry").MODELS.build
    encoder = {"type": "SparseEncoder", "in_channels": 4, "sparse_shape": SPARSE_SHAPE}
    residual_options = {
        "block_type": "basicblock",
        "encoder_channels": [[width, width, 2 * width] for width in (16, 32, 64)] + [[128, 128]],
        "encoder_paddings": [[1, 1, 1], [1, 1, 1], [1, 1, [0, 1, 1]], [1, 1]],
    }
    configs = {
        "SparseEncoder, conv_module": encoder,
        "SparseEncoder, basicblock": encoder | residual_options,
        "SparseUNet": encoder | {"type": "SparseUNet"},
    }
    models = {
        name: Model(build_network(config), lambda: (features, indices, BATCH_SIZE)) for name, config in configs.items()
    }
    minkunet = build_network({"type": "MinkUNetBackbone", "sparseconv_backend": "spconv"})
    return models | {"MinkUNetBackbone": Model(minkunet, lambda: (features, indices))}


def build_centerpoint_models(checkout: Path, features: Tensor, indices: Tensor) -> dict[str, Model]:
    network = import_from_checkout("det3d.models.backbones", checkout).SpMiddleResNetFHD(4)
    return {"SpMiddleResNetFHD": Model(network, lambda: (features, indices, BATCH_SIZE, GRID_SIZE))}


def build_sphereformer_models(checkout: Path, features: Tensor, indices: Tensor) -> dict[str, Model]:
    module = import_from_checkout("model.unet_spherical_transformer", checkout)
    window_sizes = np.ones((4, 3))  # only the attention uses them
    network = module.Semantic(4, 32, 19, 2, True, [32, 64, 128, 256, 256], *window_sizes, window_size_scale=[2, 2])
    make_tensor = partial(module.spconv.SparseConvTensor, features, indices, SPARSE_SHAPE, BATCH_SIZE)
    return {"Semantic": Model(network, lambda: (make_tensor(), features[:, :3], indices[:, 0].long()))}


MODEL_BUILDERS: dict[str, ModelBuilder] = {
    "OpenPCDet": build_openpcdet_models,
    "Pointcept": build_pointcept_models,
    "mmdetection3d": build_mmdetection3d_models,
    "CenterPoint": build_centerpoint_models,
    "SphereFormer": build_sphereformer_models,
}


def list_outputs(result: Any) -> list[Tensor]:
    """Return the tensors in the nested dicts and sequences of `result`, with sparse rows sorted by index."""
    if isinstance(result, dict | list | tuple):
        values = result.values() if isinstance(result, dict) else result
        return [output for value in values for output in list_outputs(value)]
    if hasattr(result, "replace_feature"):
        order = torch.from_numpy(np.lexsort(result.indices.cpu().numpy().T))
        return [result.features[order], result.indices[order]]
    return [result] if isinstance(result, Tensor) else []


def compute_max_difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest absolute difference between the tensors `actual` and `expected`; NaN if either has one."""
    return float(np.max([(left - right).abs().max().item() for left, right in zip(actual, expected, strict=True)]))


def compute_gradient_difference(actual_network: nn.Module, expected_network: nn.Module) -> float:
    """Return the norm of the difference of all parameter gradients, relative to that of `expected_network`'s."""
    actual, expected = (
        torch.cat([parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None])
        for network in (actual_network, expected_network)
    )
    return float((actual - expected).norm() / expected.norm())


def _run_model(model: Model, updates_statistics: bool) -> list[Tensor]:
    """Return the outputs of `model`. It sets the BatchNorm statistics if `updates_statistics`, or else gradients."""
    for module in model.network.modules():
        module.training = hasattr(module, "indice_key")  # spconv's CPU build adds a bias only in training mode
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.training = updates_statistics
            module.momentum = 1.0
    torch.manual_seed(0)
    with torch.set_grad_enabled(not updates_statistics):
        outputs = list_outputs(model.network(*model.build_arguments()))
    differentiable_outputs = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(differentiable_outputs, [output.detach().cos() for output in differentiable_outputs])
    return [output.detach() for output in outputs]


def compare_models(actual: Model, expected: Model) -> Comparison:
    """Compare the outputs and parameter gradients of the adapter's model `actual` and spconv's model `expected`.

    Each loads the other's state dict. BatchNorm uses running statistics that give its outputs a unit scale.
    """
    actual.network.load_state_dict(expected.network.state_dict())
    _run_model(actual, updates_statistics=True)
    for parameter in expected.network.parameters():
        nn.init.zeros_(parameter)
    expected.network.load_state_dict(actual.network.state_dict())
    with enable_spconv_cpu_backward():
        actual_outputs, expected_outputs = (_run_model(model, updates_statistics=False) for model in (actual, expected))
    return Comparison(
        compute_max_difference(actual_outputs, expected_outputs),
        max(float(output.abs().max()) for output in expected_outputs if output.is_floating_point()),
        compute_gradient_difference(actual.network, expected.network),
    )


def compare_project(build_models: ModelBuilder, checkout: Path, scan: np.ndarray) -> Iterator[tuple[str, Comparison]]:
    """Yield the name and `compare_models` of each model that `build_models` builds from `checkout`.

    The input is a batch of rotated copies of (N, 4 or more) `scan`, cropped to `GRID`.
    """
    voxels = [compute_voxel_means(transform_scan(scan[:, :4], 0.7 * index), *GRID) for index in range(BATCH_SIZE)]
    features, indices = (torch.cat(tensors) for tensors in zip(*voxels, strict=True))
    indices[:, 0] = torch.repeat_interleave(torch.tensor([len(means) for means, _ in voxels]))

    def load_models() -> dict[str, Model]:
        sys.modules.update(SUBSTITUTES)
        torch.manual_seed(0)
        return build_models(checkout, features, indices)

    actual_models, expected_models = load_on_both_libraries(load_models, RELOADED_PACKAGES)
    for name, actual in actual_models.items():
        yield name, compare_models(actual, expected_models[name])
