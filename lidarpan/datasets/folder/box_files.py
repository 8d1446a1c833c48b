"""Box files of the `folder` layout as `Cuboid`s. A line's comment holds what its columns cannot: track, roll, pitch."""

import re
from collections.abc import Iterable
from pathlib import Path

from lidarpan.datasets.folder.labels import read_boxes
from lidarpan.datasets.text_parsing import is_number, read_text, split_lines
from lidarpan.errors import InputError
from lidarpan.io.annotations.cuboids import Cuboid


def read_cuboids(path: Path, yaw_unit: str | None = None) -> list[Cuboid]:
    """Return the boxes in the text file `path`. `yaw_unit` is as for `read_boxes`."""
    geometry, names = read_boxes(path, yaw_unit)
    text = read_text(path)
    lines = text.splitlines()
    cuboids = []
    for values, name, (line_number, _) in zip(geometry.tolist(), names, split_lines(text), strict=True):
        comment = lines[line_number - 1].partition("#")[2]
        extras = {key: value for key, value in re.findall(r"(\w+)=(\S+)", comment) if is_number(value)}
        track = int(extras["track"]) if extras.get("track", "").isdecimal() else None
        cuboids.append(Cuboid(name, tuple(values), float(extras.get("roll", 0)), float(extras.get("pitch", 0)), track))
    return cuboids


def format_cuboids(cuboids: Iterable[Cuboid], header: str, yaw_scale: float = 1.0) -> str:
    """Return the text of a box file with the comment `header` and `cuboids`, whose yaw is scaled by `yaw_scale`."""
    lines = [f"# {header}"]
    for cuboid in cuboids:
        if re.search(r"""[#,;"']|//""", cuboid.name):
            raise InputError(f"the class name {cuboid.name!r} has punctuation that a box file cannot hold. Rename it.")
        sizes = [max(size, 1e-6) for size in cuboid.size]
        values = [f"{value:.6f}" for value in (*cuboid.center, *sizes, cuboid.geometry[6] * yaw_scale)]
        words = cuboid.name.split()
        name = ("_" if any(map(is_number, words)) else " ").join(words)  # a separate number would be another column
        extras = [] if cuboid.track is None else [f"track={cuboid.track}"]
        if round(cuboid.roll, 6) or round(cuboid.pitch, 6):
            extras += [f"roll={cuboid.roll:.6f}", f"pitch={cuboid.pitch:.6f}"]
        lines.append(" ".join([*values, name, *([" #", *extras] if extras else [])]))
    return "\n".join(lines) + "\n"
