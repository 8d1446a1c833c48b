"""The width settings that can shrink, and their allocation under a FLOP budget."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lidarpan.deploy.compression.layers import SPARSE_LAYERS, find_layers, get_kernel
from lidarpan.errors import InputError
from lidarpan.models.network import Network
from lidarpan.models.parts import Head, Part
from lidarpan.models.spec import ModelSettings

WIDTH_KEYS: dict[str, tuple[str, ...]] = {
    "point_mlp": ("width",),
    "sparse_unet": ("widths", "decoder_widths"),
    "sparse_encoder": ("widths", "out_width"),
    "residual_unet": ("widths", "decoder_widths"),
    "pillar_pooling": ("width", "decoder_widths"),
    "global_context": ("widths", "up_width"),
    "bev_pyramid": ("widths", "up_widths"),
    "pillar_context": ("widths", "up_widths"),
    "center": ("width",),
    "center_offset": ("width",),
    "bev_map": ("width",),
    **dict.fromkeys(("anchor", "point_semantic", "bev_semantic"), ()),
    **dict.fromkeys(("foreground", "part_location", "drivable", "ground", "ground_height"), ()),
}
"""The part types that can be pruned, with their width settings. They mix channels only in their layers."""
MIN_WIDTH = 16
SPARSE_WIDTH_STEP = 16
"""The AVX-512 and GPU kernels of a sparse convolution pad outputs to a multiple of this, so 24 take as long as 32."""
DENSE_WIDTH_STEP = 8
SPARSE_FLOP_LATENCY = 2.5
"""The time of a FLOP in a sparse convolution relative to one in a dense layer, as measured on a CPU."""


class WidthKey(NamedTuple):
    """One number in a model's config."""

    part: str
    """The module name of the part, such as "heads.detection"."""
    key: str
    position: int | None
    """The index in the setting, if that is a list."""

    def __str__(self) -> str:
        return f"{self.part}.{self.key}" + ("" if self.position is None else f"[{self.position}]")


type Widths = dict[WidthKey, int]


@dataclass(frozen=True)
class WidthSetting:
    width: int
    slopes: dict[str, np.ndarray]
    """The change in a layer's (inputs per group, outputs) per unit of this width, for each layer that it affects."""
    candidates: list[int]
    """The values that it may take, in descending order from `width`."""


def _get_part_config(config: dict[str, Any], part: str) -> dict[str, Any]:
    return config["heads"][part.removeprefix("heads.")] if part.startswith("heads.") else config[part]


def find_prunable_parts(network: Network) -> dict[str, tuple[str, ...]]:
    """Return the width settings of each part of `network` whose type is in `WIDTH_KEYS`, by module name."""
    config = network.spec.model.model_dump(mode="json")
    names = ["encoder", "backbone", "neck", *(f"heads.{task}" for task in network.heads)]
    types = {name: part["type"] for name in names if (part := _get_part_config(config, name))}
    return {name: WIDTH_KEYS[part_type] for name, part_type in types.items() if part_type in WIDTH_KEYS}


def find_prunable_layers(network: Network) -> dict[str, Any]:
    """Return the layers of the prunable parts of `network`, by module name."""
    prefixes = tuple(f"{part}." for part in find_prunable_parts(network))
    return {name: layer for name, layer in find_layers(network).items() if name.startswith(prefixes)}


def build_narrow_network(network: Network, widths: Widths) -> Network:
    """Return a randomly initialized network with the config of `network`, except for `widths`."""
    config = network.spec.model.model_dump(mode="json")
    for (part, key, position), width in widths.items():
        if position is None:
            _get_part_config(config, part)[key] = width
        else:
            _get_part_config(config, part)[key][position] = width
    return Network(network.spec.model_copy(update={"model": ModelSettings.parse(config, "the pruned model")}))


def _has_same_structure(network: Network, narrow: Network) -> bool:
    """Return whether `narrow` has the tensors of `network`, and differs from it only inside prunable parts."""
    if network.state_dict().keys() != narrow.state_dict().keys():
        return False
    prunable_parts = find_prunable_parts(network)
    for name, part in network.named_modules():
        if isinstance(part, Part) and name not in prunable_parts:
            narrow_part = narrow.get_submodule(name)
            narrow_state = narrow_part.state_dict()
            if any(tensor.shape != narrow_state[key].shape for key, tensor in part.state_dict().items()):
                return False
            if isinstance(part, Head) and part.input_specs != narrow_part.input_specs:
                return False
    return True


def _probe_width(network: Network, key: WidthKey, width: int) -> WidthSetting | None:
    """Return the effect of the setting `key`, whose value is `width`, or None if it cannot shrink."""
    narrow = build_narrow_network(network, {key: width - 1})
    if not _has_same_structure(network, narrow):
        return None
    layers = find_layers(network)
    slopes = {
        name: slope
        for name, layer in find_layers(narrow).items()
        if (slope := np.subtract(get_kernel(layers[name]).shape[-2:], get_kernel(layer).shape[-2:])).any()
    }
    is_sparse = any(slope[1] and isinstance(layers[name], SPARSE_LAYERS) for name, slope in slopes.items())
    step = SPARSE_WIDTH_STEP if is_sparse else DENSE_WIDTH_STEP
    step = max(step, 1 << max(width.bit_length() - 4, 0))  # fewer than 16 candidates
    return WidthSetting(width, slopes, [width, *range((width - 1) // step * step, MIN_WIDTH - 1, -step)])


def find_width_settings(network: Network) -> dict[WidthKey, WidthSetting]:
    """Return the widths in the config of `network` that can shrink.

    A width is fixed if a part that cannot be pruned, such as a transformer or the second stage, reads its channels.
    """
    config = network.spec.model.model_dump(mode="json")
    widths: Widths = {}
    for part, keys in find_prunable_parts(network).items():
        for key in keys:
            value = _get_part_config(config, part)[key]
            entries = enumerate(value) if isinstance(value, list) else [(None, value or 0)]
            widths |= {WidthKey(part, key, position): width for position, width in entries if width > MIN_WIDTH}
    return {key: setting for key, width in widths.items() if (setting := _probe_width(network, key, width))}


class FlopModel:
    """Predicts the FLOPs and latency of `network` at other values of `settings`, from each frame's `pair_counts`."""

    def __init__(
        self, network: Network, settings: Mapping[WidthKey, WidthSetting], pair_counts: Sequence[Counter[str]]
    ) -> None:
        layers = find_layers(network)
        self.settings = settings
        self._pair_counts = np.array([[counts[name] for name in layers] for counts in pair_counts], float)
        is_sparse = [isinstance(layer, SPARSE_LAYERS) for layer in layers.values()]
        self._pair_latencies = self._pair_counts.sum(0) * np.where(is_sparse, SPARSE_FLOP_LATENCY, 1)
        self._shapes = np.array([get_kernel(layer).shape[-2:] for layer in layers.values()])
        self._slopes = {
            key: np.array([setting.slopes.get(name, (0, 0)) for name in layers]) for key, setting in settings.items()
        }

    def _compute_relative_cost(self, widths: Widths, layer_costs: np.ndarray) -> np.ndarray:
        shapes = self._shapes + sum(self._slopes[key] * (widths[key] - self.settings[key].width) for key in widths)
        return layer_costs @ shapes.prod(1) / (layer_costs @ self._shapes.prod(1)).clip(min=1)

    def compute_fraction(self, widths: Widths) -> float:
        """Return the FLOPs at `widths`, as a fraction of the network's, on the frame where that is largest."""
        return float(self._compute_relative_cost(widths, self._pair_counts).max())

    def estimate_latency(self, widths: Widths) -> float:
        """Return the time of the layers at `widths`, as a fraction of the network's."""
        return float(self._compute_relative_cost(widths, self._pair_latencies))

    def check_budget(self, flop_fraction: float) -> None:
        """Raise `InputError` if even the smallest widths exceed `flop_fraction`."""
        min_fraction = self.compute_fraction({key: setting.candidates[-1] for key, setting in self.settings.items()})
        if flop_fraction < min_fraction:
            raise InputError(
                f"the budget is {flop_fraction:.1%} of the FLOPs, but this model keeps {min_fraction:.1%} with every "
                "prunable width at its minimum. Raise the budget, or train a smaller config with `train.teacher`."
            )


def allocate_widths(
    network: Network, flop_model: FlopModel, errors: Mapping[WidthKey, np.ndarray], flop_fraction: float
) -> Widths:
    """Return widths for `network` that `flop_model` puts within `flop_fraction`, and whose summed `errors` are low.

    `errors[key][width]` is the expected loss at that width. Each step shrinks the setting that adds the least loss per
    unit of latency saved. What the last step leaves of the budget is then spent in the reverse way.
    """
    settings = flop_model.settings
    widths = {key: setting.width for key, setting in settings.items()}

    def find_best_step(is_shrinking: bool) -> Widths | None:
        latency = flop_model.estimate_latency(widths)
        steps = []
        for key, setting in settings.items():
            for width in setting.candidates:
                candidate = widths | {key: width}
                saving = latency - flop_model.estimate_latency(candidate)
                is_within_budget = flop_model.compute_fraction(candidate) <= flop_fraction
                if saving > 0 if is_shrinking else saving < 0 and is_within_budget:
                    steps.append(((errors[key][width] - errors[key][widths[key]]) / abs(saving), candidate))
        for _, candidate in sorted(steps, key=lambda step: step[0]):
            # A residual U-Net loses a projection when two of its widths become equal.
            if _has_same_structure(network, build_narrow_network(network, candidate)):
                return candidate
        return None

    while flop_model.compute_fraction(widths) > flop_fraction:
        if (step := find_best_step(is_shrinking=True)) is None:
            raise InputError(f"no widths reach {flop_fraction:.1%} of the FLOPs. Raise the budget.")
        widths = step
    while step := find_best_step(is_shrinking=False):
        widths = step
    return widths
