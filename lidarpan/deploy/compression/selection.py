"""Orders channels by the loss that their removal adds, given that the remaining channels predict them linearly."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lidarpan.deploy.compression.calibration import Calibration
from lidarpan.deploy.compression.widths import WidthKey, Widths, WidthSetting

RELATIVE_DAMPING = 1e-6


class ChannelRanking(NamedTuple):
    order: Tensor
    """(C,) channel indices, the last to be removed first."""
    errors: np.ndarray
    """(C + 1,) the expected loss when that many channels remain."""


def rank_channels(covariances: Tensor, curvatures: Tensor) -> ChannelRanking:
    """Rank the channels that T tensors share by greedy backward elimination, as Optimal Brain Surgeon does.

    `covariances` and `curvatures` are (T, C, C) float64: each tensor's second moment, and the loss's curvature in it.
    """
    channel_count = covariances.shape[1]
    damping = RELATIVE_DAMPING * covariances.diagonal(dim1=1, dim2=2).mean(1) + 1e-12
    precisions = torch.linalg.inv(covariances + damping[:, None, None] * torch.eye(channel_count))
    is_removed = torch.zeros(channel_count, dtype=torch.bool)
    order = []
    errors = [0.0]
    for _ in range(channel_count):
        costs = (curvatures.diagonal(dim1=1, dim2=2) / precisions.diagonal(dim1=1, dim2=2)).sum(0)
        channel = int(costs.masked_fill(is_removed, torch.inf).argmin())
        order.append(channel)
        errors.append(errors[-1] + float(costs[channel]))
        is_removed[channel] = True
        # The readers of the channel read its regression on the others instead, which moves its curvature to them.
        coefficients = precisions[:, :, channel, None] / precisions[:, channel, channel, None, None]
        precisions = precisions - coefficients * precisions[:, None, channel]
        curvatures = curvatures - coefficients * curvatures[:, None, channel]
        curvatures = curvatures - curvatures[:, :, channel, None] * coefficients.mT
    return ChannelRanking(torch.tensor(order[::-1]), np.array(errors[::-1]))


class ChannelSelector:
    """Ranks the output channels of each layer that one of `settings` sizes, with the moments of `calibration`.

    Layers that are joined by shortcuts share one ranking. Each branch of a grouped head has its own.
    """

    def __init__(self, settings: Mapping[WidthKey, WidthSetting], calibration: Calibration) -> None:
        self._rankings: dict[str, tuple[WidthKey, list[ChannelRanking]]] = {}
        self.errors = {key: np.zeros(setting.width + 1) for key, setting in settings.items()}
        """The expected loss at each value of each setting, summed over the calibration frames."""
        for key, setting in settings.items():
            groups = defaultdict[str, list[str]](list)
            for name, slope in setting.slopes.items():
                if slope[1]:
                    source_name = name
                    while source_name in calibration.shortcuts:
                        source_name = calibration.shortcuts[source_name]
                    groups[source_name].append(name)
            for source_name, names in groups.items():
                branch_count = setting.slopes[source_name][1]
                rankings = _rank_branches(calibration, names, branch_count, setting.width)
                self.errors[key] += sum(ranking.errors for ranking in rankings)
                self._rankings |= dict.fromkeys(names, (key, rankings))

    def select_channels(self, widths: Widths) -> dict[str, Tensor]:
        """Return the ascending indices of the output channels that each sized layer keeps at `widths`."""
        return {
            name: torch.cat(
                [
                    ranking.order[: widths[key]].sort().values + branch * len(ranking.order)
                    for branch, ranking in enumerate(rankings)
                ]
            )
            for name, (key, rankings) in self._rankings.items()
        }


def _rank_branches(calibration: Calibration, names: list[str], branch_count: int, width: int) -> list[ChannelRanking]:
    moments = [calibration.moments[name] for name in names if name in calibration.moments]
    if not moments:  # inference does not depend on these layers
        return [ChannelRanking(torch.arange(width), np.zeros(width + 1))] * branch_count
    covariances = torch.stack([entry.activations / entry.gradients.trace().clamp(min=1e-30) for entry in moments])
    curvatures = torch.stack([entry.gradients for entry in moments])
    branches = [slice(start, start + width) for start in range(0, branch_count * width, width)]
    return [rank_channels(covariances[:, branch, branch], curvatures[:, branch, branch]) for branch in branches]
