"""A training step's backward pass and optimizer step, with the reduction in between."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import LBFGS, Optimizer

from fusedcomm.backend.world import uncounted
from fusedcomm.lightning.explain.gradients import Gradients
from fusedcomm.lightning.scattering import scattering, unscale_for_fused, warn_of_readers
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.reducer.loss_weights import LossWeights
from fusedcomm.training.reducer.scatter_route import ScatterRoute
from fusedcomm.training.step.adasum import agree_on_overflow
from fusedcomm.training.step.kinds import trainable_parameters
from fusedcomm.training.step.scattered_step import ScatteredStep


class Steps:
    """A rank without a loss runs backward on a stand-in, so that all ranks pass the same hooks."""

    def __init__(self, parallel: DataParallel, automatic: bool, scaled: bool) -> None:
        self._parallel, self._automatic, self._scaled = parallel, automatic, scaled
        self._reducer = parallel.reducer
        self._syncs = True
        self._optimizers: list[Optimizer] = []
        self._parameter_count = -1
        self.skipped = False  # training_step returned None
        self.weight = 1.0  # of this micro-batch's loss, where the ranks' shares are uneven
        self._idle = False  # whether this rank is left out of the mean
        self._needed = False  # whether the others need it in the step, even at weight zero
        self._count: Callable[[], float] | None = None
        self._unit = 1.0  # the weight of one logical rank's loss, which can save scaling the sum
        self._weighted_pass = False  # whether the loss of the running backward pass has its weight
        self.gradients = Gradients(parallel, scaled)
        self.weights = self._new_weights()
        self._factor: float | Tensor = 1.0  # of this micro-batch's gradients, by its own weight
        # Under manual optimization any code may follow backward, so the gradients stay whole.
        route = self._reducer.route if self._reducer is not None and automatic else None
        self._scatter = route if isinstance(route, ScatterRoute) else None
        if self._scatter is not None:
            warn_of_readers(parallel.module)

    @property
    def loss_weight_state(self) -> tuple[float, float] | None:
        """The weight of the unreduced gradients, and its unit. None without `loss_weight_key`."""
        weights = self.weights
        return (sum(map(float, weights.by_place.values())), weights.unit) if weights else None

    @loss_weight_state.setter
    def loss_weight_state(self, state: tuple[float, float] | None) -> None:
        if self.weights and state:
            self.weights.pending, self.weights.unit = state

    @contextmanager
    def without_sync(self) -> Iterator[None]:
        previous, self._syncs = self._syncs, False
        try:
            with self._parallel.reducing(False):
                yield
        finally:
            self._syncs = previous

    def weight_of(self, share: float, among: float) -> float:
        """For this `share` of a rank's batch. `among` makes up for ranks that have none."""
        if self.weights is not None:
            return float(share > 0)
        return share * among * self._unit if self._parallel.options.op == "average" else share

    @property
    def can_count_ranks(self) -> bool:
        """Whether the reducer can be told for how many logical ranks to divide the sum."""
        averages = self._parallel.options.op == "average" and self.weights is None
        return averages and self._automatic

    def count_ranks(self, count: Callable[[], float], unit: float) -> None:
        """From now on, this device's part of that number is asked for before each backward pass."""
        assert self._reducer is not None
        self._count, self._unit = count, unit
        self._reducer.weights = LossWeights(self._parallel.comm, "", narrow=False)

    @contextmanager
    def weighing(self, weight: float, needed: bool) -> Iterator[None]:
        """Around a batch. At weight zero it runs only if the others have `needed` it there."""
        self.weight, self._idle, self._needed = weight, not (weight or needed), needed
        # The nodes are kept, since autograd would make new ones in their place.
        weighs = weight != 1 and not self._automatic
        parameters = self._parallel.module.parameters() if weighs else ()
        nodes = [get_gradient_edge(p).node for p in parameters if p.requires_grad]
        hooks = [node.register_prehook(self._weigh_bare_pass) for node in nodes]
        try:
            yield
        finally:
            self.weight, self._idle, self._needed = 1.0, False, False
            for hook in hooks:
                hook.remove()

    def _weigh_bare_pass(self, gradients: tuple[Tensor | None, ...]) -> Any:
        if self._weighted_pass:
            return None
        return tuple(None if each is None else each * self.weight for each in gradients)

    def forward(
        self, step: Callable[[], Any], optimizers: list[Optimizer], device: torch.device
    ) -> Any:
        self._optimizers = optimizers
        self._follow_optimizers()
        # Under manual optimization DDP leaves each rank its buffers after the first pass.
        exact = self._parallel.options.exact_eval
        self._parallel.before_forward(self._syncs and (self._automatic or exact))
        step = self._parallel.compiling_by_bucket()(step)
        if not self._automatic:
            with self._parallel.reducing(self._syncs):  # a bare loss.backward() reduces too
                return step()
        output = step() if self.weight or self._needed else None
        self.skipped = output is None and self.weight != 0
        if self.weights is not None:
            weight = 0 if output is None or not self.weight else self.weights.read(output)
            self._factor = self.weights.factor(weight, self._trainer.accumulate_grad_batches)
        return torch.zeros((), device=device, requires_grad=True) if output is None else output

    def backward(self, loss: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        self._weighted_pass = True
        try:
            with self._ours():
                return self._backward(loss, run)
        finally:
            self._weighted_pass = False

    def _backward(self, loss: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        reducer, factor = self._reducer, self._factor
        if self.weights is None and self.weight != 1:
            loss = loss * self.weight
        if reducer is None:
            return run(loss)
        self._follow_optimizers()
        if self._count is not None and reducer.weights is not None:
            reducer.weights.pending = self._count() * self._unit
        if self.weights is not None:
            self.weights.pending += factor
            factor = factor * self._trainer.accumulate_grad_batches  # which Lightning divided by
        weightless = not isinstance(factor, Tensor) and factor == 0
        if weightless and not self._needed:  # a mean over nothing is NaN, and zero times that too
            loss = torch.zeros_like(loss, requires_grad=True)

        def on_backward(gradient: Tensor) -> Tensor | None:
            reducer.join_backward(not (self.skipped or weightless or self._idle))
            return None if self.weights is None else (gradient * factor).to(gradient.dtype)

        hook = loss.requires_grad and loss.register_hook(on_backward)
        try:
            with reducer.reducing(self._syncs):
                return run(loss)
        finally:
            if hook:
                hook.remove()

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Around the precision plugin's optimizer step."""
        if self._scatter is None or (step := ScatteredStep.of(optimizer)) is None:
            return self._ours()
        return scattering(self._scatter, step, self._trainer.precision_plugin)

    def reduced_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Runs the closure, and leaves the same gradients on all ranks."""
        loss = self._reduced_closure(optimizer, closure)
        self.gradients.judge(optimizer)
        return loss

    def _reduced_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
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
            if self.weights is not None:
                self._scale_local_gradients(optimizer, reducer.route.scale(self.weights.total))
            if self._scatter is not None and self._scatter.step is not None:
                unscale_for_fused(optimizer, self._trainer.precision_plugin)
        if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor):
            if self.weights is not None:
                weight = float(self._factor)
                return self._parallel.combine_loss(loss.detach() * weight, weight)
            counts = not (self.skipped or self._idle)
            return self._parallel.combine_loss(loss.detach() * self.weight, counts)
        return loss

    def _ours(self) -> AbstractContextManager[None]:
        """Under manual optimization we reduce inside training_step, which is none of its doing."""
        return nullcontext() if self._automatic else uncounted()

    @property
    def _trainer(self) -> Any:
        return self._parallel.module.trainer

    def _scale_local_gradients(self, optimizer: Optimizer, scale: float | Tensor) -> None:
        """A parameter that is each rank's own has had its share of the weights too."""
        for parameter in trainable_parameters(optimizer):
            if self._parallel.index_of(parameter) is None and parameter.grad is not None:
                parameter.grad.mul_(scale)

    def _new_weights(self) -> LossWeights | None:
        options, module = self._parallel.options, self._parallel.module
        if options.loss_weight_key is None or self._reducer is None:
            return None
        if not self._automatic:
            raise ValueError(
                "loss_weight_key weighs the loss that training_step returns, and so needs "
                "automatic optimization."
            )
        narrow = (
            self._scaled
            or options.compression == "fp16"
            or options.ddp_comm_hook is not None
            or any(parameter.dtype == torch.float16 for parameter in module.parameters())
        )
        self._reducer.weights = LossWeights(self._parallel.comm, options.loss_weight_key, narrow)
        return self._reducer.weights

    def _follow_optimizers(self) -> None:
        """Looks for new parameters when an optimizer has grown, which is cheap to notice."""
        count = sum(len(group["params"]) for o in self._optimizers for group in o.param_groups)
        if count != self._parameter_count:
            self._parameter_count = count
            self._parallel.follow_module()
