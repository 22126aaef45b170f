"""Reduces logged values under their names, so that two metrics are never mixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedcomm.comm import Communicator, Op

_OPS: dict[str, Op] = {
    "mean": "average",
    "avg": "average",
    "sum": "sum",
    "min": "min",
    "max": "max",
}


def label(name: str) -> str:
    return f"self.log({name!r})"


class MetricSync:
    def __init__(self) -> None:
        self.name: str | None = None  # of the value being logged
        self._local = False

    @contextmanager
    def kept_local(self, local: bool = True) -> Iterator[None]:
        """For code that only some ranks run: what it logs is not reduced."""
        previous, self._local = self._local, local
        try:
            yield
        finally:
            self._local = previous

    def reduce(self, comm: Communicator, tensor: Tensor, op: Any) -> Tensor | None:
        """Returns None for a reduction that is not a logged value's."""
        if self.name is None or op not in _OPS:
            return None
        if not self._local:
            comm.allreduce([tensor], _OPS[op], label(self.name))
        return tensor


def reduce_epoch_value(
    comm: Communicator, name: str, op: str, value: Tensor, count: Tensor | None
) -> Tensor:
    """A mean is reduced as its sum and its count, which is right for unequal counts too."""
    if count is None:
        total = value.clone()
        comm.allreduce([total], _OPS[op], label(name))
        return total
    total, samples = value.to(torch.float64, copy=True), count.to(torch.float64, copy=True)
    comm.allreduce([total, samples], "sum", label(name))
    return (total / samples).to(value.dtype)
