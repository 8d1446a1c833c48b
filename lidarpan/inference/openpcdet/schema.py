"""The supported subset of OpenPCDet's config. Each field name is the config key in lower case."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonPositiveInt, PositiveFloat, PositiveInt

from lidarpan.models.heads.detection import CODE_WEIGHTS, CenterRange
from lidarpan.models.parts import Fraction

PositiveTriple = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Bounds = tuple[float, float, PositiveFloat]
"""The low end, the high end and the step."""
ANY_VALUE = object()
BASE_FEATURES = ("x", "y", "z", "intensity", "timestamp")
"""OpenPCDet's names for the first five columns of lidarpan's points."""


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=2e-5)
    return expected is ANY_VALUE or bool(actual == expected)


class Section(BaseModel):
    """A config section. By default, a key that is neither a field nor in `fixed_values` is unsupported."""

    model_config = ConfigDict(extra="allow", alias_generator=str.upper, allow_inf_nan=False, defer_build=True)
    fixed_values: ClassVar[dict[str, Any]] = {}
    """The only supported value of each of these keys."""
    extra_key_policy: ClassVar[Literal["unsupported", "training", "ignored"]] = "unsupported"
    """The severity of any other key or value. Options that only affect training do not prevent conversion."""
    inference_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that affect inference, in a section whose other keys do not."""

    def find_differences(self, key_prefix: str = "") -> Iterator[tuple[str, str]]:
        """Yield (severity, description) for each option that lidarpan does not follow, recursively.

        `key_prefix` precedes each key.
        """
        for key, value in (self.model_extra or {}).items():
            if key not in self.fixed_values or not _is_equal(value, self.fixed_values[key]):
                display_value = value.get("NAME", "{...}") if isinstance(value, dict) else value
                yield (
                    "unsupported" if key in self.inference_keys else self.extra_key_policy,
                    f"{key_prefix}{key}: {display_value}",
                )
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            for section in value if isinstance(value, list) else [value]:
                if isinstance(section, Section):
                    yield from section.find_differences(f"{key_prefix}{field.alias}.")


class LowerCaseSection(Section):
    model_config = ConfigDict(alias_generator=str.lower)


class PointFeatureEncoding(LowerCaseSection):
    fixed_values = {
        "encoding_type": "absolute_coordinates_encoding",
        "src_feature_list": ANY_VALUE,
        "filter_sweeps": False,
    }
    used_feature_list: list[str]


class DataProcessorStep(Section):
    extra_key_policy = "ignored"
    name: str
    voxel_size: PositiveTriple | None = None
    max_points_per_voxel: PositiveInt | None = None
    max_number_of_voxels: dict[str, PositiveInt] | PositiveInt | None = None
    fixed_values = {"DOUBLE_FLIP": False}
    inference_keys = ("DOUBLE_FLIP",)


class SequenceConfig(Section):
    extra_key_policy = "ignored"
    fixed_values = {"ONEHOT_TIMESTAMP": False}
    inference_keys = ("ONEHOT_TIMESTAMP",)
    enabled: bool = False
    sample_offset: tuple[NonPositiveInt, Literal[0]] = (0, 0)
    """The first and the last frame that are accumulated, relative to the current one."""


class ImageConfig(Section):
    extra_key_policy = "ignored"
    final_dim: tuple[PositiveInt, PositiveInt]
    resize_lim_test: tuple[PositiveFloat, PositiveFloat]


class CameraConfig(Section):
    extra_key_policy = "ignored"
    image: ImageConfig


class DataConfig(Section):
    extra_key_policy = "ignored"
    fixed_values = {"SHIFT_COOR": [0, 0, 0], "POINTS_TANH_DIM": [3]}
    dataset: str
    point_cloud_range: CenterRange
    point_feature_encoding: PointFeatureEncoding
    data_processor: list[DataProcessorStep]
    max_sweeps: PositiveInt = 1
    sequence_config: SequenceConfig | None = None
    camera_config: CameraConfig | None = None
    inference_keys = ("SHIFT_COOR", "POINTS_TANH_DIM")

    @property
    def sweep_count(self) -> int:
        sequence = self.sequence_config
        return 1 - sequence.sample_offset[0] if sequence and sequence.enabled else self.max_sweeps

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The used point features other than `BASE_FEATURES`."""
        return tuple(name for name in self.point_feature_encoding.used_feature_list if name not in BASE_FEATURES)


class Vfe(Section):
    fixed_values = {"WITH_DISTANCE": False, "USE_NORM": True}
    name: str
    num_filters: list[PositiveInt] = Field([64], min_length=1)
    use_abslote_xyz: bool = True  # OpenPCDet's spelling


class Backbone3d(Section):
    fixed_values = {"USE_BIAS": ANY_VALUE, "last_pad": 0}
    name: str


class MapToBev(Section):
    fixed_values = {"NUM_BEV_FEATURES": ANY_VALUE}
    name: str


class Backbone2d(Section):
    name: str
    layer_nums: list[int]
    layer_strides: list[int] = Field(min_length=1)
    num_filters: list[int]
    upsample_strides: list[PositiveFloat] = Field(min_length=1)
    num_upsample_filters: list[int]
    use_conv_for_no_stride: bool = False


class SwinBackbone(Section):
    fixed_values = {
        **{"MLP_RATIO": 4, "PATCH_NORM": True, "PATCH_SIZE": 4, "STRIDES": [4, 2, 2, 2], "IN_CHANNELS": 3},
        **{"QKV_BIAS": True, "QK_SCALE": None, "USE_ABS_POS_EMBED": False},
        **dict.fromkeys(("DROP_RATE", "ATTN_DROP_RATE", "WITH_CP", "FROZEN_STAGES"), ANY_VALUE),
        **dict.fromkeys(("CONVERT_WEIGHTS", "INIT_CFG", "PRETRAIN_IMG_SIZE"), ANY_VALUE),
    }
    name: str
    embed_dims: int
    depths: list[int]
    num_heads: list[int]
    window_size: int
    drop_path_rate: float
    out_indices: list[Literal[0, 1, 2, 3]] = Field([0, 1, 2, 3], min_length=1)


class ImageNeck(Section):
    fixed_values = {"IN_CHANNELS": ANY_VALUE, "START_LEVEL": 0, "END_LEVEL": -1, "NUM_OUTS": ANY_VALUE}
    name: str
    out_channels: int


class ViewTransform(Section):
    fixed_values = {"IN_CHANNEL": ANY_VALUE}
    name: str
    image_size: tuple[int, int]
    feature_size: tuple[int, int]
    out_channel: int
    xbound: Bounds
    ybound: Bounds
    zbound: Bounds
    dbound: Bounds
    downsample: Literal[1, 2]


class Fuser(Section):
    fixed_values = {"IN_CHANNEL": ANY_VALUE, "OUT_CHANNEL": ANY_VALUE}
    name: str


class NmsConfig(Section):
    fixed_values = {"NMS_TYPE": "nms_gpu", "MULTI_CLASSES_NMS": False}
    nms_thresh: Fraction
    nms_pre_maxsize: PositiveInt
    nms_post_maxsize: PositiveInt


class AnchorPostProcessing(Section):
    fixed_values = {"RECALL_THRESH_LIST": ANY_VALUE, "EVAL_METRIC": ANY_VALUE, "OUTPUT_RAW_SCORE": False}
    score_thresh: Fraction | None = None
    nms_config: NmsConfig


class AnchorShape(LowerCaseSection):
    fixed_values = {"anchor_rotations": [0, 1.57], "align_center": False}
    class_name: str
    anchor_sizes: list[PositiveTriple] = Field(min_length=1)
    anchor_bottom_heights: list[float] = Field(min_length=1)
    feature_map_stride: int
    matched_threshold: float
    unmatched_threshold: float


class AnchorAssigner(Section):
    extra_key_policy = "training"
    fixed_values = {
        "NAME": "AxisAlignedTargetAssigner",
        "POS_FRACTION": -1,
        "SAMPLE_SIZE": ANY_VALUE,
        "NORM_BY_NUM_EXAMPLES": False,
        "MATCH_HEIGHT": False,
        "BOX_CODER": "ResidualCoder",
    }
    inference_keys = ("BOX_CODER", "BOX_CODER_CONFIG")


class LossWeights(LowerCaseSection):
    extra_key_policy = "training"
    cls_weight: float = 1.0
    loc_weight: float = 2.0
    dir_weight: float = 0.2
    bbox_weight: float = 0.25
    hm_weight: float = 1.0
    code_weights: list[float] = Field(default=list(CODE_WEIGHTS), max_length=len(CODE_WEIGHTS))


class ClassLoss(LowerCaseSection):
    extra_key_policy = "training"
    fixed_values = {"use_sigmoid": True, "gamma": 2, "alpha": 0.25}
    inference_keys = ("use_sigmoid",)


class LossConfig(Section):
    extra_key_policy = "training"
    loss_weights: LossWeights = Field(default_factory=LossWeights)
    loss_cls: ClassLoss | None = None


class AnchorHead(Section):
    fixed_values = {
        "CLASS_AGNOSTIC": False,
        "USE_MULTIHEAD": False,
        "USE_DIRECTION_CLASSIFIER": True,
        "DIR_OFFSET": 0.78539,
        "DIR_LIMIT_OFFSET": 0,
        "NUM_DIR_BINS": 2,
    }
    name: Literal["AnchorHeadSingle"]
    anchor_generator_config: list[AnchorShape]
    target_assigner_config: AnchorAssigner | None = None
    loss_config: LossConfig = Field(default_factory=LossConfig)


class HeadDict(Section):
    """Only output branches with two convolutions are supported."""

    fixed_values = {
        name: {"out_channels": size, "num_conv": 2}
        for name, size in {"center": 2, "center_z": 1, "height": 1, "dim": 3, "rot": 2, "vel": 2}.items()
    }


class SeparateHeadConfig(Section):
    head_order: list[str]
    head_dict: HeadDict | None = None


class MatchingCost(LowerCaseSection):
    extra_key_policy = "training"
    fixed_values = {"gamma": 2, "alpha": 0.25}
    weight: float


class HungarianAssigner(LowerCaseSection):
    extra_key_policy = "training"
    cls_cost: MatchingCost
    reg_cost: MatchingCost
    iou_cost: MatchingCost


class HeatmapAssigner(Section):
    extra_key_policy = "training"
    fixed_values = {"GAUSSIAN_OVERLAP": 0.1, "MIN_RADIUS": 2, "NUM_MAX_OBJS": ANY_VALUE}
    feature_map_stride: int
    dataset: str = "nuScenes"
    hungarian_assigner: HungarianAssigner | None = None


class CenterPostProcessing(Section):
    fixed_values = {"USE_IOU_TO_RECTIFY_SCORE": False}
    score_thresh: Fraction | None
    post_center_limit_range: CenterRange
    max_obj_per_sample: PositiveInt
    nms_config: NmsConfig


class CenterHead(Section):
    fixed_values = {
        "CLASS_AGNOSTIC": False,
        "USE_BIAS_BEFORE_NORM": ANY_VALUE,
        "NUM_HM_CONV": 2,
        "BN_EPS": 1e-5,
        "BN_MOM": ANY_VALUE,
    }
    name: Literal["CenterHead"]
    class_names_each_head: list[list[str]]
    shared_conv_channel: int
    separate_head_cfg: SeparateHeadConfig
    target_assigner_config: HeatmapAssigner
    loss_config: LossConfig
    post_processing: CenterPostProcessing


class QueryPostProcessing(Section):
    score_thresh: Fraction
    post_center_range: CenterRange


class QueryHead(Section):
    fixed_values = {
        "CLASS_AGNOSTIC": False,
        "USE_BIAS_BEFORE_NORM": ANY_VALUE,
        "NUM_CLASSES": ANY_VALUE,
        "NMS_KERNEL_SIZE": 3,
        "BN_MOMENTUM": ANY_VALUE,
        "ACTIVATION": "relu",
        "NUM_HM_CONV": 2,
    }
    name: Literal["TransFusionHead"]
    num_proposals: int
    hidden_channel: int
    num_heads: int
    ffn_channel: int
    dropout: float
    separate_head_cfg: SeparateHeadConfig
    target_assigner_config: HeatmapAssigner
    loss_config: LossConfig
    post_processing: QueryPostProcessing


class ModelConfig(Section):
    name: str
    vfe: Vfe
    backbone_3d: Backbone3d | None = None
    map_to_bev: MapToBev
    image_backbone: SwinBackbone | None = None
    neck: ImageNeck | None = None
    vtransform: ViewTransform | None = None
    fuser: Fuser | None = None
    backbone_2d: Backbone2d
    dense_head: AnchorHead | CenterHead | QueryHead = Field(discriminator="name")
    post_processing: AnchorPostProcessing | None = None
    """Used only by the anchor head; the other heads have their own POST_PROCESSING."""


class Config(Section):
    extra_key_policy = "ignored"
    class_names: list[str] = Field(min_length=1)
    data_config: DataConfig
    model: ModelConfig
