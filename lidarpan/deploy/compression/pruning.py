"""Prunes a network's channels to a FLOP budget, without training."""

import logging
from collections.abc import Sequence
from copy import deepcopy

from lidarpan.deploy.compression.calibration import Calibration
from lidarpan.deploy.compression.reconstruction import reconstruct_weights
from lidarpan.deploy.compression.selection import ChannelSelector
from lidarpan.deploy.compression.widths import FlopModel, allocate_widths, build_narrow_network, find_width_settings
from lidarpan.errors import InputError
from lidarpan.models.network import Network
from lidarpan.structures import Sample
from lidarpan.structures.batch import Batch
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)


def prune_network(network: Network, samples: Sequence[Sample], flop_fraction: float, seed: int = 0) -> Network:
    """Return a narrower `network`, in eval mode on the CPU, with at most `flop_fraction` of its FLOPs.

    That holds on each of `samples`, which are in the model's frame and need no labels. `seed` selects their rows.
    """
    network = deepcopy(network).cpu().eval().requires_grad_(False)
    settings = find_width_settings(network)
    if not settings:
        raise InputError("this model has no width that can be pruned. Train a smaller config with `train.teacher`.")
    if not (samples := [sample for sample in samples if len(sample.points)]):
        raise InputError("the calibration frames have no valid points. Give other data.")
    calibration = Calibration(network, seed)
    for sample in iterate_with_progress(samples, "Calibrating"):
        calibration.add_frame(Batch.from_samples([sample]))
    flop_model = FlopModel(network, settings, calibration.pair_counts)
    flop_model.check_budget(flop_fraction)

    selector = ChannelSelector(settings, calibration)
    widths = allocate_widths(network, flop_model, selector.errors, flop_fraction)
    changes = [f"{key} {settings[key].width} → {width}" for key, width in widths.items() if width < settings[key].width]
    logger.info("Pruning to %.1f%% of the FLOPs: %s.", 100 * flop_model.compute_fraction(widths), ", ".join(changes))
    narrow = build_narrow_network(network, widths).eval()
    batch = Batch.from_samples(samples)
    reconstruct_weights(narrow, network, calibration, selector.select_channels(widths), batch)
    return narrow
