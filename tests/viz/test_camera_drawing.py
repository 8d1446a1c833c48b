import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from lidarpan.geometry.cameras import OPTICAL_FROM_BODY
from lidarpan.geometry.transforms import to_homogeneous
from lidarpan.structures import Boxes, CameraImage, Prediction, Scan, Taxonomy
from lidarpan.viz.cameras import draw_camera, draw_prediction, draw_scan_cameras
from lidarpan.viz.picture import HEADER_HEIGHT, MARGIN, save_picture

CAMERA = CameraImage(
    "front", np.zeros((80, 120, 3), np.uint8), [[50, 0, 60], [0, 50, 40], [0, 0, 1]], OPTICAL_FROM_BODY
)


def build_box(*geometry):
    return Boxes(np.array([geometry], np.float32), np.zeros(1, np.int64))


def test_nearest_point_is_on_top_and_points_behind_the_camera_are_not_drawn():
    xyz = np.array([[5, -1.05, -0.55], [10, -2.1, -1.1], [-5, 0, 0], [np.nan, 0, 0]])
    image = draw_camera(CAMERA, xyz, np.eye(3)[[0, 1, 2, 2]], point_size=1)
    assert np.argwhere(image).tolist() == [[45, 70, 0]]


def test_box_edges_are_clipped_at_the_near_plane():
    assert not draw_camera(CAMERA, boxes=build_box(-10, 0, 0, 4, 2, 2, 0)).any()
    # The box is on the right, from 5 m behind the camera to 5 m in front of it.
    columns = np.flatnonzero(draw_camera(CAMERA, boxes=build_box(0, -2, 0, 10, 2, 2, 0)).any(axis=(0, 2)))
    assert (columns.min(), columns.max()) == (70, 119)


def test_prediction_draws_labeled_points_and_boxes_in_their_class_color():
    prediction = Prediction(Taxonomy(things=("car",)), build_box(10, 6, 0, 2, 2, 2, 0), np.array([0, -1]))
    image = draw_prediction(CAMERA, np.array([[5, -4, 0], [5, -2, 0.0]]), prediction)
    assert image[40, 100].tolist() == [0x38, 0xB6, 0xFF]
    assert not image[40, 80].any()
    assert (image[:, :45] == [0x38, 0xB6, 0xFF]).all(axis=2).sum() > 50


def test_picture_draws_a_tilted_distant_scan_on_its_image(tmp_path):
    rotation = Rotation.from_euler("xy", [0.3, -0.4]).as_matrix()
    origin = (5000.0, -3000.0, 40.0)
    leveled_camera = CameraImage(
        "front", np.zeros((600, 600, 3), np.uint8), [[300, 0, 300], [0, 300, 300], [0, 0, 1]], OPTICAL_FROM_BODY
    )
    center = np.array([10.0, 0, 0]) @ rotation
    points = np.float32([[*np.array([10.0, 5, 5]) @ rotation, 0, 0]])
    scan = Scan(points, origin=origin, cameras=(leveled_camera.apply_transform(to_homogeneous(rotation.T)),))
    boxes = Boxes(np.array([[*center + origin, 8, 4, 2, 0]]), np.array([0]))
    prediction = Prediction(Taxonomy(things=("car",)), boxes, np.int32([0]), rotation=rotation)
    image = draw_scan_cameras(scan, prediction, (600, 600))["front"]
    assert image[149:151, 149:151].any(axis=2).all()
    rows, columns = np.nonzero(image[300:].any(axis=2))  # the near face is 6 m away, and the caption is above it
    np.testing.assert_allclose([columns.min(), columns.max(), 300 + rows.max()], [200, 400, 350], atol=1.5)
    save_picture(scan, prediction, tmp_path / "scan.png", "scan")
    picture = np.asarray(Image.open(tmp_path / "scan.png").convert("RGB"))
    np.testing.assert_array_equal(picture[HEADER_HEIGHT:, MARGIN:][5:595, 5:595], image[5:595, 5:595])
