"""What a fit does about gradients that are not finite."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fusedcomm.comm.memory import on_device
from fusedcomm.lightning.mixins import overriding
from fusedcomm.lightning.resume.run import Run
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.reducer.events import Events
from fusedcomm.training.step.gate import Gate


class Gradients:
    def __init__(self, parallel: DataParallel, scaled: bool) -> None:
        """A gradient scaler expects overflows, and leaves their steps out by itself."""
        comm, options, reducer = parallel.comm, parallel.options, parallel.reducer
        self._module: Any = parallel.module
        self._warns = options.nonfinite == "warn" and not scaled
        self.events = reducer.events if reducer else Events(comm, options)
        self.step = 0  # at which the present batch began
        self.gate: Gate | None = None
        self._lent: ExitStack | None = None
        if options.nonfinite != "warn" and not scaled:
            self.gate = Gate(comm, parallel.module, self.events, options.nonfinite == "raise")
        if reducer is not None:
            reducer.warn_if_not_finite = self._warns

    def before_forward(self, run: Run, weight: float) -> None:
        """A batch without `weight` may be another rank's."""
        self.events.begin(self.step, _keys(run) if weight else [])
        if self.gate is not None:
            if run.ranks.updates:
                raise ValueError(
                    f"nonfinite={run.options.nonfinite!r} needs one verdict on a step, but under "
                    f"Adasum {run.ranks.size} logical ranks step one after another on "
                    f'{run.comm.size} devices. Use a device for each, or nonfinite="warn".'
                )
            self.gate.before_forward()

    def judge(self, optimizer: Optimizer) -> None:
        """A collective, between the reduction and the update."""
        if self.gate is not None and self.events.origin is not None:
            taken = self.gate.judge(optimizer)
            if taken and self._module.automatic_optimization:
                self._lend_zeros(taken)

    def _lend_zeros(self, taken: list[tuple[Tensor, Tensor]]) -> None:
        """`on_before_optimizer_step` and clipping come next, and both may fail without gradients.

        So the hook finds zeros. They are taken back in place of clipping, which comes last.
        """
        if self._lent is None:  # it closes with the fit too, since the hook may raise
            self._lent = self._module.trainer.strategy.during_call.enter_context(ExitStack())
        lent = self._lent
        for parameter, gradient in taken:
            parameter.grad = gradient.detach().zero_()
            lent.callback(setattr, parameter, "grad", None)
        lent.enter_context(
            overriding(self._module, configure_gradient_clipping=lambda *_, **__: lent.close())
        )

    def settle(self) -> None:
        """A collective. Waits for what a device has yet to tell."""
        if self.gate is not None:
            self.gate.settle()
        elif self._warns and any(map(on_device, weights := list(self._module.parameters()))):
            self.events.warn(weights)


def _keys(run: Run) -> list[Any]:
    """None are known of a batch that was cut, joined or loaded on another device."""
    ranks = run.ranks
    if ranks.apart:
        hosted = ranks.current is not ranks.guest and ranks.size > run.comm.size
        if not (hosted and run.acts_as == ranks.current.number):
            return []
    feed = ranks.current.feed
    return [source.latest_keys() for source in feed.sources] if feed.fetches else []
