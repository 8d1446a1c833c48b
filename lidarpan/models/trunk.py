"""Builds the parts that all tasks share, in the order of the data flow."""

import math
from dataclasses import dataclass

from lidarpan.config import Settings
from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.camera_branch import CameraBranch
from lidarpan.models.encoders.absent import NoEncoder
from lidarpan.models.parts import (
    Backbone,
    BuildContext,
    Encoder,
    Exchange,
    FeatureSpec,
    FeatureSpecs,
    HeadRequirements,
    Neck,
)
from lidarpan.models.spec import ModelSpec, build_part


@dataclass(frozen=True)
class Trunk:
    build_context: BuildContext
    encoder: Encoder
    backbone: Backbone
    """In a camera-only model, `encoder` and `backbone` have no parameters and yield features of 0 channels."""
    camera: CameraBranch | None
    neck: Neck | None
    exchange: Exchange | None
    requires_decoder: bool
    """Whether the backbone's decoder was built, and so runs."""
    output_specs: FeatureSpecs
    """The features that heads can require."""

    @property
    def bev_grid(self) -> BevGrid:
        """The cells of the BEV map, or of the coarsest stage if there is no neck."""
        return self.build_context.build_bev_grid(self.output_specs.get("bev") or self.output_specs.stages[-1])

    @property
    def size_divisibility(self) -> int:
        """The required divisor of the grid's cell counts along x and y."""
        view_transform = self.camera.view_transform if self.camera else None
        parts = self.encoder, self.backbone, view_transform, self.neck, self.exchange
        return math.lcm(*(part.size_divisibility for part in parts if part is not None))


def build_trunk(spec: ModelSpec) -> Trunk:
    """Build the shared parts of `spec`. Each part's inputs are the outputs of all earlier parts, by name."""
    model = spec.model
    build_context = BuildContext(spec.taxonomy, spec.grid, spec.sensor, spec.labels, spec.cameras)
    requires_voxels = any("voxel" in consumer.required_features for consumer in model.get_feature_consumers().values())
    requires_decoder = requires_voxels and "voxel" not in model.exchange_features
    specs = FeatureSpecs(points=FeatureSpec(spec.sensor.point_channels))

    encoder = (
        build_part(model.encoder, Encoder, build_context, specs)
        if model.encoder
        else NoEncoder(Settings(), build_context, FeatureSpecs(specs))
    )
    if requires_voxels:
        encoder.enable_point_labels()
    specs.update(encoder.output_specs)

    backbone = build_part(model.backbone or {"type": "none"}, Backbone, build_context, specs)
    specs.update(backbone.output_specs)
    if requires_decoder:
        specs["voxel"] = backbone.build_decoder(has_neck_context=model.neck_returns_context)

    camera = CameraBranch(model.camera, build_context, specs) if model.camera else None
    camera_specs = camera.output_specs if camera else FeatureSpecs()

    neck = None
    if model.neck:
        neck_specs = FeatureSpecs(specs | camera_specs) if model.neck_reads_cameras else specs
        neck = build_part(model.neck, Neck, build_context, neck_specs)
        specs.update(neck.output_specs)
        if requires_decoder:
            neck.build_context_layers()
    specs.update(camera_specs)

    exchange = None
    if model.exchange:
        heads = model.get_head_classes().values()
        head_requirements = HeadRequirements(
            labels=spec.labels & {label_type for head in heads for label_type in head.required_labels},
            features=frozenset(name for head in heads for name in head.required_features),
        )
        exchange = build_part(model.exchange, Exchange, build_context, specs, head_requirements)
        specs.update(exchange.output_specs)
    return Trunk(build_context, encoder, backbone, camera, neck, exchange, requires_decoder, specs)
