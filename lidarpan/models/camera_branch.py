"""The camera branch: an image backbone, an image neck and a view transform."""

import torch
from torch import Tensor, nn

from lidarpan.errors import InputError
from lidarpan.models.camera_parts import ImageBackbone, ImageNeck, ViewTransform
from lidarpan.models.parts import BuildContext, CameraFeatures, FeatureSpec, FeatureSpecs
from lidarpan.models.spec import CameraBranchSettings, build_part
from lidarpan.structures.batch import Batch


def replace_invalid_images(images: Tensor, valid: Tensor) -> Tensor:
    """Return (M, ...) `images` with those that are not (M,) `valid` replaced by valid ones, without synchronizing."""
    indices = torch.arange(len(valid), device=valid.device)
    valid_first_indices = (~valid).to(torch.uint8).argsort(stable=True)
    substitute_indices = valid_first_indices[(~valid).cumsum(0) % valid.sum().clamp(min=1)]
    return images[indices.where(valid, substitute_indices)]


class CameraBranch(nn.Module):
    """The parts that `settings` selects. `input_specs` has the LiDAR stages, the last of which gives the BEV cells."""

    pixel_scale: Tensor
    pixel_offset: Tensor

    def __init__(self, settings: CameraBranchSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__()
        assert build_context.cameras is not None
        self.image_size = height, width = build_context.cameras.image_size
        specs = FeatureSpecs(input_specs, pixels=FeatureSpec(3, 1, (width, height, 1)))
        self.backbone = build_part(settings.backbone, ImageBackbone, build_context, specs)
        specs.update(self.backbone.output_specs)
        self.neck = build_part(settings.neck, ImageNeck, build_context, specs)
        specs.update(self.neck.output_specs)
        stride = specs["image"].stride
        if height % stride or width % stride:
            raise InputError(
                f"data.cameras.image_size is {height} × {width}; expected multiples of {stride}, "
                "the stride of the image features."
            )
        self.view_transform = build_part(settings.view_transform, ViewTransform, build_context, specs)
        self.output_specs = FeatureSpecs(self.neck.output_specs | self.view_transform.output_specs)
        mean = torch.tensor(self.backbone.pixel_mean)[:, None, None]
        std = torch.tensor(self.backbone.pixel_std)[:, None, None]
        self.register_buffer("pixel_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("pixel_offset", -mean / std, persistent=False)

    def forward(self, batch: Batch) -> CameraFeatures | None:
        """Return the features of `batch.cameras`, or None if there are none.

        The BEV map of a sample with no valid camera is zero, so that fusing it equals not fusing.
        """
        cameras = batch.cameras
        if cameras is None:
            return None
        images = cameras.images.flatten(0, 1)
        if images.shape[2:] != self.image_size:
            raise InputError(
                f"Batch.cameras.images are {images.shape[2]} × {images.shape[3]}; expected the model's image_size, "
                f"{self.image_size[0]} × {self.image_size[1]}. Apply fit_camera to each camera."
            )
        if self.training:  # padding images would bias the BatchNorm statistics
            images = replace_invalid_images(images, cameras.valid.flatten())
        images = images.contiguous(memory_format=torch.channels_last)
        image_features = self.neck(self.backbone(torch.addcmul(self.pixel_offset, images, self.pixel_scale)))
        bev, depth_logits, depth_edges = self.view_transform(image_features, batch)
        return CameraFeatures(image_features, bev * cameras.valid.any(1).view(-1, 1, 1, 1), depth_logits, depth_edges)
