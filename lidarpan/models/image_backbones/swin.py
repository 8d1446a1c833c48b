"""The Swin Transformer (Liu et al., 2021) as detection toolkits run it, with timm's ImageNet weights by name.

timm's own model pads a map after the cyclic shift instead of before it, so it does not reproduce those
toolkits' checkpoints. Here padding, shift and window partition are one gather, and padding skips the linear layers.
"""

import re
from collections.abc import Mapping
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import ConfigError
from lidarpan.models.camera_parts import ImageBackbone
from lidarpan.models.image_backbones.timm_models import CONFIG_KEY, TimmModelName, create_timm_model
from lidarpan.models.parts import BuildContext, Depth, FeatureSpecs, Width

PATCH_SIZE = 4
MLP_RATIO = 4
MASKED_LOGIT = -100.0
"""Added to the attention logits between tokens that only the cyclic shift makes adjacent."""
_TIMM_RENAMES = {
    r"patch_embed\.proj\.": "patch_embedding.",
    r"patch_embed\.norm\.": "patch_norm.",
    r"layers\.(\d+)\.downsample\.": r"stages.\1.merging.",
    r"layers\.(\d+)\.blocks\.(\d+)\.(?:attn\.|mlp\.)?": r"stages.\1.blocks.\2.",
}


class SwinSettings(Settings):
    width: Width = 96
    """Channels of the first stage, whose stride is 4. Each later stage doubles both."""
    depths: tuple[Depth, ...] = Field((2, 2, 6, 2), min_length=1, max_length=5)
    heads: tuple[Width, ...] = (3, 6, 12, 24)
    """Blocks and attention heads of each stage."""
    window: int = Field(7, ge=2, le=16)
    """Tokens along each side of an attention window."""
    drop_path: float = Field(0.2, ge=0, lt=1)
    """The probability of skipping a residual branch in training, which rises linearly to this at the last block."""
    first_output: Depth = 1
    """The index of the finest stage that is returned."""
    pretrained: TimmModelName | None = None
    """The timm model, of the same sizes, from whose weights a new training run starts."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(self.depths) != len(self.heads):
            raise ValueError("'depths' and 'heads' each need one number for every stage.")
        if any((self.width << index) % head_count for index, head_count in enumerate(self.heads)):
            raise ValueError(f"'heads' is {list(self.heads)}; each must divide its stage's channels.")
        if self.first_output >= len(self.depths):
            raise ValueError(f"'first_output' is {self.first_output}; expected below {len(self.depths)}.")
        return self


class WindowLayout(nn.Module):
    """The windows of `window` × `window` tokens on a map of `size` (rows, columns), for `head_count` heads.

    The map is padded at the bottom and right to whole windows, then rolled by -`shift` along both axes.
    """

    gather_indices: Tensor
    restore_indices: Tensor
    bias_indices: Tensor
    mask: Tensor | None

    def __init__(self, size: tuple[int, int], window: int, shift: int, head_count: int) -> None:
        super().__init__()
        row_count, column_count = size
        token_count = row_count * column_count
        self.window_area = window * window

        def partition_map(values: Tensor) -> Tensor:
            windows = values.roll((-shift, -shift), (0, 1)).unfold(0, window, window).unfold(1, window, window)
            return windows.reshape(-1, 1, self.window_area)

        padding = 0, -column_count % window, 0, -row_count % window
        token_map = nn.functional.pad(torch.arange(token_count).view(size), padding, value=token_count)
        tokens = partition_map(token_map)
        heads = torch.arange(head_count)[:, None]
        # An index selects one head's channels of one token's query, key or value. Index token_count is the padding.
        gather_indices = (3 * tokens + torch.arange(3).view(3, 1, 1, 1)) * head_count + heads
        restore_indices = (tokens * head_count + heads).flatten().argsort()[: token_count * head_count]
        offsets = torch.cartesian_prod(*[torch.arange(window)] * 2)
        row_offsets, column_offsets = (offsets[:, None] - offsets + window - 1).unbind(2)
        mask = None
        if shift:
            is_wrapped_row, is_wrapped_column = (torch.arange(length) < shift for length in token_map.shape)
            regions = partition_map(2 * is_wrapped_row[:, None] + is_wrapped_column)
            mask = (regions[..., None] != regions[:, :, None]) * MASKED_LOGIT
        self.register_buffer("gather_indices", gather_indices.flatten(), persistent=False)
        self.register_buffer("restore_indices", restore_indices, persistent=False)
        self.register_buffer("bias_indices", row_offsets * (2 * window - 1) + column_offsets, persistent=False)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, qkv: Tensor, bias_table: Tensor) -> Tensor:
        """Return (M, tokens, C) attention outputs, given (M, tokens + 1, 3 × C) `qkv` whose last token is the padding.

        `bias_table` is ((2 × window − 1)², heads): the logit bias of each relative position.
        """
        image_count = len(qkv)
        head_count = bias_table.shape[1]
        head_width = qkv.shape[2] // (3 * head_count)
        windows = qkv.view(image_count, -1, head_width).index_select(1, self.gather_indices)
        bias = bias_table.T[:, self.bias_indices].to(qkv.dtype).contiguous()[None]
        query, key, value = windows.view(image_count, 3, -1, self.window_area, head_width).unbind(1)
        if self.mask is None:
            bias = bias.expand(query.shape[1] // head_count, -1, -1, -1)
        else:
            bias = bias + self.mask.to(qkv.dtype)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, bias.flatten(0, 1)[None])
        restored = attended.reshape(image_count, -1, head_width).index_select(1, self.restore_indices)
        return restored.view(image_count, -1, head_count * head_width)


class SwinBlock(nn.Module):
    """Pre-norm window attention and MLP on `channels`. `drop_path` is the probability of skipping each in training."""

    def __init__(self, channels: int, head_count: int, window: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, head_count))
        self.norm1 = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels)
        self.fc1 = nn.Linear(channels, MLP_RATIO * channels)
        self.fc2 = nn.Linear(MLP_RATIO * channels, channels)

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.drop_path:
            return x.addcmul(branch, nn.functional.dropout(branch.new_ones(len(x), 1, 1), self.drop_path))
        return x + branch

    def forward(self, x: Tensor, layout: WindowLayout) -> Tensor:
        """Update the (M, tokens, C) features `x`, attending within the windows of `layout`."""
        qkv = self.qkv(nn.functional.pad(self.norm1(x), (0, 0, 0, 1)))
        x = self._add_residual(x, self.proj(layout(qkv, self.relative_position_bias_table)))
        return self._add_residual(x, self.fc2(nn.functional.gelu(self.fc1(self.norm2(x)))))


class PatchMerging(nn.Module):
    """Halves the resolution and doubles `channels`. Each 2 × 2 patch is concatenated in column-major order."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % 2 or x.shape[2] % 2:
            x = nn.functional.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        patches = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(patches.flatten(3)))


class SwinStage(nn.Module):
    """The stage `index` of `settings`, from a (M, rows, columns, C) map to one of `size` (rows, columns)."""

    def __init__(self, settings: SwinSettings, index: int, size: tuple[int, int]) -> None:
        super().__init__()
        channels = settings.width << index
        head_count = settings.heads[index]
        window = settings.window
        drop_paths = torch.linspace(0, settings.drop_path, sum(settings.depths)).split(list(settings.depths))[index]
        self.merging = PatchMerging(channels // 2) if index else nn.Identity()
        self.layouts = nn.ModuleList(WindowLayout(size, window, shift, head_count) for shift in (0, window // 2))
        self.blocks = nn.ModuleList(SwinBlock(channels, head_count, window, rate) for rate in drop_paths.tolist())

    def forward(self, x: Tensor) -> Tensor:
        x = self.merging(x)
        tokens = x.flatten(1, 2)
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, self.layouts[index % 2])
        return tokens.view(x.shape)


class SwinTransformer(ImageBackbone):
    settings_class = SwinSettings
    padding_safe = True

    def __init__(self, settings: SwinSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width, height, _ = input_specs["pixels"].shape
        strides = [PATCH_SIZE << index for index in range(len(settings.depths))]
        output_channels = [settings.width << index for index in range(settings.first_output, len(strides))]
        self.patch_embedding = nn.Conv2d(3, settings.width, PATCH_SIZE, PATCH_SIZE)
        self.patch_norm = nn.LayerNorm(settings.width)
        self.stages = nn.ModuleList(
            SwinStage(settings, index, (-(-height // stride), -(-width // stride)))
            for index, stride in enumerate(strides)
        )
        self.output_norms = nn.ModuleList(map(nn.LayerNorm, output_channels))
        self.declare_stages(output_channels, strides[settings.first_output :])

    def load_timm_state(self, timm_state: Mapping[str, Tensor]) -> None:
        """Load `timm_state`, the state dict of timm's Swin classifier. Of the output norms it has only the last."""
        renames = _TIMM_RENAMES | {r"norm\.": f"output_norms.{len(self.output_norms) - 1}."}
        state = {
            re.sub(f"^{pattern}", replacement, name): tensor
            for name, tensor in timm_state.items()
            for pattern, replacement in renames.items()
            if re.match(pattern, name)
        }
        expected_state = self.state_dict()
        state = {name: tensor for name, tensor in expected_state.items() if name.startswith("output_norms.")} | state
        for name in sorted(state.keys() | expected_state.keys()):
            if name not in state or name not in expected_state or state[name].shape != expected_state[name].shape:
                raise ConfigError(
                    f"'{self.settings.pretrained}' differs from these settings in the tensor '{name}'. "
                    "Set width, depths, heads and window to that Swin model's.",
                    key=CONFIG_KEY,
                )
        self.load_state_dict(state)

    def load_pretrained_weights(self) -> None:
        if self.settings.pretrained:
            self.load_timm_state(create_timm_model(self.settings.pretrained, pretrained=True).state_dict())

    def _compute_stages(self, images: Tensor) -> list[Tensor]:
        x = self.patch_norm(self.patch_embedding(images).permute(0, 2, 3, 1))
        stages = [x := stage(x) for stage in self.stages][self.settings.first_output :]
        return [norm(stage) for norm, stage in zip(self.output_norms, stages, strict=True)]

    def forward(self, images: Tensor) -> list[Tensor]:
        if images.is_cpu:  # one image's activations stay in the cache
            outputs_by_image = map(self._compute_stages, images.split(1))
            stages = [torch.cat(outputs) for outputs in zip(*outputs_by_image, strict=True)]
        else:
            stages = self._compute_stages(images)
        return [stage.permute(0, 3, 1, 2) for stage in stages]
