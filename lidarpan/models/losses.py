"""Losses shared by several heads. Unlabeled rows are masked, not removed, to avoid a device synchronization."""

import torch
from torch import Tensor, nn

from lidarpan.structures import IGNORE, Taxonomy

CLASS_COUNT_SMOOTHING = 20.0
"""Added to each label's count in a batch, so that a single voxel does not get the weight of a whole class."""


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where the boolean `mask` is true, or 0 if it is false everywhere."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def compute_lovasz_loss(probabilities: Tensor, targets: Tensor, valid_mask: Tensor) -> Tensor:
    """Compute the Lovász extension of 1 - IoU, averaged over the classes that occur.

    `probabilities` and the boolean `targets` and `valid_mask` are (classes, N).
    """
    targets = targets & valid_mask
    errors = (targets.to(probabilities.dtype) - probabilities).abs() * valid_mask
    with torch.no_grad():
        if errors.is_cpu:  # NumPy's vectorized sort is several times as fast
            order = torch.from_numpy((-errors).numpy(force=True).argsort(axis=1))
        else:
            order = errors.argsort(dim=1, descending=True)
        cumulative_positives = targets.gather(1, order).cumsum(1, dtype=torch.float32)
        positive_counts = targets.sum(1, keepdim=True)
        jaccard = 1 - (positive_counts - cumulative_positives) / (
            positive_counts + torch.arange(1, targets.shape[1] + 1, device=targets.device) - cumulative_positives
        )
        weights = torch.zeros_like(jaccard).scatter_(1, order, jaccard.diff(prepend=torch.zeros_like(positive_counts)))
    return masked_mean((errors * weights).sum(1), positive_counts[:, 0] > 0)


class SegmentationLoss(nn.Module):
    """Cross-entropy and Lovász loss for groups of points, such as voxels, against each group's majority label.

    For a coarse label, the loss is on the summed probability of its member classes.
    """

    members: Tensor

    def __init__(self, taxonomy: Taxonomy, class_balance: float = 0.0) -> None:
        super().__init__()
        self.class_balance = class_balance
        self.register_buffer(
            "members", torch.from_numpy(taxonomy.build_membership_matrix(taxonomy.labels)), persistent=False
        )

    def compute_majority_labels(self, group_indices: Tensor, group_count: int, labels: Tensor) -> Tensor:
        """Return the (`group_count`,) most frequent label of each group, or -1 for a group with no labeled point.

        `group_indices` and `labels` are (N,), with -1 for none.
        """
        label_count = len(self.members)
        valid_mask = (group_indices >= 0) & (labels >= 0)
        bin_indices = (group_indices.long() * label_count + labels).where(valid_mask, group_count * label_count)
        votes = labels.new_zeros(group_count * label_count + 1).index_add_(0, bin_indices, torch.ones_like(labels))
        max_votes, majority_labels = votes[:-1].view(group_count, label_count).max(1)
        return majority_labels.where(max_votes > 0, IGNORE)

    def forward(self, logits: Tensor, group_indices: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the loss terms of (groups, classes) `logits`, given each point's (N,) `group_indices` and `labels`."""
        target = self.compute_majority_labels(group_indices, len(logits), labels)
        if logits.is_cpu:  # nonzero() needs no synchronization here, and most BEV cells are empty
            labeled_indices = (target >= 0).nonzero()[:, 0]
            logits = logits.index_select(0, labeled_indices)
            target = target[labeled_indices]
        labeled_mask = target >= 0
        member_mask = self.members.T[:, target]
        probabilities = logits.float().T.softmax(0)
        target_probabilities = (probabilities * member_mask).sum(0).clamp(min=1e-30)
        valid_mask = labeled_mask & (~member_mask | (target < logits.shape[1]))
        counts = target_probabilities.new_full((len(self.members),), CLASS_COUNT_SMOOTHING).index_add_(
            0, target.clamp(min=0), labeled_mask.float()
        )
        weight = counts.pow(-self.class_balance)[target] * labeled_mask
        cross_entropy = -(weight * target_probabilities.log()).sum() / weight.sum().clamp(min=1e-9)
        return {"cross_entropy": cross_entropy, "lovasz": compute_lovasz_loss(probabilities, member_mask, valid_mask)}
