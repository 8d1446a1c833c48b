"""Rasterizes the nuScenes map expansion with BEVFusion's six layers and grid.

The IoU of a thin layer depends strongly on which cells its outline covers. Shapes are therefore clipped and drawn with
the devkit's libraries and in its order of operations: a rounding error can move a boundary vertex to another cell.
"""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.datasets.caching import compute_digest, get_file_signature, load_or_build_arrays
from lidarpan.datasets.nuscenes.index import read_json
from lidarpan.errors import FileError, MissingDependencyError
from lidarpan.structures import Raster

LAYERS = ("drivable_area", "ped_crossing", "walkway", "stop_line", "carpark_area", "divider")
_DIVIDER_LAYER = LAYERS.index("divider")
_MAX_RANGE = 50.0
_CELL_SIZE = 0.5
_CELL_COUNT = round(2 * _MAX_RANGE / _CELL_SIZE)
_EXTENT = (-_MAX_RANGE - _CELL_SIZE / 2, _MAX_RANGE - _CELL_SIZE / 2)
"""Polygon vertices are rounded to the nearest cell corner, so the extent is offset by half a cell."""
_PACKAGES = {"shapely": "shapely", "cv2": "opencv-python-headless"}
_CACHE_VERSION = 2


def _serialize_shapes(map_tables: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return each shape's layer, bounds and well-known binary (WKB) encoding, in drawing order."""
    import shapely  # type: ignore[import-untyped]

    nodes = {node["token"]: (node["x"], node["y"]) for node in map_tables["node"]}
    polygons, lines = ({row["token"]: row for row in map_tables[table]} for table in ("polygon", "line"))

    def get_vertices(tokens: list[str]) -> list[tuple[float, float]]:
        return [nodes[token] for token in tokens]

    def build_polygon(token: str) -> Any:
        holes = [get_vertices(hole["node_tokens"]) for hole in polygons[token]["holes"] if hole["node_tokens"]]
        return shapely.Polygon(get_vertices(polygons[token]["exterior_node_tokens"]), holes)

    drivable = [build_polygon(token) for record in map_tables["drivable_area"] for token in record["polygon_tokens"]]
    shapes = [(0, shapely.make_valid(shape)) for shape in drivable]
    shapes += [
        (layer, build_polygon(row["polygon_token"]))
        for layer in range(1, _DIVIDER_LAYER)
        for row in map_tables[LAYERS[layer]]
    ]
    for record in map_tables["road_divider"] + map_tables["lane_divider"]:
        shapes.append((_DIVIDER_LAYER, shapely.LineString(get_vertices(lines[record["line_token"]]["node_tokens"]))))
    # The published ground truth omits self-intersecting polygons.
    shapes = [(layer, shape) for layer, shape in shapes if shape.is_valid and not shape.is_empty]
    wkb_buffers = [shape.wkb for _, shape in shapes]
    return {
        "layer": np.array([layer for layer, _ in shapes], np.int8),
        "bounds": np.array([shape.bounds for _, shape in shapes]).reshape(-1, 4),
        "starts": np.cumsum([0, *map(len, wkb_buffers)]),
        "packed": np.frombuffer(b"".join(wkb_buffers), np.uint8),
    }


def _rasterize_shape(shape: Any, layer: int, image: np.ndarray) -> None:
    """Draw `shape`, in cell units, on `image`. Polygons are rounded and lines truncated, as in the published labels."""
    import cv2
    from shapely import get_coordinates, get_parts

    parts = [part for part in get_parts(shape) if not part.is_empty]
    if layer == _DIVIDER_LAYER:
        lines = [get_coordinates(part).astype(np.int32) for part in parts if part.geom_type == "LineString"]
        cv2.polylines(image, lines, False, (1,), 2)
        return
    areas = [part for part in parts if part.geom_type == "Polygon"]
    for value, rings in [
        (1, [area.exterior for area in areas]),
        (0, [ring for polygon in areas for ring in polygon.interiors]),
    ]:
        if rings:
            cv2.fillPoly(image, [get_coordinates(ring).round().astype(np.int32) for ring in rings], (value,))


class CityMap:
    """The vector map of one city, read from the map expansion file `path`."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileError("the map expansion lacks this city. Unpack all of it (v1.3) into maps/.", path=path)
        if missing := [package for module, package in _PACKAGES.items() if find_spec(module) is None]:
            raise MissingDependencyError(
                f"drawing the map needs more packages. Run: pip install {' '.join(missing)}", path=path
            )
        self.path = path
        self._shapes = load_or_build_arrays(
            f"nuscenes-map-{compute_digest(_CACHE_VERSION, str(path.resolve()), get_file_signature(path))}",
            self._build_shape_arrays,
        )

    def _build_shape_arrays(self) -> dict[str, np.ndarray]:
        from shapely.errors import ShapelyError  # type: ignore[import-untyped]

        map_tables = read_json(self.path)
        try:
            return _serialize_shapes(map_tables)
        except (KeyError, TypeError, ValueError, ShapelyError) as error:
            raise FileError(f"not a whole map ({error!r}). Unpack the map expansion (v1.3).", path=self.path) from error

    def rasterize_patch(self, global_from_sensor: np.ndarray) -> Raster:
        """Return the map layers around the (4, 4) pose `global_from_sensor`, in the sensor frame."""
        import shapely
        from shapely.affinity import rotate  # type: ignore[import-untyped]

        x, y = global_from_sensor[:2, 3].tolist()
        degrees = math.atan2(global_from_sensor[1, 0], global_from_sensor[0, 0]) / math.pi * 180
        patch = rotate(shapely.box(x - _MAX_RANGE, y - _MAX_RANGE, x + _MAX_RANGE, y + _MAX_RANGE), degrees, (x, y))
        layers, bounds, offsets, wkb_bytes = (self._shapes[name] for name in ("layer", "bounds", "starts", "packed"))
        nearby_indices = np.flatnonzero(
            ((bounds[:, :2] <= patch.bounds[2:]) & (bounds[:, 2:] >= patch.bounds[:2])).all(axis=1)
        )
        shapes = shapely.from_wkb(
            [wkb_bytes[offsets[shape_index] : offsets[shape_index + 1]].tobytes() for shape_index in nearby_indices]
        )
        rotated_shapes = rotate(shapely.geometrycollections(shapely.intersection(shapes, patch)), -degrees, (x, y))
        shapes = shapely.transform(shapely.get_parts(rotated_shapes), lambda xy: xy - (x, y))
        shapes = shapely.intersection(shapes, shapely.box(-_MAX_RANGE, -_MAX_RANGE, _MAX_RANGE, _MAX_RANGE))
        images = np.zeros((len(LAYERS), _CELL_COUNT, _CELL_COUNT), np.uint8)
        for layer, shape in zip(
            layers[nearby_indices], shapely.transform(shapes, lambda xy: (xy + _MAX_RANGE) / _CELL_SIZE), strict=True
        ):
            _rasterize_shape(shape, layer, images[layer])
        return Raster.from_extent(images.view(np.int8), _EXTENT + _EXTENT)
