"""Detects the layout of a dataset directory."""

from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from lidarpan.datasets.base import Reader
from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import format_names
from lidarpan.errors import InputError

LAYOUTS = {
    "semantickitti": "lidarpan.datasets.semantickitti:SemanticKittiReader",
    "kitti_tracking": "lidarpan.datasets.kitti.tracking:KittiTrackingReader",
    "kitti": "lidarpan.datasets.kitti.objects:KittiObjectReader",
    "lyft": "lidarpan.datasets.lyft:LyftReader",
    "nuscenes": "lidarpan.datasets.nuscenes.reader:NuScenesReader",
    "waymo": "lidarpan.datasets.waymo.reader:WaymoReader",
    "argoverse2": "lidarpan.datasets.argoverse2.reader:Argoverse2Reader",
    "folder": "lidarpan.datasets.folder.reader:FolderReader",
}
"""Reader import paths in detection order. Each is imported only when it is tried."""


def _iterate_reader_classes(source: Source) -> Iterator[type[Reader]]:
    if source.type:
        return map(resolve_name, [LAYOUTS[source.type]])
    # Runs of data version 1 read Lyft's tables with the nuScenes reader.
    return (resolve_name(path) for name, path in LAYOUTS.items() if name != "lyft" or source.version > 1)


def detect_layout(source: Source) -> tuple[type[Reader], Path]:
    """Return the reader class and the dataset root for the directory of `source`."""
    if not source.path:
        raise InputError(f"data.sources: the source of type '{source.type}' needs a 'path'.")
    path = Path(source.path).expanduser().absolute()
    if not path.is_dir():
        problem = "is a file" if path.exists() else "no such directory"
        raise InputError(f"{problem}. Give the directory that contains the dataset.", source=source)
    for reader_class in _iterate_reader_classes(source):
        if root := reader_class.find_root(path):
            return reader_class, root
    expected_files = "".join(
        f"\n  {reader_class.layout}: {reader_class.expected_files}" for reader_class in _iterate_reader_classes(source)
    )
    entry_names = format_names(sorted(entry.name for entry in path.iterdir()), 8)
    raise InputError(
        f"no dataset here (it holds: {entry_names}). Give a directory with the files of a layout:{expected_files}",
        source=source,
    )
