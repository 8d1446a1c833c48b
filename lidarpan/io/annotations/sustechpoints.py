"""A SUSTechPOINTS scene: `lidar/NAME.pcd` and `label/NAME.json`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from lidarpan.io.annotations.cuboids import AnnotatedFrame, Cuboid, get_values, parse_json, to_xyz_object, write_json

CLOUD_DIRECTORY = "lidar"


def is_project(root: Path) -> bool:
    """Return whether the directory `root` is a scene."""
    return (root / "label").is_dir()


def read_frames(root: Path) -> Iterable[AnnotatedFrame]:
    """Yield each frame of the scene `root` that has a label file."""
    for path in sorted((root / "label").glob("[!.]*.json")):
        cuboids = []
        with parse_json(path, "SUSTechPOINTS") as records:
            for record in records["objs"] if isinstance(records, dict) else records:
                values = map(get_values, get_values(record["psr"], ("position", "scale", "rotation")))
                object_id = str(record.get("obj_id"))
                track = int(object_id) if object_id.isdecimal() else None
                cuboids.append(replace(Cuboid.from_euler(record["obj_type"], *values), track=track))
        yield AnnotatedFrame(path.stem, cuboids, root / CLOUD_DIRECTORY / f"{path.stem}.pcd")


def write_frames(root: Path, frames: Sequence[AnnotatedFrame], class_names: Sequence[str]) -> None:
    """Write the label files of `frames` to the scene `root`. The format does not store `class_names`."""
    # The tool treats equal ids in different frames as one object, so a box without a track gets an unused id.
    unused_ids = count(1 + max((cuboid.track or 0 for frame in frames for cuboid in frame.cuboids), default=0))
    for frame in frames:
        records = [
            {
                "obj_type": cuboid.name,
                "obj_id": str(next(unused_ids) if cuboid.track is None else cuboid.track),
                "psr": {
                    "position": to_xyz_object(cuboid.center),
                    "scale": to_xyz_object(cuboid.size),
                    "rotation": to_xyz_object(cuboid.angles),
                },
            }
            for cuboid in frame.cuboids
        ]
        write_json(root / "label" / f"{frame.name}.json", records)
