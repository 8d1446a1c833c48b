"""LiDAR multi-task perception: 3D boxes, panoptic point labels and a bird's-eye-view map from one network."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lidarpan.errors import InputError

if TYPE_CHECKING:
    from lidarpan.deploy.compression.api import compress_model
    from lidarpan.inference.predictor import Predictor
    from lidarpan.models.serialization import load_model, save_model
    from lidarpan.training.api import build_dataset, build_model, collate_samples, evaluate_model, load_settings

__all__ = [
    "InputError",
    "Predictor",
    "__version__",
    "build_dataset",
    "build_model",
    "collate_samples",
    "compress_model",
    "evaluate_model",
    "load",
    "load_model",
    "load_settings",
    "save_model",
]
__version__ = "0.2.0"
_LAZY_MODULES = {
    "Predictor": "inference.predictor",
    "compress_model": "deploy.compression.api",
    **dict.fromkeys(["load_model", "save_model"], "models.serialization"),
    **dict.fromkeys(
        ["build_dataset", "build_model", "collate_samples", "evaluate_model", "load_settings"], "training.api"
    ),
}


def __getattr__(name: str) -> Any:
    """Import the names that need torch at first use, so that `lidarpan --help` does not wait for it."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'lidarpan' has no attribute '{name}'")
    return getattr(import_module(f"lidarpan.{_LAZY_MODULES[name]}"), name)


def load(
    model: str | Path | None = None, *, device: str | None = None, tta: bool = False, allow_import: Sequence[str] = ()
) -> "Predictor":
    """Return a `Predictor` for the model file `model`, or for the starter model if it is None or "starter".

    `device` is "cpu", "cuda" or "cuda:N"; the default is the GPU if one is available. `tta` enables test-time
    augmentation, which averages over flips of each scan. `allow_import` lists the modules that the model file may
    import custom parts from.
    """
    from lidarpan.inference.predictor import Predictor, resolve_model_path
    from lidarpan.models.serialization import load_model

    return Predictor(load_model(resolve_model_path(model), allow_import), device, tta=tta)
