"""The ranks of a distributed run and their collectives. Every rank must call each method, in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from lidarpan.errors import InputError


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            "another process of this run has ended or does not respond. Fix the error that it reported, "
            f"then add `resume=True`. Connection error: {str(error).splitlines()[0]}"
        ) from error


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and process groups. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    """The number of ranks on this node."""
    device: torch.device | None = None
    host_group: Any = None
    """The process group for CPU values, whose collectives do not wait for the GPU."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes the run directory."""
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return them."""
        if self.world_size > 1 and values.numel():
            with _translate_connection_errors():
                distributed.all_reduce(values, group=self.host_group if values.is_cpu else None)
        return values

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether it is true on any rank."""
        return (
            list(flags)
            if self.world_size == 1
            else self.all_reduce_sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()
        )

    def all_gather_object[Item](self, item: Item) -> list[Item]:
        """Return every rank's `item`, in rank order."""
        items = [item] * self.world_size
        if self.world_size > 1:
            with _translate_connection_errors():
                distributed.all_gather_object(items, item, group=self.host_group)
        return items

    def gather_object[Item](self, item: Item) -> list[Item]:
        """Return every rank's `item` on the main process, and an empty list on the others."""
        items = [item] * self.world_size if self.is_main_process else []
        if self.world_size > 1:
            with _translate_connection_errors():
                distributed.gather_object(item, items or None, dst=0, group=self.host_group)
        return items

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Wrap a block without collectives, so that an error on any rank stops all ranks and is reported once."""
        local_error = None
        try:
            yield
        except (InputError, OSError) as error:
            if self.world_size == 1:
                raise
            local_error = error
        if errors := [error for error in self.all_gather_object(local_error) if error is not None]:
            if self.is_main_process:
                raise errors[0]
            with suppress(InputError):
                self.all_gather_object(None)  # blocks until the main process has reported the error and exited
            raise SystemExit(1)


SINGLE_PROCESS = DistributedContext()
