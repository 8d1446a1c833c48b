"""Multi-object tracking.

Each track has a constant-velocity Kalman filter, in the frame of the newest scan. Boxes, and instances without a box,
are matched to tracks by likelihood in one assignment, so an object keeps its id when its box is intermittent.
"""

import math
from dataclasses import replace

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.assignment import find_near_pairs, solve_linear_assignment
from lidarpan.inference import track_filters
from lidarpan.inference.track_filters import MAX_PEDESTRIAN_LENGTH, TRACK_DTYPE
from lidarpan.structures import Boxes, Prediction, Scan

MAX_SCAN_GAP_S = 3.0
"""A longer time between two scans starts a new sequence."""
MIN_COAST_SCANS = 2
MAX_COAST_SCANS = 20
MAX_COAST_S = 1.0
"""An unmatched track is always kept for `MIN_COAST_SCANS` scans, and for longer while within both maximums."""
MIN_CONFIRMED_BOX_COUNT = 3
MIN_CONFIRMED_SCORE = 0.5
"""A track is confirmed by this many boxes, whose mean score says that it is more likely an object than not."""
MAX_BOX_COAST_S = 0.35
"""An undetected confirmed track gives an extrapolated box for one scan, or for this long if longer."""
_COAST_SCORE_FACTOR = 0.5
"""An extrapolated box has this fraction of its track's last score."""

# Standard deviations, in meters and seconds.
_SPEED_STD = 10.0
_PEDESTRIAN_SPEED_STD = 2.5
_MEASURED_SPEED_STD = 1.5
_ACCELERATION_STD = 3.0
_EGO_SPEED_STD = 10.0
_EGO_ANGULAR_ACCELERATION_STD = 0.2
"""Ego speed and angular acceleration, which without poses are indistinguishable from object motion."""
_POSITION_STD = 0.15
_BOX_RELATIVE_STD = 0.06
_CENTROID_RELATIVE_STD = 0.25
"""Position measurement noise: a constant term, and a fraction of the object's length."""
_BIRTH_DENSITY = 1e-4
"""New objects per square meter per scan. The likelihood of a match must exceed this."""
_CLASS_CHANGE_PENALTY = 5.0
_SIZE_CHANGE_PENALTY = 2.0
_BOX_BONUS = 1.0
"""Log-likelihood terms: for a class change, per unit change of log size, and for having a box."""
_COMPARED_FIELDS = ("position", "length", "label", "has_box")
_GATE_SIGMAS = 5.2
"""The gating distance in standard deviations, beyond which no match is more likely than a new object."""


def validate_pose(pose: object) -> np.ndarray:
    """Return a (4, 4) float64 copy of `pose`. Raises InputError unless it is a (4, 4) or (3, 4) rigid transform."""
    matrix = np.asarray(pose)
    if matrix.shape not in ((4, 4), (3, 4)) or matrix.dtype.kind not in "fiu" or not np.isfinite(matrix).all():
        raise InputError("a pose must be a (4, 4) matrix of finite numbers, from the scan's frame to the world's.")
    rotation = matrix[:3, :3]
    transform = np.vstack([matrix[:3], [0.0, 0, 0, 1]])
    is_rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) and np.linalg.det(rotation) > 0
    if not is_rigid or not np.allclose(transform[: len(matrix)], matrix):
        raise InputError("a pose must be a rotation, with the sensor's position in its last column.")
    return transform


def _get_leveled_from_scan(prediction: Prediction) -> np.ndarray:
    return np.eye(3) if prediction.rotation is None else prediction.rotation


def _extract_detections(prediction: Prediction, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return `TRACK_DTYPE` records for the boxes and then the instances without a box, and the instance id of each."""
    boxes = prediction.boxes
    instance = prediction.instance
    taxonomy = prediction.taxonomy
    box_count = len(boxes or ())
    point_indices = np.zeros(0, np.intp) if instance is None else np.flatnonzero(instance > box_count)
    instance_ids, first_indices, inverse_indices = np.unique(
        point_indices if instance is None else instance[point_indices], True, True
    )
    detections = np.zeros(box_count + len(instance_ids), TRACK_DTYPE)
    detections["velocity"] = np.nan
    if boxes is not None:
        records = detections[:box_count]
        records["label"] = boxes.label
        records["has_box"] = True
        records["length"] = boxes.size[:, :2].max(axis=1)
        records["position"] = boxes.center
        records["size"] = boxes.size
        records["heading"] = track_filters.build_heading(boxes.yaw, _get_leveled_from_scan(prediction))
        records["score"] = 1 if boxes.score is None else boxes.score
        if boxes.velocity is not None:
            records["velocity"] = boxes.velocity @ _get_leveled_from_scan(prediction)[:2]
    if len(instance_ids):
        records = detections[box_count:]
        point_counts = np.bincount(inverse_indices)
        xyz = scan.points[point_indices, :3]
        centroids = np.column_stack([np.bincount(inverse_indices, column) for column in xyz.T]) / point_counts[:, None]
        offsets = prediction.levelled(xyz - centroids[inverse_indices])[:, :2]
        records["position"] = centroids + (scan.origin or 0)
        records["length"] = np.sqrt(12 * np.bincount(inverse_indices, np.square(offsets).sum(axis=1)) / point_counts)
        records["label"] = -1
        if prediction.semantic is not None:
            membership = taxonomy.build_membership_matrix(taxonomy.box_classes).T
            track_labels = [row.argmax() if row.any() else len(row) + label for label, row in enumerate(membership)]
            records["label"] = np.take(track_labels, prediction.semantic[point_indices[first_indices]])
    return detections, np.concatenate([np.arange(box_count) + 1, instance_ids])


type _Records = np.ndarray | dict[str, np.ndarray]


def _compute_position_variance(detections: _Records, tracks: _Records) -> np.ndarray:
    """Return the position measurement variance. It is larger without a box, as points cover only an object's near
    side.
    """
    length = np.maximum(detections["length"], tracks["length"])
    return np.square(
        _POSITION_STD
        + length * np.where(detections["has_box"] & tracks["has_box"], _BOX_RELATIVE_STD, _CENTROID_RELATIVE_STD)
    )


def _initialize_filters(detections: np.ndarray, velocity_variance: np.ndarray) -> None:
    """Make tracks of `detections` in place, with the (K,) `velocity_variance`."""
    detections["covariance"][:, 0, 0] = _compute_position_variance(detections, detections)
    detections["covariance"][:, 1, 1] = velocity_variance
    track_filters.reset_static_hypothesis(detections)
    track_filters.initialize_shape(detections)


def _update_velocity(tracks: np.ndarray, measured_velocity: np.ndarray) -> None:
    """Update `tracks` in place with the network's (K, 3) `measured_velocity`, which is NaN where it gives none."""
    if (is_measured := np.isfinite(measured_velocity).all(axis=1)).any():
        track_filters.update_static_hypothesis(tracks, 1, measured_velocity, _MEASURED_SPEED_STD**2)
        track_filters.apply_kalman_update(tracks, 1, measured_velocity, _MEASURED_SPEED_STD**2)
        tracks["has_velocity"] |= is_measured


def _update_motion(tracks: np.ndarray, detections: np.ndarray) -> None:
    """Update the position and velocity of `tracks` in place with their `detections`."""
    position_variance = _compute_position_variance(detections, tracks)
    track_filters.update_static_hypothesis(tracks, 0, detections["position"], position_variance)
    track_filters.apply_kalman_update(tracks, 0, detections["position"], position_variance)
    tracks["has_velocity"] |= tracks["age"] > 0
    _update_velocity(tracks, detections["velocity"])


class Tracker:
    """Filters the objects in one sensor's predictions, and gives them track ids, from 1 and never reused."""

    def __init__(self) -> None:
        self._next_id = 1
        self.reset()

    def reset(self) -> None:
        """Start a new sequence."""
        self._tracks = np.zeros(0, TRACK_DTYPE)
        self._time: float | None = None
        self._pose: np.ndarray | None = None
        self._is_ego_compensated = False
        """Whether track velocities are relative to the ground, or to the sensor. It depends on pose availability."""
        self._apparent_motion: np.ndarray | None = None
        """(3, 4) affine map from a static point's position to its apparent velocity, from the last two poses."""

    def __len__(self) -> int:
        """Return the number of live tracks, including unmatched ones."""
        return len(self._tracks)

    def __call__(self, prediction: Prediction, scan: Scan, time: float, pose: np.ndarray | None = None) -> Prediction:
        """Return `prediction` of `scan` with filtered and coasting boxes, and track ids in `instance`.

        `time` is in seconds, and `pose` is the (4, 4) world-from-input transform.
        """
        if pose is None and scan.origin is not None:  # the file is in a static map frame
            pose = np.eye(4)
        if self._time is not None and not 0 <= time - self._time <= MAX_SCAN_GAP_S:
            discontinuity = "ran backwards" if time < self._time else f"jumped by over {MAX_SCAN_GAP_S:g} s"
            notice = f"Time {discontinuity} between two scans, so tracking restarts with new ids."
            prediction = prediction.add_notices(notice)
            self.reset()
        if self._time is None:
            self._is_ego_compensated = pose is not None
        else:
            self._predict_tracks(time - self._time, pose)
        self._time = time
        self._pose = pose

        detections, instance_ids = _extract_detections(prediction, scan)
        if not self._is_ego_compensated:
            detections["velocity"] = np.nan
        leveled_from_scan = _get_leveled_from_scan(prediction)
        track_ids = self._update_tracks(detections, leveled_from_scan)
        instance = prediction.instance
        if (boxes := prediction.boxes) is not None:
            # Without poses, only the network can give velocities relative to the ground.
            keeps_velocity = (
                not self._is_ego_compensated and boxes.velocity is not None and np.isfinite(boxes.velocity).any()
            )
            boxes = self._build_boxes(boxes, track_ids[: len(boxes)], leveled_from_scan, bool(keeps_velocity))
            prediction = replace(
                prediction, boxes=boxes, relative_velocity=not (self._is_ego_compensated or keeps_velocity)
            )
        if instance is not None:
            lookup_table = np.zeros(instance_ids.max(initial=0) + 1, np.int32)
            lookup_table[instance_ids] = track_ids
            instance = lookup_table[instance]
        return replace(prediction, instance=instance, tracked=True)

    def _build_boxes(
        self, detected: Boxes, track_ids: np.ndarray, leveled_from_scan: np.ndarray, keeps_velocity: bool
    ) -> Boxes:
        """Return the filtered boxes of `track_ids`, which `detected` updated, and the coasting ones, by score."""
        tracks = self._tracks
        is_coasting = (
            (tracks["box_count"] >= MIN_CONFIRMED_BOX_COUNT)
            & (tracks["score_sum"] >= MIN_CONFIRMED_SCORE * tracks["box_count"])
            & (tracks["box_miss_count"] > 0)
            & ((tracks["box_miss_count"] == 1) | (tracks["time_since_box"] <= MAX_BOX_COAST_S))
        )
        tracks = tracks[np.append(np.searchsorted(tracks["id"], track_ids), np.flatnonzero(is_coasting))]
        is_coasting = tracks["box_miss_count"] > 0
        velocity = tracks["velocity"] @ leveled_from_scan[:2].T
        position = tracks["position"]
        if self._is_ego_compensated:
            moving_probability = tracks["moving_probability"][:, None]
            velocity *= moving_probability
            position = moving_probability * position + (1 - moving_probability) * tracks["static_position"]
        velocity[~tracks["has_velocity"] | keeps_velocity] = np.nan
        if keeps_velocity:
            velocity[: len(detected)] = detected.velocity
        scores = (tracks["score"] * np.where(is_coasting, _COAST_SCORE_FACTOR, 1)).astype(np.float32)
        geometry = np.column_stack([position, tracks["size"], track_filters.compute_yaw(tracks, leveled_from_scan)])
        boxes = Boxes(
            geometry.astype(detected.geometry.dtype),
            tracks["label"],
            scores,
            velocity.astype(np.float32),
            tracks["id"],
            tracks["age"].astype(np.float32),
            is_coasting,
        )
        return boxes[np.argsort(-scores, kind="stable")]

    def _predict_tracks(self, elapsed_s: float, pose: np.ndarray | None) -> None:
        """Run the Kalman prediction over `elapsed_s`, and transform the tracks to the frame of the scan with `pose`."""
        tracks = self._tracks
        acceleration_std = np.full(len(self), _ACCELERATION_STD)
        new_from_old = None if pose is None or self._pose is None else np.linalg.solve(pose, self._pose)
        if new_from_old is None:
            acceleration_std += _EGO_ANGULAR_ACCELERATION_STD * np.linalg.norm(tracks["position"], axis=1).clip(max=100)
        elif elapsed_s:
            self._apparent_motion = (new_from_old - np.eye(4))[:3] / elapsed_s
        if self._is_ego_compensated != (new_from_old is not None):
            self._is_ego_compensated = not self._is_ego_compensated
            if self._apparent_motion is None:
                tracks["covariance"][:, 1, 1] += _EGO_SPEED_STD**2
            else:
                apparent_velocity = tracks["position"] @ self._apparent_motion[:, :3].T + self._apparent_motion[:, 3]
                tracks["velocity"] += -apparent_velocity if self._is_ego_compensated else apparent_velocity
        track_filters.predict_static_hypothesis(tracks, elapsed_s)
        track_filters.predict_heading(tracks, elapsed_s)
        transition = np.array([[1, elapsed_s], [0, 1]])
        noise_gain = np.array([elapsed_s**2 / 2, elapsed_s])
        tracks["position"] += elapsed_s * tracks["velocity"]
        tracks["covariance"] = transition @ tracks["covariance"] @ transition.T
        tracks["covariance"] += np.square(acceleration_std)[:, None, None] * np.outer(noise_gain, noise_gain)
        if new_from_old is None:
            track_filters.reset_static_hypothesis(tracks)
        else:
            for field in ("position", "static_position"):
                tracks[field] = tracks[field] @ new_from_old[:3, :3].T + new_from_old[:3, 3]
            for field in ("velocity", "heading"):
                tracks[field] = tracks[field] @ new_from_old[:3, :3].T
        for field in ("miss_count", "box_miss_count"):
            tracks[field] += 1
        for field in ("age", "time_since_update", "time_since_box"):
            tracks[field] += elapsed_s

    def _associate_detections(self, detections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of matched `detections` and the indices of their tracks."""
        tracks = self._tracks
        variance_bounds = [
            2 * np.square(_POSITION_STD + _CENTROID_RELATIVE_STD * values["length"]) for values in (detections, tracks)
        ]
        gate_radii = (
            _GATE_SIGMAS * np.sqrt(variance_bounds[0]),
            _GATE_SIGMAS * np.sqrt(variance_bounds[1] + tracks["covariance"][:, 0, 0]),
        )
        detection_indices, track_indices = find_near_pairs(detections["position"], tracks["position"], *gate_radii)
        # There are many pairs for each track, so only the fields that are compared are gathered.
        paired_detections, paired_tracks = (
            {name: np.ascontiguousarray(records[name]).take(indices, 0) for name in _COMPARED_FIELDS}
            for records, indices in ((detections, detection_indices), (tracks, track_indices))
        )
        position_variance = _compute_position_variance(paired_detections, paired_tracks)
        squared_distances = np.square(paired_detections["position"] - paired_tracks["position"]).sum(axis=1)
        # An equal mixture of two Gaussians. The narrow one models objects that are static or keep their velocity,
        # whatever the filter's covariance; without it, parked cars could each be matched to their neighbor.
        variances = 2 * position_variance, tracks["covariance"][:, 0, 0].take(track_indices) + position_variance
        log_likelihood_ratio = np.logaddexp(
            *(-squared_distances / (2 * values) - np.log(4 * math.pi * _BIRTH_DENSITY * values) for values in variances)
        )
        log_likelihood_ratio -= _CLASS_CHANGE_PENALTY * (paired_detections["label"] != paired_tracks["label"])
        log_likelihood_ratio -= _SIZE_CHANGE_PENALTY * abs(
            np.log(paired_detections["length"] + 1) - np.log(paired_tracks["length"] + 1)
        )
        log_likelihood_ratio += _BOX_BONUS * paired_detections["has_box"] + _BOX_BONUS * paired_tracks["has_box"]
        return solve_linear_assignment(detection_indices, track_indices, log_likelihood_ratio)

    def _update_tracks(self, detections: np.ndarray, leveled_from_scan: np.ndarray) -> np.ndarray:
        """Update or create a track for each of `detections`, delete expired tracks, and return the detections' track
        ids.
        """
        detection_indices, track_indices = self._associate_detections(detections)
        matched_detections = detections[detection_indices]
        matched_tracks = self._tracks[track_indices]
        _update_motion(matched_tracks, matched_detections)
        self._update_shapes(matched_tracks, matched_detections, leveled_from_scan)
        overwrite_mask = matched_detections["has_box"] | ~matched_tracks["has_box"]
        for field in ("label", "length", "has_box"):
            matched_tracks[field][overwrite_mask] = matched_detections[field][overwrite_mask]
        matched_tracks["miss_count"] = matched_tracks["time_since_update"] = 0
        self._tracks[track_indices] = matched_tracks
        detections["id"][detection_indices] = matched_tracks["id"]

        is_new = detections["id"] == 0
        detections["id"][is_new] = self._next_id + np.arange(is_new.sum())
        self._next_id += int(is_new.sum())
        miss_counts = self._tracks["miss_count"]
        time_since_update = self._tracks["time_since_update"]
        keep_mask = (miss_counts <= MIN_COAST_SCANS) | (
            (miss_counts <= MAX_COAST_SCANS) & (time_since_update <= MAX_COAST_S)
        )
        self._tracks = np.concatenate(
            [self._tracks[keep_mask], self._initialize_tracks(detections[is_new], matched_tracks)]
        )
        return detections["id"].copy()

    def _update_shapes(self, tracks: np.ndarray, detections: np.ndarray, leveled_from_scan: np.ndarray) -> None:
        """Update the size and heading of `tracks` in place with those of their `detections` that are boxes."""
        is_repeated = detections["has_box"] & tracks["has_box"]
        boxed_tracks = tracks[is_repeated]
        track_filters.update_shape(boxed_tracks, detections[is_repeated], leveled_from_scan, self._is_ego_compensated)
        tracks[is_repeated] = boxed_tracks

        # A track's first box replaces its centroid, which lies on the near side of the object.
        is_first = detections["has_box"] & ~tracks["has_box"]
        first_boxes = detections[is_first]
        for field in ("id", "age", "velocity", "has_velocity"):
            first_boxes[field] = tracks[field][is_first]
        _initialize_filters(first_boxes, tracks["covariance"][is_first, 1, 1])
        tracks[is_first] = first_boxes
        for field in ("box_miss_count", "time_since_box"):
            tracks[field][detections["has_box"]] = 0

    def _initialize_tracks(self, new_tracks: np.ndarray, matched_tracks: np.ndarray) -> np.ndarray:
        measured_velocity = new_tracks["velocity"].copy()
        speed_std = np.where(
            new_tracks["has_box"] & (new_tracks["length"] < MAX_PEDESTRIAN_LENGTH), _PEDESTRIAN_SPEED_STD, _SPEED_STD
        )
        new_tracks["velocity"] = 0
        if not self._is_ego_compensated:
            speed_std = np.hypot(speed_std, _EGO_SPEED_STD)
            if len(matched_tracks):  # most objects are static, so the median velocity is due to ego motion
                new_tracks["velocity"] = np.median(matched_tracks["velocity"], axis=0)
        _initialize_filters(new_tracks, np.square(speed_std))
        _update_velocity(new_tracks, measured_velocity)
        return new_tracks
