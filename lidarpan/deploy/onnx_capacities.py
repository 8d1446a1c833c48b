"""The fixed buffer sizes of a graph with static shapes, measured on scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lidarpan.deploy.onnx_graph import compute_outputs
from lidarpan.errors import InputError
from lidarpan.models.network import Network
from lidarpan_ops.capacity import Capacities, round_up_to_bucket

DEFAULT_CAPACITY_FACTOR = 1.5
MAX_CAPACITY_FACTOR = 16
MIN_BUFFER_SIZE = 2048
"""Small counts, such as that of candidate boxes, vary most between scans, and their buffers cost little."""


class StaticShapes(NamedTuple):
    max_points: int
    buffer_sizes: list[int]
    """As in `Capacities`."""


def scale_count(count: int, factor: float, min_size: int = MIN_BUFFER_SIZE) -> int:
    """Return a buffer size of at least `factor` × `count` and at least `min_size`."""
    return max(round_up_to_bucket(math.ceil(count * factor)), min_size)


def measure_static_shapes(network: Network, clouds: Sequence[np.ndarray], factor: float) -> StaticShapes:
    """Return buffer sizes of `factor` times the most that `network` requires on any of the (N, 5 + K) `clouds`."""
    if not network.padding_safe:
        raise InputError("`static_shapes` needs padded buffers, and a part of this model is not `padding_safe`.")
    capacities = Capacities()
    counts = []
    for points in clouds:
        capacities.run(partial(compute_outputs, network, torch.from_numpy(points), capacities))
        counts.append(torch.stack(capacities.required_counts))
    buffer_sizes = [scale_count(count, factor) for count in torch.stack(counts).amax(0).tolist()]
    return StaticShapes(scale_count(max(map(len, clouds)), factor), buffer_sizes)
