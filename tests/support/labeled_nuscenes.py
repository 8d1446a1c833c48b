"""The nuScenes sample with generated point labels and bicycle racks, which it lacks."""

import json
import shutil

import numpy as np

from lidarpan.datasets.nuscenes.metadata import CATEGORIES
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan_ops.cpu.boxes import find_containing_boxes

RAW_CATEGORIES = list(CATEGORIES)


def build_data_settings(path, **values):
    return DataSettings.parse({"sources": path, **values}, "test")


def _add_racks(tables, categories):
    """Add a tilted rack around every third cycle, and give every tenth object radar points only."""
    instances, annotations = (
        json.loads((tables / f"{name}.json").read_text()) for name in ("instance", "sample_annotation")
    )
    token_by_name = {row["name"]: row["token"] for row in categories}
    cycle_tokens = {
        row["token"]
        for row in instances
        if row["category_token"] in (token_by_name["vehicle.bicycle"], token_by_name["vehicle.motorcycle"])
    }
    for row in annotations[::10]:
        row.update(num_lidar_pts=0, num_radar_pts=1)
    racks = [row for row in annotations if row["instance_token"] in cycle_tokens][::3]
    assert racks
    rack_fields = {
        "size": [0.8, 3, 1],
        "rotation": [0.9, 0.1, 0.1, 0.17**0.5],
        "attribute_tokens": [],
        "prev": "",
        "next": "",
    }
    annotations += [
        row | rack_fields | {"token": f"rack{index}", "instance_token": "rack"} for index, row in enumerate(racks)
    ]
    instances.append(instances[0] | {"token": "rack", "category_token": token_by_name["static_object.bicycle_rack"]})
    (tables / "instance.json").write_text(json.dumps(instances))
    (tables / "sample_annotation.json").write_text(json.dumps(annotations))


def write_labeled_nuscenes(source, root):
    tables = shutil.copytree(next(source.glob("v1.0*")), root / "v1.0-trainval", copy_function=shutil.copyfile)
    tables.chmod(0o755)
    for name in ("samples", "maps"):
        (root / name).symlink_to(source / name)
    tokens = {row["name"]: row["token"] for row in json.loads((tables / "category.json").read_text())}
    categories = [
        {"token": tokens.get(name, name), "name": name, "index": index} for index, name in enumerate(RAW_CATEGORIES)
    ]
    (tables / "category.json").write_text(json.dumps(categories))
    _add_racks(tables, categories)

    reader = open_dataset(build_data_settings(root, sweeps=1), "val").reader
    rows = {"lidarseg": [], "panoptic": []}
    for task in rows:
        (root / task / tables.name).mkdir(parents=True)
    for index in range(len(reader)):
        sample = reader.read_sample(index)
        token = reader.frame(index).lidar_token
        box_indices = find_containing_boxes(sample.points, sample.boxes.geometry, 0.0)
        # Rings of stuff, without other_flat, so that a class is absent.
        stuff = np.array([31, 24, 26, 27, 29, 28, 30])[
            np.digitize(np.hypot(*sample.points[:, :2].T), [2, 6, 9, 14, 15, 25])
        ]
        classes = np.where(box_indices >= 0, np.maximum(sample.boxes.label[box_indices], 0), stuff)
        # As in the real files, the panoptic labels leave out some points of things that lidarseg labels.
        ignored_mask = (box_indices >= 0) & ((np.arange(len(box_indices)) % 9 == 0) | (classes == 0))
        files = {
            task: f"{task}/{tables.name}/{token}_{task}.{extension}"
            for task, extension in (("lidarseg", "bin"), ("panoptic", "npz"))
        }
        classes.astype(np.uint8).tofile(root / files["lidarseg"])
        np.savez(root / files["panoptic"], data=((1000 * classes + box_indices + 1) * ~ignored_mask).astype(np.uint16))
        for task, file in files.items():
            rows[task].append({"token": token, "sample_data_token": token, "filename": file})
    for task, table in rows.items():
        (tables / f"{task}.json").write_text(json.dumps(table))
    return root
