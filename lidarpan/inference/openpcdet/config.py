"""Parses OpenPCDet's YAML configs and reports unsupported options."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lidarpan.config import read_yaml
from lidarpan.errors import FileError, InputError
from lidarpan.inference.openpcdet.schema import Config

logger = logging.getLogger(__name__)

BASE_CONFIG_KEY = "_BASE_CONFIG_"
SUPPORTED_DETECTORS = ("PointPillar", "SECONDNet", "CenterPoint", "TransFusion", "BevFusion")
SUPPORTED_MODULES = {
    "VFE": ("MeanVFE", "DynMeanVFE", "PillarVFE", "DynPillarVFE"),
    "BACKBONE_3D": ("VoxelBackBone8x", "VoxelResBackBone8x"),
    "MAP_TO_BEV": ("HeightCompression", "PointPillarScatter"),
    "IMAGE_BACKBONE": ("SwinTransformer",),
    "NECK": ("GeneralizedLSSFPN",),
    "VTRANSFORM": ("DepthLSSTransform",),
    "FUSER": ("ConvFuser",),
    "BACKBONE_2D": ("BaseBEVBackbone",),
    "DENSE_HEAD": ("AnchorHeadSingle", "CenterHead", "TransFusionHead"),
}


def reject_unsupported(source: object, unsupported: Sequence[str]) -> None:
    """Raise InputError that names the config `source` and each option in `unsupported`, unless that is empty."""
    if unsupported:
        raise InputError(
            f"cannot be converted, as lidarpan lacks {'; '.join(dict.fromkeys(unsupported))}. "
            "Convert a model without these; docs/openpcdet.md lists what it has.",
            source=source,
        )


def _find_base_config(name: str, path: Path) -> Path:
    """Resolve `name`, which is relative to OpenPCDet's tools/: an ancestor of `path`, or the working directory."""
    candidates = [
        *(directory / name for directory in (*path.absolute().parents, Path())),
        path.with_name(Path(name).name or "_"),
    ]
    for candidate in candidates:
        if candidate.is_file() and candidate.resolve() != path.resolve():
            return candidate
    raise FileError(
        f"its {BASE_CONFIG_KEY}, {name}, was not found. Leave the config inside OpenPCDet's tools/ directory, "
        f"or copy {Path(name).name} beside it.",
        path=path,
    )


def _merge_base_configs(
    inherited: dict[str, Any], values: dict[str, Any], path: Path, depth: int = 0
) -> dict[str, Any]:
    """Merge as OpenPCDet does: a base config replaces whole keys, then mappings merge recursively.

    A base's base is not read.
    """
    if depth > 20:
        raise FileError("nested too deeply to be an OpenPCDet config. Give the one used in training.", path=path)
    merged = inherited | (
        read_yaml(_find_base_config(str(values[BASE_CONFIG_KEY]), path)) if BASE_CONFIG_KEY in values else {}
    )
    for key, value in values.items():
        if isinstance(value, dict):
            value = _merge_base_configs(
                merged[key] if isinstance(merged.get(key), dict) else {}, value, path, depth + 1
            )
        merged[key] = value
    merged.pop(BASE_CONFIG_KEY, None)
    return merged


def _find_unsupported_modules(model: dict[str, Any]) -> list[str]:
    module_names = {key: part["NAME"] for key, part in model.items() if isinstance(part, dict) and "NAME" in part}
    unsupported_detector = [] if model.get("NAME") in SUPPORTED_DETECTORS else [f"MODEL.NAME: {model.get('NAME')}"]
    return unsupported_detector + [
        f"MODEL.{key}: {name}" for key, name in module_names.items() if name not in SUPPORTED_MODULES.get(key, ())
    ]


def parse_config(values: dict[str, Any], source: object) -> Config:
    """Validate `values`, the contents of an OpenPCDet config, and return them parsed. `source` names it in errors."""
    if not isinstance(model := values.get("MODEL"), dict):
        raise InputError("has no MODEL section. Give the model's config, from OpenPCDet's tools/cfgs.", source=source)
    reject_unsupported(source, _find_unsupported_modules(model))
    head = model.get("DENSE_HEAD")
    if isinstance(head, dict) and head.get("NAME") != "AnchorHeadSingle":
        values = values | {"MODEL": model | {"POST_PROCESSING": None}}
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(
            str(component) for component in first_error["loc"] if component not in SUPPORTED_MODULES["DENSE_HEAD"]
        )
        if first_error["type"] == "missing":
            raise InputError(f"{key} is missing. Give the config used in training.", source=source) from error
        raise InputError(
            f"{key}: {first_error['msg']}, not {first_error['input']!r}. Correct it, or convert another model.",
            source=source,
        ) from error
    differences = list(config.find_differences())
    reject_unsupported(source, [description for severity, description in differences if severity == "unsupported"])
    if training_differences := [description for severity, description in differences if severity == "training"]:
        logger.info("Inference is not affected, but fine-tuning will not follow %s.", "; ".join(training_differences))
    return config


def read_config(path: Path) -> Config:
    """Read and validate the OpenPCDet YAML file at `path`, merged with its base configs."""
    if not path.is_file():
        raise FileError("no such file. Give the YAML file that the model was trained with.", path=path)
    return parse_config(_merge_base_configs({}, read_yaml(path), path), path)
