"""`nonfinite="skip"` and `"raise"`: keeps a gradient that is not finite away from the weights.

The verdict on a step is one number, on which all ranks agree. On a device, a fused kernel reads it
there and leaves the update out. The host learns of it a fixed number of steps later, when it has
long been computed, and so at the same step on all ranks. Any other optimizer waits for it.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedcomm._torch_private import copy_each
from fusedcomm.comm import Communicator, streams
from fusedcomm.comm.memory import HOST, on_device
from fusedcomm.training.finite import all_finite, not_finite
from fusedcomm.training.reducer.events import Events, Origin
from fusedcomm.training.step.fused import FusedStep
from fusedcomm.training.step.kinds import trainable_parameters
from fusedcomm.training.step.scattered_step import ScatteredStep

_LAG = 2  # in steps


class NotFiniteError(FloatingPointError):
    """All ranks raise it together."""


class _Verdict(NamedTuple):
    origin: Origin
    bad: Tensor  # on the host, once the marks have been reached
    marks: streams.Marks


class Gate:
    """`judge` and `settle` are collectives."""

    def __init__(self, comm: Communicator, module: nn.Module, events: Events, raises: bool) -> None:
        self._comm, self._module, self._events, self._raises = comm, module, events, raises
        self._unread: deque[_Verdict] = deque()
        self._stopped: Tensor | None = None  # whether a device has met the step that will raise
        self._statistics: Statistics | None = None

    def before_forward(self) -> None:
        self._statistics = self._statistics or Statistics(self._module)

    @torch.no_grad()
    def judge(self, optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
        """Between the reduction and the update. Returns the gradients that it has taken away."""
        assert self._events.origin is not None and self._statistics is not None
        parameters, scattered = trainable_parameters(optimizer), ScatteredStep.of(optimizer)
        shards = [scattered.norm()] if scattered else []
        finite = all_finite([*shards, *(p.grad for p in parameters)])
        device = optimizer.param_groups[0]["params"][0].device
        bad = (~finite).to(device, torch.float32, non_blocking=True)
        self._comm.allreduce([bad], "max", "whether the gradients are finite")
        if self._raises:
            bad = self._stopped = bad if self._stopped is None else bad.maximum(self._stopped)
        self._statistics.keep_unless(bad)
        fused = FusedStep.of(optimizer)
        if on_device(bad) and fused is not None and fused.withhold_if(bad):
            fetched = bad.to(HOST, non_blocking=True, copy=True)
            self._unread.append(_Verdict(self._events.origin, fetched, streams.mark([device])))
            self.settle(_LAG)
            return []
        self.settle()
        if not bad:
            return []
        as_in_backward = [*self._module.named_parameters()][::-1]
        names = not_finite({name: parameter.grad for name, parameter in as_in_backward})
        taken: list[tuple[Tensor, Tensor]] = [(p, p.grad) for p in parameters if p.grad is not None]
        optimizer.zero_grad(set_to_none=True)  # with which optimizers leave a parameter alone
        if scattered:
            scattered.discard()
        self._refuse(self._events.origin, names)
        return taken

    def settle(self, unread: int = 0) -> None:
        """Acts on all but so many of the latest verdicts."""
        while len(self._unread) > unread:
            origin, bad, marks = self._unread.popleft()
            for event in marks.values():
                event.synchronize()
            if bad:
                self._refuse(origin, [])

    def _refuse(self, origin: Origin, names: list[str]) -> None:
        words = self._events.describe(origin, names)
        if self._raises:
            raise NotFiniteError(
                f"{words} The weights are those from before that step. Mend its cause, or leave "
                'such steps out with nonfinite="skip".'
            )
        self._events.say(f"{words} All ranks have left that step out.")


class Statistics:
    """Norm layers' running statistics, which a bad batch has spoilt before its gradients exist."""

    def __init__(self, module: nn.Module) -> None:
        layers = (m for m in module.modules() if getattr(m, "running_mean", None) is not None)
        self._layers = [layer for layer in layers if hasattr(layer, "running_var")]
        self._kept = self._joined()

    def keep_unless(self, bad: Tensor) -> None:
        if (now := self._joined()) is None or self._kept is None or now.shape != self._kept.shape:
            self._kept = now
            return
        self._kept = torch.where(bad.to(now.device) != 0, self._kept, now)
        if on_device(bad) or bad:
            tensors = self._tensors()
            parts = self._kept.split([tensor.numel() for tensor in tensors])
            # Through `.data`, since a graph that is yet to run backward may have saved them.
            copy_each([tensor.data.view(-1) for tensor in tensors], parts)

    def _tensors(self) -> list[Tensor]:
        pairs = ((layer.running_mean, layer.running_var) for layer in self._layers)
        return [tensor for pair in pairs for tensor in pair if isinstance(tensor, Tensor)]

    def _joined(self) -> Tensor | None:
        flat = [tensor.detach().view(-1) for tensor in self._tensors()]
        return torch.cat(flat) if flat else None
