"""Waymo's protocol buffer messages, with only the fields that are read."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Schema = Mapping[str, Mapping[str, tuple[int, str]]]
"""For each message, the number and type of each field. A type that ends in [] is repeated."""


def build_message_classes(schema: Schema) -> dict[str, Any]:
    """Return a class for each message in `schema`.

    A private descriptor pool avoids clashes with the official package.
    """
    field_descriptor = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="waymo.proto", package="waymo")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (field_number, type_spec) in fields.items():
            type_name = type_spec.removesuffix("[]")
            label = field_descriptor.LABEL_OPTIONAL if type_name == type_spec else field_descriptor.LABEL_REPEATED
            field = message.field.add(name=name, number=field_number, label=label)
            if type_name in schema:
                field.type = field_descriptor.TYPE_MESSAGE
                field.type_name = f".waymo.{type_name}"
            else:
                field.type = getattr(field_descriptor, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"waymo.{name}")) for name in schema}


BOX_FIELDS = {"x": 1, "y": 2, "z": 3, "length": 5, "width": 4, "height": 6, "heading": 7}
"""In the order of `Boxes.geometry`."""

SCHEMA: Schema = {
    "Frame": {
        "context": (1, "Context"),
        "timestamp": (2, "int64"),
        "pose": (3, "Transform"),
        "lasers": (5, "Laser[]"),
        "labels": (6, "Label[]"),
    },
    "CameraFrame": {"context": (1, "CameraContext"), "pose": (3, "Transform"), "images": (4, "CameraImage[]")},
    "CameraContext": {"calibrations": (2, "CameraCalibration[]")},
    "CameraCalibration": {
        "name": (1, "int32"),
        "intrinsic": (2, "double[]"),
        "extrinsic": (3, "Transform"),
        "width": (4, "int32"),
        "height": (5, "int32"),
    },
    "CameraImage": {"name": (1, "int32"), "data": (2, "bytes"), "pose": (3, "Transform")},
    "Context": {"name": (1, "string"), "calibrations": (3, "Calibration[]")},
    "Calibration": {
        "name": (1, "int32"),
        "inclinations": (2, "double[]"),
        "lowest": (3, "double"),
        "highest": (4, "double"),
        "extrinsic": (5, "Transform"),
    },
    "Transform": {"values": (1, "double[]")},
    "Laser": {"name": (1, "int32"), "first": (2, "RangeImage"), "second": (3, "RangeImage")},
    "RangeImage": {"values": (2, "bytes"), "poses": (4, "bytes"), "labels": (6, "bytes")},
    # Packed floats are their own bytes, which NumPy takes as they are.
    "MatrixFloat": {"data": (1, "bytes"), "shape": (2, "Shape")},
    "MatrixInt32": {"data": (1, "int32[]"), "shape": (2, "Shape")},
    "Shape": {"dims": (1, "int32[]")},
    "Label": {
        "box": (1, "Box"),
        "metadata": (2, "Metadata"),
        "type": (3, "int32"),
        "id": (4, "string"),
        "difficulty": (5, "int32"),
        "points": (7, "int32"),
    },
    "Box": {name: (number, "double") for name, number in BOX_FIELDS.items()},
    "Metadata": {"speed_x": (1, "double"), "speed_y": (2, "double")},
}
MESSAGES = build_message_classes(SCHEMA)
