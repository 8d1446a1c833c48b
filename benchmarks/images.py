"""The cost of one frame's camera images in a data loader worker, against decoding them at full size."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, measure_median_ms
from lidarpan.augment.cameras import ImageAugmentSettings, augment_camera
from lidarpan.datasets.base import Reader
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.structures import CameraSettings
from lidarpan.structures.camera import fit_camera

_SETTINGS_BY_LAYOUT = {"nuscenes": CameraSettings(resize_width=768, crop="bottom"), "kitti": CameraSettings()}
_FULL_SIZE = CameraSettings(resize_width=8192)
_REPEAT_COUNT = 9


def _load_images(reader: Reader, decoding: CameraSettings, settings: CameraSettings, is_training: bool) -> None:
    rng = np.random.default_rng(0)
    for camera in reader.read_cameras(0, decoding):
        if is_training:
            augment_camera(camera, ImageAugmentSettings(), settings, rng)
        else:
            fit_camera(camera, settings)


def run(data: Path | None) -> list[Row]:
    if data is None:
        raise SystemExit("This suite decodes real images: give --data.")
    rows: list[Row] = []
    for layout, settings in _SETTINGS_BY_LAYOUT.items():
        reader = open_dataset(DataSettings.parse({"sources": data / layout, "cameras": settings}, data), "val").reader
        assert reader is not None
        image_count = len(reader.read_cameras(0, settings))
        for is_training in (False, True):
            workloads = [partial(_load_images, reader, size, settings, is_training) for size in (settings, _FULL_SIZE)]
            ours_ms, peer_ms = measure_median_ms(*workloads, repeats=_REPEAT_COUNT, clock=time.process_time)
            case = f"{layout}: decode and {'augment' if is_training else 'resize'}, {image_count} per frame"
            rows.append({"case": case, "device": "cpu", "ours_ms": ours_ms, "peer": "full size", "peer_ms": peer_ms})
    return rows
