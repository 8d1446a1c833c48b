"""The settings of six models from OpenPCDet's model zoo, in its config format."""

from collections.abc import Sequence
from typing import Any

ConfigValues = dict[str, Any]

_KITTI_ANCHORS = {  # size, bottom z, matched IoU threshold, unmatched IoU threshold
    "Car": ([3.9, 1.6, 1.56], -1.78, 0.6, 0.45),
    "Pedestrian": ([0.8, 0.6, 1.73], -0.6, 0.5, 0.35),
    "Cyclist": ([1.76, 0.6, 1.73], -0.6, 0.5, 0.35),
}
_NUSCENES_GROUPS = [
    *(["car"], ["truck", "construction_vehicle"], ["bus", "trailer"], ["barrier"]),
    *(["motorcycle", "bicycle"], ["pedestrian", "traffic_cone"]),
]
_NUSCENES_CENTER_RANGE = [-61.2, -61.2, -10, 61.2, 61.2, 10]


def _build_data_config(
    dataset: str, point_cloud_range: Sequence[float], voxel_size: Sequence[float], *voxel_limits: int
) -> ConfigValues:
    has_sweeps = dataset == "NuScenesDataset"
    step = {"NAME": "transform_points_to_voxels", "VOXEL_SIZE": voxel_size}
    return {
        "DATASET": dataset,
        "POINT_CLOUD_RANGE": point_cloud_range,
        "POINT_FEATURE_ENCODING": {"used_feature_list": ["x", "y", "z", "intensity", *["timestamp"] * has_sweeps]},
        "DATA_PROCESSOR": [
            step | dict(zip(("MAX_POINTS_PER_VOXEL", "MAX_NUMBER_OF_VOXELS"), voxel_limits, strict=False))
        ],
        "MAX_SWEEPS": 10 if has_sweeps else 1,
    }


def _build_backbone_2d_config(*values: Sequence[float]) -> ConfigValues:
    keys = "LAYER_NUMS", "LAYER_STRIDES", "NUM_FILTERS", "UPSAMPLE_STRIDES", "NUM_UPSAMPLE_FILTERS"
    return {"NAME": "BaseBEVBackbone", **dict(zip(keys, values, strict=True))}


def _build_voxel_modules(backbone: str, **backbone_2d_options: bool) -> ConfigValues:
    return {
        "VFE": {"NAME": "MeanVFE"},
        "BACKBONE_3D": {"NAME": backbone},
        "MAP_TO_BEV": {"NAME": "HeightCompression"},
        "BACKBONE_2D": _build_backbone_2d_config([5, 5], [1, 2], [128, 256], [1, 2], [256, 256]) | backbone_2d_options,
    }


def _build_pillar_modules(encoder: str, widths: Sequence[int], upsample_strides: Sequence[float]) -> ConfigValues:
    return {
        "VFE": {"NAME": encoder, "NUM_FILTERS": widths},
        "MAP_TO_BEV": {"NAME": "PointPillarScatter"},
        "BACKBONE_2D": _build_backbone_2d_config(
            [3, 5, 5], [2, 2, 2], [64, 128, 256], upsample_strides, [128, 128, 128]
        ),
    }


def _build_post_processing_config(iou_threshold: float, pre_max_size: int, post_max_size: int) -> ConfigValues:
    return {
        "SCORE_THRESH": 0.1,
        "NMS_CONFIG": {"NMS_THRESH": iou_threshold, "NMS_PRE_MAXSIZE": pre_max_size, "NMS_POST_MAXSIZE": post_max_size},
    }


def _build_kitti_config(name: str, data: ConfigValues, backbone_modules: ConfigValues, stride: int) -> ConfigValues:
    anchors = [
        {
            "class_name": class_name,
            "anchor_sizes": [size],
            "anchor_bottom_heights": [bottom],
            "feature_map_stride": stride,
            "matched_threshold": matched_threshold,
            "unmatched_threshold": unmatched_threshold,
        }
        for class_name, (size, bottom, matched_threshold, unmatched_threshold) in _KITTI_ANCHORS.items()
    ]
    head = {"NAME": "AnchorHeadSingle", "ANCHOR_GENERATOR_CONFIG": anchors}
    model = {
        "NAME": name,
        **backbone_modules,
        "DENSE_HEAD": head,
        "POST_PROCESSING": _build_post_processing_config(0.01, 4096, 500),
    }
    return {"CLASS_NAMES": list(_KITTI_ANCHORS), "DATA_CONFIG": data, "MODEL": model}


def _build_nuscenes_config(
    name: str, data: ConfigValues, backbone_modules: ConfigValues, head: ConfigValues
) -> ConfigValues:
    classes = [class_name for group in _NUSCENES_GROUPS for class_name in group]
    return {
        "CLASS_NAMES": classes,
        "DATA_CONFIG": data,
        "MODEL": {"NAME": name, **backbone_modules, "DENSE_HEAD": head},
    }


def _build_center_head_config(stride: int) -> ConfigValues:
    return {
        "NAME": "CenterHead",
        "CLASS_NAMES_EACH_HEAD": _NUSCENES_GROUPS,
        "SHARED_CONV_CHANNEL": 64,
        "SEPARATE_HEAD_CFG": {"HEAD_ORDER": ["center", "center_z", "dim", "rot", "vel"]},
        "TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": stride},
        # As in OpenPCDet, the 0.2 weights intended for velocity apply to the yaw channels.
        "LOSS_CONFIG": {"LOSS_WEIGHTS": {"loc_weight": 0.25, "code_weights": [1] * 6 + [0.2, 0.2, 1, 1]}},
        "POST_PROCESSING": _build_post_processing_config(0.2, 1000, 83)
        | {"POST_CENTER_LIMIT_RANGE": _NUSCENES_CENTER_RANGE, "MAX_OBJ_PER_SAMPLE": 500},
    }


_TRANSFUSION_HEAD = {
    "NAME": "TransFusionHead",
    "NUM_PROPOSALS": 200,
    "HIDDEN_CHANNEL": 128,
    "NUM_HEADS": 8,
    "FFN_CHANNEL": 256,
    "DROPOUT": 0.1,
    "SEPARATE_HEAD_CFG": {"HEAD_ORDER": ["center", "height", "dim", "rot", "vel"]},
    "TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 8},
    "LOSS_CONFIG": {},
    "POST_PROCESSING": {"SCORE_THRESH": 0, "POST_CENTER_RANGE": _NUSCENES_CENTER_RANGE},
}
_NUSCENES_VOXEL0075_DATA = _build_data_config(
    "NuScenesDataset", [-54, -54, -5, 54, 54, 3], [0.075, 0.075, 0.2], 10, 160_000
)

_TRANSFUSION_MODULES = _build_voxel_modules("VoxelResBackBone8x", USE_CONV_FOR_NO_STRIDE=True)
_BEVFUSION_DATA = _NUSCENES_VOXEL0075_DATA | {
    "CAMERA_CONFIG": {"IMAGE": {"FINAL_DIM": [256, 704], "RESIZE_LIM_TEST": [0.48, 0.48]}},
    "DATA_PROCESSOR": [
        *_NUSCENES_VOXEL0075_DATA["DATA_PROCESSOR"],
        {"NAME": "image_calibrate"},
        {"NAME": "image_normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    ],
}
_BEVFUSION_CAMERA_MODULES = {
    "IMAGE_BACKBONE": {
        "NAME": "SwinTransformer",
        "EMBED_DIMS": 96,
        "DEPTHS": [2, 2, 6, 2],
        "NUM_HEADS": [3, 6, 12, 24],
        "WINDOW_SIZE": 7,
        "MLP_RATIO": 4,
        "DROP_RATE": 0,
        "ATTN_DROP_RATE": 0,
        "DROP_PATH_RATE": 0.2,
        "OUT_INDICES": [1, 2, 3],
    },
    "NECK": {
        "NAME": "GeneralizedLSSFPN",
        "IN_CHANNELS": [192, 384, 768],
        "OUT_CHANNELS": 256,
        "START_LEVEL": 0,
        "END_LEVEL": -1,
        "NUM_OUTS": 3,
    },
    "VTRANSFORM": {
        "NAME": "DepthLSSTransform",
        "IMAGE_SIZE": [256, 704],
        "FEATURE_SIZE": [32, 88],
        "IN_CHANNEL": 256,
        "OUT_CHANNEL": 80,
        "XBOUND": [-54, 54, 0.3],
        "YBOUND": [-54, 54, 0.3],
        "ZBOUND": [-10, 10, 20],
        "DBOUND": [1, 60, 0.5],
        "DOWNSAMPLE": 2,
    },
    "FUSER": {"NAME": "ConvFuser", "IN_CHANNEL": 336, "OUT_CHANNEL": 256},
}

PRESETS = {
    "pointpillar": _build_kitti_config(
        "PointPillar",
        _build_data_config("KittiDataset", [0, -39.68, -3, 69.12, 39.68, 1], [0.16, 0.16, 4], 32, 40_000),
        _build_pillar_modules("PillarVFE", [64], [1, 2, 4]),
        stride=2,
    ),
    "second": _build_kitti_config(
        "SECONDNet",
        _build_data_config("KittiDataset", [0, -40, -3, 70.4, 40, 1], [0.05, 0.05, 0.1], 5, 40_000),
        _build_voxel_modules("VoxelBackBone8x"),
        stride=8,
    ),
    "cbgs_dyn_pp_centerpoint": _build_nuscenes_config(
        "CenterPoint",
        _build_data_config("NuScenesDataset", [-51.2, -51.2, -5, 51.2, 51.2, 3], [0.2, 0.2, 8]),
        _build_pillar_modules("DynPillarVFE", [64, 64], [0.5, 1, 2]),
        _build_center_head_config(stride=4),
    ),
    "cbgs_voxel0075_res3d_centerpoint": _build_nuscenes_config(
        "CenterPoint",
        _NUSCENES_VOXEL0075_DATA,
        _build_voxel_modules("VoxelResBackBone8x"),
        _build_center_head_config(stride=8),
    ),
    "transfusion_lidar": _build_nuscenes_config(
        "TransFusion", _NUSCENES_VOXEL0075_DATA, _TRANSFUSION_MODULES, _TRANSFUSION_HEAD
    ),
    "bevfusion": _build_nuscenes_config(
        "BevFusion", _BEVFUSION_DATA, _TRANSFUSION_MODULES | _BEVFUSION_CAMERA_MODULES, _TRANSFUSION_HEAD
    ),
}
