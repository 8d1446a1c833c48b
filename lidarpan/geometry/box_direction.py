"""A PointNet that tells a box's front from its rear, on the points inside it, for NumPy arrays and for tensors.

It sees the points in the box's own frame, so it learns from far fewer examples than a BEV head, which must learn every
yaw. `xp` is the module `numpy` or `torch`.
"""

import math
from collections.abc import Sequence
from typing import Any

BOX_MARGIN = 0.2
"""Box enlargement on each side, in meters."""
POINTS_PER_BOX = 128
PRIOR_LOGIT = 0.7
"""The log-odds that a detector's own direction is correct. A box is reversed only on stronger evidence."""
POINT_LAYER_COUNT = 2

type Layers = Sequence[tuple[Any, Any]]
"""The (out, in) weight and (out,) bias of each linear layer. The first `POINT_LAYER_COUNT` apply to each point."""


def select_box_points(starts: Any, counts: Any, steps: Any) -> Any:
    """Return (K, `POINTS_PER_BOX`) evenly spaced indices into each range of (K,) `starts` and `counts`.

    `steps` is `arange(POINTS_PER_BOX)`. A short range repeats its indices, which does not change a maximum.
    """
    return starts[:, None] + steps * counts[:, None] // POINTS_PER_BOX


def rotate_into_boxes(offsets: Any, yaw: Any, xp: Any) -> Any:
    """Return the (K, P, 3) `offsets` from box centers along the axes of boxes with the (K,) `yaw`."""
    cos = xp.cos(yaw)[:, None]
    sin = xp.sin(yaw)[:, None]
    x, y, z = (offsets[..., axis] for axis in range(3))
    return xp.stack([x * cos + y * sin, y * cos - x * sin, z], -1)


def compute_direction_logits(local_xyz: Any, size: Any, layers: Layers, xp: Any) -> Any:
    """Return the (K,) log-odds under `layers` that +x is the front of (K, P, 3) `local_xyz` in a (K, 3) `size`.

    Points outside a box are ignored. Reversing a box negates its logit, and mirroring it sideways changes nothing.
    """
    normalized = local_xyz / (size[:, None] / 2 + BOX_MARGIN)
    is_inside = xp.amax(abs(normalized), -1) <= 1.001
    x, y, z = (2 * xp.where(is_inside, normalized[..., axis], 0) for axis in range(3))
    features = xp.stack([xp.stack([signed_x, abs(y), z], -1) for signed_x in (x, -x)])
    for index, (weight, bias) in enumerate(layers):
        if index == POINT_LAYER_COUNT:
            log_size = xp.log(size.clip(0.1)) - 1
            features = xp.concat([xp.amax(features * is_inside[..., None], 2), xp.stack([log_size, log_size])], axis=2)
        features = features @ weight.T + bias
        features = features.clip(0) if index < len(layers) - 1 else features
    return features[0, :, 0] - features[1, :, 0]


def correct_yaws(
    xyz: Any, geometry: Any, counts: Any, layers: Layers, xp: Any, prior_logit: float = PRIOR_LOGIT
) -> Any:
    """Return the (K,) yaws of the (K, 7) boxes `geometry`, reversed where `layers` find the front at the other end.

    `xyz` holds (K, P, 3) points of each box. A box whose entry in `counts` is 0 has none, and keeps its yaw.
    `prior_logit` is the log-odds that a given yaw is correct.
    """
    yaw = geometry[:, 6]
    local_xyz = rotate_into_boxes(xyz - geometry[:, None, :3], yaw, xp)
    is_reversed = (compute_direction_logits(local_xyz, geometry[:, 3:6], layers, xp) < -prior_logit) & (counts > 0)
    return xp.where(is_reversed, xp.where(yaw > 0, yaw - math.pi, yaw + math.pi), yaw)
