"""A training step's backward pass and optimizer step, with the reduction in between."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fusedcomm.training.adasum import agree_on_overflow
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.step import trainable_parameters


class Steps:
    """A rank without a loss runs backward on a stand-in, so that all ranks pass the same hooks."""

    def __init__(self, parallel: DataParallel, automatic: bool, scaled: bool) -> None:
        self._parallel, self._automatic, self._scaled = parallel, automatic, scaled
        self._reducer = parallel.reducer
        self._syncs = True
        self._optimizers: list[Optimizer] = []
        self._parameter_count = -1
        self.skipped = False  # training_step returned None
        self.weight = 1.0  # of this micro-batch's loss; a resumed run may deal uneven shares
        if self._reducer is not None and scaled:
            self._reducer.warn_if_not_finite = False  # the scaler expects overflows

    @contextmanager
    def without_sync(self) -> Iterator[None]:
        previous, self._syncs = self._syncs, False
        try:
            with self._parallel.reducing(False):
                yield
        finally:
            self._syncs = previous

    def forward(
        self, step: Callable[[], Any], optimizers: list[Optimizer], device: torch.device
    ) -> Any:
        self._optimizers = optimizers
        self._follow_optimizers()
        self._parallel.before_forward(self._syncs)
        if not self._automatic:
            with self._parallel.reducing(self._syncs):  # a bare loss.backward() reduces too
                return step()
        output = step() if self.weight else None
        self.skipped = output is None and self.weight != 0
        return torch.zeros((), device=device, requires_grad=True) if output is None else output

    def backward(self, loss: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        reducer = self._reducer
        if self.weight != 1:
            loss = loss * self.weight
        if reducer is None:
            return run(loss)
        self._follow_optimizers()
        contributes = not self.skipped
        hook = loss.requires_grad and loss.register_hook(
            lambda _: reducer.join_backward(contributes)
        )
        try:
            with reducer.reducing(self._syncs):
                return run(loss)
        finally:
            if hook:
                hook.remove()

    def reduced_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Runs the closure, and leaves the same gradients on all ranks."""
        reducer = self._reducer
        if reducer is None:
            loss = closure()
            if self._scaled:
                agree_on_overflow(self._parallel.comm, optimizer)
                if self._automatic and all(p.grad is None for p in trainable_parameters(optimizer)):
                    # A scaler refuses to step without gradients, but the others' updates are due.
                    optimizer.step()
                    return None
            return loss
        before = reducer.reductions
        loss = closure()
        if not self._automatic:
            self._follow_optimizers()
            self._parallel.settle()
        else:
            if reducer.reductions == before:
                reducer.settle()
            if not reducer.contributors:
                optimizer.zero_grad(set_to_none=True)  # or momentum would still move the weights
                return loss if isinstance(optimizer, LBFGS) else None
        if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor):
            return self._parallel.combine_loss(loss.detach() * self.weight, not self.skipped)
        return loss

    def _follow_optimizers(self) -> None:
        """Looks for new parameters when an optimizer has grown, which is cheap to notice."""
        count = sum(len(group["params"]) for o in self._optimizers for group in o.param_groups)
        if count != self._parameter_count:
            self._parameter_count = count
            self._parallel.follow_module()
