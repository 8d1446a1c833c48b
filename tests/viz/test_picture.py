from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from lidarpan.inference.ground import SensorPose
from lidarpan.io.scans import scan_from_array
from lidarpan.structures import Boxes, Prediction, Scan, Taxonomy
from lidarpan.structures.colors import assign_class_colors
from lidarpan.utils.outputs import is_generated_png
from lidarpan.viz.canvas import Canvas
from lidarpan.viz.picture import save_picture
from lidarpan.viz.projection import PerspectiveView, TopView, create_panel_image, draw_map_layers, draw_points
from lidarpan.viz.scene import Scene

pytestmark = pytest.mark.filterwarnings("error")

TAXONOMY = Taxonomy(things=("pedestrian",), stuff=("vegetation", "pole"), map_layers=("drivable_area", "divider"))
# A hedge along y = 0 in front of the sensor, and a person to its left at the far end.
POINTS = np.float32([[x, 0, -1, 0.5, 0] for x in np.linspace(5, 45, 300)] + [[40, 10, 0, 0.5, 0]] * 20)
PREDICTION = Prediction(
    TAXONOMY,
    Boxes(np.float32([[40, 10, 0, 2, 1, 1.8, 0]]), np.array([0]), np.float32([0.9])),
    np.repeat(np.int32([1, 0]), [300, 20]),
    np.repeat(np.int32([0, 1]), [300, 20]),
    np.stack([np.ones((10, 10)), np.eye(10)]).astype(np.float32),
    (0, 50, -25, 25),
)


@pytest.fixture
def renderer(tmp_path, monkeypatch):
    """A function that saves a picture and returns its pixels and all its text."""
    canvases = []
    save = Canvas.save_png
    monkeypatch.setattr(Canvas, "save_png", lambda canvas, path: (canvases.append(canvas), save(canvas, path)))

    def render_picture(points=POINTS, title="scan", origin=None, **changes):
        save_picture(Scan(points, origin=origin), replace(PREDICTION, **changes), tmp_path / "new" / "a.png", title)
        assert [path.name for path in (tmp_path / "new").iterdir()] == ["a.png"]
        with Image.open(tmp_path / "new" / "a.png") as image:
            assert image.format == "PNG"
            return np.asarray(image).astype(int), [text.get_text() for text in canvases[-1].figure.findobj(Text)]

    return render_picture


def test_classes_are_drawn_at_correct_positions_and_fill_view(renderer):
    pixels, texts = renderer()
    red, green, blue = np.moveaxis(pixels[104:1104, 64:1184], -1, 0)
    hedge_y, hedge_x = np.nonzero((green > red + 40) & (green > blue + 30))
    person_y, person_x = np.nonzero((red > green + 100) & (red > blue + 100))
    pixels_per_meter = np.ptp(hedge_x) / 40
    assert np.ptp(hedge_x) > 950
    assert (person_x.mean() - hedge_x.min()) / pixels_per_meter == pytest.approx(35, abs=0.5)
    assert (hedge_y.mean() - person_y.mean()) / pixels_per_meter == pytest.approx(10, abs=0.2)
    assert (person_x.max() - hedge_x.min()) / pixels_per_meter > 36.3, "the arrowhead is at the front"
    assert (person_x.min() - hedge_x.min()) / pixels_per_meter > 33.8
    legend = "|".join(texts)
    assert "Points|pedestrian|20|vegetation|300|Boxes|pedestrian|1|Map|drivable_area|2,500 m²|divider|250 m²" in legend
    assert {"Instances: 1", "x (m)", "y (m)", "5 m", "From behind and above, facing +x"} <= set(texts)


@pytest.mark.parametrize(
    ("origin", "tilt", "height"),
    [((512_345, -5_403_210, 300), 0, 0), (None, 25, 0), (None, 0, 40), ((512_345, 5_403_210, 300), 25, 0)],
)
def test_panels_are_invariant_to_origin_tilt_and_height(renderer, origin, tilt, height):
    sine = np.sin(np.radians(tilt))
    cosine = np.cos(np.radians(tilt))
    rotation = np.array([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]])
    offset = np.array(origin or (0, 0, 0))
    points = POINTS.copy()
    geometry = PREDICTION.boxes.geometry.astype(np.float64)
    points[:, :3] = (points[:, :3] - [0, 0, height]) @ rotation
    geometry[:, :3] = (geometry[:, :3] - [0, 0, height]) @ rotation + offset
    transformed_pixels, texts = renderer(
        points,
        origin=origin,
        boxes=replace(PREDICTION.boxes, geometry=geometry),
        bev_extent=tuple(PREDICTION.bev_extent + (rotation @ offset)[[0, 0, 1, 1]]),
        rotation=rotation if tilt else None,
    )
    actual, expected = (np.ptp(pixels[104:1104], axis=-1) > 60 for pixels in (transformed_pixels, renderer()[0]))
    for columns in (slice(64, 1184), slice(1208, 1976)):
        assert (actual ^ expected)[:, columns].sum() < 0.02 * expected[:, columns].sum()
    assert ("leveled by 25.0°" in "|".join(texts)) == bool(tilt)
    if origin and not tilt:
        assert {"x counts from 512,000 m and y from −5,404,000 m", "380", "800"} <= set(texts)


@pytest.mark.parametrize(
    ("changes", "absent"),
    [
        ({"bev": None, "bev_extent": None}, {"Map"}),
        ({"boxes": None, "instance": None}, {"Boxes", "Instances: 1"}),
        ({"semantic": None, "instance": None, "bev": None}, {"Points", "Instances: 1", "Map"}),
    ],
)
def test_absent_outputs_are_omitted(renderer, changes, absent):
    all_headings = {"Points", "Boxes", "Map", "Instances: 1"}
    assert all_headings - set(renderer(**changes)[1]) == absent


def test_empty_scan_is_rendered(renderer):
    _, texts = renderer(POINTS[:0], boxes=PREDICTION.boxes[:0], semantic=np.int32([]), instance=np.int32([]))
    assert "No points to show" in texts and "Instances: 0" in texts


def test_invalid_points_and_ignored_boxes_are_counted(renderer):
    points = np.float32([[np.nan, 0, 0, 0, 0], [0, 0, 0, 0, 0], [np.inf, 3e38, 0, 0, 0], [3, 4, 5, np.nan, 0]])
    boxes = Boxes(np.float32([[np.nan] * 7, [3, 4, 5, 0, 0, 0, 0], [-9, -9, 50, 4, 2, 2, 0]]), np.array([0, -1, -1]))
    _, texts = renderer(points, boxes=boxes, semantic=np.full(4, -1), instance=np.zeros(4, np.int32))
    assert "Points|no class|4|Boxes|pedestrian|1|no class|2" in "|".join(texts)


def test_names_are_literal_regardless_of_rc_params(renderer):
    names = ("_hidden", r"$\nonsense{$", "<b>行人</b>")
    with matplotlib.rc_context({"text.usetex": True, "figure.autolayout": True}):
        _, texts = renderer(
            title="$a^$\udcff\n.bin", taxonomy=Taxonomy(things=names[:1], stuff=names[1:2], map_layers=names[1:])
        )
    assert {*names, "$a^$  .bin"} <= set(texts)


def test_long_legend_reports_omitted_count(renderer):
    taxonomy = TAXONOMY.model_copy(update={"stuff": tuple(f"{'long ' * 20}{index}" for index in range(99))})
    _, texts = renderer(taxonomy=taxonomy, semantic=np.arange(320) % 100)
    assert "and 59 more" in texts and max(map(len, texts)) < 40


def test_label_count_mismatch_raises(tmp_path):
    with pytest.raises(ValueError, match="320 labels for 5 points"):
        save_picture(Scan(POINTS[:5]), PREDICTION, tmp_path / "a.png", "")


def test_class_colors_are_conventional_and_distinct():
    names = ["car", "road", "Two-Wheeler", "human.pedestrian.adult", "vehicle", *(f"class {n}" for n in range(20))]
    colors = assign_class_colors(names)
    np.testing.assert_array_equal(
        assign_class_colors(["person", "two_wheeler", "driveable_surface", "vehicle"]), colors[3::-1]
    )
    distances = np.linalg.norm(colors[:, None] - colors, axis=-1) + np.eye(len(names))
    assert distances.min() > 0.15


def test_higher_priority_points_are_drawn_on_top():
    image = create_panel_image((6, 4))
    pixels = np.array([[2, 2], [3, 2], [np.nan, 1], [9, 1], [-1, 1]])
    draw_points(image, pixels, np.eye(3)[[0, 1, 2, 2, 2]], np.array([1, 0, 2, 2, 2]), 2)
    assert ((image[..., :3] == 255) @ [1, 2, 3]).tolist() == [[0] * 6, [0, 1, 1, 2, 0, 0], [0, 1, 1, 2, 0, 0], [0] * 6]


@pytest.mark.parametrize("cell_count", [20, 400])
def test_thin_map_layer_is_visible_over_large_layer(cell_count):
    layers = np.stack([np.zeros((cell_count, cell_count)), np.ones((cell_count, cell_count))])
    layers[0, cell_count // 4] = 1
    image = create_panel_image((100, 100))
    draw_map_layers(image, TopView((100, 100), np.zeros(2), 10), layers, (0, 10, 0, 10), np.eye(3)[:2])
    rows = np.flatnonzero(image[:, 50, 0] > 150)
    assert len(rows) and rows.min() == 25 and rows.max() < 30 and image[60, 50, 1] > 150


def test_camera_faces_partial_scan_without_mirroring():
    xyz = np.random.default_rng(0).uniform([-30, 2, -2], [30, 40, 0], (500, 3))
    view = PerspectiveView.from_points(xyz, (800, 500), np.zeros(3))
    near, far, right, behind = view.project_points(np.array([[0, 10, 0], [0, 30, 0], [5, 10, 0], [0, -500, 0]]))
    assert view.facing == "+y" and far[1] > near[1] and right[0] > near[0] and np.isnan(behind).all()


def test_leveled_survey_cloud_keeps_its_coordinates():
    origin = (4e5, 5e6, 300.0)
    rotation = SensorPose(0, 0.2, 0.1).compute_leveled_from_scan()[:3, :3]
    prediction = replace(PREDICTION, rotation=rotation).translate_origin(origin)
    scene = Scene.from_scan(Scan(POINTS, origin=origin), prediction, np.arange(len(POINTS)))
    assert abs(scene.xyz - origin).max() < 50 and abs(scene.boxes.center - origin).max() < 50
    np.testing.assert_allclose(scene.bev_extent, np.add(PREDICTION.bev_extent, [4e5, 4e5, 5e6, 5e6]), rtol=0, atol=1e-3)


def test_point_array_renders_same_as_scan(tmp_path):
    for name, scan in {"a.png": Scan(POINTS), "b.png": POINTS[:, :4]}.items():
        save_picture(scan, PREDICTION, tmp_path / name, "scan")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_array_intensities_are_scaled_as_by_the_reader(tmp_path):
    points = POINTS[:, :4].copy()
    points[:, 3] = np.linspace(1, 255, len(points)).round()
    save_picture(points, PREDICTION, tmp_path / "array.png", "")
    save_picture(scan_from_array(points), PREDICTION, tmp_path / "scan.png", "")
    assert (tmp_path / "array.png").read_bytes() == (tmp_path / "scan.png").read_bytes()
    assert is_generated_png(tmp_path / "array.png")


def test_captions_give_track_and_score_and_omit_lowest_of_overlapping(renderer):
    geometry = np.float32([[30, 5, 0, 2, 1, 1.8, 0]] * 3)
    boxes = Boxes(geometry, np.zeros(3, np.int64), np.float32([0.9, 0.8, 0.7]), track=np.array([7, 12, 13]))
    _, text = renderer(boxes=boxes)
    assert "#7 0.90" in text and "#12 0.80" in text and "#13 0.70" not in text
