"""Writes simulated frames in the layout that the `folder` reader and inference accept."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from PIL import Image

from lidarpan.errors import OutputConflictError
from lidarpan.io.scans import write_scan
from lidarpan.structures import CameraImage, Sample
from lidarpan.utils.outputs import write_with_receipt


def _format_calibration(cameras: Sequence[CameraImage]) -> str:
    entries = {
        camera.name: {
            "image_width": camera.image_size[1],
            "image_height": camera.image_size[0],
            "camera_matrix": camera.intrinsics.tolist(),
            "camera_from_lidar": camera.camera_from_lidar.round(12).tolist(),
        }
        for camera in cameras
    }
    return yaml.safe_dump({"cameras": entries}, sort_keys=False, default_flow_style=None)


def write_unlabeled_frames(output_directory: Path, samples: Iterable[Sample], *, overwrite: bool = False) -> None:
    """Write `samples`, which share one calibration, to points/, images/ and calibration.yaml in `output_directory`.

    Only files that this function wrote are replaced, unless `overwrite` is set.
    """
    if output_directory.is_file():
        raise OutputConflictError("is a file; expected a directory or a new path.", path=output_directory)
    for index, sample in enumerate(samples):
        if sample.cameras and not index:
            with write_with_receipt(output_directory / "calibration.yaml", overwrite=overwrite) as path:
                path.write_text(_format_calibration(sample.cameras), encoding="utf-8")
        for camera in sample.cameras:
            image_path = output_directory / "images" / camera.name / f"{sample.name}.png"
            with write_with_receipt(image_path, overwrite=overwrite) as path:
                Image.fromarray(camera.image).save(path, compress_level=1)
        with write_with_receipt(output_directory / "points" / f"{sample.name}.bin", overwrite=overwrite) as path:
            write_scan(path, sample.points)
