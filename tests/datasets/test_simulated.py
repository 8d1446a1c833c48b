from random import Random

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from lidarpan.cli.simulate import simulate_scan
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.simulated.generation import generate_scene
from lidarpan.datasets.simulated.ground import compute_ground_heights
from lidarpan.datasets.simulated.raycast import MAX_RANGE, Primitive, intersect_ground, intersect_primitives
from lidarpan.datasets.simulated.scene import to_record_array
from lidarpan.errors import InputError
from lidarpan_ops.cpu.boxes import compute_iou_matrix

STREETS = SimulatedStreets("train", SimulatorSettings(scene_frames=1))
CLASSES = STREETS.info.taxonomy.classes


@pytest.fixture(scope="module")
def frames():
    return [STREETS[index] for index in range(24)]


def test_frame_depends_only_on_seed_split_and_index():
    def generate_points(split="train", seed=0, index=3):
        return SimulatedStreets(split, SimulatorSettings(seed=seed, columns=128))[index].points

    first = generate_points()
    for other in (generate_points(split="val"), generate_points(seed=1), generate_points(index=2)):
        assert not np.array_equal(other, first)
    assert np.array_equal(generate_points(), first)
    assert len(list(SimulatedStreets("val", SimulatorSettings(val_frames=3, columns=16)))) == 3


def test_frames_contain_every_class_and_map_layer(frames):
    assert set(np.concatenate([frame.semantic for frame in frames]).tolist()) == {-1, *range(10)}
    assert set(np.concatenate([frame.boxes.label for frame in frames]).tolist()) == {0, 1, 2}
    assert np.any([frame.bev.values.any(axis=(1, 2)) for frame in frames], axis=0).all()
    for frame in frames:
        assert frame.points.dtype == np.float32 and frame.semantic.dtype == frame.instance.dtype == np.int32
        assert STREETS.info.sensor.compute_valid_mask(frame.points).all()
        assert 0 <= frame.points[:, 3].min() <= frame.points[:, 3].max() <= 1


def test_boxes_contain_their_points_and_do_not_overlap(frames):
    for frame in frames:
        object_mask = frame.instance > 0
        assert np.array_equal(object_mask, (frame.semantic >= 0) & (frame.semantic < 3))
        assert np.array_equal(np.unique(frame.instance[object_mask]), np.arange(len(frame.boxes)) + 1)
        boxes = frame.boxes[frame.instance[object_mask] - 1]
        assert np.array_equal(boxes.label, frame.semantic[object_mask])
        offset = frame.points[object_mask, :3] - boxes.center
        local = (offset[:, 0] + 1j * offset[:, 1]) * np.exp(-1j * boxes.yaw)
        assert (np.abs(np.column_stack([local.real, local.imag, offset[:, 2]])) < boxes.size / 2 + 0.03).all()
        assert np.triu(compute_iou_matrix(frame.boxes.geometry, frame.boxes.geometry, False), 1).max(initial=0) < 1e-5


def test_map_matches_point_labels(frames):
    semantic, intensity = (np.concatenate(x) for x in zip(*((f.semantic, f.points[:, 3]) for f in frames), strict=True))
    drivable, divider, crossing, walkway = np.hstack([frame.bev.sample_values(frame.points[:, :2]) for frame in frames])
    road = semantic == CLASSES.index("road")
    terrain = semantic == CLASSES.index("terrain")
    assert (drivable[road] != 0).mean() > 0.98
    assert (drivable[terrain] == 1).mean() < 0.03
    assert (walkway[road] == 1).mean() < 0.02
    assert (walkway[semantic == CLASSES.index("sidewalk")] == 1).mean() > 0.6
    # Paint covers half of a crossing, and about a tenth of the band around a dashed line.
    bright = intensity > 0.45
    assert bright[road & (crossing == 1)].mean() > 0.25
    assert bright[road & (divider == 1)].mean() > 0.05
    assert bright[road & (divider == 0) & (crossing == 0)].mean() < 0.02


def test_box_displacement_matches_velocity():
    streets = SimulatedStreets("train", SimulatorSettings(columns=512, interval=0.2))
    max_displacement = 0
    for first in range(0, 16, 2):
        before, after = (streets[i].boxes.apply_transform(streets.world_from_sensor(i)) for i in (first, first + 1))
        _, before_indices, after_indices = np.intersect1d(before.track, after.track, return_indices=True)
        displacement = (after.center[after_indices] - before.center[before_indices])[:, :2]
        np.testing.assert_allclose(
            displacement, 0.1 * (before.velocity[before_indices] + after.velocity[after_indices]), atol=0.02
        )
        np.testing.assert_allclose(after.size[after_indices], before.size[before_indices], atol=1e-4)
        max_displacement = max(max_displacement, np.hypot(*displacement.T).max(initial=0))
    assert max_displacement > 1


def march_rays(slopes, column_count, is_solid, sample_ranges):
    """Return the first of the horizontal `sample_ranges` at which `is_solid` is true along each ray."""
    azimuth = np.arange(column_count)[:, None, None] * 2 * np.pi / column_count
    solid = is_solid(
        *np.broadcast_arrays(
            sample_ranges * np.cos(azimuth), sample_ranges * np.sin(azimuth), sample_ranges * slopes[:, None]
        )
    )
    return np.where(solid.any(axis=2), sample_ranges[solid.argmax(axis=2)], MAX_RANGE)


@pytest.mark.parametrize(
    "shape", [(0, 0, 0, 0, 0, 0), (1, 1, 1, 0, 0, 0), (1, 0, 1, 0, 0, 0), (0.5, 0.5, 0.4, 0.4, 0.2, -0.5)]
)
def test_primitive_intersection_matches_ray_marching(shape):
    primitive = Primitive(0.5, -0.3, 1, 2, 1.2, 0.9, 0, 0.3, 0, 0, *shape)
    body = np.array([[5, 0.5, -1.7, 0.7]])

    def is_solid(x, y, z):
        local = (x - 5 + 1j * (y - 0.5)) * np.exp(-0.7j)
        up = z + 1.7 - primitive.z
        u = (local.real - primitive.x - primitive.shear * up) / 2
        v = (local.imag - primitive.y) / 1.2
        w = up / 0.9
        box = (
            (abs(w) < 1)
            & (abs(u) < 1 - primitive.taper_x * (w + 1) / 2)
            & (abs(v) < 1 - primitive.taper_y * (w + 1) / 2)
        )
        return box & (primitive.round_x * u**2 + primitive.round_y * v**2 + primitive.round_z * w**2 < 1)

    slopes = np.linspace(-0.45, 0.1, 12)
    indices = np.zeros(1, np.int64)
    ranges = np.full((96, 12), MAX_RANGE)
    hits = np.full((96, 12), -2, np.int32)
    intersect_primitives(to_record_array([primitive]), indices, body, indices, slopes, 0, ranges, hits)
    assert (hits == 0).sum() > 40
    assert (np.abs(ranges - march_rays(slopes, 96, is_solid, np.arange(2, 9, 0.003))) > 0.0031).sum() <= 1


@pytest.mark.parametrize("seed", range(3))
def test_ground_intersection_matches_ray_marching(seed):
    scene = generate_scene(Random(seed), 0)
    slopes = np.linspace(-0.4, -0.1, 12)

    def is_solid(x, y, z):
        return z + 1.8 < compute_ground_heights(
            scene.road_records, scene.terrain, np.column_stack([x.ravel(), y.ravel()])
        ).reshape(z.shape)

    ranges = np.empty((48, 12))
    hits = np.empty((48, 12), np.int32)
    intersect_ground(scene.road_records, scene.terrain, np.array([0, 0, 1.8, 0]), slopes, ranges, hits)
    error = np.abs(
        np.where(ranges < 30, ranges, MAX_RANGE) - march_rays(slopes, 48, is_solid, np.arange(1.5, 30, 0.02))
    )
    assert (error < 0.04).mean() > 0.98


def count_beams(sample):
    x, y, z = sample.points[:, :3].T
    return 1 + (np.diff(np.sort(z / np.hypot(x, y))) > 1e-4).sum()


def test_sensor_is_sampled_per_scene():
    streets = SimulatedStreets("train", SimulatorSettings(beams=[16, 40, 128], columns=256, scene_frames=1))
    assert {count_beams(streets[index]) for index in range(12)} == {16, 40, 128}
    randomized = SimulatedStreets("train", SimulatorSettings(randomise_sensor=True, columns=256, scene_frames=1))
    road_intensities = [
        sample.points[sample.semantic == 3, 3].mean() for sample in map(randomized.__getitem__, range(12))
    ]
    assert min(road_intensities) < 0.12 and max(road_intensities) > 0.2


@pytest.mark.parametrize("values", [{"beams": 8}, {"beams": []}, {"beams": [32, 200]}, {"scene_frames": 500}])
def test_invalid_settings_error_names_key(values):
    with pytest.raises(InputError, match=next(iter(values))):
        SimulatorSettings.parse(values, "config")


def test_intensity_quartiles_match_semantickitti(frames, real_data):
    scans = [path for path in sorted(real_data.glob("semantickitti/**/velodyne/*.bin")) if path.parts[-3] != "08"]
    real_intensity = np.concatenate([np.fromfile(path, np.float32)[3::4] for path in scans])
    labels = np.concatenate([np.fromfile(p.parents[1] / "labels" / f"{p.stem}.label", np.uint16)[::2] for p in scans])
    raw_ids = {"vehicle": 10, "road": 40, "sidewalk": 48, "building": 50, "fence": 51, "vegetation": 70, "terrain": 72}
    for name, raw_id in raw_ids.items():
        simulated_intensity = np.concatenate(
            [frame.points[frame.semantic == CLASSES.index(name), 3] for frame in frames]
        )
        quartiles = [
            np.percentile(values, [25, 50, 75]) for values in (simulated_intensity, real_intensity[labels == raw_id])
        ]
        np.testing.assert_allclose(*quartiles, atol=0.08, err_msg=name)


def test_simulate_command_writes_scan(tmp_path):
    app = typer.Typer()
    app.command()(simulate_scan)
    result = CliRunner().invoke(app, ["--out", str(tmp_path / "scan.bin"), "--beams", "16", "--frame", "3"])
    assert result.exit_code == 0, result.output
    expected = SimulatedStreets("val", SimulatorSettings(beams=16))[3].points[:, :4]
    assert np.array_equal(np.fromfile(tmp_path / "scan.bin", np.float32).reshape(-1, 4), expected)


def test_negative_index_gives_metadata_of_last_frame():
    dataset = SimulatedStreets("val", SimulatorSettings(val_frames=3, beams=16))
    metadata = dataset.get_frame_metadata(-1)
    assert (metadata.scene, metadata.time) == ("1", 0)
