"""The schema of a training config file."""

from collections import defaultdict
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.config import Settings
from lidarpan.config.settings import ConfigKeyError
from lidarpan.datasets.base import DatasetInfo
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.recipes import apply_recipe
from lidarpan.inference.evaluation import get_source_layout
from lidarpan.models.grid_alignment import align_grid_to_stride
from lidarpan.models.spec import EXCHANGE, REFINEMENT, ModelSettings, ModelSpec
from lidarpan.structures.sample import PRETRAINING_LABELS

BalancerName = Literal["fixed", "uncertainty", "gradnorm", "dtp", "famo", "mgda", "pcgrad"]


class TrainSettings(Settings):
    epochs: PositiveFloat = 20
    steps: PositiveInt | None = None
    """The length of the run and of its schedule, in place of `epochs`."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 2
    """Frames per forward pass, per process."""
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    """Gradient accumulation steps: forward passes per process in one optimizer step."""
    global_batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Frames per optimizer step over all processes. If set, it determines `accumulate`; `batch_size` is a maximum."""
    min_steps_per_epoch: NonNegativeInt = 0
    """On a dataset that is too small for this many steps per epoch, `global_batch_size` is reduced."""
    balancer: BalancerName = "dtp"
    task_weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """By task, and 1 where not given. They multiply the weights that the balancer chooses."""
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """Muon applies to the hidden layers' weights, and converges faster in short runs. SGD uses Nesterov momentum."""
    learning_rate: PositiveFloat = 3e-3
    learning_rate_scales: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Factors on `learning_rate` by module, such as "backbone" or "backbone.attention". Not for Muon's weights."""
    schedule: Literal["one_cycle", "cosine", "polynomial"] = "one_cycle"
    """`cosine` and `polynomial` (power 0.9) warm up linearly from 0, and keep the momentum at 0.9."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.4
    """The fraction of the run in which the learning rate rises to its peak. It then decays to 0."""
    weight_decay: NonNegativeFloat = 0.01
    gradient_clip: PositiveFloat = 10
    frozen_norms: Annotated[float, Field(ge=0, le=1)] = 0
    """The final fraction of the run in which BatchNorm uses running statistics, as in inference. For small batches."""
    sync_norms: bool = False
    """Synchronize BatchNorm statistics across processes."""
    ema: Annotated[float, Field(ge=0, lt=1)] = 0
    """The per-step decay of an exponential moving average of the weights, which is then validated and saved."""
    init: str | None = None
    """A model file to start from, or "starter"."""
    freeze: tuple[str, ...] = ()
    """Parts of that model, such as "backbone" or "heads.map", whose weights and BatchNorm statistics are frozen."""
    teacher: str | None = None
    """A model file, or "starter", whose predictions are used as pseudo-labels in addition to any labels."""
    keep_tasks: bool = True
    """On data with only boxes and without `teacher`, whether `init` is the teacher of its point and map heads."""
    teacher_weight: PositiveFloat = 0.5
    allow_import: tuple[str, ...] = ()
    """Modules that define custom parts of the `init` and `teacher` models. Importing them runs their code."""
    seed: NonNegativeInt = 0
    device: str | None = None
    workers: NonNegativeInt | None = None
    """Data loader workers. By default none on the CPU, and up to 8 for a GPU."""
    camera_phase: Annotated[float, Field(gt=0, le=1)] = 0.5
    """In pre-training with images, the final fraction of the run that distills the frozen LiDAR branch into the camera
    branch. The schedule restarts there."""
    validations: NonNegativeInt = 10
    """The number of validations, evenly spaced over the run. With 0, the best model is the last one."""
    best_metric: str | None = None
    """The validation score that chooses the best model: its minimum for an error such as "depth/AbsRel", otherwise its
    maximum. By default, the mean of the tasks' primary metrics."""
    validation_frames: PositiveInt | None = None
    """A limit on the frames of every validation, for a quick trial. By default the last one scores the whole split."""
    save_every_s: PositiveFloat = 600

    @model_validator(mode="after")
    def _check_freeze(self) -> Self:
        if self.freeze and self.init is None:
            raise ConfigKeyError("freeze", "frozen parts would stay random. Give `init`, the model to take them from.")
        return self

    @model_validator(mode="after")
    def _check_learning_rate_scales(self) -> Self:
        if self.learning_rate_scales and self.optimizer == "muon":
            raise ConfigKeyError("learning_rate_scales", "Muon has a single learning rate. Use adamw or sgd.")
        return self

    @model_validator(mode="after")
    def _check_best_metric(self) -> Self:
        if self.best_metric is not None and not self.validations:
            raise ConfigKeyError("best_metric", "it is a validation score, but train.validations is 0. Change one.")
        return self

    def resolve_batch_size(self, epoch_length: int, world_size: int) -> Self:
        """Return the settings with `global_batch_size` divided into `batch_size` and `accumulate`.

        `epoch_length` is in frames, and `world_size` is the number of processes. If that does not divide
        `global_batch_size`, the nearest multiple that keeps at least half of `batch_size` per pass is used.
        """
        if (target := self.global_batch_size) is None:
            return self
        if self.min_steps_per_epoch:
            pass_size = self.batch_size * world_size
            target = min(target, max(epoch_length // self.min_steps_per_epoch // pass_size, 1) * pass_size)
        local_size = max(target / world_size, 1.0)
        min_batch_size = 1 if local_size.is_integer() else (self.batch_size + 1) // 2
        batch_size, accumulate = min(
            ((size, max(round(local_size / size), 1)) for size in range(self.batch_size, min_batch_size - 1, -1)),
            key=lambda sizes: abs(sizes[0] * sizes[1] - local_size),
        )
        update = {
            "batch_size": batch_size,
            "accumulate": accumulate,
            "global_batch_size": batch_size * accumulate * world_size,
            "min_steps_per_epoch": 0,
        }
        return self.model_copy(update=update)


class RunSettings(Settings):
    model: ModelSettings
    data: DataSettings = Field(default_factory=DataSettings)
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, values: Any) -> Any:
        return apply_recipe(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check_task_weights(self) -> Self:
        tasks = [*self.model.heads, EXCHANGE, REFINEMENT]
        if unknown_tasks := self.train.task_weights.keys() - tasks:
            raise ConfigKeyError(
                "train.task_weights", f"there is no task '{min(unknown_tasks)}'. Use: {', '.join(tasks)}."
            )
        return self

    @model_validator(mode="after")
    def _check_regions(self) -> Self:
        heads = self.model.get_head_classes().values()
        if self.is_pretraining and not any("paired_regions" in head.required_labels for head in heads):
            raise ConfigKeyError("augment.regions", "the model has no head of type region_contrast. Set it to null.")
        return self

    @property
    def is_pretraining(self) -> bool:
        """Whether augmentation supplies regions, so that frames need no labels."""
        return self.augment.regions is not None

    def remove_cameras(self) -> Self:
        """Return these settings with `data.cameras` set to None, so that their datasets read no image."""
        return self.model_copy(update={"data": self.data.model_copy(update={"cameras": None})})

    def build_model_spec(self, info: DatasetInfo) -> ModelSpec:
        """Return the model spec that these settings give on the dataset that `info` describes."""
        renames = defaultdict[str, dict[str, str | None]](dict)
        for source in self.data.sources:
            renames[get_source_layout(source, self.data.version)] |= source.rename
        labels = (
            info.labels - {"velocity"} if info.sensor.sweeps == 1 else info.labels
        )  # velocity needs multiple sweeps
        if self.is_pretraining:
            has_distillation = bool(info.camera_names) and self.model.camera is not None
            labels |= PRETRAINING_LABELS if has_distillation else PRETRAINING_LABELS - {"camera_regions"}
        model = self.model.select_trainable_parts(labels)
        dataset_values = {"taxonomy": info.taxonomy, "grid": info.grid, "sensor": info.sensor, "labels": labels}
        if model.camera:
            dataset_values |= {"cameras": self.data.cameras, "camera_names": info.camera_names}
        spec = ModelSpec.parse(
            {"model": model, "renames": renames, "intensity_max": info.intensity_max, **dataset_values}, ""
        )
        return align_grid_to_stride(spec, is_range_explicit=bool(self.data.grid.low or self.data.grid.high))
