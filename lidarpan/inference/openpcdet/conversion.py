"""Converts an OpenPCDet checkpoint and its config to a `Network`."""

import math
from pathlib import Path
from typing import Any

from lidarpan.errors import InputError
from lidarpan.inference.openpcdet.checkpoint import Checkpoint
from lidarpan.inference.openpcdet.config import parse_config, read_config
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.inference.openpcdet.spec import build_model_spec, get_dataset_defaults
from lidarpan.inference.openpcdet.weights import WeightLoader
from lidarpan.models.network import Network


def convert(
    checkpoint: Path, config: Path | str, *, intensity_max: float | None = None, **sensor_overrides: Any
) -> Network:
    """Return a `Network` in eval mode with the weights of the OpenPCDet file `checkpoint`.

    `config` is the `Path` of OpenPCDet's YAML file, or a preset's name as a string. `intensity_max` is the maximum
    intensity in the training data, and `sensor_overrides` are fields of its `Sensor`. Both have defaults for KITTI,
    nuScenes and Waymo.
    """
    if isinstance(config, str) and config not in PRESETS:
        raise InputError(f"'{config}' is no preset. Give `openpcdet_config`, or one of: {', '.join(PRESETS)}.")
    openpcdet_config = parse_config(PRESETS[config], config) if isinstance(config, str) else read_config(config)
    spec = build_model_spec(openpcdet_config, config, sensor_overrides)
    data_config = openpcdet_config.data_config
    if intensity_max is None:
        intensity_max = get_dataset_defaults(openpcdet_config).intensity_max
    if intensity_max is None and "intensity" in data_config.point_feature_encoding.used_feature_list:
        raise InputError(
            f"does not say how far intensity goes in {data_config.dataset}. "
            "Pass the value that was full intensity in training, such as `intensity_max=1` or `intensity_max=255`.",
            source=config,
        )
    if intensity_max is not None and not 0 < intensity_max < math.inf:
        raise InputError(f"`intensity_max` must be a positive number, such as 255, not {intensity_max}.")
    loader = WeightLoader(Checkpoint(checkpoint), openpcdet_config, intensity_max or 1)
    network = Network(spec)
    loader.load_network(network)
    return network.eval()
