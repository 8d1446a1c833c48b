"""A step's metrics, copied asynchronously from the device."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor


class StepMetrics(Mapping[str, float]):
    """Metrics by name. Only reading a value waits for the device. Values with the same name are averaged."""

    def __init__(self, metrics: list[tuple[str, Tensor]]) -> None:
        self._names = [name for name, _ in metrics]
        values = torch.stack([value.detach().float() for _, value in metrics])
        self._values = values.to("cpu", non_blocking=True)
        self._copy_event = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    @cached_property
    def values_by_name(self) -> dict[str, list[float]]:
        """All values of each metric. A loss term has one for each batch of the step that has its labels."""
        if self._copy_event is not None:
            self._copy_event.synchronize()
        grouped_values: dict[str, list[float]] = {}
        for name, value in zip(self._names, self._values.tolist(), strict=True):
            grouped_values.setdefault(name, []).append(value)
        return grouped_values

    def __getitem__(self, name: str) -> float:
        return sum(self.values_by_name[name]) / len(self.values_by_name[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.values_by_name)

    def __len__(self) -> int:
        return len(self.values_by_name)
