"""A network's tasks, and their losses on a batch."""

import torch

from lidarpan.models.layers import SyncGroup
from lidarpan.models.network import Network, has_required_inputs
from lidarpan.models.parts import Exchange
from lidarpan.models.spec import EXCHANGE, REFINEMENT
from lidarpan.structures.batch import Batch
from lidarpan.training.distillation import Teacher
from lidarpan.training.distributed import DistributedContext
from lidarpan.training.loss_graphs import LossGraphs
from lidarpan.training.network_graph import NetworkGraph, TaskLosses
from lidarpan.training.synced_norm import SyncedNorms, convert_sync_batch_norms, find_batch_norms
from lidarpan.training.trunk_graph import TrunkGraph
from lidarpan_ops.voxelize import Voxels


class Objective:
    def __init__(
        self,
        network: Network,
        dist_context: DistributedContext,
        sync_norms: bool,
        teacher: Teacher | None,
        device: torch.device,
    ) -> None:
        self.network = network
        self._dist_context = dist_context
        self._teacher = teacher
        self._device = device
        self._sync_norms = sync_norms and dist_context.world_size > 1
        self._sync_group = convert_sync_batch_norms(network) if self._sync_norms else SyncGroup()
        self.use_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.loss_graphs = None if device.type == "cpu" else LossGraphs(network, device)
        can_replay_trunk = device.type != "cpu" and not self._sync_norms and TrunkGraph.supports_network(network)
        self.trunk_graph = TrunkGraph(network) if can_replay_trunk else None
        can_replay_network = can_replay_trunk and teacher is None and NetworkGraph.supports_network(network)
        self.network_graph = NetworkGraph(network) if can_replay_network else None
        """Takes precedence over `trunk_graph` and `loss_graphs`, which capture nothing until they are called."""
        has_exchange_loss = network.exchange is not None and type(network.exchange).loss is not Exchange.loss
        self.balanced_tasks = [*network.heads, *([EXCHANGE] if has_exchange_loss else [])]
        """The tasks that backpropagate into the shared layers."""
        self.tasks = [*self.balanced_tasks, *([REFINEMENT] if network.refinement else [])]

    def get_task_label_mask(self, batch: Batch) -> list[bool]:
        """Return, for each of `self.tasks`, whether `batch` has its inputs, and it or the teacher its labels."""
        labels_by_task = {task: head.required_labels for task, head in self.network.heads.items()}
        labels_by_task[EXCHANGE] = frozenset()
        if self.network.refinement is not None:
            labels_by_task[REFINEMENT] = self.network.refinement.required_labels
        label_sources = [batch.label_types, *([self._teacher.label_types] if self._teacher else [])]
        skipped_tasks = {task for task, head in self.network.heads.items() if not has_required_inputs(head, batch)}
        return [
            task not in skipped_tasks and any(labels_by_task[task] <= labels for labels in label_sources)
            for task in self.tasks
        ]

    def _select_synced_norms(self, labeled_rank_counts: list[int]) -> list[torch.nn.Module]:
        """Return the norm layers that every rank runs equally often. With a teacher, a head runs once or twice."""
        network = self.network
        is_labeled_on_all_ranks = (count == self._dist_context.world_size for count in labeled_rank_counts)
        heads = [
            head
            for head, runs_on_all_ranks in zip(network.heads.values(), is_labeled_on_all_ranks, strict=False)
            if runs_on_all_ranks
        ]
        trunk = network.encoder, network.backbone, network.neck, network.exchange
        return find_batch_norms(*trunk, *([] if self._teacher else heads))

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self.use_bfloat16)

    def __call__(self, batch: Batch, voxels: Voxels, labeled_rank_counts: list[int]) -> TaskLosses:
        """Return the losses on `batch` and its `voxels`.

        `labeled_rank_counts` gives, for each task, the number of ranks whose current batch has its labels.
        """
        if self.network_graph is not None and not all(self.get_task_label_mask(batch)):
            self.network_graph = None  # frees its activations, as the other graphs need the memory
        if self.network_graph is not None:
            with self._enable_autocast():
                if (losses := self.network_graph(batch, voxels)) is not None:
                    return losses
        synced_norms = SyncedNorms(self._sync_group, self._dist_context, self._device)
        pseudo_labels = self._teacher.generate_pseudo_labels(batch) if self._teacher else None
        with (
            synced_norms.synchronize_layers(self._select_synced_norms(labeled_rank_counts) if self._sync_norms else []),
            self._enable_autocast(),
        ):
            features = self.network.extract_features(batch, voxels, self.trunk_graph)
            terms = self.network.compute_losses(features, self.loss_graphs)
            if self._teacher and pseudo_labels:
                for task, distillation_terms in self._teacher.compute_distillation_losses(
                    self.network, features, *pseudo_labels
                ).items():
                    terms[task] = terms.get(task, {}) | distillation_terms
        return TaskLosses(
            terms, [sum(terms.get(task, {}).values(), synced_norms.dependency_token) for task in self.tasks]
        )
