"""Rasterizes an Argoverse 2 vector map: as BEV map layers, and as the detection benchmark's region of interest."""

from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.datasets.nuscenes.index import read_json
from lidarpan.errors import FileError
from lidarpan.structures import Raster

LAYERS = ("drivable_area", "ped_crossing", "divider")
"""Named as nuScenes' layers are, so that the two datasets can be mixed."""
_DRIVABLE_LAYER, _CROSSING_LAYER, _DIVIDER_LAYER = range(len(LAYERS))
_MAX_RANGE = 50.0
_PIXELS_PER_METER = 10
_PIXELS_PER_CELL = 5
"""Pillow includes a polygon's outline. Sampling a finer image at the cell centers keeps that from enlarging areas."""
_DIVIDER_WIDTH = 1.0
_ROI_DISTANCE = 5.0
_MAX_MAP_EXTENT = 3000


def _parse_shapes(document: dict[str, Any]) -> list[tuple[int, np.ndarray]]:
    """Return the layer and the (V, 3) city-frame vertices of each polygon and painted lane boundary in `document`."""
    shapes = [(_DRIVABLE_LAYER, area["area_boundary"]) for area in document["drivable_areas"].values()]
    shapes += [
        (_CROSSING_LAYER, crossing["edge1"] + crossing["edge2"][::-1])
        for crossing in document.get("pedestrian_crossings", {}).values()
    ]
    shapes += [
        (_DIVIDER_LAYER, segment[f"{side}_lane_boundary"])
        for segment in document["lane_segments"].values()
        for side in ("left", "right")
        if segment[f"{side}_lane_mark_type"] != "NONE"
    ]
    return [
        (layer, np.array([[vertex[axis] for axis in "xyz"] for vertex in vertices], np.float64))
        for layer, vertices in shapes
        if len(vertices) > 1
    ]


def read_map_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the shapes of the vector map file `path`, as the arguments of `VectorMap`."""
    document = read_json(path)
    try:
        shapes = _parse_shapes(document)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"not a complete vector map ({error!r}). Download it again.", path=path) from error
    layers = np.array([layer for layer, _ in shapes], np.int8)
    if _DRIVABLE_LAYER not in layers or not all(np.isfinite(vertices).all() for _, vertices in shapes):
        raise FileError("expected at least one drivable area, and finite vertices. Download it again.", path=path)
    vertices = np.concatenate([shape_vertices for _, shape_vertices in shapes])
    if (extent := np.ptp(vertices, axis=0).max()) > _MAX_MAP_EXTENT:
        raise FileError(f"the map spans {extent:.0f} m; the limit for one log is {_MAX_MAP_EXTENT} m.", path=path)
    return {
        "layers": layers,
        "offsets": np.cumsum([0, *(len(vertices) for _, vertices in shapes)]),
        "vertices": vertices,
    }


class VectorMap:
    """S shapes with (S,) `layers`. Shape i has the city-frame (V, 3) `vertices` from `offsets[i]` to the next."""

    def __init__(self, layers: np.ndarray, offsets: np.ndarray, vertices: np.ndarray) -> None:
        self._layers = layers
        self._offsets = offsets
        self._vertices = vertices

    def _draw_layer(self, layer: int, vertex_pixels: np.ndarray, width: int, height: int) -> np.ndarray:
        """Return a (`height`, `width`) uint8 image of `layer`, with the vertices at the (V, 2) `vertex_pixels`."""
        from PIL import Image, ImageDraw

        image = Image.new("L", (width, height))
        draw = ImageDraw.Draw(image)
        for shape_index in np.flatnonzero(self._layers == layer):
            coordinates = vertex_pixels[self._offsets[shape_index] : self._offsets[shape_index + 1]].ravel().tolist()
            if layer == _DIVIDER_LAYER:
                draw.line(coordinates, fill=1, width=round(_DIVIDER_WIDTH * _PIXELS_PER_METER), joint="curve")
            else:
                draw.polygon(coordinates, fill=1, outline=1)
        return np.asarray(image)

    def rasterize_patch(self, city_from_ego: np.ndarray) -> Raster:
        """Return `LAYERS` within ±50 m of the (4, 4) pose `city_from_ego`, in the ego frame, in cells of 0.5 m."""
        ego_xy = (self._vertices - city_from_ego[:3, 3]) @ city_from_ego[:3, :2]
        vertex_pixels = np.floor((ego_xy + _MAX_RANGE) * _PIXELS_PER_METER).astype(np.int64)
        size = round(2 * _MAX_RANGE * _PIXELS_PER_METER)
        centers = slice(_PIXELS_PER_CELL // 2, None, _PIXELS_PER_CELL)
        images = [self._draw_layer(layer, vertex_pixels, size, size)[centers, centers] for layer in range(len(LAYERS))]
        return Raster.from_extent(np.array(images, np.int8), (-_MAX_RANGE, _MAX_RANGE) * 2)

    def build_region_of_interest(self) -> "RegionOfInterest":
        """Return the benchmark's region, with the bounds and rounding of the official raster."""
        xy = self._vertices[:, :2]
        drivable_xy = xy[np.repeat(self._layers == _DRIVABLE_LAYER, np.diff(self._offsets))]
        origin = np.floor(drivable_xy.min(axis=0))
        width, height = ((np.ceil(drivable_xy.max(axis=0)) - origin + 1) * _PIXELS_PER_METER).astype(int).tolist()
        vertex_pixels = np.round((xy - origin) * _PIXELS_PER_METER).astype(np.int64)
        return RegionOfInterest(self._draw_layer(_DRIVABLE_LAYER, vertex_pixels, width, height) > 0, origin)


class RegionOfInterest:
    """The pixels within 5 m of the (H, W) `drivable_mask`, a 0.1 m raster that starts at the city x and y `origin`.

    As in the benchmark, it ends at the raster's bounds.
    """

    def __init__(self, drivable_mask: np.ndarray, origin: np.ndarray) -> None:
        from scipy.spatial import KDTree

        self._drivable_mask = drivable_mask
        self._origin = origin
        # The nearest drivable pixel is on a boundary, so a search among those replaces a distance transform.
        padded = np.pad(drivable_mask, 1)
        is_interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        self._boundary_tree = KDTree(np.argwhere(drivable_mask & ~is_interior))

    def contains_points(self, city_xy: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the (N, 2) positions `city_xy`, in meters, that are in the region."""
        pixels = np.trunc((city_xy - self._origin) * _PIXELS_PER_METER)[:, ::-1]
        in_bounds = ((pixels >= 0) & (pixels < self._drivable_mask.shape)).all(axis=1)
        pixels = pixels[in_bounds].astype(np.intp)
        max_distance = _ROI_DISTANCE * _PIXELS_PER_METER
        distances, _ = self._boundary_tree.query(pixels, distance_upper_bound=max_distance + 1)
        is_inside = np.zeros(len(city_xy), bool)
        is_inside[in_bounds] = self._drivable_mask[pixels[:, 0], pixels[:, 1]] | (distances <= max_distance)
        return is_inside
