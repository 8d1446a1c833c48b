"""The check of a model that export and compression share."""

from lidarpan.errors import InputError
from lidarpan.models.spec import ModelSpec


def check_lidar_only(spec: ModelSpec) -> None:
    """Raise `InputError` if the model `spec` reads images."""
    if spec.cameras is not None:
        raise InputError("this model reads camera images. Export and compression support only LiDAR-only models.")
