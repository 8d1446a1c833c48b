"""The multi-task network: the LiDAR branch, camera branch, neck and heads that a `ModelSpec` selects."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lidarpan.errors import InputError
from lidarpan.models.camera_parts import CAMERA_FEATURES
from lidarpan.models.outputs import BEV_MAP, BOXES, Producers, select_producers
from lidarpan.models.parts import (
    Decoded,
    Exchange,
    Features,
    FeatureSpecs,
    Head,
    Part,
    Refinement,
)
from lidarpan.models.postprocessing.panoptic import PanopticFusion
from lidarpan.models.registry import BUILT_IN
from lidarpan.models.spec import EXCHANGE, REFINEMENT, ModelSpec, PartConfig, build_part, resolve_part_class
from lidarpan.models.trunk import Trunk, build_trunk
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import Voxels


def _build_head(task: str, config: PartConfig, trunk: Trunk) -> Head:
    """Build the head `task` from `config`, with the specs of only those features of `trunk` that it requires."""
    required_features = resolve_part_class(config, Head).required_features
    if missing_features := required_features - trunk.output_specs.keys():
        name = min(missing_features)
        remedies = [
            f" Set model.exchange.type to {exchange_type}."
            for exchange_type in BUILT_IN["Exchange"]
            if name in resolve_part_class({"type": exchange_type}, Exchange).provided_features
        ]
        raise InputError(
            f"model.heads.{task} requires the feature '{name}', but the model has only: "
            f"{', '.join(trunk.output_specs)}.{''.join(remedies)}"
        )
    input_specs = FeatureSpecs({name: spec for name, spec in trunk.output_specs.items() if name in required_features})
    return build_part(config, Head, trunk.build_context, input_specs)


def has_required_inputs(head: Head, batch: Batch) -> bool:
    """Return False if `head` requires camera features and `batch` has no images."""
    return batch.cameras is not None or not head.required_features & CAMERA_FEATURES


class HeadLosses(NamedTuple):
    terms: dict[str, dict[str, Tensor]]
    """By task and name."""
    proposals: BoxBatch | None
    """The boxes that the second stage trains on, if it does."""


class TrunkOutputs(NamedTuple):
    voxels: SparseTensor
    """The decoder's output, or the encoder's if there is no decoder."""
    bev: Tensor
    stages: list[SparseTensor]


class Network(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        model = spec.model
        trunk = build_trunk(spec)
        self.build_context = trunk.build_context
        self.feature_specs = trunk.output_specs
        """The spec of each feature that `extract_features` computes, by name."""
        self.bev_grid = trunk.bev_grid
        self.requires_decoder = trunk.requires_decoder
        self.encoder = trunk.encoder
        self.backbone = trunk.backbone
        self.camera = trunk.camera
        self.neck = trunk.neck
        self.exchange = trunk.exchange
        heads = {task: _build_head(task, config, trunk) for task, config in model.get_enabled_heads().items()}
        self.heads: Any = nn.ModuleDict(heads)
        self.refinement = None
        if model.refinement:
            self.refinement = build_part(model.refinement, Refinement, self.build_context, self.feature_specs)
        self.fusion = PanopticFusion(model.fusion, self.build_context)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    @property
    def padding_safe(self) -> bool:
        return all(part.declares_flag("padding_safe") for part in self.modules() if isinstance(part, Part))

    @property
    def producers(self) -> dict[str, Producers]:
        """The declaration and the producing heads of each output, by output name."""
        auxiliary_heads = self.spec.model.auxiliary_heads
        return select_producers(
            {task: head.outputs for task, head in self.heads.items() if task not in auxiliary_heads}
        )

    def build_voxel_indices(self, batch: Batch, capacities: Capacities | None = None) -> Voxels:
        """Voxelize `batch` and build the downsampled levels.

        Without `capacities`, this synchronizes to read voxel counts.
        """
        voxels = self.encoder.voxelize(batch, capacities)
        coarsest_level = self.backbone.prepare_levels(voxels.level)
        if self.neck and coarsest_level:
            self.neck.prepare_levels(coarsest_level)
        if self.exchange:
            self.exchange.prepare_levels(voxels.level)
        return voxels

    def run_trunk(self, x: SparseTensor, camera_bev: Tensor | None = None) -> TrunkOutputs:
        """Run the backbone, the neck and the decoder on the encoder's output `x` and the optional `camera_bev` map."""
        stages = self.backbone(x)
        if self.neck is None:
            bev = x.features.new_empty(x.level.batch_size, 0, 0, 0)
            context = stages[-1]
        elif "camera_bev" in self.neck.input_specs:
            bev, context = self.neck(stages[-1], camera_bev=camera_bev)
        else:
            bev, context = self.neck(stages[-1])
        if self.requires_decoder:
            self._record_bev_event(x)
            x = self.backbone.decode(stages, context)
        return TrunkOutputs(x, bev, stages)

    def extract_features(
        self,
        batch: Batch,
        voxels: Voxels | None = None,
        trunk_graph: Callable[[SparseTensor], TrunkOutputs] | None = None,
    ) -> Features:
        """Run the shared parts on `batch`, and return the input of the heads. `voxels` are built if not given.

        If given, `trunk_graph` replaces `run_trunk` in a network without cameras.
        """
        voxels = voxels or self.build_voxel_indices(batch)
        x = self.encoder(batch.points, voxels)
        camera = self.camera(batch) if self.camera else None
        x, bev, stages = trunk_graph(x) if trunk_graph else self.run_trunk(x, camera.bev if camera else None)
        features = Features(batch, voxels, x.features, bev, stages, camera=camera)
        return self.exchange(features) if self.exchange else features

    def _record_bev_event(self, x: SparseTensor) -> None:
        """If inference on `x` is being captured, mark the point from which box heads can run beside the decoder."""
        streams = x.level.capacities and x.level.capacities.streams
        if streams and not self.training and self.exchange is None and torch.cuda.is_current_stream_capturing():
            streams.bev_event = torch.cuda.current_stream().record_event()

    def _run_head_step[Result](
        self, head: Head, step: Callable[[], Result], features: Features, events: list[torch.cuda.Event]
    ) -> Result:
        """Call `step` of `head` on `features`. If that is on a side stream, append its completion to `events`."""
        capacities = features.voxels.level.capacities
        streams = capacities and capacities.streams
        if not (streams and streams.bev_event and head.declares_flag("uses_side_stream")):
            return step()
        result, event = streams.run("heads", step, features, streams.bev_event)
        events.append(event)
        return result

    def compute_batch_losses(self, batch: Batch, voxels: Voxels | None = None) -> dict[str, dict[str, Tensor]]:
        """Return the named loss terms of each task that `batch` has labels for. `voxels` are built if not given."""
        return self.compute_losses(self.extract_features(batch, voxels))

    def run_heads(self, features: Features, *output_names: str) -> dict[str, Any]:
        """Run the heads that produce `output_names`, by default any output, on `features`.

        Returns the result of each one's `forward`, by task name.
        """
        producers = self.producers
        tasks = {task for name in output_names or producers if name in producers for task in producers[name].tasks}
        return {
            task: self._run_head_step(head, partial(head, features), features, [])  # `decode_outputs` waits for it
            for task, head in self.heads.items()
            if task in tasks and has_required_inputs(head, features.batch)
        }

    def decode_outputs(self, head_outputs: Mapping[str, Any], features: Features, *, apply_nms: bool = True) -> Decoded:
        """Decode `head_outputs`, the result of `run_heads` on `features`. Without `apply_nms`, boxes are candidates.

        Inference, export, distillation and the second stage's training proposals all decode through this method.
        """
        values_by_task = {}
        events: list[torch.cuda.Event] = []
        for task, outputs in head_outputs.items():
            head = self.heads[task]
            decode = partial(head.decode if apply_nms else head.decode_before_nms, outputs, features)
            values_by_task[task] = self._run_head_step(head, decode, features, events)
            actual_names = sorted(values_by_task[task])
            declared_names = sorted(output.name for output in head.outputs)
            if actual_names != declared_names:
                raise InputError(
                    f"model.heads.{task}: decode returned {actual_names}, but the head's outputs are {declared_names}."
                )

        for event in events:
            torch.cuda.current_stream().wait_event(event)
        values = {}
        bev_grid = None
        for name, (output, tasks) in self.producers.items():
            if all(task in values_by_task for task in tasks):
                task_values = [values_by_task[task][name] for task in tasks]
                values[name] = output.combine(task_values) if output.combine and len(tasks) > 1 else task_values[0]
                if name == BEV_MAP.name:
                    bev_grid = self.heads[tasks[0]].bev_grid
        return Decoded(voxels_truncated=features.voxels.is_truncated, bev_grid=bev_grid).replace_outputs(values)

    def compute_head_losses(self, head_outputs: Mapping[str, Any], features: Features) -> HeadLosses:
        """Return the losses of `head_outputs`, each head's `forward` on `features`, and any box proposals."""
        terms = {task: self.heads[task].loss(outputs, features) for task, outputs in head_outputs.items()}
        if self.refinement is None or not self.refinement.required_labels <= features.batch.label_types:
            return HeadLosses(terms, None)
        box_tasks = box_producers.tasks if (box_producers := self.producers.get(BOXES.name)) else ()
        with torch.no_grad():
            box_outputs = {task: outputs for task, outputs in head_outputs.items() if task in box_tasks}
            return HeadLosses(terms, self.decode_outputs(box_outputs, features).boxes)

    def compute_losses(
        self, features: Features, loss_graphs: Callable[[Mapping[str, Any], Features], HeadLosses] | None = None
    ) -> dict[str, dict[str, Tensor]]:
        """Run the heads on `features`. Returns the named loss terms of each task that has labels.

        If given, `loss_graphs` replaces `compute_head_losses`.
        """
        label_types = features.batch.label_types
        losses = {}
        if self.exchange and (terms := self.exchange.loss(features)):
            losses[EXCHANGE] = terms
        head_outputs = {
            task: head(features)
            for task, head in self.heads.items()
            if head.required_labels <= label_types and has_required_inputs(head, features.batch)
        }
        head_terms, proposals = (loss_graphs or self.compute_head_losses)(head_outputs, features)
        losses |= head_terms
        if self.refinement is not None and proposals is not None:
            losses[REFINEMENT] = self.refinement.loss(self.refinement(features, proposals), features)
        return losses

    def decode_heads(self, batch: Batch, capacities: Capacities | None = None) -> tuple[Features, Decoded]:
        """Run inference on `batch` up to panoptic fusion. `capacities` selects padded buffers, as in `forward`."""
        features = self.extract_features(batch, self.build_voxel_indices(batch, capacities))
        decoded = self.decode_outputs(self.run_heads(features), features)
        if self.refinement is not None and decoded.boxes is not None and decoded.probabilities is not None:
            refinement_output = self.refinement(features, self.fusion.filter_boxes_by_score(decoded.boxes))
            decoded = replace(decoded, probabilities=self.refinement.decode(refinement_output, decoded.probabilities))
        return features, decoded

    def forward(self, batch: Batch, capacities: Capacities | None = None) -> Decoded:
        """Run inference on `batch`.

        With `capacities`, which requires a `padding_safe` network, it never synchronizes.
        """
        return self.fusion(*self.decode_heads(batch, capacities))
