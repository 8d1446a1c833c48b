"""An interactive 3D point cloud window, using Open3D."""

import ctypes
import signal
import sys
from functools import partial
from typing import Any

import numpy as np

from lidarpan.errors import InputError, MissingDependencyError
from lidarpan.viz.canvas import sanitize_text
from lidarpan.viz.render_cloud import RenderCloud
from lidarpan.viz.scene import LegendEntry

WINDOW_SIZE = (1500, 900)
LEGEND_WIDTH = 19
"""In pixels and in em, respectively."""
HTML_FALLBACK_HINT = "pass `output_path='PAGE.html'`, and open that in a browser."


def _has_display() -> bool:
    try:
        x11 = ctypes.CDLL("libX11.so.6")
    except OSError:
        return False
    x11.XOpenDisplay.restype = ctypes.c_void_p
    if display := x11.XOpenDisplay(None):
        x11.XCloseDisplay(ctypes.c_void_p(display))
    return bool(display)


def _has_vulkan() -> bool:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return False
    instance = ctypes.c_void_p()
    device_count = ctypes.c_uint32()
    create_info = (ctypes.c_uint32 * 16)(1)  # a VkInstanceCreateInfo with only its type set
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) == 0:
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(device_count), None)
        vulkan.vkDestroyInstance(instance, None)
    return device_count.value > 0


def require_window() -> Any:
    """Return the `open3d` module if a window can open. Open3D hangs without a display and aborts without a driver."""
    if sys.platform == "linux" and not _has_display():
        raise InputError(f"there is no display for a window. On a server, {HTML_FALLBACK_HINT}")
    if sys.platform == "linux" and not _has_vulkan():
        raise InputError(
            f"the window needs a Vulkan driver. Install one, such as mesa-vulkan-drivers, or {HTML_FALLBACK_HINT}"
        )
    try:
        import open3d
    except (ImportError, OSError) as error:
        raise MissingDependencyError(
            f"the window needs Open3D ({error}). Run 'pip install open3d', or {HTML_FALLBACK_HINT}"
        ) from error
    return open3d


def _truncate_label(text: str, max_length: int) -> str:
    return sanitize_text(text, max_length).replace("…", "...")  # Open3D's font has no ellipsis


class _Window:
    def __init__(self, open3d: Any, cloud: RenderCloud) -> None:
        self.open3d = open3d
        self.gui = open3d.visualization.gui
        self.cloud = cloud
        gui = self.gui
        rendering = open3d.visualization.rendering
        self.window = gui.Application.instance.create_window(
            f"lidarpan: {_truncate_label(cloud.title, 90)}", *WINDOW_SIZE
        )
        self.view = gui.SceneWidget()
        self.em = self.window.theme.font_size
        self.view.scene = self.scene = rendering.Open3DScene(self.window.renderer)
        self.scene.set_background([0, 0, 0, 1])
        self.scene.view.set_post_processing(False)  # it would make colors differ from the legend
        self.point_material = rendering.MaterialRecord()
        self.line_material = rendering.MaterialRecord()
        self.point_material.shader, self.point_material.point_size = "defaultUnlit", 2 * self.window.scaling
        self.line_material.shader, self.line_material.line_width = "unlitLine", 2 * self.window.scaling

        scheme_selector = gui.Combobox()
        self.legend = gui.WidgetProxy()
        for name in cloud.color_schemes:
            scheme_selector.add_item(name)
        scheme_selector.set_on_selection_changed(self._apply_color_scheme)
        self.panel = gui.ScrollableVert(self.em // 4, gui.Margins(*[self.em] * 4))
        for widget in (
            gui.Label(_truncate_label(cloud.title, 90)),
            gui.Label(cloud.summary),
            scheme_selector,
            self.legend,
        ):
            self.panel.add_child(widget)
        self.geometry_names: list[str] = []
        self._apply_color_scheme(next(iter(cloud.color_schemes)), 0)
        self._add_boxes()
        self.window.add_child(self.view)
        self.window.add_child(self.panel)
        self.window.set_on_layout(self._update_layout)

        half_extent = np.full(3, np.linalg.norm(cloud.eye))
        self.view.setup_camera(45, open3d.geometry.AxisAlignedBoundingBox(-half_extent, half_extent), [0, 0, 0])
        self.view.look_at([0, 0, 0], cloud.eye, [0, 0, 1])

    def _update_layout(self, context: Any) -> None:
        bounds = self.window.content_rect
        panel_width = LEGEND_WIDTH * self.em
        self.panel.frame = self.gui.Rect(bounds.x, bounds.y, panel_width, bounds.height)
        self.view.frame = self.gui.Rect(
            bounds.x + panel_width, bounds.y, max(bounds.width - panel_width, 1), bounds.height
        )

    def _set_visibility(self, key: str, visible: bool) -> None:
        self.scene.show_geometry(key, visible)
        self.view.force_redraw()

    def _build_legend_row(self, entry: LegendEntry, key: str) -> Any:
        """Build the row of `entry`, whose checkbox toggles the geometry `key`. Labels display any name literally."""
        row = self.gui.Horiz()
        checkbox = self.gui.Checkbox("")
        label = self.gui.Label(_truncate_label(entry.name, 24))
        checkbox.checked = True
        label.text_color = self.gui.Color(*entry.color)
        checkbox.set_on_checked(partial(self._set_visibility, key))
        row.add_child(checkbox)
        row.add_child(label)
        row.add_stretch()
        row.add_child(self.gui.Label(entry.amount))
        return row

    def _apply_color_scheme(self, name: str, index: int) -> None:
        while self.geometry_names:
            self.scene.remove_geometry(self.geometry_names.pop())
        scheme = self.cloud.color_schemes[name]
        legend = self.gui.Vert()
        for entry_index, entry in enumerate(scheme.entries):
            key = f"points {entry_index}"
            if len(xyz := self.cloud.xyz[scheme.entry_indices == entry_index]):
                points = self.open3d.geometry.PointCloud(self.open3d.utility.Vector3dVector(xyz.astype(np.float64)))
                self.scene.add_geometry(key, points.paint_uniform_color(entry.color), self.point_material, False)
                self.geometry_names.append(key)
            if entry.name:
                legend.add_child(self._build_legend_row(entry, key))
        self.legend.set_widget(legend)
        self.window.set_needs_layout()

    def _add_boxes(self) -> None:
        if self.cloud.boxes:
            self.panel.add_child(self.gui.Label("Boxes"))
        for index, group in enumerate(self.cloud.boxes):
            key = f"boxes {index}"
            utility = self.open3d.utility
            if len(group.outlines):
                corners = group.outlines.reshape(-1, 3).astype(np.float64)
                paths = np.arange(len(corners), dtype=np.int32).reshape(group.outlines.shape[:2])
                edges = np.stack([paths[:, :-1], paths[:, 1:]], axis=-1).reshape(-1, 2)
                lines = self.open3d.geometry.LineSet(utility.Vector3dVector(corners), utility.Vector2iVector(edges))
                self.scene.add_geometry(key, lines.paint_uniform_color(group.entry.color), self.line_material, False)
            self.panel.add_child(self._build_legend_row(group.entry, key))


def show_window(cloud: RenderCloud) -> None:
    """Display `cloud`, blocking until the window is closed."""
    open3d = require_window()
    application = open3d.visualization.gui.Application.instance
    application.initialize()
    _Window(open3d, cloud)
    # Python's SIGINT handler cannot run until the native event loop returns.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    application.run()
    signal.signal(signal.SIGINT, previous_handler)
