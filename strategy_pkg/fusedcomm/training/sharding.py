"""Each rank updates only its shard of the weights, and publishes it.

A large parameter under an elementwise optimizer is cut into one shard per rank. Any other is a
shard as a whole, owned by one rank. A block is a stretch of a shard, small enough to stay in cache
through the optimizer's many passes. During `step`, the user's own optimizer is shown this
rank's blocks in place of the parameters, and their state in place of its own.

Gradients are reduced in full as usual, so clipping, scalers and hooks need to know none of this.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from fusedcomm.comm import Communicator
from fusedcomm.comm.memory import HOST
from fusedcomm.training.state import gather_object
from fusedcomm.training.step import Closure, Kind, Update, evaluate

State = dict[str, Any]

# Exact classes, since a subclass may well look at a whole tensor.
_ELEMENTWISE = {
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta),
}
_LEAST_CUT = 2**14  # elements; below this, calling the optimizer costs more than its arithmetic
_BLOCK_BYTES = 2**19


@dataclass
class _Plan:
    shards: list[Tensor | None]  # by rank, each a view of the parameter
    blocks: list[tuple[Tensor, slice]]  # this rank's, with their places in the flat parameter
    whole: bool
    address: int


class ShardedStep(Kind):
    """Makes `optimizer.step` a collective.

    Parameters that are not `replicated` keep their ordinary, local step.
    """

    def __init__(
        self,
        comm: Communicator,
        optimizer: optim.Optimizer,
        replicated: Callable[[Tensor], bool],
        sparse: Container[Tensor],
    ) -> None:
        if isinstance(optimizer, optim.LBFGS):
            raise ValueError(
                "shard_optimizer cannot shard LBFGS, whose every step needs all parameters at once."
            )
        self._comm = comm
        self._optimizer: optim.Optimizer = weakref.proxy(optimizer)
        self._replicated, self._sparse = replicated, sparse
        self._forget()
        optimizer.register_load_state_dict_post_hook(lambda _: self._forget())
        optimizer.register_state_dict_pre_hook(lambda _: self._refuse_partial_state())
        self.attach(optimizer)

    def run(self, optimizer: optim.Optimizer, update: Update, closure: Closure) -> Any:
        loss = evaluate(closure)
        self._update(update)
        return loss

    def full_state_dict(self) -> State:
        """A collective. Rank 0 gets what an unsharded optimizer would give, and the others {}."""
        mine = [
            [self._state[block] for block, _ in plan.blocks if block in self._state]
            for plan in self._plans.values()
        ]
        everyone = gather_object(self._comm, mine, "sharded optimizer state")
        if not everyone:
            return {}
        full = self._optimizer.state.copy()
        for parameter, plan in self._plans.items():
            if parts := [part for theirs in everyone for part in theirs.pop(0)]:
                full[parameter] = parts[0] if plan.whole else _join(parts, parameter)
        own, self._optimizer.state = self._optimizer.state, full
        try:
            self._complete = True
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state, self._complete = own, False

    def _forget(self) -> None:
        self._plans: dict[Tensor, _Plan] = {}
        self._state: defaultdict[Tensor, State] = defaultdict(dict)
        self._loads = [0] * self._comm.size
        self._complete = False

    def _refuse_partial_state(self) -> None:
        if self._plans and not self._complete:
            raise RuntimeError(
                f"With shard_optimizer, rank {self._comm.rank} holds only part of the optimizer's "
                "state. Save a checkpoint on all ranks to get the whole."
            )

    def _update(self, update: Update) -> None:
        optimizer, comm = self._optimizer, self._comm
        groups = optimizer.param_groups
        originals, own_state = [group["params"] for group in groups], optimizer.state
        stepped: list[_Plan] = []
        shown = [[t for p in params for t in self._stand_ins(p, stepped)] for params in originals]
        try:
            optimizer.state = self._state
            for group, tensors in zip(groups, shown, strict=True):
                group["params"] = tensors
            update(None)
        finally:
            optimizer.state = own_state
            for group, params in zip(groups, originals, strict=True):
                group["params"] = params
            for block in (block for plan in stepped if not plan.whole for block, _ in plan.blocks):
                block.grad = None  # or the gradient's bucket could not be used again
        shards = [
            [shard for plan in stepped if (shard := plan.shards[rank]) is not None]
            for rank in range(comm.size)
        ]
        comm.allgather(shards, shards[comm.rank], "the updated weights")

    def _stand_ins(self, parameter: Tensor, stepped: list[_Plan]) -> list[Tensor]:
        gradient = parameter.grad
        if gradient is None:
            return []
        plan = self._plans.get(parameter) or self._plan(parameter)
        if plan.address != parameter.data_ptr():
            self._follow(parameter, plan)
        stepped.append(plan)
        if not plan.whole:
            if gradient.is_sparse or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient.to_dense())
            flat = _flat(gradient)
            for block, place in plan.blocks:
                block.grad = flat[place]
        return [block for block, _ in plan.blocks]

    def _plan(self, parameter: Tensor) -> _Plan:
        """Also takes this rank's part of any state that was loaded or made beforehand."""
        rank, size, count = self._comm.rank, self._comm.size, parameter.numel()
        state = self._optimizer.state.pop(parameter, None)
        plan = self._plans[parameter] = _Plan([None] * size, [], not self._can_cut(parameter), 0)
        if not plan.whole:
            step = _BLOCK_BYTES // parameter.element_size() if parameter.device == HOST else count
            begin, end = count * rank // size, count * (rank + 1) // size
            places = [slice(at, min(at + step, end)) for at in range(begin, end, step)]
            plan.blocks = [(_flat(parameter)[place], place) for place in places]
        elif not self._replicated(parameter):
            plan.blocks = [(parameter, slice(None))]
        else:
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += count
            plan.shards[owner] = parameter
            plan.blocks = [(parameter, slice(None))] if owner == rank else []
        for block, place in plan.blocks if state else ():
            assert state is not None
            self._state[block] = state if plan.whole else _cut(state, parameter, place)
        return plan

    def _follow(self, parameter: Tensor, plan: _Plan) -> None:
        """Points the views at the parameter's memory, which assigning to `.data` replaces."""
        plan.address = parameter.data_ptr()
        if not plan.whole:
            flat, size, count = _flat(parameter), self._comm.size, parameter.numel()
            plan.shards = [flat[count * r // size : count * (r + 1) // size] for r in range(size)]
            for block, place in plan.blocks:
                block.data = flat[place]

    def _can_cut(self, parameter: Tensor) -> bool:
        dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
        return (
            self._optimizer.__class__ in _ELEMENTWISE
            and parameter.numel() >= _LEAST_CUT
            and dense
            and self._replicated(parameter)
            and parameter not in self._sparse
        )


def _flat(tensor: Tensor) -> Tensor:
    """The elements of a dense tensor in their order in memory."""
    return tensor.detach().as_strided([tensor.numel()], [1])


def _cut(state: State, parameter: Tensor, place: slice) -> State:
    def part(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.shape == parameter.shape:
            if value.stride() != parameter.stride():
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            value = _flat(value)[place]
        return value.clone()

    return {key: part(value) for key, value in state.items()}


def _join(parts: list[State], parameter: Tensor) -> State:
    def whole(key: str, first: Any) -> Any:
        if not isinstance(first, Tensor) or first.ndim == 0:
            return first
        joined = torch.cat([part[key].to(HOST) for part in parts])
        return joined.as_strided(parameter.shape, parameter.stride())

    return {key: whole(key, first) for key, first in parts[0].items()}
