"""CVAT's 3D formats: Sly Point Cloud is read and written, and Datumaro 3D is read."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from uuid import uuid4

from lidarpan.errors import FileError
from lidarpan.io.annotations.cuboids import (
    AnnotatedFrame,
    Cuboid,
    format_class_colors,
    get_values,
    parse_json,
    to_xyz_object,
    write_json,
)

CLOUD_DIRECTORY = "ds0/pointcloud"
_ANNOTATION_DIRECTORY = "ds0/ann"
_SHAPE = "cuboid_3d"


def is_project(root: Path) -> bool:
    """Return whether the directory `root` has the files of either format."""
    return (root / "meta.json").is_file() or any((root / "annotations").glob("*.json"))


def _read_sly_frames(root: Path) -> Iterable[AnnotatedFrame]:
    if episode_path := next(root.glob("*/frame_pointcloud_map.json"), None):
        raise FileError(
            "a Supervisely episode, whose box axes differ from CVAT's. Export Sly Point Cloud from CVAT.",
            path=episode_path,
        )
    annotation_directory = root / _ANNOTATION_DIRECTORY
    for path in sorted(annotation_directory.rglob("[!.]*.pcd.json")):
        with parse_json(path, "Sly Point Cloud") as document:
            name_by_key = {record["key"]: record["classTitle"] for record in document["objects"]}
            cuboids = [
                Cuboid.from_euler(
                    name_by_key[figure["objectKey"]],
                    *map(get_values, get_values(figure["geometry"], ("position", "dimensions", "rotation"))),
                )
                for figure in document["figures"]
                if figure["geometryType"] == _SHAPE
            ]
        scan_path = root / CLOUD_DIRECTORY / path.relative_to(annotation_directory).with_suffix("")
        yield AnnotatedFrame(scan_path.stem, cuboids, scan_path)


def _read_datumaro_frames(root: Path) -> Iterable[AnnotatedFrame]:
    for path in sorted((root / "annotations").glob("[!.]*.json")):
        scan_path_by_name = {entry.stem: entry for entry in (root / "point_clouds" / path.stem).rglob("*.pcd")}
        frames = []
        with parse_json(path, "Datumaro 3D") as document:
            name_by_id = dict(enumerate(label["name"] for label in document["categories"]["label"]["labels"]))
            for item in document["items"]:
                cuboids = [
                    Cuboid.from_euler(
                        name_by_id[record["label_id"]], *get_values(record, ("position", "scale", "rotation"))
                    )
                    for record in item["annotations"]
                    if record["type"] == _SHAPE and not record.get("attributes", {}).get("outside")
                ]
                name = Path(item["id"]).name
                frames.append(AnnotatedFrame(name, cuboids, scan_path_by_name.get(name)))
        yield from frames


def read_frames(root: Path) -> Iterable[AnnotatedFrame]:
    """Yield each frame of the unpacked export `root`."""
    return _read_sly_frames(root) if (root / "meta.json").is_file() else _read_datumaro_frames(root)


def write_frames(root: Path, frames: Sequence[AnnotatedFrame], class_names: Sequence[str]) -> None:
    """Write `class_names` and the annotations of `frames` to `root`, as Sly Point Cloud."""
    classes = [
        {"id": index, "title": name, "color": color, "shape": _SHAPE, "geometry_config": {}}
        for index, (name, color) in enumerate(zip(class_names, format_class_colors(class_names), strict=True))
    ]
    write_json(root / "meta.json", {"classes": classes, "tags": [], "projectType": "point_clouds"})
    id_maps: dict[str, dict[str, int]] = {"tags": {}, "objects": {}, "figures": {}, "videos": {}}

    def register_key(kind: str) -> str:
        key = uuid4().hex
        id_maps[kind][key] = len(id_maps[kind])
        return key

    for frame in frames:
        objects = [{"key": register_key("objects"), "classTitle": cuboid.name, "tags": []} for cuboid in frame.cuboids]
        figures = [
            {
                "key": register_key("figures"),
                "objectKey": record["key"],
                "geometryType": _SHAPE,
                "geometry": {
                    "position": to_xyz_object(cuboid.center),
                    "rotation": to_xyz_object(cuboid.angles),
                    "dimensions": to_xyz_object(cuboid.size),
                },
            }
            for cuboid, record in zip(frame.cuboids, objects, strict=True)
        ]
        write_json(
            root / _ANNOTATION_DIRECTORY / f"{frame.name}.pcd.json",
            {"description": "", "key": register_key("videos"), "tags": [], "objects": objects, "figures": figures},
        )
    write_json(root / "key_id_map.json", id_maps)
