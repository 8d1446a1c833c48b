from dataclasses import replace

import numpy as np
import pytest
import shapely

from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.dropout import adjust_intensity, estimate_beam_indices, ignore_empty_boxes, sample_beam_mask
from lidarpan.augment.gt_sampling import paste_objects
from lidarpan.augment.mixing import apply_laser_mix, apply_polar_mix
from lidarpan.augment.object_noise import perturb_objects
from lidarpan.augment.pipeline import Augmenter, AugmentSettings
from lidarpan.augment.transform import transform_sample
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.errors import InputError
from lidarpan.structures import Boxes, Grid, Raster, Sample, Taxonomy

DATASET = SimulatedStreets("train", SimulatorSettings(columns=512, scene_frames=1))
TAXONOMY = DATASET.info.taxonomy
GRID = DATASET.info.grid
ROAD = TAXONOMY.labels.index("road")
TARGET_COUNTS = np.array([60, 40, 40, *[0] * 7])
ALL_AUGMENTATIONS = AugmentSettings(
    object_shift=0.3, object_rotation=0.3, paste={"count": 30}, polar_mix=0.3, laser_mix=0.3,
    drop_beams=0.5, drop_points=0.3, intensity_gain=1.5, intensity_gamma=2, drop_intensity=0.2,
)  # fmt: skip
LABEL_SETS = {
    "all": {},
    "boxes": {"semantic": None, "instance": None, "bev": None},
    "instances": {"boxes": None, "bev": None},
    "classes": {"boxes": None, "instance": None},
    "none": {"boxes": None, "instance": None, "semantic": None, "bev": None},
}
FRONT_REGION = Raster.from_extent(np.ones((1, 100, 50), np.int8), (0, 50, -50, 50))
make_rng = np.random.default_rng


@pytest.fixture(scope="module")
def frames():
    """Read-only frames whose intensity encodes each point's ground-truth class, so that it is known without labels."""
    samples = [DATASET[index] for index in range(8)]
    for sample in samples:
        sample.points[:, 3] = (sample.semantic + 1) / 16
        for array in (sample.points, sample.semantic, sample.instance, sample.boxes.geometry, sample.bev.values):
            array.flags.writeable = False
    return samples


@pytest.fixture(scope="module")
def databases(frames):
    return {
        label_set: ObjectDatabase.from_samples((replace(frame, **removed_fields) for frame in frames), TAXONOMY, 5, 100)
        for label_set, removed_fields in LABEL_SETS.items()
    }


def decode_true_class(sample):
    return np.round(sample.points[:, 3] * 16).astype(int) - 1


def to_box_frame(points, box):
    local_xy = (points[:, 0] - box[0] + 1j * (points[:, 1] - box[1])) * np.exp(-1j * box[6])
    return np.column_stack([local_xy.real, local_xy.imag, points[:, 2] - box[2]])


def is_inside_box(points, box, margin=0.0):
    return (np.abs(to_box_frame(points, box)) <= box[3:6] / 2 + margin).all(axis=1)


def assert_labels_consistent(sample):
    """Assert that the label invariants of simulated frames hold for the augmented `sample`."""
    if sample.instance is not None:
        pairs = np.unique(sample.instance[sample.instance > 0] * 16 + sample.semantic[sample.instance > 0])
        assert len(pairs) == len(np.unique(pairs // 16))
    if sample.boxes is not None:
        boxes = sample.boxes[sample.boxes.label >= 0]
        polygons = shapely.polygons(boxes.compute_bev_corners())
        assert np.triu(shapely.area(shapely.intersection(polygons[:, None], polygons)), 1).max(initial=0) < 0.01
        if boxes.velocity is not None:
            moving = boxes[np.hypot(*boxes.velocity.T) > 0.5]
            heading_error = np.angle((moving.velocity[:, 0] + 1j * moving.velocity[:, 1]) * np.exp(-1j * moving.yaw))
            assert np.abs(heading_error).max(initial=0) < 0.01
    if sample.boxes is not None and sample.instance is not None:
        for instance_id in np.unique(sample.instance)[1:]:
            point_indices = np.flatnonzero(sample.instance == instance_id)
            nearest_boxes = sample.boxes[
                np.argsort(np.hypot(*(sample.boxes.center - sample.points[point_indices[0], :3]).T[:2]))[:12]
            ]
            contains_instance = np.array(
                [is_inside_box(sample.points[point_indices], box, 0.05).all() for box in nearest_boxes.geometry]
            )
            assert set(nearest_boxes.label[contains_instance].tolist()) & {sample.semantic[point_indices[0]], -1}
    if sample.bev is not None and sample.semantic is not None:
        drivable = sample.bev.sample_values(sample.points[sample.semantic == ROAD, :2])[0]
        assert (drivable == 0).sum() <= 0.04 * len(drivable)


def test_transform_sample_matches_analytic_values():
    boxes = Boxes(np.float32([[1, 0, 0, 4, 2, 1, 0]]), np.array([0]), velocity=np.float32([[3, 1]]))
    sample = Sample("a", np.float32([[1, 2, 3, 0.5, 0.1]]), boxes=boxes, annotated_region=FRONT_REGION)
    actual = transform_sample(sample, np.array([[0, 2, 0, 0], [2, 0, 0, 1], [0, 0, 2, 0], [0, 0, 0, 1.0]]))
    np.testing.assert_allclose(actual.points, [[4, 3, 6, 0.5, 0.1]])
    np.testing.assert_allclose(actual.boxes.geometry, [[0, 3, 0, 8, 4, 2, np.pi / 2]])
    np.testing.assert_allclose(actual.boxes.velocity, [[2, 6]])
    assert actual.annotated_region.sample_values(np.array([[0, 2], [0, 0]])).tolist() == [[1, -1]]


def test_default_transforms_keep_scene_in_forward_facing_grid():
    def compute_min_forward_component(grid):
        augmenter = Augmenter(AugmentSettings(), TAXONOMY, grid)
        transforms = np.array([augmenter.sample_transform(make_rng(seed)) for seed in range(60)])
        assert set(np.sign(np.linalg.det(transforms))) == {-1, 1}
        return transforms[:, 0, 0].min()

    assert compute_min_forward_component(Grid(low=(0, -40, -3), high=(70.4, 40, 1), voxel=(1, 1, 1))) > 0.65
    assert compute_min_forward_component(GRID) < -0.9


@pytest.mark.parametrize("seed", range(12))
def test_full_pipeline_keeps_labels_consistent(frames, databases, seed):
    augmenter = Augmenter(ALL_AUGMENTATIONS, TAXONOMY, GRID)
    assert_labels_consistent(
        augmenter(frames[seed % 8], make_rng(seed), lambda: frames[(seed + 3) % 8], databases["all"])
    )


@pytest.mark.parametrize("partner_labels", LABEL_SETS)
@pytest.mark.parametrize("sample_labels", LABEL_SETS)
def test_pipeline_supports_all_label_set_combinations(frames, databases, sample_labels, partner_labels):
    settings = ALL_AUGMENTATIONS.model_copy(update={"intensity_gain": 1, "intensity_gamma": 1, "drop_intensity": 0})
    augmenter = Augmenter(settings, TAXONOMY, GRID)
    partner = replace(frames[1], **LABEL_SETS[partner_labels])
    for seed in range(4):
        result = augmenter(
            replace(frames[0], **LABEL_SETS[sample_labels]), make_rng(seed), lambda: partner, databases[partner_labels]
        )
        if result.semantic is not None:
            labeled_mask = result.semantic >= 0
            assert (result.semantic[labeled_mask] != decode_true_class(result)[labeled_mask]).mean() <= (
                partner_labels == "boxes"
            ) * 0.003
        if result.boxes is not None:
            # Every object inside the annotated region must have a box.
            thing_points = result.points[np.isin(decode_true_class(result), [0, 1, 2])]
            if result.annotated_region is not None:
                thing_points = thing_points[result.annotated_region.sample_values(thing_points[:, :2])[0] == 1]
            has_box = np.any([is_inside_box(thing_points, box, 0.12) for box in result.boxes.geometry], axis=0)
            assert (~has_box).sum() <= 0.002 * len(thing_points)


@pytest.mark.parametrize("point_count", [0, 1])
def test_pipeline_handles_empty_and_single_point_frames(frames, databases, point_count):
    empty = replace(frames[0].select_points(np.arange(point_count)), boxes=frames[0].boxes[:0])
    for seed in range(8):
        result = Augmenter(ALL_AUGMENTATIONS, TAXONOMY, GRID)(empty, make_rng(seed), lambda: empty, databases["all"])
        assert len(result.points) <= point_count and len(result.boxes) == 0


def test_perturb_objects_moves_points_with_boxes(frames):
    before = frames[2]
    after = perturb_objects(before, TAXONOMY, 0.4, 0.3, make_rng(0))
    assert (after.boxes.yaw != before.boxes.yaw).mean() > 0.6
    for index, (old_box, new_box) in enumerate(zip(before.boxes.geometry, after.boxes.geometry, strict=True)):
        points = [sample.points[sample.instance == index + 1] for sample in (before, after)]
        np.testing.assert_allclose(to_box_frame(points[1], new_box), to_box_frame(points[0], old_box), atol=1e-4)
    assert np.isin(after.points[after.instance == 0, 0], before.points[before.instance == 0, 0]).all()
    assert_labels_consistent(after)


@pytest.mark.parametrize("label_set", ["all", "instances"])
def test_paste_objects_uses_free_ground_in_annotated_region(frames, databases, label_set):
    errors = []
    for seed, frame in enumerate(frames):
        # Raise the ground, so that objects pasted at their original height fail the test.
        frame = replace(frame, annotated_region=FRONT_REGION, points=frame.points + np.float32([0, 0, 0.4, 0, 0]))
        result = paste_objects(frame, TAXONOMY, databases[label_set], TARGET_COUNTS, np.pi, make_rng(seed))
        added_boxes = result.boxes[len(frame.boxes) :]
        assert len(added_boxes) == result.instance.max() - frame.instance.max() > 3
        assert ((added_boxes.label >= 0) == (label_set == "all")).all() and added_boxes.compute_bev_corners()[
            ..., 0
        ].min() >= 0
        for instance_id, box in enumerate(added_boxes.geometry, frame.instance.max() + 1):
            interior_mask = is_inside_box(result.points, box, -0.01) & (
                result.points[:, 2] > box[2] - box[5] / 2 + 0.16
            )
            assert (result.instance[interior_mask] == instance_id).all()
            ground = frame.points[np.isin(frame.semantic, [3, 4, 5])]
            errors.append(ground[np.hypot(*(ground[:, :2] - box[:2]).T).argmin(), 2] - (box[2] - box[5] / 2))
    assert np.percentile(np.abs(errors), 90) < 0.2


def test_paste_objects_adds_only_missing_class_counts(frames, databases):
    existing_counts = np.bincount(frames[0].boxes.label, minlength=10)
    target_counts = existing_counts + 4 * (np.arange(10) == 1)
    results = [
        paste_objects(frames[0], TAXONOMY, databases["all"], target_counts, 3, make_rng(seed)) for seed in range(12)
    ]
    added_labels = [result.boxes.label[len(frames[0].boxes) :].tolist() for result in results]
    assert max(added_labels, key=len) == [1] * 4 and {label for labels in added_labels for label in labels} == {1}
    with pytest.raises(InputError, match=r"'car'.*vehicle"):
        Augmenter(AugmentSettings(paste={"counts": {"car": 2}}), TAXONOMY, GRID)


def test_paste_objects_includes_past_sweeps_of_moving_object():
    taxonomy = Taxonomy(things=("car", "bus"), stuff=("road",), coarse={"vehicle": ("car", "bus")}, boxes=("vehicle",))
    x, y = np.mgrid[-20:20:0.4, -20:20:0.4].reshape(2, -1)
    ground = np.column_stack([x, y, np.full_like(x, -1.7), 0 * x, 0.5 * (x > 0)]).astype(np.float32)
    car = np.float32([[10 - 8 * time_lag, 0, -1, 1, time_lag] for time_lag in (0, 0.25, 0.5)])
    boxes = Boxes(np.float32([[10, 0, -1, 2, 2, 1.4, 0]]), np.array([0]), velocity=np.float32([[8, 0]]))
    source = Sample("a", np.vstack([car, ground]), boxes=boxes)
    database = ObjectDatabase.from_samples([source], taxonomy, 1, 1)
    target = Sample("b", ground, np.full(len(ground), 2, np.int32), boxes=boxes[:0])
    result = paste_objects(target, taxonomy, database, np.array([0, 0, 0, 1]), np.pi, make_rng(0))
    pasted_mask = result.points[:, 3] == 1
    assert result.semantic[pasted_mask].tolist() == [3, -1, -1] and result.boxes.label.tolist() == [0]
    compensated_xy = result.points[pasted_mask, :2] + result.points[pasted_mask, 4:] * result.boxes.velocity
    np.testing.assert_allclose(compensated_xy, result.boxes.center[[0, 0, 0], :2], atol=1e-4)
    assert perturb_objects(source, taxonomy, 1, 1, make_rng(0)) is source


@pytest.mark.parametrize("apply_mix", [apply_polar_mix, apply_laser_mix])
def test_mixing_preserves_complete_boxes_and_map_labels(frames, apply_mix):
    complete_box_count = 0
    for seed in range(4):
        sources = [
            replace(frame, points=frame.points + np.float32([0, 0, 0, 0, source_id]))
            for source_id, frame in enumerate((frames[seed], frames[seed + 4]))
        ]
        result = apply_mix(*sources, make_rng(seed))
        assert_labels_consistent(result)
        assert 0.1 < result.points[:, 4].mean() < 0.9
        complete_box_count += (result.boxes.label >= 0).sum()
        for box in result.boxes[result.boxes.label >= 0].geometry:
            (source,) = [source for source in sources if (source.boxes.geometry == box).all(axis=1).any()]
            assert np.array_equal(
                result.points[is_inside_box(result.points, box)], source.points[is_inside_box(source.points, box)]
            )
        for source_id, source in enumerate(sources):
            xy = result.points[result.points[:, 4] == source_id, :2]
            mixed = result.bev.sample_values(xy)
            assert ((mixed == source.bev.sample_values(xy)) | (mixed == -1)).all()
            assert (mixed >= 0).mean() > (0.9 if apply_mix is apply_polar_mix else 0.5)
    assert complete_box_count > 20


def test_beam_dropout_removes_entire_beams(frames):
    points = frames[0].points
    expected_beams = np.unique(np.round(points[:, 2] / np.hypot(*points[:, :2].T), 3), return_inverse=True)[1]
    assert np.array_equal(estimate_beam_indices(points), expected_beams)
    kept_beams = [np.unique(expected_beams[sample_beam_mask(points, make_rng(seed))]) for seed in range(8)]
    assert {(len(beams), *set(np.diff(beams))) for beams in kept_beams} == {(32, 2), (16, 4)}


def test_beam_dropout_halves_a_real_scan(real_data):
    points = np.fromfile(min(real_data.glob("nuscenes/**/*.pcd.bin")), np.float32).reshape(-1, 5)
    points = points[np.hypot(*points[:, :2].T) > 2]
    rings = points[:, 4].astype(int)
    points[:, 4] = 0
    keep_mask = sample_beam_mask(points, make_rng(0))
    kept_fractions = np.bincount(rings, keep_mask) / np.maximum(np.bincount(rings), 1)
    assert 30 <= estimate_beam_indices(points).max() + 1 <= 34 and 0.4 < keep_mask.mean() < 0.6
    assert np.maximum(kept_fractions, 1 - kept_fractions).mean() > 0.85


def test_point_dropout_marks_empty_boxes_ignored(frames):
    augmenter = Augmenter(AugmentSettings(drop_points=0.99), TAXONOMY, GRID)
    result = min((augmenter(frames[0], make_rng(seed)) for seed in range(5)), key=lambda sample: len(sample.points))
    is_empty = np.array([not is_inside_box(result.points, box).any() for box in result.boxes.geometry])
    assert is_empty.any() and np.array_equal(result.boxes.label, np.where(is_empty, -1, frames[0].boxes.label))


def test_ignore_empty_boxes_keeps_nested_box():
    boxes = Boxes(
        np.array([[5, 0, 0, 6, 2, 2, 0], [5, 0, 0, 2, 1, 1, 0], [7, 0, 0, 1, 1, 1, 0]], np.float32), np.arange(3)
    )
    sample = Sample("rack", np.array([[5, 0, 0, 0, 0]], np.float32), boxes=boxes)
    assert ignore_empty_boxes(sample).boxes.label.tolist() == [0, 1, -1]


def test_intensity_gain_gamma_and_dropout_match_formula(frames):
    points = make_rng(0).random((100, 5), np.float32)
    expected = np.minimum(1.5 * points[:, 3] ** 2, 1)
    adjust_intensity(points, 1.5, 2)
    np.testing.assert_allclose(points[:, 3], expected, atol=1e-3)
    assert not Augmenter(AugmentSettings(drop_intensity=1), TAXONOMY, GRID)(frames[0], make_rng(0)).points[:, 3].any()
