"""What the annotation formats share: a box with three rotation angles, and JSON and PCD files."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.spatial.transform import Rotation

from lidarpan.errors import FileError, InputError
from lidarpan.io.pcd import write_pcd
from lidarpan.io.result_arrays import check_file_size
from lidarpan.structures import Scan
from lidarpan.structures.colors import assign_class_colors

MAX_BOX_TILT = math.radians(45)
XYZ = ("x", "y", "z")


@dataclass(frozen=True)
class Cuboid:
    """One annotated box, in meters and radians."""

    name: str
    geometry: tuple[float, ...]
    """Center x, y, z, length, width, height, and yaw counter-clockwise from +x."""
    roll: float = 0.0
    pitch: float = 0.0
    """The box's axes are the columns of Rx(roll) · Ry(pitch) · Rz(yaw). Training ignores roll and pitch."""
    track: int | None = None

    @classmethod
    def from_euler(
        cls, name: object, center: Sequence[Any], size: Sequence[Any], angles: Sequence[Any], *, order: str = "XYZ"
    ) -> Self:
        """Build an upright box of class `name` from 3 values each of `center`, `size` and `angles`.

        `order` is the Euler sequence of `angles`, as in SciPy. Raises `ValueError` for an invalid value.
        """
        values = np.array([center, size, angles], np.float64)
        if values.shape != (3, 3) or not (abs(values) < 1e9).all() or values[1].min() <= 0:
            raise ValueError(f"a box needs finite values and sizes above 0, not {values.tolist()}")
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a box needs a class name, not {name!r}")
        rotation = Rotation.from_euler(order, values[2])
        vertical_component = rotation.as_matrix()[2, 2]
        if abs(vertical_component) < math.cos(MAX_BOX_TILT):
            raise ValueError(f"the box at {values[0].round(2).tolist()} is tilted by over 45°")
        if vertical_component < 0:  # a half turn about the length axis gives the same box and heading
            rotation = rotation * Rotation.from_euler("x", math.pi)
        with warnings.catch_warnings(action="ignore"):
            roll, pitch, yaw = rotation.as_euler("XYZ").round(12).tolist()
        return cls(name.strip(), (*values[:2].ravel().tolist(), yaw), roll, pitch)

    @property
    def center(self) -> tuple[float, ...]:
        return self.geometry[:3]

    @property
    def size(self) -> tuple[float, ...]:
        return self.geometry[3:6]

    @property
    def angles(self) -> tuple[float, float, float]:
        return self.roll, self.pitch, self.geometry[6]


@dataclass(frozen=True)
class AnnotatedFrame:
    """The boxes of the frame `name` in a tool's project, and its point cloud file if the project has one."""

    name: str
    cuboids: list[Cuboid]
    scan_path: Path | None = None


def to_xyz_object(values: Sequence[float]) -> dict[str, float]:
    """Return 3 `values` under the keys x, y and z."""
    return dict(zip(XYZ, values, strict=True))


def get_values(mapping: dict[str, Any], keys: Sequence[str] = XYZ) -> list[Any]:
    """Return the values of `mapping` for `keys`, in that order."""
    return [mapping[key] for key in keys]


def format_class_colors(class_names: Sequence[str]) -> list[str]:
    """Return the visualization's color of each of `class_names` as #rrggbb."""
    return ["#" + bytes(color).hex() for color in (assign_class_colors(class_names) * 255).round().astype(np.uint8)]


@contextmanager
def parse_json(path: Path, format_name: str) -> Iterator[Any]:
    """Yield the content of the JSON file `path`. An error of the block becomes a `FileError` naming `format_name`."""
    try:
        check_file_size(path.stat().st_size, path)
        yield json.loads(path.read_text(encoding="utf-8-sig"))
    except InputError:
        raise
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}). Check the file.", path=path) from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FileError(f"invalid for {format_name}: {problem}. Correct it in the tool.", path=path) from error


def write_json(path: Path, content: object) -> None:
    """Write `content` to the JSON file `path`, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_cloud(path: Path, points: np.ndarray) -> None:
    """Write x, y, z and intensity of the finite rows of (N, 4+) float32 `points` to the binary PCD file `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    points = points[np.isfinite(points[:, :3]).all(axis=1)]
    fields = dict(zip((*XYZ, "intensity"), points.T, strict=False))
    write_pcd(path, fields, "lidarpan", Scan(np.zeros((0, 5), np.float32)))
