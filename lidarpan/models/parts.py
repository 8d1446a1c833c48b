"""Base classes and data structures for network parts. A custom part subclasses one of the base classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn, Self

from pydantic import Field
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.outputs import BUILT_IN_OUTPUTS, OutputSpec
from lidarpan.structures import Grid, LabelKind, Sensor, Taxonomy
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan.structures.camera import CameraSettings
from lidarpan_ops.capacity import Capacities, get_buffer_size
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.voxelize import Voxels, voxelize

Width = Annotated[int, Field(ge=1, le=4096)]
Depth = Annotated[int, Field(ge=0, le=64)]
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class FeatureSpec:
    """The static shape of one named input or output of a part."""

    channels: int
    stride: int = 1
    """Voxels of the grid along x and y in one cell."""
    shape: tuple[int, int, int] = (0, 0, 0)
    """Cells along x, y and z. Zeros for features that have no grid, such as points."""


class FeatureSpecs(dict[str, FeatureSpec]):
    """Specs by feature name.

    The built-in names are "points", "voxel" (`Features.voxel_features`), "stage_0" and so on (`Features.stages`),
    "bev" (`Features.bev`), and "image", "camera_bev" and "depth" (`Features.camera`).
    """

    @classmethod
    def from_stages(cls, stage_specs: Sequence[FeatureSpec]) -> Self:
        """Name a backbone's `stage_specs`, which are ordered finest first."""
        return cls({f"stage_{index}": spec for index, spec in enumerate(stage_specs)})

    @property
    def stages(self) -> list[FeatureSpec]:
        """The specs of the backbone's stages, finest first."""
        return [spec for name, spec in self.items() if name.startswith("stage_")]

    @property
    def image_stages(self) -> list[FeatureSpec]:
        """The specs of the image backbone's stages, finest first."""
        return [spec for name, spec in self.items() if name.startswith("image_stage_")]

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"a part reads the feature '{name}', but its inputs are: {', '.join(self) or 'none'}. "
            "Add the part that produces it; a head must also list it in required_features."
        )


@dataclass(frozen=True)
class BuildContext:
    """The description of the data. It is the same for every part of a network."""

    taxonomy: Taxonomy
    grid: Grid
    sensor: Sensor
    label_types: frozenset[LabelKind]
    """The label types of the training data."""
    cameras: CameraSettings | None = None
    """The size of the input images. None for a model without a camera branch."""

    def build_bev_grid(self, spec: FeatureSpec) -> BevGrid:
        """Return the BEV cells, in meters, of a feature with `spec`."""
        cell_size = self.grid.voxel[0] * spec.stride, self.grid.voxel[1] * spec.stride
        return BevGrid(self.grid.low[:2], cell_size, spec.shape[:2])


class HeadRequirements(NamedTuple):
    """The unions of `required_labels` and of `required_features` over a network's heads."""

    labels: frozenset[LabelKind]
    features: frozenset[str]


@dataclass(frozen=True)
class CameraFeatures:
    """The outputs of the camera branch for B samples of N cameras. `Batch.cameras.valid` marks the cameras to use."""

    image: Tensor
    """(B × N, C, h, w): the feature "image"."""
    bev: Tensor
    """(B, C, H, W) on the cells of the neck's input: the feature "camera_bev". Zero for a sample without cameras."""
    depth_logits: Tensor | None
    """(B, N, D, h, w) logits over D depth bins: the feature "depth". None if the view transform predicts no depth."""
    depth_edges: Tensor | None
    """(D + 1,) edges of those bins, in meters along the camera's z axis."""


@dataclass(frozen=True)
class Features:
    """The input of the heads."""

    batch: Batch
    voxels: Voxels
    voxel_features: Tensor
    """(voxels, C). The decoder's output only if a head has "voxel" in `required_features`."""
    bev: Tensor
    """(B, C, H, W). C is 0 if the model has no neck."""
    stages: list[SparseTensor] = field(default_factory=list)
    """The backbone's outputs, finest first."""
    exchange_output: Any = None
    """Intermediate results of the exchange, for its loss and for heads that require its `provided_features`."""
    camera: CameraFeatures | None = None
    """None without a camera branch or if `batch.cameras` is None. Heads that require its features then do not run."""

    def get_buffer_size(self, count: Tensor, expected_count: int) -> int:
        """Return the size of a buffer for `count` rows: exact, or if padded a capacity from `expected_count`."""
        return get_buffer_size(count, expected_count, self.voxels.level.capacities)


@dataclass(frozen=True)
class Decoded:
    """Prediction tensors: the outputs of the heads, then the labels of panoptic fusion."""

    boxes: BoxBatch | None = None
    """Valid boxes first, in descending score."""
    boxes_truncated: Tensor | None = None
    """Whether a sample had more candidates than the head's limit."""
    voxels_truncated: Tensor | None = None
    """Whether a sample had more voxels than the encoder's `max_voxels`."""
    probabilities: Tensor | None = None
    """(N, classes)."""
    center_offsets: Tensor | None = None
    """(N, 2) x and y offsets in meters from each point to its object's center."""
    thing_logits: Tensor | None = None
    """(N,) logits that a point belongs to any thing class."""
    point_values: dict[str, Tensor] = field(default_factory=dict)
    """The per-point outputs that are not built in, by name."""
    bev: Tensor | None = None
    bev_grid: BevGrid | None = None
    depth_maps: Tensor | None = None
    """(B, cameras, h, w) depth in meters along each camera's z axis. Also None for a batch without images."""
    semantic: Tensor | None = None
    instance: Tensor | None = None
    confidence: Tensor | None = None
    """(N,) the probability of each class in `semantic`. Only the predictor sets it."""

    def get_output(self, name: str) -> Any:
        """Return the value of the head output `name`."""
        return getattr(self, name) if name in BUILT_IN_OUTPUTS else self.point_values[name]

    def replace_outputs(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the head outputs in `values`, which is keyed by output name."""
        built_in_values = {name: value for name, value in values.items() if name in BUILT_IN_OUTPUTS}
        point_values = {name: value for name, value in values.items() if name not in BUILT_IN_OUTPUTS}
        return replace(self, point_values=self.point_values | point_values, **built_in_values)


class AxisLabels(NamedTuple):
    """The name of each index along one axis of a tensor, such as "car" or "heat/car"."""

    names: Sequence[str]
    axis: int = 0


def label_output_channels(layer_name: str, names: Sequence[str]) -> dict[str, AxisLabels]:
    """Label the output channels of the layer `layer_name` with `names`, for `Part.get_class_axis_labels`."""
    return {f"{layer_name}.weight": AxisLabels(names), f"{layer_name}.bias": AxisLabels(names)}


class Part(nn.Module, ABC):
    """Built from its `settings`, the network's `build_context`, and the `input_specs` of its named inputs."""

    settings_class: ClassVar[type[Settings]] = Settings
    padding_safe: ClassVar[bool] = False
    """Whether the part accepts NaN-filled padding rows in inference. Each subclass must declare it again."""
    static_training: bool = False
    """Whether the part, with any loss of its own, may train on padded points, labels and levels in a CUDA graph. Each
    subclass must declare it again."""

    def __init__(self, settings: Any, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__()
        self.settings = settings
        self.build_context = build_context
        self.input_specs = input_specs
        self.output_specs = FeatureSpecs()
        """The features that this part adds or replaces. Its `__init__` declares them."""
        self.size_divisibility = 1
        """Required divisor of the grid's cell counts along x and y, for a part that does not crop its maps."""
        if "bev" in input_specs:
            self.bev_grid = build_context.build_bev_grid(input_specs["bev"])
            """The cells of the input BEV map. A head that produces `BEV_MAP` at another resolution replaces it."""

    def declares_flag(self, name: str) -> bool:
        """Return whether the attribute `name` is true, and is set by this part's own class instead of a base class."""
        return name in vars(type(self)) and bool(getattr(self, name))

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        """Return axis labels for the `state_dict` tensors that depend on the classes.

        Fine-tuning copies slices by label.
        """
        return {}

    def adapt_pretrained_state(self, pretrained: "Part") -> dict[str, Tensor]:
        """Return `state_dict` entries that make this part compute what `pretrained` does, where their layers differ.

        Fine-tuning uses them in place of those of `pretrained`, the part of the same name in the initial model.
        """
        return {}


class Encoder(Part):
    """Points to voxel features. Reads "points", and declares "voxel" in `output_specs`."""

    labels_points = False
    """Whether the network predicts point labels from voxel features, so that every point needs a voxel."""

    def enable_point_labels(self) -> None:
        """Set `labels_points`. The network calls this once, after `__init__`, if a part requires "voxel"."""
        self.labels_points = True

    def voxelize(self, batch: Batch, capacities: Capacities | None) -> Voxels:
        """Voxelize `batch`, into padded buffers if `capacities` is given.

        If a head labels points, those outside the grid are clamped into its border cells so that each gets a label.
        """
        grid = self.build_context.grid
        return voxelize(
            batch.points,
            grid.low,
            grid.voxel,
            grid.shape,
            batch_index=batch.batch_index,
            batch_size=batch.batch_size,
            clamp=self.labels_points,
            capacities=capacities,
        )

    @abstractmethod
    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor: ...


class Backbone(Part):
    """Voxel features to multi-scale features. Reads "voxel", and sets `output_specs` with `FeatureSpecs.from_stages`.

    A backbone with a decoder implements `build_decoder` and `decode`.
    """

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        """Create the layers of `decode`, and return the spec of its result.

        The network calls this once, after `__init__`, if a part requires "voxel". `has_neck_context` is whether a neck
        modifies the coarsest stage.
        """
        raise NotImplementedError

    def prepare_levels(self, level: Level) -> Level | None:
        """Downsample `level` before the forward pass, as reading the voxel counts synchronizes.

        Returns the coarsest level.
        """
        return None

    @abstractmethod
    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        """Return each stage's output for the voxel features `x`, finest first."""

    def decode(self, stages: list[SparseTensor], context: SparseTensor) -> SparseTensor:
        """Upsample `context`, the neck's version of the last of `stages`, to the finest level."""
        raise NotImplementedError


class Neck(Part):
    """The coarsest voxels to a BEV map. Reads the last stage, and declares "bev" in `output_specs`.

    If "camera_bev" is in `input_specs`, `forward` also receives `camera_bev`: a (B, C, H, W) map on the cells of the
    last stage, or None for a batch without images, which must give the result of a map of zeros. In a camera-only
    model the last stage has 0 channels.
    """

    returns_context: ClassVar[bool] = True
    """Whether `forward` modifies the voxels. If not, the neck is omitted when no part requires the BEV map."""

    def build_context_layers(self) -> None:
        """Create the layers that modify the voxels. Called once, after `__init__`, if the backbone has a decoder."""

    def prepare_levels(self, level: Level) -> None:
        """Build, before the forward pass, the levels that `forward` derives from the input `level`."""

    @abstractmethod
    def forward(self, x: SparseTensor) -> tuple[Tensor, SparseTensor]:
        """Return the (B, C, H, W) BEV map, and the coarsest voxels `x` with BEV context added."""


class Exchange(Part):
    """A task interaction module between the neck and the heads. Declares the features that it adds or replaces.

    `head_requirements` tells it which branches to build. Only `loss` may read a batch's labels.
    """

    required_features: ClassVar[frozenset[str]] = frozenset()
    provided_features: ClassVar[frozenset[str]] = frozenset()
    """The features that it creates. With "voxel", it replaces the backbone's decoder."""

    def __init__(
        self, settings: Any, build_context: BuildContext, input_specs: FeatureSpecs, head_requirements: HeadRequirements
    ) -> None:
        super().__init__(settings, build_context, input_specs)
        self.head_requirements = head_requirements

    def prepare_levels(self, level: Level) -> None:
        """Read, before the forward pass, the sizes of the finest `level` that `forward` needs."""

    @abstractmethod
    def forward(self, features: Features) -> Features: ...

    def loss(self, features: Features) -> dict[str, Tensor]:
        """Return auxiliary loss terms for the `features` that `forward` returned.

        They are balanced as one more task.
        """
        return {}


class Head(Part):
    """A stateless task head. `loss` runs only on batches that have every label type in `required_labels`."""

    required_labels: ClassVar[frozenset[LabelKind]]
    required_features: ClassVar[frozenset[str]] = frozenset()
    """The names in its `input_specs`. "voxel" makes the backbone build its decoder."""
    outputs: ClassVar[tuple[OutputSpec, ...]]
    """What `decode` returns. Empty for a head that only contributes a loss."""
    static_loss: bool = False
    """Whether `loss` and a training `decode` can be replayed as a CUDA graph: they have no parameters, random numbers
    or host reads, and use only one tensor of outputs, the padded labels and `voxels.points`. Each subclass must declare
    it again."""
    uses_side_stream: ClassVar[bool] = False
    """Whether inference may run it beside the decoder in a CUDA graph: it reads no tensor but `Features.bev` and
    `Features.batch`. Each subclass must declare it again."""
    votes_direction = False
    """Whether TTA takes the heading direction of its boxes from a vote, instead of from the highest-scoring box."""

    @abstractmethod
    def forward(self, features: Features) -> Any: ...

    @abstractmethod
    def loss(self, outputs: Any, features: Features) -> dict[str, Tensor]:
        """Return named, weighted loss terms for the `outputs` of `forward` against `features.batch`."""

    def decode(self, outputs: Any, features: Features) -> dict[str, Any]:
        """Return the value of each entry of `self.outputs` by name, given the `outputs` of `forward` on `features`."""
        return {}

    def decode_before_nms(self, outputs: Any, features: Features) -> dict[str, Any]:
        """Return the result of `decode` for `outputs` and `features` without rotated NMS, which ONNX lacks."""
        return self.decode(outputs, features)


class Refinement(Part):
    """A second stage that refines point classes with the first stage's boxes."""

    required_labels: ClassVar[frozenset[LabelKind]] = frozenset({"boxes", "semantic", "instance"})
    required_outputs: ClassVar[frozenset[str]] = frozenset({"boxes", "probabilities"})
    """It is omitted unless heads produce these outputs."""

    @abstractmethod
    def forward(self, features: Features, boxes: BoxBatch) -> Any: ...

    @abstractmethod
    def loss(self, outputs: Any, features: Features) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, outputs: Any, probabilities: Tensor) -> Tensor:
        """Return the first stage's (N, classes) `probabilities`, refined with the `outputs` of `forward`."""
