"""The scores of a pre-training model, and the freezing of its LiDAR branch."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from statistics import fmean

import numpy as np
import torch

from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.augment.regions import RegionSettings
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.training import TrainingSamples
from lidarpan.models.heads.contrastive import ContrastiveHead
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.training.distributed import SINGLE_PROCESS, DistributedContext
from lidarpan.training.synced_norm import find_batch_norms

_SCORING_AUGMENTATION = AugmentSettings(regions=RegionSettings(), drop_sweeps=0, cameras=None)


def freeze_lidar_statistics(network: Network) -> None:
    """Freeze the BatchNorm statistics of the LiDAR branch of `network`, whose weights distillation does not update."""
    for norm in find_batch_norms(network.encoder, network.backbone, network.neck, network.exchange):
        norm.eval()


def has_supervised_heads(network: Network) -> bool:
    """Return whether `network` has a head other than the contrastive ones, so that its predictions can be scored."""
    return not all(isinstance(head, ContrastiveHead) for head in network.heads.values())


@torch.no_grad()
def score_pretraining(
    network: Network, dataset: Dataset, frame_indices: Iterable[int], dist_context: DistributedContext = SINGLE_PROCESS
) -> dict[str, float]:
    """Return "TASK/loss" and "TASK/accuracy" for each contrastive head of `network`, which needs no labels.

    They are means over the `frame_indices` of `dataset` of all ranks of `dist_context`, without the frames that have no
    region. Regions and the global transform have default settings and are seeded by the frame, so all runs compare.
    """
    if not network.spec.is_pretraining:
        return {}
    network = deepcopy(network).eval()
    device = next(network.parameters()).device
    heads = {task: head for task, head in network.heads.items() if isinstance(head, ContrastiveHead)}
    samples = TrainingSamples(dataset, _SCORING_AUGMENTATION, 0, len(dataset))
    local_scores = []
    for index in frame_indices:
        for task, head in heads.items():
            is_camera_phase = "camera_regions" in head.required_labels
            sample = samples.augment_frame(index, np.random.default_rng(index), is_camera_phase=is_camera_phase)
            batch = Batch.from_samples([sample]).to(device)
            if batch.keypoints is None or not head.required_labels <= batch.label_types:
                continue
            features = network.extract_features(batch)
            outputs = head(features)
            if (outputs["region"].region >= 0).any():
                target_cells = head.bev_grid.to_cells(batch.keypoints.xyz[-1:])[..., :2]
                local_scores.append((f"{task}/loss", float(sum(head.loss(outputs, features).values()))))
                local_scores.append((f"{task}/accuracy", float(outputs["region"].compute_accuracy(target_cells))))
    values_by_name = defaultdict[str, list[float]](list)
    for rank_scores in dist_context.all_gather_object(local_scores):
        for name, value in rank_scores:
            values_by_name[name].append(value)
    return {name: fmean(values) for name, values in values_by_name.items()}
