"""Data structures passed between stages. Units are meters, radians and seconds; z is up.

`Batch` holds tensors, so it is imported from `lidarpan.structures.batch`: the rest loads without torch.
"""

from lidarpan.structures.boxes import Boxes
from lidarpan.structures.camera import CameraImage, CameraSettings
from lidarpan.structures.grid import Grid
from lidarpan.structures.prediction import Prediction
from lidarpan.structures.raster import Raster
from lidarpan.structures.sample import IGNORE, LabelKind, Sample
from lidarpan.structures.scan import Scan, Sensor
from lidarpan.structures.taxonomy import Taxonomy

__all__ = [
    "IGNORE",
    "Boxes",
    "CameraImage",
    "CameraSettings",
    "Grid",
    "LabelKind",
    "Prediction",
    "Raster",
    "Sample",
    "Scan",
    "Sensor",
    "Taxonomy",
]
