"""`lidarpan view`. The page is opened in Chromium and the window under Xvfb, where those are installed."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageGrab

from lidarpan.io.results import write_result
from lidarpan.structures import Boxes, Prediction, Scan, Taxonomy
from lidarpan.structures.colors import assign_class_colors
from lidarpan.viz import window
from lidarpan.viz.render_cloud import RenderCloud
from tests.support.browser import Browser

MARKUP_NAME = '</script><img src=x onerror="document.title=1"> <b>%{x}</b> &amp; /* filled in */'
TAXONOMY = Taxonomy(things=("pedestrian",), stuff=("vegetation", MARKUP_NAME), map_layers=("drivable_area",))
# A lawn ahead of the sensor, a person standing on its left half, a mast on the right, and a no-return.
LAWN = [[x, y, -2, 0.2] for x in np.linspace(5, 25, 40) for y in np.linspace(-6, 6, 25)]
PERSON = [[15, y, z, 0.9] for y in np.linspace(2.7, 3.3, 10) for z in np.linspace(-1.9, -0.2, 10)]
POINTS = np.float32([*LAWN, *PERSON, *([15, -3, z, 0.5] for z in np.linspace(-2, 1, 50)), [0, 0, 0, 0]])
SCAN = Scan(np.pad(POINTS, [(0, 0), (0, 1)]))
PREDICTION = Prediction(
    TAXONOMY,
    Boxes(np.float32([[15, 3, -1, 2, 1, 2, 0], [9, 0, -1, 1, 1, 1, 0]]), np.array([0, 0]), np.float32([0.9, 0.1])),
    np.repeat(np.int32([1, 0, 2, -1]), [1000, 100, 50, 1]),
    np.repeat(np.int32([0, 1, 0]), [1000, 100, 51]),
    np.float32([[[0], [1]]]),
    (0, 30, -10, 10),
)
VIEW_ARGUMENTS = ("view", "<i>a&.npy", "--result", "results")


@pytest.fixture
def result_files(lidarpan):
    np.save("<i>a&.npy", POINTS)
    write_result(PREDICTION, "results", "<i>a&")


def read_html_payload(path="a.html"):
    text = Path(path).read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def get_legend(payload, scheme_name):
    entries = next(scheme["entries"] for scheme in payload["colorings"] if scheme["name"] == scheme_name)
    return {entry["name"]: entry["amount"] for entry in entries}


def find_class_pixels(image, left):
    """Return the (row, column) pixels of `image`, from column `left` on, in the person's red and in the lawn's
    green.
    """
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB"))[:, left:].astype(int), -1, 0)
    person = (red > green + 120) & (red > blue + 120)
    lawn = (green > red + 60) & (green > blue + 40)
    return np.argwhere(person) + np.array([0, left]), np.argwhere(lawn) + np.array([0, left])


def assert_scene_layout(person, lawn):
    assert len(person) > 200 and len(lawn) > 1000
    assert lawn[:, 1].min() < person[:, 1].min() < person[:, 1].max() < lawn[:, 1].mean(), "on the left half"


def test_points_boxes_and_map_align_in_tilted_survey_coordinates():
    sine = np.sin(0.3)
    cosine = np.cos(0.3)
    rotation = np.array([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]])
    origin = np.array([512e3, 5403e3, 300])
    points = SCAN.points.copy()
    geometry = PREDICTION.boxes.geometry.astype(np.float64)
    points[:, :3] = points[:, :3] @ rotation
    geometry[:, :3] = geometry[:, :3] @ rotation + origin
    extent = tuple(PREDICTION.bev_extent + (rotation @ origin)[[0, 0, 1, 1]] + [0, 0, 0.1, 0.1])
    transformed = replace(PREDICTION, boxes=replace(PREDICTION.boxes, geometry=geometry), bev_extent=extent)
    cloud = RenderCloud.from_scan(Scan(points, origin=tuple(origin)), replace(transformed, rotation=rotation), "", 2000)
    offset = cloud.center - origin
    np.testing.assert_allclose(cloud.xyz + offset, POINTS[:-1, :3], atol=1e-4)
    corners = cloud.boxes[0].outlines[-1] + offset
    np.testing.assert_allclose([corners.min(0), corners.max(0)], [[14, 2.5, -2], [16, 3.5, 0]], atol=1e-4)
    np.testing.assert_allclose(corners[-4:, 0], 16, atol=1e-4, err_msg="the cross is on the front")
    np.testing.assert_array_equal(cloud.color_schemes["Map"].entry_indices == 0, POINTS[:-1, 1] > 0.1)
    classes = cloud.color_schemes["Class"]
    assert [classes.entries[group].name for group in classes.entry_indices[[0, 1000, 1100]]] == [
        "vegetation",
        "pedestrian",
        MARKUP_NAME,
    ]


def test_subsampling_keeps_object_points(lidarpan, result_files):
    status, stdout, _ = lidarpan(*VIEW_ARGUMENTS, "--out", "a.html", "--max-points", 300)
    payload = read_html_payload()
    assert status == 0 and "Thinned to 300 of 1,150 points" in stdout and "Thinned to 300" in payload["summary"]
    assert np.bincount(np.frombuffer(b64decode(payload["instance"]), "<i4")).tolist() == [200, 100]
    assert get_legend(payload, "Class") == {
        "pedestrian": "100",
        "vegetation": "1,000",
        MARKUP_NAME: "50",
        "no class": "1",
    }
    assert payload["boxes"][0]["captions"] == ["score 0.90, 2.0 × 1.0 × 2.0 m"]


def test_view_offers_color_schemes_for_scan_prediction_and_labels(lidarpan):
    lidarpan("simulate", "--out", "a.bin", "--beams", 16)
    assert lidarpan("view", "a.bin", "--out", "a.html")[0] == 0
    assert [scheme["name"] for scheme in read_html_payload()["colorings"]] == ["Height", "Intensity"]
    for arguments in (["a.bin", "--predict"], ["--data", "simulated", "data.simulator.beams=16"]):
        assert lidarpan("view", *arguments, "--out", "a.html")[0] == 0
        payload = read_html_payload()
        assert [scheme["name"] for scheme in payload["colorings"]] == [
            "Class",
            "Instance",
            "Map",
            "Height",
            "Intensity",
        ]
        assert "road" in get_legend(payload, "Class") and payload["boxes"][0]["name"] == "vehicle"


def test_render_cloud_accepts_empty_scan():
    empty_prediction = replace(PREDICTION, boxes=PREDICTION.boxes[:0], semantic=np.int32([]), instance=np.int32([]))
    cloud = RenderCloud.from_scan(Scan(SCAN.points[:0]), empty_prediction, "", 10)
    assert cloud.summary == "0 points, 0 instances" and np.linalg.norm(cloud.eye) > 1 and not cloud.boxes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*VIEW_ARGUMENTS, "--out", "<i>a&.npy"], "ends in .html"),
        ([*VIEW_ARGUMENTS, "--out", "results/<i>a&.json"], "ends in .html"),
        (["view", "link.npy", "--out", "scan.html"], "one of the inputs"),
        (["view", "link.npy", "--result", "results", "--out", "a.html"], "neither link.json nor link.npz"),
        (["view", "link.npy", "--result", "results/<i>a&.npz", "--out", "a.html"], "labels 1,151 points, but"),
        (["view", "link.npy", "--result", "gone", "--out", "a.html"], "no such result"),
        (["view", "link.npy", "results", "--out", "a.html"], "goes after --result"),
        ([*VIEW_ARGUMENTS, "--predict"], "only one of"),
        (["view", "--data", "simulated", "--frame", 64, "--out", "a.html"], "ends with frame 63"),
    ],
)
def test_invalid_arguments_modify_no_file(lidarpan, result_files, arguments, message):
    with Path("scan.html").open("wb") as file:
        np.save(file, POINTS[:500])
    Path("link.npy").symlink_to("scan.html")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, _, stderr = lidarpan(*arguments)
    assert status == 1 and message in stderr
    assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_window_error_names_missing_dependency(lidarpan, result_files, monkeypatch):
    def get_error_output():
        status, _, stderr = lidarpan(*VIEW_ARGUMENTS)
        assert status == 1 and "--out PAGE.html" in stderr
        return stderr

    monkeypatch.delenv("DISPLAY", raising=False)
    assert "no display" in get_error_output()
    monkeypatch.setattr(window, "_has_display", lambda: True)
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    assert "Vulkan driver" in get_error_output()
    monkeypatch.setattr(window, "_has_vulkan", lambda: True)
    monkeypatch.setitem(sys.modules, "open3d", None)
    assert "pip install open3d" in get_error_output()


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_html_viewer_renders_and_responds_in_browser(lidarpan, result_files, tmp_path):
    lidarpan(*VIEW_ARGUMENTS, "--out", "a.html")
    with Browser(tmp_path / "a.html") as browser:
        wait_until(lambda: browser.evaluate_expression("document.body?.dataset.drawn"))
        wait_until(lambda: len(find_class_pixels(browser.take_screenshot(), 310)[0]))
        person, lawn = find_class_pixels(browser.take_screenshot(), 310)
        assert_scene_layout(person, lawn)
        assert browser.evaluate_expression("document.title") == "<i>a&.npy"
        assert {"<i>a&.npy", MARKUP_NAME, "pedestrian"} <= set(
            browser.evaluate_expression("document.querySelector('aside').innerText").split("\n")
        )
        assert not browser.evaluate_expression("document.querySelectorAll('img, b').length")

        row, column = np.median(person, axis=0)
        hover_text = wait_until(
            lambda: browser.move_mouse(column, row) or browser.evaluate_expression("element('hover-text').textContent")
        )
        assert hover_text.startswith("pedestrian, instance 1, x 15.00, y ")

        browser.evaluate_expression("document.querySelectorAll('#points input')[1].click()")
        wait_until(lambda: not len(find_class_pixels(browser.take_screenshot(), 310)[1]))
        browser.evaluate_expression("document.querySelector('#boxes input').click()")
        browser.evaluate_expression("getElement('coloring').value = 'Map'; getElement('coloring').onchange(); 0")
        wait_until(lambda: not len(find_class_pixels(browser.take_screenshot(), 310)[0]))
        assert "drivable_area" in browser.evaluate_expression("getElement('points').innerText")
        assert browser.requests == [(tmp_path / "a.html").as_uri()] and not browser.errors


@pytest.fixture
def display():
    if not (shutil.which("Xvfb") and shutil.which("xdotool") and importlib.util.find_spec("open3d")):
        pytest.skip("needs Open3D, Xvfb and xdotool")
    if not window._has_vulkan():
        pytest.skip("needs a Vulkan driver")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1500x900x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def test_window_renders_and_responds_to_input(result_files, display):
    environment = os.environ | {"DISPLAY": display}

    def grab_class_pixels():
        assert viewer.poll() is None
        return find_class_pixels(ImageGrab.grab(xdisplay=display), 310)

    def send_mouse_events(*events, timeout_s=60):
        """Send `events`, waiting for a redraw after each, because the window polls the mouse only when it draws."""
        for event in events:
            before = ImageGrab.grab(xdisplay=display)
            deadline = time.monotonic() + timeout_s
            subprocess.run(["xdotool", *event.split()], env=environment, check=True)
            while ImageGrab.grab(xdisplay=display) == before and time.monotonic() < deadline:
                time.sleep(0.3)

    def select_map_scheme():
        """Select the map color scheme. The menu opens on release, but is drawn only on the next mouse move."""
        send_mouse_events("mousemove 150 79", "mousedown 1", "mouseup 1", timeout_s=4)
        send_mouse_events("mousemove 60 128", "mousedown 1", "mouseup 1", timeout_s=4)
        pixels = np.asarray(ImageGrab.grab(xdisplay=display))[:, 310:]
        return (abs(pixels - assign_class_colors(["drivable_area"])[0] * 255) < 5).all(axis=2).any()

    command = [sys.executable, "-c", "from lidarpan.cli import main; main()", *VIEW_ARGUMENTS]
    with subprocess.Popen(command, env=environment) as viewer:
        try:
            wait_until(lambda: len(grab_class_pixels()[0]))
            assert_scene_layout(*grab_class_pixels())
            send_mouse_events("mousemove 27 126", "mousedown 1", "mouseup 1")  # the checkbox beside "vegetation"
            wait_until(lambda: not len(grab_class_pixels()[1]))
            assert len(grab_class_pixels()[0]) > 200
            wait_until(select_map_scheme)
            viewer.send_signal(signal.SIGINT)
            assert viewer.wait(60) == -signal.SIGINT
        finally:
            viewer.kill()
