"""Translates an OpenPCDet config to a `ModelSpec`."""

import math
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from lidarpan.datasets.kitti import boxes as kitti
from lidarpan.datasets.nuscenes import metadata as nuscenes
from lidarpan.datasets.waymo import metadata as waymo
from lidarpan.inference.openpcdet import schema
from lidarpan.inference.openpcdet.camera_spec import CAMERA_STEPS, translate_cameras
from lidarpan.inference.openpcdet.config import reject_unsupported
from lidarpan.io.scans import NUSCENES_SENSOR
from lidarpan.models.heads.detection import CODE_WEIGHTS
from lidarpan.models.spec import ModelSpec, PartConfig
from lidarpan.structures import Sensor, Taxonomy
from lidarpan.structures.taxonomy import normalize_class_name


class DatasetDefaults(NamedTuple):
    """The properties of an OpenPCDet dataset, and the lidarpan layouts that hold the same data."""

    sensor: Sensor
    intensity_max: float | None
    taxonomy: Taxonomy
    layouts: tuple[str, ...] = ()


DATASET_DEFAULTS = {
    "KittiDataset": DatasetDefaults(Sensor(), 1, kitti.TAXONOMY, ("kitti", "kitti_tracking")),
    "NuScenesDataset": DatasetDefaults(
        NUSCENES_SENSOR, 255, Taxonomy(things=nuscenes.THINGS, stuff=nuscenes.STUFF), ("nuscenes",)
    ),
    "WaymoDataset": DatasetDefaults(Sensor(height=0, carrier=(0, 0)), 1, waymo.TAXONOMY, ("waymo",)),
}
_IGNORED_STEPS = ("mask_points_and_boxes_outside_range", "shuffle_points", *CAMERA_STEPS)
_CROWDED_CLASS_SLICES = {"nuScenes": slice(8, 10), "Waymo": slice(1, 3)}


def get_dataset_defaults(config: schema.Config) -> DatasetDefaults:
    """Return the defaults for the dataset of `config`, or generic ones for a custom dataset."""
    return DATASET_DEFAULTS.get(config.data_config.dataset, DatasetDefaults(Sensor(), None, Taxonomy()))


def translate_class_name(config: schema.Config, openpcdet_name: str) -> str:
    """Return `openpcdet_name` as spelled by lidarpan's reader for the dataset of `config`, if it is known."""
    return next(
        (
            name
            for name in get_dataset_defaults(config).taxonomy.labels
            if normalize_class_name(name) == normalize_class_name(openpcdet_name)
        ),
        openpcdet_name,
    )


def _translate_taxonomy(config: schema.Config) -> dict[str, Any]:
    """Return the taxonomy, and the renames that mark the dataset's other object classes as ignored."""
    defaults = get_dataset_defaults(config)
    box_classes = [translate_class_name(config, name) for name in config.class_names]
    dataset_taxonomy = defaults.taxonomy
    if dataset_taxonomy.boxes is not None and set(box_classes) <= set(dataset_taxonomy.boxes):
        return {"taxonomy": dataset_taxonomy.model_dump() | {"boxes": box_classes}}
    ignored_classes = dict.fromkeys(
        name for name in (*dataset_taxonomy.things, *dataset_taxonomy.coarse) if name not in box_classes
    )
    taxonomy = {"things": box_classes, "stuff": [name for name in dataset_taxonomy.stuff if name not in box_classes]}
    return {
        "taxonomy": taxonomy,
        "renames": {layout: ignored_classes for layout in defaults.layouts if ignored_classes},
    }


class _ConfigTranslator:
    """Translates config sections. Collects unsupported options in `unsupported`, so that one error lists them all."""

    def __init__(self, config: schema.Config) -> None:
        self.config = config
        self.model = config.model
        self.data = config.data_config
        self.unsupported: list[str] = []
        steps = [step for step in self.data.data_processor if step.name not in _IGNORED_STEPS]
        for step in steps:
            self.check_supported(
                step.name.startswith("transform_points_to_voxels"), f"the DATA_PROCESSOR step {step.name}"
            )
        self.voxelization_step = next((step for step in steps if step.voxel_size), None)
        neck = self.model.backbone_2d
        scales = list(accumulate(neck.layer_strides, mul))
        self.out_stride = round(scales[0] / neck.upsample_strides[0])
        self.check_supported(
            neck.upsample_strides == [scale / max(self.out_stride, 1) for scale in scales],
            f"UPSAMPLE_STRIDES: {neck.upsample_strides} after LAYER_STRIDES: {neck.layer_strides}",
        )
        self.coarse_stride = 8 if self.model.backbone_3d else 1
        self.size_divisibility = self.coarse_stride * max(scales[-1], self.out_stride, 1)

    def check_supported(self, condition: bool, description: str) -> None:
        if not condition:
            self.unsupported.append(description)

    def translate_grid(self) -> dict[str, Any]:
        if self.voxelization_step is None or self.voxelization_step.voxel_size is None:
            self.unsupported.append("a DATA_PROCESSOR without a VOXEL_SIZE")
            return {}
        point_cloud_range = self.data.point_cloud_range
        voxel_size = self.voxelization_step.voxel_size
        x, y, z = voxel_counts = [
            (point_cloud_range[3 + axis] - point_cloud_range[axis]) / voxel_size[axis] for axis in range(3)
        ]
        is_integral = all(math.isclose(count, round(count), abs_tol=1e-6) for count in voxel_counts[:2])
        size_description = f"a POINT_CLOUD_RANGE of {x:g} × {y:g} × {z:g} voxels"
        self.check_supported(is_integral, f"{size_description}, which are not whole numbers")
        self.check_supported(
            not is_integral or not (round(x) % self.size_divisibility or round(y) % self.size_divisibility),
            f"{size_description} under a stride of {self.size_divisibility}",
        )
        self.check_supported(self.model.backbone_3d is not None or round(z) == 1, f"pillars in {size_description}")
        # On a non-square map, OpenPCDet assigns wrong positions to the cells, and the weights are trained with them.
        self.check_supported(
            round(x) == round(y) or not isinstance(self.model.dense_head, schema.QueryHead),
            f"TransFusionHead on {size_description}, which is not square",
        )
        z_max = round(
            point_cloud_range[2] + round(z) * voxel_size[2], 9
        )  # OpenPCDet rounds the z count; `Grid` would round it up
        return {"low": point_cloud_range[:3], "high": (*point_cloud_range[3:5], z_max), "voxel": voxel_size}

    def translate_backbone(self) -> dict[str, PartConfig]:
        vfe = self.model.vfe
        backbone_3d = self.model.backbone_3d
        neck = self.model.backbone_2d
        uses_pillars = "Pillar" in vfe.name
        encoder_limits = {}
        description = (
            f"{vfe.name} with {backbone_3d.name if backbone_3d else 'no BACKBONE_3D'} and {self.model.map_to_bev.name}"
        )
        self.check_supported(
            uses_pillars == (backbone_3d is None) == (self.model.map_to_bev.name == "PointPillarScatter"), description
        )
        if self.voxelization_step and not vfe.name.startswith("Dyn"):
            max_voxels = self.voxelization_step.max_number_of_voxels
            self.check_supported(
                bool(self.voxelization_step.max_points_per_voxel), f"{vfe.name} without MAX_POINTS_PER_VOXEL"
            )
            max_voxels = max_voxels.get("test") if isinstance(max_voxels, dict) else max_voxels
            encoder_limits = {"max_points": self.voxelization_step.max_points_per_voxel, "max_voxels": max_voxels}
        pyramid = {
            "type": "bev_pyramid",
            "widths": neck.num_filters,
            "depths": [count + 1 for count in neck.layer_nums],
            "strides": neck.layer_strides,
            "up_widths": neck.num_upsample_filters,
            "out_stride": self.out_stride,
            "fuser": self.model.fuser is not None,
        }
        if backbone_3d is None:
            pillar_encoder = {"type": "pillar", "widths": vfe.num_filters, "crops_height": vfe.name == "PillarVFE"}
            return {"encoder": {**pillar_encoder, **encoder_limits}, "backbone": {"type": "none"}, "neck": pyramid}
        plain_stages = {"residual": False, "widths": (16, 32, 64, 64), "blocks": (1, 2, 2, 2)}
        stages = plain_stages if backbone_3d.name == "VoxelBackBone8x" else {}
        backbone = {"type": "sparse_encoder", "z_padding": (1, 1, 0, 0), **stages}
        return {
            "encoder": {"type": "voxel_mean", "headroom": 1, **encoder_limits},
            "backbone": backbone,
            "neck": pyramid,
        }

    def _check_stride(self, stride: int) -> None:
        network_stride = self.coarse_stride * self.out_stride
        self.check_supported(
            stride == network_stride, f"a feature map stride of {stride} on a network whose stride is {network_stride}"
        )

    def _check_classes(self, names: list[str], key: str) -> None:
        self.check_supported(
            sorted(names) == sorted(self.config.class_names), f"{key} that does not hold each class once"
        )

    def translate_anchor_head(self, head: schema.AnchorHead, sensor: Sensor) -> PartConfig:
        shapes = head.anchor_generator_config
        loss_weights = head.loss_config.loss_weights
        post_processing = self.model.post_processing
        self._check_classes([shape.class_name for shape in shapes], "an ANCHOR_GENERATOR_CONFIG")
        anchors = {}
        for shape in shapes:
            self._check_stride(shape.feature_map_stride)
            has_single_anchor = len(shape.anchor_sizes) == len(shape.anchor_bottom_heights) == 1
            self.check_supported(
                has_single_anchor, f"several anchor_sizes or anchor_bottom_heights for {shape.class_name}"
            )
            anchors[translate_class_name(self.config, shape.class_name)] = {
                "size": shape.anchor_sizes[0],
                "bottom": round(shape.anchor_bottom_heights[0] + sensor.height, 9),
                "positive_iou": shape.matched_threshold,
                "negative_iou": shape.unmatched_threshold,
            }
        if post_processing is None:
            self.unsupported.append("anchors without MODEL.POST_PROCESSING")
            return {}
        return {
            "type": "anchor",
            "anchors": anchors,
            "class_weight": loss_weights.cls_weight,
            "box_weight": loss_weights.loc_weight,
            "direction_weight": loss_weights.dir_weight,
            "min_score": post_processing.score_thresh or 0,
            "max_candidates": post_processing.nms_config.nms_pre_maxsize,
            "nms_iou": post_processing.nms_config.nms_thresh,
            "max_boxes": post_processing.nms_config.nms_post_maxsize,
        }

    def _translate_code_weights(self, head: schema.CenterHead | schema.QueryHead, height_key: str) -> list[float]:
        head_order = head.separate_head_cfg.head_order
        code_weights = head.loss_config.loss_weights.code_weights
        self._check_stride(head.target_assigner_config.feature_map_stride)
        self.check_supported(
            head_order[:4] == ["center", height_key, "dim", "rot"] and head_order[4:] in ([], ["vel"]),
            f"HEAD_ORDER: {head_order}",
        )
        return [*code_weights, *CODE_WEIGHTS[len(code_weights) :]]

    def translate_center_head(self, head: schema.CenterHead) -> PartConfig:
        loss_weights = head.loss_config.loss_weights
        post_processing = head.post_processing
        groups = [[name for name in group if name in self.config.class_names] for group in head.class_names_each_head]
        self._check_classes([name for group in groups for name in group], "a CLASS_NAMES_EACH_HEAD")
        return {
            "type": "center_groups",
            "groups": [[translate_class_name(self.config, name) for name in group] for group in groups],
            "width": head.shared_conv_channel,
            "heat_weight": loss_weights.cls_weight,
            "box_weight": loss_weights.loc_weight,
            "code_weights": self._translate_code_weights(head, "center_z"),
            "min_score": post_processing.score_thresh or 0,
            "max_candidates": min(post_processing.max_obj_per_sample, post_processing.nms_config.nms_pre_maxsize),
            "nms_iou": post_processing.nms_config.nms_thresh,
            "max_boxes": post_processing.nms_config.nms_post_maxsize,
            "centre_range": post_processing.post_center_limit_range,
        }

    def translate_query_head(self, head: schema.QueryHead) -> PartConfig:
        loss_weights = head.loss_config.loss_weights
        assigner = head.target_assigner_config
        crowded_classes = self.config.class_names[_CROWDED_CLASS_SLICES.get(assigner.dataset, slice(0))]
        costs = assigner.hungarian_assigner
        return {
            "type": "query",
            "queries": head.num_proposals,
            "max_candidates": head.num_proposals,
            "width": head.hidden_channel,
            "attention_heads": head.num_heads,
            "feed_forward": head.ffn_channel,
            "dropout": head.dropout,
            "crowded": [translate_class_name(self.config, name) for name in crowded_classes],
            "heat_weight": loss_weights.hm_weight,
            "class_weight": loss_weights.cls_weight,
            "box_weight": loss_weights.bbox_weight,
            "code_weights": self._translate_code_weights(head, "height"),
            **({"costs": (costs.cls_cost.weight, costs.reg_cost.weight, costs.iou_cost.weight)} if costs else {}),
            "min_score": head.post_processing.score_thresh,
            "centre_range": head.post_processing.post_center_range,
        }


def build_model_spec(config: schema.Config, source: object, sensor_overrides: dict[str, Any]) -> ModelSpec:
    """Return the `ModelSpec` equivalent to `config`. `source` names the config in errors.

    `sensor_overrides` holds the `Sensor` fields that differ from those of the config's dataset.
    """
    translator = _ConfigTranslator(config)
    head = config.model.dense_head
    sensor_defaults = get_dataset_defaults(config).sensor.model_dump() | {
        "sweeps": config.data_config.sweep_count,
        "point_features": config.data_config.extra_features,
    }
    sensor = Sensor.parse(sensor_defaults | sensor_overrides, "the sensor")
    grid = translator.translate_grid()
    backbone_parts = translator.translate_backbone()
    camera, cameras = translate_cameras(config, translator.check_supported)
    label_types = {"boxes"}
    if isinstance(head, schema.AnchorHead):
        detection = translator.translate_anchor_head(head, sensor)
    else:
        detection = (
            translator.translate_center_head(head)
            if isinstance(head, schema.CenterHead)
            else translator.translate_query_head(head)
        )
        label_types |= {"velocity"} if "vel" in head.separate_head_cfg.head_order else set()
    reject_unsupported(source, translator.unsupported)
    # Inference keeps boxes from fusion.min_score by default, so set it to OpenPCDet's SCORE_THRESH.
    fusion = {"min_score": detection["min_score"]}
    model = {
        **backbone_parts,
        "camera": camera,
        "heads": {"detection": detection},
        "fusion": fusion,
        "masks_points": False,
    }
    values = {"model": model, "grid": grid, "sensor": sensor, "labels": label_types, "cameras": cameras}
    return ModelSpec.parse(values | _translate_taxonomy(config), f"{source}, as a lidarpan model")
