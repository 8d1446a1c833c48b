"""Image backbones and ImageNet weights from timm, an optional package that is imported on first use."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.errors import ConfigError, InputError, MissingDependencyError
from lidarpan.models.camera_parts import ImageBackbone
from lidarpan.models.parts import BuildContext, FeatureSpecs

CONFIG_KEY = "model.camera.backbone"


def _validate_model_name(name: str) -> str:
    """For a name with a prefix such as `hf-hub:` or `local-dir:`, timm would read a model's config from that source."""
    if not re.fullmatch(r"[A-Za-z0-9_]+(\.[A-Za-z0-9_-]+)?", name):
        raise ValueError(
            f"'{name}' is not a name in timm's registry, such as resnet18.a1_in1k. "
            "Hub prefixes and paths are not accepted."
        )
    return name


TimmModelName = Annotated[str, AfterValidator(_validate_model_name)]
"""An architecture in timm's registry, optionally followed by a dot and the tag of its weights."""


def create_timm_model(name: str, *, pretrained: bool, image_size: tuple[int, int] | None = None, **options: Any) -> Any:
    """Return timm's model `name`, built with `options`. Only with `pretrained` are weights downloaded.

    An architecture with a fixed input size is built for `image_size`, (height, width) in pixels, if that is given.
    """
    try:
        import timm
    except ImportError as error:
        raise MissingDependencyError(f"'{name}' needs timm. Run: pip install timm", key=CONFIG_KEY) from error
    if not timm.is_model(name):
        raise ConfigError(f"timm has no model '{name}'. Use a name from timm.list_models().", key=CONFIG_KEY)
    try:
        if image_size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = image_size
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # the Hub client's errors have no common base class
        remedy = (
            "Check the name and the network connection, or disable 'pretrained' to start from random weights."
            if pretrained
            else "Use a model that supports features_only."
        )
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"timm cannot load '{name}' ({reason}). {remedy}", key=CONFIG_KEY) from error


class TimmSettings(Settings):
    name: TimmModelName = "resnet18.a1_in1k"
    pretrained: bool = True
    """Whether a new training run starts from the weights that `name` selects."""


class TimmBackbone(ImageBackbone):
    """The feature maps of any model that timm builds with `features_only`."""

    settings_class = TimmSettings
    padding_safe = True

    def __init__(self, settings: TimmSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.model = self._create_model(pretrained=False)
        self.pixel_mean = self.model.pretrained_cfg.get("mean", self.pixel_mean)
        self.pixel_std = self.model.pretrained_cfg.get("std", self.pixel_std)
        self.declare_stages(self.model.feature_info.channels(), self.model.feature_info.reduction())

    def _create_model(self, *, pretrained: bool) -> Any:
        width, height, _ = self.input_specs["pixels"].shape
        name = self.settings.name
        return create_timm_model(name, pretrained=pretrained, image_size=(height, width), features_only=True)

    def load_pretrained_weights(self) -> None:
        if self.settings.pretrained:
            self.model.load_state_dict(self._create_model(pretrained=True).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self.model(images)
        has_channels_last_axis = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return [stage.permute(0, 3, 1, 2) for stage in stages] if has_channels_last_axis else list(stages)
