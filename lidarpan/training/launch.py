"""Launch a run's processes, or join those started by torchrun or SLURM. A single process never imports Fabric."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lidarpan.errors import InputError
from lidarpan.training.distributed import SINGLE_PROCESS, DistributedContext
from lidarpan.utils.devices import choose_device


def _detect_launcher() -> tuple[str, int, int] | None:
    """Return the launcher's name, processes per node and node count, or None unless it started several processes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = "torchrun"
        world_size = int(os.environ["WORLD_SIZE"])
        node_count = world_size // int(os.environ["LOCAL_WORLD_SIZE"])
    else:  # these are set by srun, and not for a batch script's own commands
        launcher = "srun"
        world_size = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return (launcher, world_size // node_count, node_count) if world_size > 1 else None


def _initialize_process_group(
    launcher: str, local_world_size: int, node_count: int, device: torch.device
) -> DistributedContext:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import environments
    from lightning_fabric.strategies import DDPStrategy

    if device.index is not None:
        raise InputError(f"train.device is {device}, but each process needs its own. Choose with CUDA_VISIBLE_DEVICES.")
    if device.type == "cuda" and (gpu_count := torch.cuda.device_count()) < local_world_size:
        raise InputError(
            f"{local_world_size} processes on this machine see {gpu_count} GPUs. Start one for each, seeing all."
        )
    if node_count == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    environment_classes = {"torchrun": environments.TorchElasticEnvironment, "srun": environments.SLURMEnvironment}
    try:
        strategy = DDPStrategy(
            cluster_environment=environment_classes.get(launcher, environments.LightningEnvironment)()
        )
        fabric = Fabric(accelerator=device.type, strategy=strategy, devices=local_world_size, num_nodes=node_count)
        fabric.launch()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the processes that {launcher} started could not connect: {error}") from error
    host_group = torch.distributed.new_group(backend="gloo") if device.type == "cuda" else None
    return DistributedContext(fabric.global_rank, fabric.world_size, local_world_size, fabric.device, host_group)


@contextmanager
def launch_processes(devices: int | None, device: str | None) -> Iterator[DistributedContext]:
    """Yield this process's distributed context, on the type of `device` (by default, the best available).

    With `devices` above 1 and no launcher, this process's command line is run in `devices` processes in total.
    """
    launcher, local_world_size, node_count = _detect_launcher() or ("`devices`", devices or 1, 1)
    if devices not in (None, local_world_size):
        raise InputError(f"`devices` is {devices}, but {launcher} started {local_world_size} per node. Omit `devices`.")
    if local_world_size * node_count == 1:
        yield SINGLE_PROCESS
        return
    dist_context = _initialize_process_group(launcher, local_world_size, node_count, choose_device(device))
    if not dist_context.is_main_process:
        logging.getLogger("lidarpan").setLevel(logging.ERROR)
    try:
        yield dist_context
    except BaseException:
        # Exit after the error is printed. A normal shutdown could deadlock with ranks that wait for this one.
        atexit.register(os._exit, 1)
        raise
