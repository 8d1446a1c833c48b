"""Converts a generated scene to arrays and renders labeled scans and color panoramas of it."""

import math
from itertools import chain

import numpy as np

from lidarpan.datasets.simulated.ground import TWO_WHEELER, compute_ground_heights, rasterize_map
from lidarpan.datasets.simulated.lidar import Lidar
from lidarpan.datasets.simulated.raycast import (
    CABIN,
    FACADE,
    MATTE,
    intersect_ground,
    intersect_primitives,
    simulate_returns,
)
from lidarpan.datasets.simulated.scene import Scene, to_record_array
from lidarpan.datasets.simulated.shading import Appearance, shade_hits
from lidarpan.structures import Boxes, Raster, Sample
from lidarpan_ops.cpu.boxes import compute_iou_matrix

MAP_RANGE = 51.2
_MAP_CELL_COUNT = 410
_BOX_MARGIN = 0.05
"""Boxes are this much larger than their object on each side, since range noise displaces surface points."""
_EGO_BOUNDS = (0.0, 0.0, 0.0, 5.5, 2.9, 1.0)
"""The center and size of the box around the sensor that other actors must not overlap."""


class World:
    def __init__(self, scene: Scene, times: np.ndarray) -> None:
        """Convert `scene` to arrays. Of actors that collide at any of `times`, only the first is kept."""
        self._scene = scene
        primitive_counts = np.array([len(shape) for shape in scene.shapes])
        primitives = to_record_array(list(chain.from_iterable(scene.shapes)))
        start_indices = (np.cumsum(primitive_counts) - primitive_counts)[1:]
        self.body_labels = np.append(-1, primitives["label"][start_indices]).astype(np.int64)
        """(B,) the class of each body."""
        self._bounds = np.vstack([_EGO_BOUNDS, _compute_body_bounds(primitives, start_indices)])
        self._states = np.array([body.compute_state(0) for body in scene.bodies])
        self._moving_indices = [index for index, body in enumerate(scene.bodies) if body.speed or body.lateral_speed]
        self._is_thing = (self.body_labels >= 0) & (self.body_labels <= TWO_WHEELER)
        actor_indices = np.append(0, np.flatnonzero(self._is_thing))
        collision_matrix = np.zeros((len(actor_indices), len(actor_indices)), bool)
        for time in times:
            boxes = self._compute_boxes(self._compute_states(time)[actor_indices, :4], actor_indices)
            boxes[0, 6] -= scene.bodies[0].yaw_offset
            collision_matrix |= compute_iou_matrix(boxes, boxes, False) > 0
        keep_mask = np.ones(len(primitive_counts), bool)
        for later, earlier in actor_indices[np.argwhere(np.tril(collision_matrix, -1))]:
            keep_mask[later] &= not keep_mask[earlier]
        self._primitives = primitives
        self._body_indices = np.repeat(np.arange(len(primitive_counts)), primitive_counts)
        self._active_primitives = np.flatnonzero(keep_mask[self._body_indices])

    def _compute_states(self, time: float) -> np.ndarray:
        """Return (B, 6) x, y, ground height, yaw and xy velocity of each body at `time`, in the world frame."""
        states = self._states.copy()
        for index in self._moving_indices:
            states[index] = self._scene.bodies[index].compute_state(time)
        return np.insert(
            states, 2, compute_ground_heights(self._scene.road_records, self._scene.terrain, states), axis=1
        )

    def _compute_boxes(self, poses: np.ndarray, body_indices: np.ndarray) -> np.ndarray:
        """Return the (M, 7) boxes of the bodies `body_indices` at (M, 4) `poses`."""
        bounds = self._bounds[body_indices]
        offset = (bounds[:, 0] + 1j * bounds[:, 1]) * np.exp(1j * poses[:, 3])
        center = poses[:, :3] + np.column_stack([offset.real, offset.imag, bounds[:, 2]])
        return np.column_stack([center, bounds[:, 3:], (poses[:, 3] + math.pi) % math.tau - math.pi])

    def compute_sensor_pose(self, time: float, lidar: Lidar) -> np.ndarray:
        """Return the (4, 4) world-from-sensor pose of `lidar` at `time` seconds."""
        x, y, z, yaw = self._compute_states(time)[0, :4]
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z + lidar.height], [0, 0, 0, 1]])

    def _compute_relative_poses(self, states: np.ndarray, height: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (4,) world pose of a sensor `height` meters above the ego vehicle's origin, and the (B, 4) poses
        of the bodies with `states` in its frame.
        """
        pose = states[0, :4] + [0, 0, height, 0]
        body_poses = states[:, :4] - pose
        body_poses[:, :2] = body_poses[:, :2] @ _build_rotation(pose[3])
        return pose, body_poses

    def _cast_rays(
        self,
        primitives: np.ndarray,
        pose: np.ndarray,
        body_poses: np.ndarray,
        column_count: int,
        slopes: np.ndarray,
        key: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (`column_count`, beams) ranges and hits of the rays with `slopes` from a sensor at `pose`."""
        ranges = np.empty((column_count, len(slopes)))
        hits = np.empty(ranges.shape, np.int32)
        intersect_ground(self._scene.road_records, self._scene.terrain, pose, slopes, ranges, hits)
        # Test primitives from near to far, so that occluded rays are skipped.
        order = self._active_primitives[
            np.argsort(np.hypot(*body_poses[self._body_indices[self._active_primitives], :2].T), kind="stable")
        ]
        intersect_primitives(primitives, self._body_indices, body_poses, order, slopes, key, ranges, hits)
        return ranges, hits

    def render_panorama(
        self, time: float, height: float, column_count: int, slopes: np.ndarray, appearance: Appearance, key: int
    ) -> np.ndarray:
        """Return the (`column_count`, rows, 3) uint8 colors seen at `time` seconds from `height` meters above ground.

        Columns are evenly spaced in azimuth from +x, and rows have the elevation tangents `slopes`, ascending.
        `appearance` gives the colors and lighting, and `key` seeds the gaps in foliage and fences.
        """
        scene = self._scene
        pose, body_poses = self._compute_relative_poses(self._compute_states(time), height)
        opaque_primitives = self._primitives.copy()
        opaque_primitives["material"][np.isin(opaque_primitives["material"], (CABIN, FACADE))] = MATTE
        ranges, hits = self._cast_rays(opaque_primitives, pose, body_poses, column_count, slopes, key)
        return shade_hits(
            scene.road_records,
            scene.terrain,
            scene.land_cover,
            self._primitives,
            self._body_indices,
            body_poses,
            pose,
            appearance,
            slopes,
            ranges,
            hits,
        )

    def render_scan(self, name: str, time: float, lidar: Lidar, key: int) -> Sample:
        """Render the labeled sample `name` from `lidar` at `time` seconds, in the sensor frame.

        `key` seeds the noise.
        """
        roads = self._scene.road_records
        terrain = self._scene.terrain
        land_cover = self._scene.land_cover
        states = self._compute_states(time)
        pose, poses = self._compute_relative_poses(states, lidar.height)
        ranges, hits = self._cast_rays(self._primitives, pose, poses, lidar.columns, lidar.slopes, key)
        points, semantic, point_bodies = simulate_returns(
            roads, terrain, land_cover, self._primitives, self._body_indices, pose, lidar, key, ranges, hits
        )

        visible_bodies = np.flatnonzero(self._is_thing & (np.bincount(point_bodies, minlength=len(poses)) > 0))
        instance_by_body = np.zeros(len(poses), np.int32)
        instance_by_body[visible_bodies] = np.arange(1, len(visible_bodies) + 1)
        geometry = self._compute_boxes(poses[visible_bodies], visible_bodies)
        velocity = states[visible_bodies, 4:] @ _build_rotation(pose[3])
        boxes = Boxes(
            geometry.astype(np.float32),
            self.body_labels[visible_bodies],
            velocity=velocity.astype(np.float32),
            track=visible_bodies,
        )
        layers = rasterize_map(roads, terrain.corner_radius, land_cover, pose, MAP_RANGE, _MAP_CELL_COUNT)
        bev = Raster.from_extent(layers, (-MAP_RANGE, MAP_RANGE, -MAP_RANGE, MAP_RANGE))
        return Sample(name, points, semantic, instance_by_body.take(point_bodies), boxes=boxes, bev=bev)


def _build_rotation(yaw: float) -> np.ndarray:
    return np.array([[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]])


def _compute_body_bounds(primitives: np.ndarray, start_indices: np.ndarray) -> np.ndarray:
    """Return the (B, 6) center and size, in its own frame, of each body whose primitives begin at `start_indices`."""
    center = np.column_stack([primitives["x"], primitives["y"], primitives["z"]])
    half_size = np.column_stack([primitives["half_x"], primitives["half_y"], primitives["half_z"]])
    shear = primitives["shear"] * primitives["half_z"]
    low = center - half_size
    high = center + half_size
    taper_offset = primitives["half_x"] * primitives["taper_x"]
    low[:, 0] += np.minimum(-shear, shear + taper_offset)
    high[:, 0] += np.maximum(-shear, shear - taper_offset)
    low = np.minimum.reduceat(low, start_indices)
    high = np.maximum.reduceat(high, start_indices)
    low[:, :2] -= _BOX_MARGIN
    high += _BOX_MARGIN
    return np.hstack([(low + high) / 2, high - low])
