"""Reads poses for a sequence of scan files from a text file in the KITTI odometry format."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lidarpan.datasets.kitti.calibration import read_matrices
from lidarpan.datasets.text_parsing import parse_floats, read_lines, split_fields
from lidarpan.errors import FileError, InputError
from lidarpan.inference.tracking import validate_pose
from lidarpan.io.scans import scan_name
from lidarpan.utils.logging import log_once


def _read_pose_file(path: Path) -> np.ndarray:
    if not path.is_file():
        raise FileError("no such file. Give `poses` a file with one pose to a line, 'still' or 'none'.", path=path)
    poses = []
    for line_number, text in read_lines(path):
        expected = "the 12 numbers of a 3×4 pose, row by row, with decimal points"
        values = parse_floats(split_fields(text), [12, 16], path, line_number, expected)
        try:
            poses.append(validate_pose(np.reshape(values, (-1, 4))))
        except InputError as error:
            raise FileError(f"{error}", path=path, line=line_number) from error
    return np.array(poses).reshape(-1, 4, 4)


def _is_camera_trajectory(poses: np.ndarray) -> bool:
    """Return whether `poses` move mostly along their own z, which is forward for a camera and up for a LiDAR."""
    x, y, z = abs(np.linalg.solve(poses[:-1], poses[1:])[:, :3, 3]).sum(axis=0)
    return bool(z > max(0.5, 2 * np.hypot(x, y)))


def load_scan_poses(path: Path, scan_paths: Sequence[Path]) -> tuple[np.ndarray, list[int]]:
    """Read the poses file `path`, and return (N, 4, 4) world-from-LiDAR transforms and N frame numbers for
    `scan_paths`.

    A frame number is the scan's index if the file has N poses, and otherwise the integer in the scan's file name.
    """
    poses = _read_pose_file(path)
    names = [*map(scan_name, scan_paths)]
    frame_numbers = list(range(len(scan_paths)))
    if len(poses) != len(scan_paths):
        if not all(name.isdecimal() and int(name) < len(poses) for name in names):
            raise FileError(
                f"{len(poses):,} poses for {len(scan_paths):,} scans. Give one line for each scan, "
                "or name the scans by their lines, from 000000.",
                path=path,
            )
        frame_numbers = [*map(int, names)]
    if _is_camera_trajectory(poses):
        candidate_paths = (
            directory / "calib.txt" for directory in (path.parent, scan_paths[0].absolute().parent.parent)
        )
        if (calibration_path := next(filter(Path.is_file, candidate_paths), None)) is None:
            raise FileError(
                "these poses move along z, so they are a camera's. Give the LiDAR's, "
                "or put KITTI's calib.txt, with its 'Tr' line, beside them.",
                path=path,
            )
        log_once(f"{path} holds a camera's poses. The LiDAR's follow from {calibration_path}.", logging.INFO)
        poses = poses @ read_matrices(calibration_path, {"Tr": 12})[0]
    return poses[frame_numbers], frame_numbers
