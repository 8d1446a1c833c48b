"""Fine-tuning: reuse of a trained model's architecture and compatible weights, and freezing of parts."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lidarpan.config.loading import merge_configs
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.recipes import apply_recipe
from lidarpan.datasets.splits import format_names
from lidarpan.errors import InputError
from lidarpan.inference.predictor import resolve_model_path
from lidarpan.models.network import Network
from lidarpan.models.parts import AxisLabels, Part
from lidarpan.models.serialization import load_model
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Sensor
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan.training.run_directory import RunDirectory
from lidarpan.training.settings import RunSettings, TrainSettings
from lidarpan.training.synced_norm import find_batch_norms

logger = logging.getLogger(__name__)


def _transform_grid_to_sensor(sensor: Sensor, spec: ModelSpec) -> dict[str, list[float]]:
    """Return the grid of `spec` in the frame of `sensor`, with the same forward range and ground voxel layer."""
    grid = spec.grid
    data_from_model = sensor.compute_transform_from(spec.sensor)
    corners = [grid.low, grid.high] @ data_from_model[:3, :3].T + data_from_model[:3, 3]
    voxel = abs(data_from_model[:3, :3]) @ grid.voxel
    return {"low": corners.min(0).round(9).tolist(), "high": corners.max(0).round(9).tolist(), "voxel": voxel.tolist()}


def _has_architecture(model: Any) -> bool:
    if not isinstance(model, dict):
        return model is not None
    if "encoder" in model and model["encoder"] is None:  # a camera-only model
        return True
    return all(isinstance(model.get(part), dict) and "type" in model[part] for part in ("encoder", "backbone"))


def parse_run_settings(values: dict[str, Any], source: object, resume_directory: Path | None = None) -> RunSettings:
    """Parse the config `values`, naming `source` in errors.

    A config without an architecture takes that of `train.init`, with its grid and sweeps. If `resume_directory` has
    resume state, they come from the run's stored config, so the `train.init` file is no longer required.
    """
    values = apply_recipe(values, resume_directory and RunDirectory(resume_directory).config_path)
    if _has_architecture(values.get("model")):
        return RunSettings.parse(values, source)
    train = TrainSettings.parse(values.get("train", {}), f"{source}: train")
    if train.init is None:
        raise InputError(
            f"{source} names no model.encoder and model.backbone. Add them, or take them from `init=MODEL`."
        )
    if resume_directory is not None and (run_directory := RunDirectory(resume_directory)).state_path.exists():
        base_values = run_directory.read_settings().model_dump(
            mode="json", include={"model": True, "data": {"grid", "sweeps", "point_features", "cameras"}}
        )
    else:
        spec = load_model(resolve_model_path(train.init), train.allow_import).spec
        # Inference preprocessing and score calibration must match the new training, so they are not inherited.
        excluded_keys: Any = dict.fromkeys(("finds_ground", "quarter_turns", "masks_points"), True)
        excluded_keys |= {"heads": {"__all__": {"score_powers"}}, "fusion": {"min_score"}}
        if "camera_regions" in spec.labels:  # pre-training kept the branches separate, for fine-tuning to fuse them
            excluded_keys["camera"] = {"feeds_neck"}
        model = spec.model.model_dump(mode="json", exclude=excluded_keys)
        base_values = {
            "model": model,
            "data": {"sweeps": spec.sensor.sweeps, "point_features": spec.sensor.point_features or None},
        }
        if spec.cameras is not None:
            base_values["data"]["cameras"] = spec.cameras.model_dump(mode="json")
        data = DataSettings.parse(merge_configs(base_values["data"], values.get("data", {})), f"{source}: data")
        base_values["data"]["grid"] = _transform_grid_to_sensor(open_dataset(data, "train").info.sensor, spec)
    return RunSettings.parse(
        merge_configs(base_values, {key: value for key, value in values.items() if value is not None}), source
    )


def _get_named_parts(network: Network) -> dict[str, Part]:
    return {name: module for name, module in network.named_modules() if isinstance(module, Part)}


def _filter_by_part(names: Iterable[str], part: str) -> list[str]:
    return [name for name in names if name.startswith(f"{part}.")]


def _collect_class_rows(network: Network) -> dict[str, AxisLabels]:
    parts = _get_named_parts(network).items()
    return {
        f"{name}.{tensor_name}": rows
        for name, part in parts
        for tensor_name, rows in part.get_class_axis_labels().items()
    }


def _copy_class_rows(
    target: Tensor, target_rows: AxisLabels, source: Tensor, source_rows: AxisLabels, renames: Mapping[str, str]
) -> list[str] | None:
    """Copy class rows by name. Return the names that `source` lacks, or None if the other dimensions differ."""
    target = target.movedim(target_rows.axis, 0)
    source = source.movedim(source_rows.axis, 0)
    if target.shape[1:] != source.shape[1:]:
        return None
    source_index_by_name = {normalize_class_name(name): index for index, name in enumerate(source_rows.names)}
    unmatched_names = []
    for index, name in enumerate(target_rows.names):
        renamed = "/".join(renames.get(component, component) for component in normalize_class_name(name).split("/"))
        if (
            source_index := source_index_by_name.get(normalize_class_name(name), source_index_by_name.get(renamed))
        ) is not None:
            target[index] = source[source_index]
        elif not name.startswith("(unused)"):
            unmatched_names.append(name)
    return unmatched_names


def _collect_class_renames(spec: ModelSpec, pretrained_spec: ModelSpec) -> dict[str, str]:
    """Map dataset class names to the names that `pretrained_spec` gave them when it trained on the same layouts."""
    tables = [pretrained_spec.renames.get(layout, {}) for layout in spec.renames]
    return {
        normalize_class_name(name): normalize_class_name(label)
        for table in tables
        for name, label in table.items()
        if label
    }


def _is_widened_kernel(source: Tensor, target: Tensor) -> bool:
    """Return whether a stride-2 kernel grew from 2 to 3, as on an odd axis. With a first tap of 0 it is equivalent."""
    kernel_sizes = zip(source.shape[:3], target.shape[:3], strict=False)
    return (
        target.ndim == 5
        and source.shape[3:] == target.shape[3:]
        and all(
            source_size == target_size or (source_size, target_size) == (2, 3)
            for source_size, target_size in kernel_sizes
        )
    )


def load_pretrained_weights(network: Network, pretrained: Network, settings: TrainSettings) -> None:
    """Copy every compatible tensor of `pretrained` into `network`, matching class rows by name, and log the rest.

    Raises `InputError` if under half of the backbone is loaded, or a part in `settings.freeze` is not fully loaded.
    """
    target_state = network.state_dict()
    source_state = pretrained.state_dict()
    pretrained_parts = _get_named_parts(pretrained)
    for part_name, module in _get_named_parts(network).items():
        if part_name in pretrained_parts:
            adapted_state = module.adapt_pretrained_state(pretrained_parts[part_name])
            source_state |= {f"{part_name}.{name}": tensor for name, tensor in adapted_state.items()}
    target_rows = _collect_class_rows(network)
    source_rows = _collect_class_rows(pretrained)
    renames = _collect_class_renames(network.spec, pretrained.spec)
    reset_names = []
    unmatched_rows = dict[str, list[str]]()
    for name, tensor in target_state.items():
        if name in target_rows and name in source_rows:
            if (
                unmatched_names := _copy_class_rows(
                    tensor, target_rows[name], source_state[name], source_rows[name], renames
                )
            ) is None:
                reset_names.append(name)
            elif unmatched_names:
                unmatched_rows[name] = unmatched_names
        elif name in source_state and name not in target_rows and source_state[name].shape == tensor.shape:
            tensor.copy_(source_state[name])
        elif name in source_state and name.startswith("backbone.") and _is_widened_kernel(source_state[name], tensor):
            x, y, z = (
                target_size - source_size
                for target_size, source_size in zip(tensor.shape[:3], source_state[name].shape, strict=False)
            )
            tensor.zero_()[x:, y:, z:] = source_state[name]
        else:
            reset_names.append(name)

    def compute_loaded_fraction(names: Sequence[str]) -> float:
        reset_count = sum(target_state[name].numel() for name in names if name in reset_names)
        return 1 - reset_count / max(sum(target_state[name].numel() for name in names), 1)

    if (
        loaded_fraction := compute_loaded_fraction(
            _filter_by_part(target_state, "backbone") or _filter_by_part(target_state, "neck")
        )
    ) < 0.5:
        raise InputError(
            f"only {loaded_fraction:.0%} of the config's backbone matches {settings.init}. "
            "Use that model's own config, or 'finetune', which takes the architecture from it."
        )
    for part in settings.freeze:
        if unloaded_names := _filter_by_part([*reset_names, *unmatched_rows], part):
            raise InputError(
                f"train.freeze: {unloaded_names[0]} is not fully in {settings.init}, so it must be trained. "
                "Unfreeze it."
            )
    logger.info(
        "Starting from %s, which gives %.1f%% of the weights.",
        settings.init,
        100 * compute_loaded_fraction(list(target_state)),
    )
    outputs = (
        [component for component in row_name.split("/") if not component.isdecimal()]
        for row_names in unmatched_rows.values()
        for row_name in row_names
    )
    if new_outputs := dict.fromkeys(components[-1] for components in outputs if components):
        logger.info("New outputs: %s.", ", ".join(new_outputs))
    for part in _get_named_parts(network):
        if part_reset_names := _filter_by_part(reset_names, part):
            logger.info(
                "Reset: %s.",
                f"all of {part}"
                if part_reset_names == _filter_by_part(target_state, part)
                else format_names(part_reset_names),
            )
    if dropped_parts := [part for part in _get_named_parts(pretrained) if part not in _get_named_parts(network)]:
        logger.info("Omitted: %s.", ", ".join(dropped_parts))
    if sorted(voxel := network.spec.grid.voxel) != sorted(pretrained_voxel := pretrained.spec.grid.voxel):
        logger.warning(
            "%s was trained on voxels of %s m, not %s, and will need more steps.",
            settings.init,
            pretrained_voxel,
            voxel,
        )


def load_image_backbone_weights(network: Network, pretrained: Network | None) -> None:
    """Download and load the weights that the image backbone of `network` names, unless `pretrained` has all of its."""
    if network.camera is None:
        return
    source_state = pretrained.camera.backbone.state_dict() if pretrained and pretrained.camera else {}
    target_state = network.camera.backbone.state_dict()
    if any(name not in source_state or source_state[name].shape != target_state[name].shape for name in target_state):
        network.camera.backbone.load_pretrained_weights()


def freeze_parts(network: Network, parts: Sequence[str]) -> None:
    """Freeze the weights and BatchNorm statistics of the modules of `network` that `parts` names."""
    modules = dict(network.named_modules())
    for part in parts:
        if not part or part not in modules:
            raise InputError(
                f"train.freeze: the model has no '{part}'. Its parts are: {', '.join(_get_named_parts(network))}."
            )
        modules[part].requires_grad_(False)
        for norm in find_batch_norms(modules[part]):
            norm.eval()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("train.freeze leaves no trainable parameter. Remove a part from the list.")
