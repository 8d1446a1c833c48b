#!/usr/bin/env python3
"""Draw docs/frames.png, the figure of the coordinate frames."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle

X_COLOR = "#c0392b"
Y_COLOR = "#1e8449"
Z_COLOR = "#2457c5"
BOX_COLOR = "#b9770e"
GRAY = "#707070"

type Point = tuple[float, float]


def draw_arrow(axes: Axes, start: Point, angle_deg: float, length: float, label: str, color: str) -> None:
    """Draw an arrow of `length` from `start` at `angle_deg` from the horizontal, with `label` at its tip."""
    direction = np.array([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))])
    x, y = start + length * direction
    style = {"arrowstyle": "-|>", "color": color, "linewidth": 1.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (x, y), start, arrowprops=style)
    axes.text(x + 0.35 * direction[0], y + 0.35 * direction[1], label, color=color, ha="center", va="center")


def draw_top_view(axes: Axes) -> None:
    axes.set_title("Sensor frame and a box, from above")
    axes.add_patch(Rectangle((-2.6, -2.6), 10.2, 7.6, fill=False, edgecolor=GRAY, linestyle="--"))
    axes.text(-2.6, -3.1, "grid.low; bev[:, 0, 0]", color=GRAY)
    axes.text(7.6, 5.2, "grid.high", color=GRAY, ha="right")
    axes.add_patch(Rectangle((-1.3, -0.8), 2.6, 1.6, color="#e3e3e3"))
    axes.text(0, -1.3, "ego mask", color=GRAY, ha="center")
    draw_arrow(axes, (0, 0), 0, 2.4, "x", X_COLOR)
    draw_arrow(axes, (0, 0), 90, 2.4, "y", Y_COLOR)
    axes.plot(0, 0, "o", color=Z_COLOR)
    axes.text(-0.2, -0.45, "z up", color=Z_COLOR, ha="right")
    center = (4.2, 2.2)
    axes.add_patch(Rectangle((2.5, 1.4), 3.4, 1.6, angle=30, rotation_point="center", fill=False, edgecolor=BOX_COLOR))
    draw_arrow(axes, center, 30, 2.9, "", BOX_COLOR)
    axes.plot([4.2, 7.2], [2.2, 2.2], ":", color=X_COLOR)
    axes.plot(*center, "o", color=BOX_COLOR)
    axes.add_patch(Arc(center, 4.6, 4.6, theta2=30))
    axes.text(6.55, 2.7, "yaw")
    axes.text(4.0, 1.75, "center", color=BOX_COLOR, ha="center")
    axes.text(3.6, 3.2, "length", color=BOX_COLOR, rotation=30, ha="center", va="center")
    axes.text(2.45, 1.2, "width", color=BOX_COLOR, rotation=-60, ha="center", va="center")


def draw_side_view(axes: Axes) -> None:
    axes.set_title("Input, leveled and model frames, from the side")
    axes.fill_between([-3, 8], -2.6, -2.2, color="#e3e3e3")
    axes.text(2.5, -3.1, "ground", color=GRAY, ha="center")
    for origin, pitch_deg, name in [((-2, 2), 20, "input"), ((1.6, 2), 0, "leveled"), ((5.2, -0.2), 0, "model")]:
        draw_arrow(axes, origin, -pitch_deg, 1.8, "x", X_COLOR)
        draw_arrow(axes, origin, 90 - pitch_deg, 1.8, "z", Z_COLOR)
        axes.plot([origin[0]] * 2, [origin[1], -2.2], ":", color=GRAY)
        axes.text(origin[0] + 0.5, 4.8, name, fontweight="bold", ha="center")
    axes.plot([-2, 0], [2, 2], ":", color=GRAY)
    axes.add_patch(Arc((-2, 2), 2.6, 2.6, theta1=-20, theta2=0))
    axes.text(-1.1, 2.15, "pitch")
    axes.text(-1.85, -1.7, "SensorPose\n.height", color=GRAY)
    axes.text(1.75, -1.7, "the same\nheight", color=GRAY)
    axes.text(5.35, -1.7, "spec.sensor\n.height", color=GRAY)


if __name__ == "__main__":
    figure = Figure(figsize=(11, 5), layout="constrained")
    for panel, draw_view in zip(figure.subplots(1, 2), (draw_top_view, draw_side_view), strict=True):
        draw_view(panel)
        panel.set(xlim=(-3, 8), ylim=(-3.4, 5.7), aspect="equal")
        panel.set_axis_off()
    figure.savefig(Path(__file__).resolve().parents[1] / "docs" / "frames.png", dpi=110)
