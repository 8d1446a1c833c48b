"""Selects and resizes the images of a scan for a model, and reports those that are missing or unused."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lidarpan.errors import InputError
from lidarpan.models.spec import ModelSpec
from lidarpan.structures.camera import CameraImage, CameraSettings, fit_camera

UNUSED_IMAGES_NOTICE = "The model has no camera branch, so the images of a scan do not affect its results."
NO_IMAGES_NOTICE = "The model uses cameras, but a scan has no images, so it is predicted from LiDAR alone."


def _fit_cameras(cameras: tuple[CameraImage, ...], settings: CameraSettings) -> tuple[CameraImage, ...]:
    fit = partial(fit_camera, settings=settings)
    if sum(camera.image_size != settings.image_size for camera in cameras) < 2:
        return tuple(map(fit, cameras))
    with ThreadPoolExecutor(thread_name_prefix="resize") as executor:  # Pillow releases the GIL
        return tuple(executor.map(fit, cameras))


def prepare_cameras(cameras: Sequence[CameraImage], spec: ModelSpec) -> tuple[tuple[CameraImage, ...], list[str]]:
    """Return those of `cameras` that the model `spec` uses, at its input size, and notices on missing or unused ones.

    Raises `InputError` if a camera-only model is left without an image.
    """
    settings = spec.cameras
    if settings is None:
        return (), [UNUSED_IMAGES_NOTICE] if cameras else []
    names = [camera.name for camera in cameras]
    if len(set(names)) < len(names):
        raise InputError(f"the cameras of a scan are named {names}; expected distinct names.")
    selected_cameras = settings.select_cameras(cameras)
    expected_names = settings.names or spec.camera_names
    notices = []
    if ignored_names := [name for name in names if not settings.is_selected(name)]:
        notices.append(f"The model uses only the cameras {', '.join(expected_names)}, not {', '.join(ignored_names)}.")
    if not selected_cameras:
        if spec.is_camera_only:
            remedy = "Pass `cameras`, each a CameraImage with its calibration."
            raise InputError(
                " ".join(["the model is camera-only, but the scan has no image for it.", *notices, remedy])
            )
        notices.append(NO_IMAGES_NOTICE)
    elif len(selected_cameras) < len(expected_names):
        notices.append(
            f"The model was trained with the cameras {', '.join(expected_names)}, but a scan has only "
            f"{', '.join(camera.name for camera in selected_cameras)}."
        )
    return _fit_cameras(selected_cameras, settings), notices
