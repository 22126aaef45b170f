"""Training with Adasum: each rank steps on its own gradients, and the updates are combined.

Combining updates and not gradients keeps momentum and Adam's scaling right. It also means that the
optimizer's state differs from rank to rank.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusedcomm.comm import Communicator
from fusedcomm.comm.convert import convert
from fusedcomm.comm.memory import HOST
from fusedcomm.training.finite import all_finite
from fusedcomm.training.reducer.buckets import Bucket, plan_buckets
from fusedcomm.training.reducer.routes import Route
from fusedcomm.training.step.kinds import Closure, IndexOf, Kind, Update, trainable_parameters


class AdasumStep(Kind):
    """Makes every `optimizer.step()` a collective that leaves all ranks with the same weights.

    They must have the same weights before it. `combine`, if given, takes the place of the ordered
    Adasum allreduce of the updates on `comm`.
    """

    around_hooks = True  # so that what a hook does to the weights is part of the update

    def __init__(
        self,
        comm: Communicator,
        optimizer: Optimizer,
        compression: str | None = None,
        combine: Callable[[Sequence[Tensor]], object] | None = None,
        index_of: IndexOf = lambda _: None,
    ) -> None:
        self._comm, self._compression, self.combine = comm, compression, combine
        self._index_of = index_of
        self._forms: list[tuple[Any, ...]] = []
        self._starts: dict[Tensor, Tensor] = {}
        self._buckets: list[Bucket] = []
        self.undone = False  # whether the latest step failed, and left the weights as they were
        self.attach(optimizer)

    def run(self, optimizer: Optimizer, update: Update, closure: Closure) -> Any:
        if self._comm.size == 1 and self.combine is None:
            return update(closure)
        self._remember(trainable_parameters(optimizer))
        self.undone = False
        try:
            loss = update(closure)
            self._combine_updates()
        except BaseException:
            self._go_back()  # or this rank's own update would pass for the step
            raise
        self._apply_updates()
        return loss

    @torch.no_grad()
    def _remember(self, parameters: list[Tensor]) -> None:
        forms = [(id(p), p.shape, p.dtype, p.device) for p in parameters]
        if forms != self._forms:
            self._lay_out(parameters)
            self._forms = forms
        for parameter, start in self._starts.items():
            start.copy_(parameter)

    @torch.no_grad()
    def _combine_updates(self) -> None:
        pairs = self._pairs()
        for parameter, update in pairs:
            if update.dtype == parameter.dtype:
                torch.sub(parameter, self._starts[parameter], out=update)
            else:
                convert(update, parameter - self._starts[parameter])
        updates = [torch.view_as_real(u) if u.is_complex() else u for _, u in pairs]
        if self.combine is None:
            self._comm.allreduce(updates, "adasum", "the optimizer's updates")
        else:
            self.combine(updates)

    @torch.no_grad()
    def _go_back(self) -> None:
        for parameter, start in self._starts.items():
            parameter.copy_(start)
        self.undone = True

    @torch.no_grad()
    def _apply_updates(self) -> None:
        for parameter, update in self._pairs():
            parameter.copy_(self._starts[parameter].add_(update))
        if self.combine is None:
            # Only now, since the allreduce has shown that the ranks agree on the sizes.
            for bucket in self._buckets:
                if not bucket.relocated:
                    bucket.relocate(self._comm)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with the place of its update."""
        return [pair for b in self._buckets for pair in zip(b.parameters, b.views, strict=True)]

    def _lay_out(self, parameters: list[Tensor]) -> None:
        parameters = sorted(parameters, key=lambda parameter: self._index_of(parameter) or 0)
        self._starts = {parameter: torch.empty_like(parameter) for parameter in parameters}
        plan = plan_buckets(parameters, range(len(parameters)), math.inf)
        self._buckets = [Bucket([parameters[i] for i in part], self._compression) for part in plan]


@torch.no_grad()
def _spoil_gradients(optimizer: Optimizer) -> None:
    """Makes a GradScaler find an overflow, so that it skips the step and lowers its scale."""
    parameters = [p for p in trainable_parameters(optimizer) if p.numel()]
    if parameters:
        parameter = min(parameters, key=Tensor.numel)
        parameter.grad = torch.full_like(parameter, math.inf)


def agree_on_overflow(comm: Communicator | Route, optimizer: Optimizer) -> None:
    """A blocking collective, before a GradScaler unscales. If any rank overflowed, all skip."""
    mine = not all_finite(p.grad for p in trainable_parameters(optimizer))
    anyone = torch.tensor(mine, device=HOST)
    comm.allreduce([anyone], "max", "the overflow check")
    if anyone and not mine:
        _spoil_gradients(optimizer)
