"""Loads OpenPCDet's tensors into lidarpan's modules. Linear differences in convention are folded into the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.inference.openpcdet import schema
from lidarpan.inference.openpcdet.camera_weights import load_camera_weights
from lidarpan.inference.openpcdet.checkpoint import Checkpoint
from lidarpan.inference.openpcdet.spec import translate_class_name
from lidarpan.models.heads.anchor_targets import HEADING_COUNT
from lidarpan.models.heads.center_groups import MAX_BRANCH_CHANNELS
from lidarpan.models.layers import ResidualBlock
from lidarpan.models.network import Network

ALL_CHANNELS = slice(None)
_OPENPCDET_BRANCH_NAMES = {"offset": "center", "z": "center_z", "size": "dim", "yaw": "rot", "velocity": "vel"}


class WeightLoader:
    """Copies `checkpoint`, trained with `config` on intensities up to `intensity_max`, into a network."""

    def __init__(self, checkpoint: Checkpoint, config: schema.Config, intensity_max: float) -> None:
        self.checkpoint = checkpoint
        self.pop_tensor = checkpoint.pop_tensor
        self.config = config
        feature_names = dict.fromkeys(["x", "y", "z", *config.data_config.point_feature_encoding.used_feature_list])
        column_names = [*schema.BASE_FEATURES, *config.data_config.extra_features]
        scale = torch.tensor([intensity_max if name == "intensity" else 1.0 for name in column_names]).float()
        self.feature_projection = scale.diag()[[column_names.index(name) for name in feature_names]]
        """(F, 5 + K) map from lidarpan's point columns to OpenPCDet's F features, folded into the first layer."""
        first_kernel_shape = checkpoint.tensors.get("backbone_3d.conv_input.0.weight", torch.empty(0)).shape
        self.kernel_layout = (
            "ozyxi" if first_kernel_shape[:1] != (3,) else "zyxio" if first_kernel_shape[-1] == 16 else "zyxoi"
        )
        """The axis order of sparse kernels in spconv 2, 1 or early 2: o is output channels, and i input channels."""

    def load_layer(self, module: Any, name: str, channels: Any = ALL_CHANNELS) -> None:
        """Load the weight and bias of the checkpoint layer `name` into the output `channels` of `module`."""
        for key in ("weight", "bias"):
            getattr(module, key)[channels] = self.pop_tensor(f"{name}.{key}", getattr(module, key)[channels].shape)

    def load_conv_norm(
        self, module: Any, layer_name: str, norm_name: str, channels: slice = ALL_CHANNELS, weight: Tensor | None = None
    ) -> None:
        """Load `layer_name` and `norm_name` into the output `channels` of `module`.

        `weight` overrides the layer's weight.

        A bias before the norm is folded into its running mean.
        """
        module.layer.weight[channels] = (
            self.pop_tensor(f"{layer_name}.weight", module.layer.weight[channels].shape) if weight is None else weight
        )
        shape = module.norm.weight[channels].shape
        for key in ("weight", "bias", "running_mean", "running_var"):
            getattr(module.norm, key)[channels] = self.pop_tensor(f"{norm_name}.{key}", shape)
        if f"{layer_name}.bias" in self.checkpoint.tensors:
            module.norm.running_mean[channels] -= self.pop_tensor(f"{layer_name}.bias", shape)

    def load_branch(
        self, module: Any, name: str, hidden_channels: slice = ALL_CHANNELS, channels: Any = ALL_CHANNELS
    ) -> None:
        """Load the two-layer branch `name` into `hidden_channels` and output `channels` of `module`."""
        self.load_conv_norm(module[0], f"{name}.0.0", f"{name}.0.1", hidden_channels)
        self.load_layer(module[1], f"{name}.1", channels)

    def load_sparse_conv_norm(
        self, module: Any, layer_name: str, norm_name: str, feature_projection: Tensor | None = None
    ) -> None:
        """Load spconv layer `layer_name` and `norm_name` into `module`, with `feature_projection` folded in."""
        sizes = dict(zip("xyzio", module.layer.weight.shape, strict=True))
        sizes["i"] = sizes["i"] if feature_projection is None else len(feature_projection)
        weight = self.pop_tensor(f"{layer_name}.weight", [sizes[axis] for axis in self.kernel_layout])
        weight = weight.permute([self.kernel_layout.index(axis) for axis in "xyzio"])
        self.load_conv_norm(
            module,
            layer_name,
            norm_name,
            weight=weight if feature_projection is None else feature_projection.T @ weight,
        )

    def load_pillar_encoder(self, encoder: Any) -> None:
        """Load the VFE into `encoder`."""
        raw_projection = (
            self.feature_projection if self.config.model.vfe.use_abslote_xyz else self.feature_projection[3:]
        )
        input_projection = torch.block_diag(raw_projection, torch.eye(6))
        for index, block in enumerate(encoder.net):
            name = f"vfe.pfn_layers.{index}"
            weight = None
            if not index:
                weight = (
                    self.pop_tensor(f"{name}.linear.weight", (len(block.layer.weight), len(input_projection)))
                    @ input_projection
                )
            self.load_conv_norm(block, f"{name}.linear", f"{name}.norm", weight=weight)

    def load_sparse_backbone(self, backbone: Any) -> None:
        """Load BACKBONE_3D into `backbone`."""
        for stage, (entry, *blocks) in enumerate(backbone.stages):
            name = f"backbone_3d.conv{stage + 1}"
            entry_name = {0: "backbone_3d.conv_input", 4: "backbone_3d.conv_out"}.get(stage, f"{name}.0")
            self.load_sparse_conv_norm(
                entry, f"{entry_name}.0", f"{entry_name}.1", None if stage else self.feature_projection
            )
            for index, block in enumerate(blocks, start=int(stage > 0)):
                if isinstance(block, ResidualBlock):
                    self.load_sparse_conv_norm(block.first, f"{name}.{index}.conv1", f"{name}.{index}.bn1")
                    self.load_sparse_conv_norm(block.second, f"{name}.{index}.conv2", f"{name}.{index}.bn2")
                else:
                    self.load_sparse_conv_norm(block, f"{name}.{index}.0", f"{name}.{index}.1")

    @staticmethod
    def to_height_compression_kernel(weight: Tensor, height_count: int) -> Tensor:
        """Convert the (out, in × `height_count`, y, x) `weight` of a 2D convolution to an (x, y, z, in, out) kernel."""
        return weight.unflatten(1, (-1, height_count)).permute(4, 3, 2, 1, 0)

    def load_neck(self, neck: Any) -> None:
        """Load BACKBONE_2D into `neck`."""
        for level, (blocks, upsample) in enumerate(zip(neck.levels, neck.ups, strict=True)):
            name = f"backbone_2d.blocks.{level}"
            for index, block in enumerate(blocks):
                layer_name = f"{name}.{3 * index + 1}"
                weight = None
                if block.layer.weight.ndim == 5:
                    _, _, height_count, in_channels, out_channels = block.layer.weight.shape
                    weight = self.pop_tensor(f"{layer_name}.weight", (out_channels, in_channels * height_count, 3, 3))
                    weight = self.to_height_compression_kernel(weight, height_count)
                self.load_conv_norm(block, layer_name, f"{name}.{3 * index + 2}", weight=weight)
            name = f"backbone_2d.deblocks.{level}"
            weight = None
            if upsample.layer.kernel_size == (1, 1) and not self.config.model.backbone_2d.use_conv_for_no_stride:
                weight = self.pop_tensor(f"{name}.0.weight", upsample.layer.weight.transpose(0, 1).shape).transpose(
                    0, 1
                )
            self.load_conv_norm(upsample, f"{name}.0", f"{name}.1", weight=weight)

    def load_anchor_head(self, head: Any, head_config: schema.AnchorHead) -> None:
        """Load AnchorHeadSingle into `head`, reordering the anchors of `head_config` by class."""
        class_order = [
            head.classes.index(translate_class_name(self.config, shape.class_name))
            for shape in head_config.anchor_generator_config
        ]
        channels = torch.arange(head.predict.out_channels).view(len(class_order), HEADING_COUNT, -1)[class_order]
        for name, output_channels in zip(
            ("cls", "box", "dir_cls"), channels.split(head.split_sizes[:3], 2), strict=True
        ):
            self.load_layer(head.predict, f"dense_head.conv_{name}", output_channels.flatten())

    def load_center_head(self, head: Any) -> None:
        """Load the task heads of CenterHead into the grouped convolutions of `head`."""
        width = head.settings.width
        config_groups = head.settings.groups
        self.load_conv_norm(head.shared, "dense_head.shared_conv.0", "dense_head.shared_conv.1")
        for parameter in (*head.heat[1].parameters(), *head.box[1].parameters()):
            parameter.zero_()
        for group_index, classes in enumerate(head.groups):
            index = next(index for index, names in enumerate(config_groups) if classes[0] in names)
            name = f"dense_head.heads_list.{index}"
            channels = [group_index * head.max_group_size + classes.index(label) for label in config_groups[index]]
            self.load_branch(head.heat, f"{name}.hm", _make_slice(group_index * width, width), channels)
            for branch_index, (output, size) in enumerate(
                head.branch_channels.items(), start=group_index * len(head.branch_channels)
            ):
                hidden_channels = _make_slice(branch_index * width, width)
                output_channels = _make_slice(branch_index * MAX_BRANCH_CHANNELS, size)
                self.load_branch(
                    head.box, f"{name}.{_OPENPCDET_BRANCH_NAMES[output]}", hidden_channels, output_channels
                )

    def load_query_head(self, head: Any) -> None:
        """Load TransFusionHead into `head`."""
        self.load_layer(head.shared, "dense_head.shared_conv")
        self.load_conv_norm(head.heat[0], "dense_head.heatmap_head.0.conv", "dense_head.heatmap_head.0.bn")
        self.load_layer(head.heat[1], "dense_head.heatmap_head.1")
        class_count, width = head.embed_class.weight.shape
        embedding = self.pop_tensor("dense_head.class_encoding.weight", (width, class_count)).T
        head.embed_class.weight.copy_(embedding + self.pop_tensor("dense_head.class_encoding.bias", (width,)))

        decoder = head.decoder
        name = "dense_head.decoder"
        for position_embedding, openpcdet_name in (
            (decoder.query_position, "self_posembed"),
            (decoder.map_position, "cross_posembed"),
        ):
            prefix = f"{name}.{openpcdet_name}.position_embedding_head"
            self.load_conv_norm(position_embedding[0], f"{prefix}.0", f"{prefix}.1")
            self.load_layer(position_embedding[1], f"{prefix}.3")
        modules_by_name: dict[str, nn.Module] = {
            **{"self_attn": decoder.among, "multihead_attn": decoder.across},
            **{"linear1": decoder.feed_forward[0], "linear2": decoder.feed_forward[-1]},
            **{f"norm{index + 1}": norm for index, norm in enumerate(decoder.norms)},
        }
        for openpcdet_name, module in modules_by_name.items():
            for key, parameter in module.named_parameters():
                parameter.copy_(self.pop_tensor(f"{name}.{openpcdet_name}.{key}", parameter.shape))

        self.load_branch(head.classify, "dense_head.prediction_head.heatmap")
        for output, branch in head.box.items():
            openpcdet_name = "height" if output == "z" else _OPENPCDET_BRANCH_NAMES[output]
            channel_order = [1, 0] if output == "yaw" else ALL_CHANNELS
            self.load_branch(branch, f"dense_head.prediction_head.{openpcdet_name}", channels=channel_order)
        head.box["offset"][1].bias += 0.5  # OpenPCDet's offset is from the cell center; lidarpan's from its corner

    @torch.no_grad()
    def load_network(self, network: Network) -> None:
        """Load all weights into `network`. Raises InputError if a tensor is missing, misshapen or unused."""
        model = self.config.model
        head = network.heads["detection"]
        if model.backbone_3d is None:
            self.load_pillar_encoder(network.encoder)
        else:
            self.load_sparse_backbone(network.backbone)
        if network.camera is not None and network.neck is not None:
            load_camera_weights(self, network.camera, network.neck.fuser)
        self.load_neck(network.neck)
        if isinstance(model.dense_head, schema.AnchorHead):
            self.load_anchor_head(head, model.dense_head)
        elif isinstance(model.dense_head, schema.CenterHead):
            self.load_center_head(head)
        else:
            self.load_query_head(head)
        self.checkpoint.require_all_used()


def _make_slice(start: int, size: int) -> slice:
    return slice(start, start + size)
