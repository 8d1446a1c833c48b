"""The model specification: the choice of parts, and the data description needed to rebuild the network."""

import inspect
import logging
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_snake
from torch import nn

from lidarpan.config import Settings, import_subclass
from lidarpan.config.settings import ConfigKeyError, get_first_error
from lidarpan.errors import InputError
from lidarpan.models.camera_parts import CAMERA_FEATURES, ImageBackbone, ImageNeck, ViewTransform
from lidarpan.models.compatibility import import_custom_part, upgrade_stored_settings
from lidarpan.models.outputs import Producers, select_producers
from lidarpan.models.parts import Backbone, BuildContext, Encoder, Exchange, FeatureSpecs, Head, Neck, Part, Refinement
from lidarpan.models.postprocessing.panoptic import FusionSettings
from lidarpan.models.registry import BUILT_IN
from lidarpan.structures import Grid, LabelKind, Sensor, Taxonomy
from lidarpan.structures.camera import CameraSettings
from lidarpan.structures.sample import PRETRAINING_LABELS

logger = logging.getLogger(__name__)

PartConfig = dict[str, Any]
"""A part's settings, plus `type`: a built-in name or an import path."""
EXCHANGE = "exchange"
REFINEMENT = "refinement"
"""The task names under which the losses of these two parts are reported."""


def resolve_part_class[PartT: Part](config: PartConfig, base_class: type[PartT]) -> type[PartT]:
    """Import and return the subclass of `base_class` that the `type` key of `config` names."""
    name = str(config.get("type"))
    if "." in name or ":" in name:
        return import_custom_part(name, base_class)
    choices = BUILT_IN[base_class.__name__]
    if name not in choices:
        kind = to_snake(base_class.__name__).replace("_", " ")
        raise InputError(f"'{name}' is not a built-in {kind}. Give an import path, or one of: {', '.join(choices)}.")
    return import_subclass(f"lidarpan.models.{choices[name]}", base_class)


def _parse_part_settings(config: PartConfig, part_type: type[Part]) -> Settings:
    return part_type.settings_class.model_validate({key: value for key, value in config.items() if key != "type"})


def build_part[PartT: Part](
    config: PartConfig, base_class: type[PartT], build_context: BuildContext, input_specs: FeatureSpecs, *arguments: Any
) -> PartT:
    """Build the subclass of `base_class` that `config` describes.

    Its constructor receives its settings, `build_context`, a copy of `input_specs` and any further `arguments`.
    """
    part_type = resolve_part_class(config, base_class)
    return part_type(_parse_part_settings(config, part_type), build_context, FeatureSpecs(input_specs), *arguments)


def _validate_part_config(base_class: type[Part], config: PartConfig, info: ValidationInfo) -> PartConfig:
    """Return `config` with its defaults made explicit, so that a stored model is unaffected when the defaults change.

    `info.context`, if set, lists the only modules that may be imported.
    """
    name = str(config.get("type"))
    if info.context is not None and name not in BUILT_IN[base_class.__name__]:
        module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
        if module not in info.context:
            remedy = f"If you trust that code, pass `allow_import=['{module}']`." if module else "Upgrade lidarpan."
            raise ConfigKeyError("type", f"'{name}' is not a built-in part. {remedy}")
    try:
        return {
            "type": name,
            **_parse_part_settings(config, resolve_part_class(config, base_class)).model_dump(mode="json"),
        }
    except InputError as error:
        raise ConfigKeyError("type", str(error)) from error
    except ValidationError as error:
        raise get_first_error(error) from error


def _build_part_validator(base_class: type[Part]) -> AfterValidator:
    return AfterValidator(partial(_validate_part_config, base_class))


def _is_none(value: object) -> bool:
    return value is None


class CameraBranchSettings(Settings):
    backbone: Annotated[PartConfig, _build_part_validator(ImageBackbone)]
    neck: Annotated[PartConfig, _build_part_validator(ImageNeck)]
    view_transform: Annotated[PartConfig, _build_part_validator(ViewTransform)]
    feeds_neck: bool = True
    """Whether `model.neck` receives the camera BEV map. If not, only heads that require camera features use them."""


class ModelSettings(Settings):
    encoder: Annotated[PartConfig, _build_part_validator(Encoder)] | None
    backbone: Annotated[PartConfig, _build_part_validator(Backbone)] | None
    """Null, together with `encoder`, in a camera-only model."""
    camera: CameraBranchSettings | None = Field(default=None, exclude_if=_is_none)
    """The camera branch. It requires `data.cameras`."""
    neck: Annotated[PartConfig, _build_part_validator(Neck)] | None = None
    exchange: Annotated[PartConfig, _build_part_validator(Exchange)] | None = None
    heads: dict[str, Annotated[PartConfig, _build_part_validator(Head)] | None]
    """Head configs by task name. Null removes a head that is inherited through `extends`."""
    tasks: tuple[str, ...] | None = None
    """The heads to keep; the data must then have their labels. By default, all heads for which it has labels."""
    auxiliary_heads: tuple[str, ...] = ()
    """Heads that only contribute a loss. Inference does not run them, so they may duplicate another head's output."""
    refinement: Annotated[PartConfig, _build_part_validator(Refinement)] | None = None
    fusion: FusionSettings = FusionSettings()
    finds_ground: bool = False
    """Whether inference estimates the ground plane, levels each scan and shifts it to the training sensor height."""
    quarter_turns: bool = False
    """Whether inference averages over four 90° rotations of each scan, so that any axis may point forward."""
    masks_points: bool = True
    """Whether inference removes no-return and ego vehicle points, and discards boxes on the ego vehicle."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for task in self.tasks or ():
            if not self.heads.get(task):
                raise ConfigKeyError("tasks", f"there is no head '{task}'. The heads are: {', '.join(self.heads)}.")
        if not self.get_head_classes():
            raise ConfigKeyError("heads", "a model needs at least one head.")
        for task in self.get_enabled_heads():
            if not task.isidentifier():
                raise ConfigKeyError("heads", f"'{task}' must be letters, digits and underscores.")
            if task in (EXCHANGE, REFINEMENT) or hasattr(nn.ModuleDict(), task):
                raise ConfigKeyError("heads", f"the name '{task}' is reserved. Rename that head.")
        if unknown_tasks := set(self.auxiliary_heads) - self.heads.keys():
            raise ConfigKeyError(
                "auxiliary_heads", f"there is no head '{min(unknown_tasks)}'. The heads are: {', '.join(self.heads)}."
            )
        try:
            producers = self.get_producers()
        except InputError as error:
            raise ConfigKeyError("heads", str(error)) from error
        if not producers:
            raise ConfigKeyError("heads", "no head produces an output. Add one that is not in auxiliary_heads.")
        return self

    @model_validator(mode="after")
    def _check_branches(self) -> Self:
        if (self.encoder is None) != (self.backbone is None):
            raise ConfigKeyError(
                "backbone" if self.encoder else "encoder",
                "model.encoder and model.backbone must both be set, or both be null for a camera-only model.",
            )
        if self.encoder is None:
            if self.camera is None:
                raise ConfigKeyError("encoder", "model.encoder and model.camera are both null. Set at least one.")
            if not self.camera.feeds_neck:
                raise ConfigKeyError("camera.feeds_neck", "a camera-only model has no other input. Set this true.")
            for key in ("exchange", "refinement"):
                if getattr(self, key):
                    raise ConfigKeyError(key, "it requires LiDAR features, but model.encoder is null. Set it to null.")
        neck_class = resolve_part_class(self.neck, Neck) if self.neck and self.neck_reads_cameras else None
        if neck_class and "camera_bev" not in inspect.signature(neck_class.forward).parameters:
            raise ConfigKeyError(
                "neck", f"{neck_class.__name__}.forward has no parameter camera_bev, which model.camera requires."
            )
        return self

    @model_validator(mode="after")
    def _check_required_features(self) -> Self:
        for name, consumer in self.get_feature_consumers().items():
            if consumer.required_features & CAMERA_FEATURES and self.camera is None:
                raise ConfigKeyError("camera", f"{name} requires camera features, but model.camera is null. Set it.")
            if "bev" in consumer.required_features and self.neck is None:
                raise ConfigKeyError("neck", f"{name} requires the BEV map, but model.neck is null. Add a neck.")
            if "voxel" not in consumer.required_features or "voxel" in self.exchange_features:
                continue
            if self.backbone is None:
                raise ConfigKeyError("backbone", f"{name} requires voxel features, but model.backbone is null.")
            if resolve_part_class(self.backbone, Backbone).build_decoder is Backbone.build_decoder:
                raise ConfigKeyError(
                    "backbone",
                    f"{name} requires voxel features, but '{self.backbone['type']}' has no decoder. Use sparse_unet.",
                )
        return self

    @property
    def exchange_features(self) -> frozenset[str]:
        """The names of the features that the exchange creates."""
        return resolve_part_class(self.exchange, Exchange).provided_features if self.exchange else frozenset()

    @property
    def neck_returns_context(self) -> bool:
        return self.neck is not None and resolve_part_class(self.neck, Neck).returns_context

    @property
    def neck_reads_cameras(self) -> bool:
        return self.neck is not None and self.camera is not None and self.camera.feeds_neck

    def get_feature_consumers(self) -> dict[str, type[Head] | type[Exchange]]:
        """Return the classes of the heads and the exchange, keyed by their description in error messages."""
        exchange = {"the exchange": resolve_part_class(self.exchange, Exchange)} if self.exchange else {}
        return {**{f"the head '{task}'": head for task, head in self.get_head_classes().items()}, **exchange}

    def get_enabled_heads(self) -> Mapping[str, PartConfig]:
        """Return the config of each head that is not null and that `tasks` selects, by task name."""
        return {task: head for task, head in self.heads.items() if head and (self.tasks is None or task in self.tasks)}

    def get_head_classes(self) -> dict[str, type[Head]]:
        """Return the class of each enabled head, by task name."""
        return {task: resolve_part_class(config, Head) for task, config in self.get_enabled_heads().items()}

    def get_producers(self) -> dict[str, Producers]:
        """Return the enabled heads that produce each output, by output name."""
        heads = self.get_head_classes()
        return select_producers({task: heads[task].outputs for task in heads if task not in self.auxiliary_heads})

    def select_trainable_parts(self, label_types: frozenset[LabelKind]) -> Self:
        """Return these settings without the parts that cannot be trained on `label_types`."""
        trainable_heads = {}
        for task, head in self.get_head_classes().items():
            missing_labels = " or ".join(
                sorted(label_type.replace("boxes", "box") for label_type in head.required_labels - label_types)
            )
            if not missing_labels:
                trainable_heads[task] = head
            elif self.tasks is not None:
                raise InputError(
                    f"model.tasks asks for '{task}', but the data has no {missing_labels} labels. Remove it."
                )
            else:
                logger.info("Omitting the %s head: the data has no %s labels.", task, missing_labels)
        if not trainable_heads:
            suggested_heads = {"boxes": "detection={type: center}", "semantic": "semantic={type: point_semantic}"}
            remedies = [
                f"Add one, such as 'model.heads.{head}'."
                for label_type, head in suggested_heads.items()
                if label_type in label_types
            ]
            remedy = remedies[0] if remedies else "Train on a labeled split."
            raise InputError(f"the data has labels for none of the model's heads. {remedy}")
        heads = {task: self.heads[task] for task in trainable_heads}
        auxiliary_heads = tuple(task for task in self.auxiliary_heads if task in heads)
        model = self.model_copy(update={"heads": heads, "tasks": None, "auxiliary_heads": auxiliary_heads})
        if self.refinement:
            refinement = resolve_part_class(self.refinement, Refinement)
            missing_outputs = refinement.required_outputs - model.get_producers().keys()
            if missing_outputs or not refinement.required_labels <= label_types:
                logger.info("Omitting the second stage: it needs both boxes and point classes.")
                model = model.model_copy(update={"refinement": None})
        neck_feeds_decoder = model.neck_returns_context and "voxel" not in model.exchange_features
        consumers = model.get_feature_consumers().values()
        required_features = {name for consumer in consumers for name in consumer.required_features}
        if not neck_feeds_decoder and "bev" not in required_features:
            model = model.model_copy(update={"neck": None})
        if model.camera and not (model.neck_reads_cameras or required_features & CAMERA_FEATURES):
            logger.info("Omitting the camera branch: no neck or head uses its features.")
            model = model.model_copy(update={"camera": None})
        return model


class ModelSpec(Settings):
    model: ModelSettings
    taxonomy: Taxonomy
    grid: Grid
    sensor: Sensor
    """The sensor mounting that the network expects. Inputs are rotated and translated to match."""
    labels: frozenset[LabelKind]
    """The label types that the model was trained on."""
    renames: dict[str, dict[str, str | None]] = {}  # noqa: RUF012 (pydantic copies defaults)
    """For each dataset layout, the mapping from its class names to the model's that training used."""
    intensity_max: PositiveFloat | None = None
    """The raw intensity that training mapped to 1, if the dataset specified one."""
    cameras: CameraSettings | None = Field(default=None, exclude_if=_is_none)
    """How images are resized and cropped for `model.camera`. None for a model without a camera branch."""
    camera_names: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """The cameras of the training data, if known. Inference reports a scan that has fewer."""

    @property
    def is_camera_only(self) -> bool:
        return self.model.encoder is None

    @model_validator(mode="before")
    @classmethod
    def _remove_obsolete_keys(cls, values: Any) -> Any:
        """Stored specs may have `labels_outside_grid`. Points outside the grid get -1 whatever its value."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key != "labels_outside_grid"}

    @field_validator("model", mode="before")
    @classmethod
    def _upgrade_stored_model(cls, model: Any, info: ValidationInfo) -> Any:
        """Only a model file is validated with a context."""
        return model if info.context is None else upgrade_stored_settings(model)

    @model_validator(mode="after")
    def _check_square_grid(self) -> Self:
        (column_count, row_count, _) = self.grid.shape
        voxel_size = self.grid.voxel
        if self.model.quarter_turns and (column_count != row_count or voxel_size[0] != voxel_size[1]):
            raise ConfigKeyError(
                "model.quarter_turns", f"the grid must be square, not {column_count} × {row_count}. Set this false."
            )
        return self

    @model_validator(mode="after")
    def _check_cameras(self) -> Self:
        if self.model.camera and self.cameras is None:
            raise ConfigKeyError(
                "model.camera", "it requires images, but data.cameras is null. Set data.cameras.image_size."
            )
        return self

    @property
    def is_pretraining(self) -> bool:
        """Whether the model has contrastive heads, which are trained and scored without labels."""
        return bool(self.labels & PRETRAINING_LABELS)

    @field_serializer("labels")
    def _serialize_labels(self, labels: frozenset[LabelKind]) -> list[LabelKind]:
        return sorted(labels)
