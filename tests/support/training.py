"""A very small model, and helpers that run it in subprocesses."""

import multiprocessing
import os
from dataclasses import replace

import torch
import yaml
from safetensors.torch import load_file
from torch import nn

from lidarpan.models.heads.semantic import PointSemanticHead
from lidarpan.models.layers import ConvNormAct
from lidarpan.structures import Grid
from lidarpan.training.distributed import SINGLE_PROCESS
from lidarpan.training.loop import TrainingRun
from lidarpan.training.trainer import Trainer
from tests.support import builders

MICRO_OVERRIDES = (
    "data.grid.voxel=[0.8, 0.8, 0.8]",
    "data.simulator={columns: 128, val_frames: 3}",
    "augment.paste.count=0",
    "model.encoder.width=4",
    "model.backbone={widths: [4, 4], blocks: [0, 1], decoder_widths: [4, 4]}",
    "model.neck={widths: [4], depths: [1], up_width: 4}",
    "model.heads={detection: {width: 4, max_candidates: 64}, instance: {width: 4}, bev_semantic: null}",
    "model.heads.map={width: 4, upsample: 1}",
    "model.refinement.width=4",
    "train={steps: 12, device: cpu, validations: 1}",
)
STOCHASTIC_HEAD = "model.heads.semantic={type: 'tests.support.training:UnusualHead'}"


class UnusualHead(PointSemanticHead):
    """A head with dropout, a 3D convolution, an embedding, a LayerNorm and an unused parameter."""

    def __init__(self, settings, build_context, input_specs):
        super().__init__(settings, build_context, input_specs)
        channels = input_specs["voxel"].channels
        self.conv3d = ConvNormAct(
            nn.Conv3d(channels, channels, (1, 1, 3), padding=(0, 0, 1), bias=False), nn.BatchNorm3d, 0
        )
        self.conv3d.layer.to(memory_format=torch.channels_last_3d)
        self.embedding = nn.Embedding(2, channels)
        self.unused = nn.Linear(2, 2)
        self.norm_dropout = nn.Sequential(nn.LayerNorm(channels), nn.Dropout(0.3))

    def forward(self, features):
        x = self.conv3d(features.voxel_features.T[None, :, None, None])[0, :, 0, 0].T
        return self.classify(self.norm_dropout(x + self.embedding.weight[0]))


def build_settings(*overrides):
    return builders.build_settings(*MICRO_OVERRIDES, *overrides)


def write_config(path, *overrides):
    path.write_text(yaml.safe_dump(build_settings(*overrides).model_dump(mode="json"), sort_keys=False))


def create_run(directory, *overrides, resume=False, dist_context=SINGLE_PROCESS):
    return TrainingRun(build_settings(*overrides), directory, resume, dist_context)


def create_trainer(*overrides, dist_context=SINGLE_PROCESS):
    run_settings = build_settings(*overrides)
    info = replace(builders.get_dataset().info, grid=Grid(**run_settings.data.grid.model_dump()))
    return Trainer(run_settings.build_model_spec(info), run_settings.train, 20, torch.device("cpu"), dist_context)


def load_last_weights(directory):
    return load_file(directory / "last.safetensors")


def clone_trainer_state(source_trainer):
    return {
        name: tensor.clone() for name, tensor in source_trainer.state_dict().items() if "batches_tracked" not in name
    }


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def get_box_only_sample(index):
    return replace(builders.get_dataset()[index], semantic=None, instance=None, segment=None, bev=None)


def get_point_only_sample(index):
    return replace(builders.get_dataset()[index], boxes=None, annotated_region=None, bev=None)


def _run_in_child(function, arguments):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    function(*arguments)


def start_process(function, *arguments):
    """Start a process that runs the module-level `function(*arguments)` on one thread, with imports preloaded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch.utils.tensorboard"])
    process = context.Process(target=_run_in_child, args=(function, arguments))
    process.start()
    return process


def wait_for_exit_codes(*child_processes):
    """Return the exit codes of `processes`, killing any that exceed the timeout."""
    try:
        for process in child_processes:
            process.join(600)
        return [process.exitcode for process in child_processes]
    finally:
        for process in child_processes:
            process.kill()
