"""The state of a track, and the filters that estimate its motion, size and heading from boxes.

Vectors are in the frame of the newest scan. Every function updates an array of `TRACK_DTYPE` records in place.
"""

import numpy as np

TRACK_DTYPE = np.dtype(
    [
        ("id", "i8"),
        ("label", "i8"),
        ("has_box", "?"),
        ("length", "f8"),
        ("position", "f8", 3),
        ("velocity", "f8", 3),
        ("covariance", "f8", (2, 2)),  # of position and velocity, the same along every axis
        ("has_velocity", "?"),  # whether velocity was observed, directly or through two positions
        ("static_position", "f8", 3),  # the estimate under the hypothesis that the object stands still
        ("static_variance", "f8"),
        ("moving_probability", "f8"),
        ("size", "f8", 3),
        ("size_weight", "f8"),
        ("heading", "f8", 3),  # a unit vector along the length, towards the front
        ("yaw_variance", "f8"),
        ("direction_votes", "f8"),  # the net number of boxes that agree with the direction of `heading`
        ("score", "f8"),
        ("score_sum", "f8"),
        ("box_count", "i8"),
        ("age", "f8"),
        ("miss_count", "i8"),
        ("time_since_update", "f8"),
        ("box_miss_count", "i8"),
        ("time_since_box", "f8"),
    ]
)

MAX_PEDESTRIAN_LENGTH = 1.3
"""Meters. A shorter box gets the pedestrian speed limits."""
_MODE_SWITCH_RATE = 0.1
"""Per second: an object in traffic starts or stops about every 10 s."""
_STATIC_DRIFT_VARIANCE = 0.05
"""m² per second by which the measured center of a static object drifts, from pose errors and a changing viewpoint."""
_MAX_SIZE_WEIGHT = 10.0
"""The size is the score-weighted mean of about this many recent boxes."""
_YAW_STD = 0.07
_YAW_RATE_STD = 0.5
"""Radians of measurement noise, and radians per second: a car at a junction."""
_YAW_OUTLIER_SCALE = 0.25
"""The fraction of a yaw residual that is added to its noise, so that one box at right angles has little effect."""
_INITIAL_DIRECTION_VOTES = 10
_MAX_DIRECTION_VOTES = 20
"""Net votes against a heading that reverse it: 1 to 2 s of boxes at 10 Hz, as consecutive boxes share their errors."""
_MIN_FORWARD_SPEED = 2.0
_MIN_PEDESTRIAN_FORWARD_SPEED = 0.7
"""In m/s. A slower vehicle may be reversing, and a slower pedestrian may be stepping aside."""
_MIN_MOVING_PROBABILITY = 0.95


def apply_kalman_update(
    tracks: np.ndarray, state_index: int, measurement: np.ndarray, variance: np.ndarray | float
) -> None:
    """Update `tracks` with a (K, 3) `measurement` of position (`state_index` 0) or velocity (1). NaN is unobserved."""
    innovation = measurement - tracks["velocity" if state_index else "position"]
    covariance = tracks["covariance"]
    gain = (
        covariance[:, state_index]
        / (covariance[:, state_index, state_index] + variance)[:, None]
        * np.isfinite(innovation).all(1)[:, None]
    )
    tracks["position"] += gain[:, :1] * np.nan_to_num(innovation)
    tracks["velocity"] += gain[:, 1:] * np.nan_to_num(innovation)
    covariance -= gain[:, :, None] * covariance[:, None, state_index]


def reset_static_hypothesis(tracks: np.ndarray) -> None:
    """Make standing still and moving equally likely for `tracks`, at their filtered positions."""
    tracks["static_position"] = tracks["position"]
    tracks["static_variance"] = tracks["covariance"][:, 0, 0]
    tracks["moving_probability"] = 0.5


def predict_static_hypothesis(tracks: np.ndarray, elapsed_s: float) -> None:
    """Allow `tracks` to start or stop within `elapsed_s`, as in an interacting multiple model (IMM) filter."""
    switch_probability = -np.expm1(-2 * _MODE_SWITCH_RATE * max(elapsed_s, 1e-3)) / 2
    moving = tracks["moving_probability"].copy()
    tracks["moving_probability"] += switch_probability * (1 - 2 * moving)
    stopped_weight = moving * switch_probability / (1 - tracks["moving_probability"])
    offset = tracks["position"] - tracks["static_position"]
    spread = (1 - stopped_weight) * np.square(offset).sum(axis=1) / 2
    tracks["static_position"] += stopped_weight[:, None] * offset
    tracks["static_variance"] += stopped_weight * (tracks["covariance"][:, 0, 0] + spread - tracks["static_variance"])
    tracks["static_variance"] += _STATIC_DRIFT_VARIANCE * elapsed_s


def _compute_log_likelihood(residual: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
    return -np.square(residual).sum(axis=1) / (2 * variance) - np.log(variance)


def update_static_hypothesis(
    tracks: np.ndarray, state_index: int, measurement: np.ndarray, variance: np.ndarray | float
) -> None:
    """Weigh standing still against moving by a measurement, before `apply_kalman_update` with the same arguments."""
    static_residual = measurement if state_index else measurement - tracks["static_position"]
    static_variance = variance if state_index else variance + tracks["static_variance"]
    moving_residual = measurement - tracks["velocity" if state_index else "position"]
    log_ratio = _compute_log_likelihood(moving_residual, variance + tracks["covariance"][:, state_index, state_index])
    log_ratio -= _compute_log_likelihood(static_residual, static_variance)
    moving = tracks["moving_probability"] * np.exp(np.nan_to_num(log_ratio).clip(-10, 10))
    tracks["moving_probability"] = moving / (moving + 1 - tracks["moving_probability"])
    if not state_index:
        gain = tracks["static_variance"] / static_variance
        tracks["static_position"] += gain[:, None] * static_residual
        tracks["static_variance"] *= 1 - gain


def predict_heading(tracks: np.ndarray, elapsed_s: float) -> None:
    """Increase the yaw variance of `tracks` for `elapsed_s` of possible turning."""
    tracks["yaw_variance"] += (_YAW_RATE_STD * elapsed_s) ** 2


def initialize_shape(tracks: np.ndarray) -> None:
    """Start the size and heading filters of `tracks`, whose `size`, `heading` and `score` are those of one box."""
    tracks["size_weight"] = tracks["score"]
    tracks["yaw_variance"] = _YAW_STD**2
    tracks["direction_votes"] = _INITIAL_DIRECTION_VOTES
    tracks["score_sum"] = tracks["score"]
    tracks["box_count"] = 1


def _to_complex(vectors: np.ndarray, leveled_from_scan: np.ndarray) -> np.ndarray:
    """Return the leveled x and y of (K, 3) `vectors` as complex numbers."""
    return vectors @ (leveled_from_scan[0] + 1j * leveled_from_scan[1])


def compute_yaw(tracks: np.ndarray, leveled_from_scan: np.ndarray) -> np.ndarray:
    """Return the (K,) yaw of `tracks` in the frame given by the (3, 3) rotation `leveled_from_scan`."""
    return np.angle(_to_complex(tracks["heading"], leveled_from_scan))


def build_heading(yaw: np.ndarray, leveled_from_scan: np.ndarray) -> np.ndarray:
    """Return (K, 3) unit vectors in the scan's frame for (K,) `yaw` in the frame given by `leveled_from_scan`."""
    return np.column_stack([np.cos(yaw), np.sin(yaw)]) @ leveled_from_scan[:2]


def _wrap_axis_angle(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi / 2) % np.pi - np.pi / 2


def update_shape(
    tracks: np.ndarray, boxes: np.ndarray, leveled_from_scan: np.ndarray, is_ego_compensated: bool
) -> None:
    """Update the size and heading of `tracks` with the detection records `boxes`.

    The axis is filtered modulo π in the frame given by `leveled_from_scan`. The direction is that of the motion if the
    object clearly moves, which needs ground-relative velocities (`is_ego_compensated`); otherwise the boxes vote on it.
    """
    weight = boxes["score"].clip(min=0.01)
    tracks["size"] += (weight / (tracks["size_weight"] + weight))[:, None] * (boxes["size"] - tracks["size"])
    tracks["size_weight"] = (tracks["size_weight"] + weight).clip(max=_MAX_SIZE_WEIGHT)
    tracks["score"] = boxes["score"]
    tracks["score_sum"] += boxes["score"]
    tracks["box_count"] += 1

    def update_axis(yaw: np.ndarray, measured_yaw: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
        residual = _wrap_axis_angle(measured_yaw - yaw)
        gain = tracks["yaw_variance"] / (tracks["yaw_variance"] + variance + np.square(_YAW_OUTLIER_SCALE * residual))
        tracks["yaw_variance"] *= 1 - gain
        return yaw + gain * residual

    velocity = _to_complex(tracks["velocity"], leveled_from_scan)
    is_pedestrian = tracks["size"][:, 0] < MAX_PEDESTRIAN_LENGTH
    min_speed = np.where(is_pedestrian, _MIN_PEDESTRIAN_FORWARD_SPEED, _MIN_FORWARD_SPEED)
    is_moving = (
        is_ego_compensated & (tracks["moving_probability"] > _MIN_MOVING_PROBABILITY) & (abs(velocity) > min_speed)
    )
    course_variance = np.where(is_moving, tracks["covariance"][:, 1, 1] / abs(velocity).clip(min=1e-3) ** 2, np.inf)
    box_yaw = compute_yaw(boxes, leveled_from_scan)
    yaw = update_axis(compute_yaw(tracks, leveled_from_scan), box_yaw, _YAW_STD**2)
    yaw = update_axis(yaw, np.angle(velocity), course_variance)

    votes = (tracks["direction_votes"] + np.sign(np.cos(box_yaw - yaw))).clip(max=_MAX_DIRECTION_VOTES)
    course_alignment = np.cos(np.angle(velocity) - yaw)
    is_settled = is_moving & (abs(course_alignment) > 0.5)
    is_reversed = np.where(is_settled, course_alignment < 0, votes <= 0)
    tracks["direction_votes"] = np.where(is_settled | is_reversed, _MAX_DIRECTION_VOTES, votes)
    tracks["heading"] = build_heading(yaw + np.pi * is_reversed, leveled_from_scan)
