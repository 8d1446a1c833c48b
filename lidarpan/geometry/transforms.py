"""Rotations and rigid transforms. SciPy is imported on first use, because its import delays every command."""

import math

import numpy as np
from numpy.typing import ArrayLike


def build_z_rotation(angle: float) -> np.ndarray:
    """Return the (4, 4) counter-clockwise rotation about z by `angle` radians."""
    transform = np.eye(4)
    cos = math.cos(angle)
    sin = math.sin(angle)
    transform[:2, :2] = [[cos, -sin], [sin, cos]]
    return transform


def build_translation(offset: ArrayLike) -> np.ndarray:
    """Return the (4, 4) transform that adds (3,) `offset` to a point."""
    transform = np.eye(4)
    transform[:3, 3] = offset
    return transform


def to_homogeneous(matrices: np.ndarray) -> np.ndarray:
    """Pad (..., 3, 3) or (..., 3, 4) `matrices` to (..., 4, 4)."""
    homogeneous_matrices = np.tile(np.eye(4), (*matrices.shape[:-2], 1, 1))
    homogeneous_matrices[..., :3, : matrices.shape[-1]] = matrices
    return homogeneous_matrices


def is_rigid_transform(transform: np.ndarray) -> bool:
    """Return whether the (4, 4) `transform` is a rotation and a translation, allowing for values rounded to 0.01."""
    rotation = transform[:3, :3]
    return bool(
        np.isfinite(transform).all()
        and np.allclose(transform[3], [0, 0, 0, 1])
        and abs(rotation @ rotation.T - np.eye(3)).max() < 0.02
        and np.linalg.det(rotation) > 0
    )


def convert_quaternions_to_matrices(quaternions: np.ndarray) -> np.ndarray:
    """Convert (N, 4) `quaternions` in w, x, y, z order to (N, 3, 3) rotation matrices.

    They need not be normalized. A zero or non-finite quaternion gives a matrix of NaN.
    """
    from scipy.spatial.transform import Rotation

    norms = np.linalg.norm(quaternions, axis=1)
    valid_mask = (norms > 0) & (norms < math.inf)
    matrices = np.full((len(quaternions), 3, 3), np.nan)
    matrices[valid_mask] = Rotation.from_quat(quaternions[valid_mask], scalar_first=True).as_matrix()
    return matrices


def convert_euler_angles_to_matrices(roll_pitch_yaw: ArrayLike) -> np.ndarray:
    """Convert (3,) or (N, 3) `roll_pitch_yaw` in radians to the (3, 3) or (N, 3, 3) matrices Rz @ Ry @ Rx."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_euler("xyz", roll_pitch_yaw).as_matrix()


def convert_rotation_vector_to_matrix(rotation_vector: ArrayLike) -> np.ndarray:
    """Convert (3,) `rotation_vector`, the unit axis times the angle in radians, to a (3, 3) rotation matrix."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_rotvec(rotation_vector).as_matrix()
