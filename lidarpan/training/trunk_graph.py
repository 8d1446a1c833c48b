"""The backbone, neck and decoder of a network as a CUDA graph, whose launches would otherwise limit a training step."""

from typing import Any

from torch import nn

from lidarpan.models.network import Network, TrunkOutputs
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.training_graph import Output, TrainingGraph


class _TrunkModule(nn.Module):
    """`network.run_trunk` as a module that has only the parameters of that method, and returns a flat list."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.backbone = network.backbone
        self.neck = network.neck
        self._run_trunk = network.run_trunk

    def forward(self, x: SparseTensor) -> list[Output]:
        outputs = self._run_trunk(x)
        return [outputs.voxels, outputs.bev, *outputs.stages]


class TrunkGraph:
    """Replaces `network.run_trunk` in training. The backward pass of each call must precede the next call."""

    def __init__(self, network: Network) -> None:
        self._graph = TrainingGraph(_TrunkModule(network))

    @staticmethod
    def supports_network(network: Network) -> bool:
        """Return whether `network` has no cameras, and the classes of its backbone and neck set `static_training`."""
        parts = [part for part in (network.backbone, network.neck) if part is not None]
        return network.camera is None and all(part.declares_flag("static_training") for part in parts)

    def __call__(self, x: SparseTensor) -> TrunkOutputs:
        """Return the result of `Network.run_trunk` for the encoder's output `x`."""
        outputs: list[Any] = self._graph(x)
        return TrunkOutputs(outputs[0], outputs[1], outputs[2:])
