"""Add a trained direction classifier to a starter model: `starter_direction.py MODEL OUTPUT`.

The classifier needs only the points inside ground-truth boxes, so training it on those crops skips the network.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from lidarpan.config import load_config
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.concat import ConcatDataset
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.geometry.box_direction import POINTS_PER_BOX, rotate_into_boxes
from lidarpan.inference.evaluation import get_source_layout
from lidarpan.models.network import Network
from lidarpan.models.serialization import load_model, save_model
from lidarpan.models.spec import ModelSpec
from lidarpan.utils.logging import iterate_with_progress
from lidarpan_ops.cpu.boxes import find_containing_boxes

BOXES_PER_STEP = {
    "simulated": 30,
    "kitti": 9,
    "kitti_tracking": 1,
    "nuscenes": 5,
    "pandaset": 8,
    "pandaset_solid": 1,
    "lyft_scene": 4,
    "astyx": 6,
}
"""By source of the starter-sensors config. Its other sources have no reliable headings."""
MAX_FRAMES = 1000
CROP_MARGIN = 0.3
MIN_POINTS = 5
STEPS = 20_000


def extract_crops(dataset: Dataset, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return (K, `POINTS_PER_BOX`, 3) points of the boxes of `dataset`, in each box's frame, and the (K, 3) sizes.

    The points are shuffled with `rng`, and repeated if there are too few.
    """
    crops = []
    sizes = []
    for index in range(min(len(dataset), MAX_FRAMES)):
        sample = dataset[index]
        assert sample.boxes is not None and sample.reliable_headings
        geometry = sample.boxes.geometry[sample.boxes.label >= 0]
        box_indices = find_containing_boxes(sample.points, geometry, CROP_MARGIN)
        interior_counts = np.bincount(
            find_containing_boxes(sample.points, geometry, 0.0) + 1, minlength=len(geometry) + 1
        )
        for box_index in np.flatnonzero(interior_counts[1:] >= MIN_POINTS):
            if len(xyz := sample.points[box_indices == box_index, :3]):
                box = geometry[box_index]
                offsets = np.resize(rng.permutation(xyz), (POINTS_PER_BOX, 3)) - box[:3]
                crops.append(rotate_into_boxes(offsets[None], box[6:], np)[0])
                sizes.append(box[3:6])
    return torch.from_numpy(np.stack(crops)), torch.from_numpy(np.stack(sizes))


def augment_crops(xyz: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (K, P, 3) crops `xyz` and their (K, 3) `size`, scaled, thinned and with noise."""
    scale = (0.07 * torch.randn_like(size)).exp()
    point_counts = (8 + 2 * POINTS_PER_BOX * torch.rand(len(xyz), 1) ** 1.5).long()
    indices = torch.arange(POINTS_PER_BOX) % point_counts
    xyz = xyz * scale[:, None] + 0.015 * torch.randn_like(xyz)
    return xyz.gather(1, indices[..., None].expand_as(xyz)), size * scale


def main(model: Path, output: Path) -> None:
    """Write `model`, with a direction classifier trained on the sources of starter-sensors, to `output`."""
    torch.manual_seed(0)
    pretrained = load_model(model)
    spec = pretrained.spec.model_dump(mode="json")
    spec["model"]["heads"]["detection"]["direction_classifier"] = True
    # The model-labeled copies of the base datasets are already renamed, but evaluating on the originals needs these.
    base_settings = DataSettings(**load_config("starter-base")["data"])
    for source in base_settings.sources:
        layout = get_source_layout(source, base_settings.version)
        spec["renames"][layout] = source.rename | spec["renames"].get(layout, {})
    network = Network(ModelSpec.parse(spec, str(model)))
    network.load_state_dict(network.state_dict() | pretrained.state_dict())
    classifier = network.heads["detection"].direction_classifier

    settings = DataSettings(**load_config("starter-sensors")["data"])
    dataset = open_dataset(settings, "train")
    assert isinstance(dataset, ConcatDataset)
    names = [Path(source.path or "simulated").name for source in settings.sources]
    rng = np.random.default_rng(0)
    crops = {name: extract_crops(dataset.datasets[names.index(name)], rng) for name in BOXES_PER_STEP}

    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEPS, pct_start=0.1)
    for _ in iterate_with_progress(range(STEPS), "Training"):
        indices = {name: torch.randint(len(crops[name][0]), (count,)) for name, count in BOXES_PER_STEP.items()}
        xyz, size = (torch.cat([crops[name][column][indices[name]] for name in crops]) for column in range(2))
        optimizer.zero_grad()
        classifier.compute_box_losses(*augment_crops(xyz, size)).mean().backward()
        optimizer.step()
        schedule.step()
    save_model(network, output)


if __name__ == "__main__":
    typer.run(main)
