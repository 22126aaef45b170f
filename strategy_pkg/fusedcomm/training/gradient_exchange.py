"""Sums or averages an optimizer's gradients, in buckets that are named ops.

A hook packs each gradient after its last backward pass, and submits buckets as they fill. Unlike
the reducer, nothing waits until `synchronize`, and no order is assumed. So a rank that has run out
of batches can stand in for all of it from `join`.
"""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fusedcomm._torch_private import times_written
from fusedcomm.ops.calls import Handle
from fusedcomm.ops.sparse import start_sparse_allreduce
from fusedcomm.ops.team import Team
from fusedcomm.options import Options
from fusedcomm.training.adasum import trainable_parameters
from fusedcomm.training.buckets import plan_buckets, unpack_places
from fusedcomm.training.device_bucket import new_bucket
from fusedcomm.training.exchange import Settings, TeamExchange

# A parameter's flags, which are ORed over the ranks.
_USED = 1
_SPARSE = 2


class GradientExchange(TeamExchange):
    needed_by_step = True

    def __init__(self, settings: Settings, team: Team, optimizer: Optimizer) -> None:
        super().__init__(settings, team, optimizer)
        self._hooks: list[RemovableHandle] = []
        self._sparse: set[Tensor] = set()  # known to all ranks, and kept out of the buckets
        self._joins = team.engine.joins
        self._passes: dict[Tensor, int] = {}
        self._packed: dict[Tensor, tuple[int, int] | None] = {}  # each gradient's `_edition`
        self._handles: dict[int, Handle] = {}
        self._lay_out()

    @torch.no_grad()
    def synchronize(self) -> None:
        try:
            if self.in_flight and self._planned_for != self._state_of_parameters():
                # Parameters came or went after backward. `.grad` is still local, so start over.
                self._finish_buckets()
                self._reset()
            if not self.in_flight:
                self._begin()
            self._warn_of_changes()
            self._unpack(self._finish_buckets())
        finally:
            self._reset()
        self.synchronized = True

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _state_of_parameters(self) -> list[tuple[object, ...]]:
        parameters = trainable_parameters(self._optimizer)
        return [(id(p), p.shape, p.dtype, p.device, p in self._sparse) for p in parameters]

    def _lay_out(self) -> None:
        self.close()
        self._planned_for = self._state_of_parameters()
        self._parameters = parameters = trainable_parameters(self._optimizer)
        dense = [parameter for parameter in parameters if parameter not in self._sparse]
        in_buckets, self._compression = self.settings.split_compression()
        self._buckets = [new_bucket(p, in_buckets) for p in _plan(dense, self.settings.groups)]
        self._places = {
            parameter: (number, position)
            for number, bucket in enumerate(self._buckets)
            for position, parameter in enumerate(bucket.parameters)
        }
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            for parameter in parameters
        ]

    def _begin(self) -> None:
        if self._joins != self._engine.joins:
            self._joins = self._engine.joins
            self._sparse.clear()  # a rank that had joined did not learn of these
        if self._planned_for != self._state_of_parameters():
            self._lay_out()
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        self.in_flight, self.synchronized = True, False

    def _reset(self) -> None:
        self._passes.clear()
        self._packed.clear()
        self._handles.clear()
        self.in_flight = False

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self.in_flight:
            self._begin()
        passes = self._passes[parameter] = self._passes.get(parameter, 0) + 1
        allowed = self.settings.backward_passes_per_step
        if passes > allowed:
            raise self.settings.convention.misuse(
                f"On rank {self._engine.job_rank}, {self._label(parameter)} got {passes} gradients "
                f"before a step, with backward_passes_per_step={allowed}. Raise that to accumulate."
            )
        if passes == allowed and parameter in self._places:
            self._pack(parameter)

    def _pack(self, parameter: Tensor) -> None:
        number, position = self._places[parameter]
        bucket, gradient = self._buckets[number], parameter.grad
        self._packed[parameter] = _edition(gradient)
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.to_dense() if self.settings.sparse_as_dense else None
        bucket.pack(position, gradient, 1 / self.settings.predivide)
        self._missing[number] -= 1
        if not self._missing[number]:
            what = f"gradient bucket {number}, from {self._label(bucket.parameters[0])}"
            op = self.settings.op
            self._handles[number] = self._start(what, [bucket.seal()], op, self._compression)

    def _finish_buckets(self) -> list[int]:
        """Returns each parameter's flags."""
        for parameter in self._places:
            if parameter not in self._packed:
                self._pack(parameter)
        keeps_sparse = not self.settings.sparse_as_dense
        mine = [
            0 if p.grad is None else _USED | _SPARSE * (keeps_sparse and p.grad.is_sparse)
            for p in self._parameters
        ]
        # The layouts are compared too, since flat buffers of one size can hold different things.
        digests = [bucket.layout_digest for bucket in self._buckets]
        merged = torch.tensor(mine + digests, dtype=torch.int64, device="cpu")
        flags_handle = self._start("which parameters have gradients", [merged], "bor")
        for handle in [*self._handles.values(), flags_handle]:
            handle.result()
        flags: list[int] = merged.tolist()
        if flags[len(mine) :] != digests:
            reason = (
                f"The parameters of {self._name} have other shapes or strides on rank "
                f"{self._engine.job_rank} than on another. Build the same model on every rank."
            )
            self._engine.channel.abort(reason)
            raise self.settings.convention.failure(reason)
        return flags[: len(mine)]

    def _unpack(self, flags: list[int]) -> None:
        loose, places = [], []
        for index, (parameter, flag) in enumerate(zip(self._parameters, flags, strict=True)):
            if flag & _SPARSE or (flag and parameter not in self._places):
                name = f"{self._name}: sparse gradient {index}"
                op, convention = self.settings.op, self.settings.convention
                handle = start_sparse_allreduce(
                    self._engine, _rows(parameter), name, op, convention
                )
                loose.append((parameter, handle, flag))
            elif flag:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = None
                places.append(self._places[parameter])
        unpack_places(self._buckets, places, self.settings.predivide)
        for parameter, handle, flag in loose:
            parameter.grad = handle.result() if flag & _SPARSE else handle.result().to_dense()
        self._sparse.update(parameter for parameter, _, _ in loose)

    def _warn_of_changes(self) -> None:
        for parameter, edition in self._packed.items():
            if _edition(parameter.grad) != edition:
                warnings.warn(
                    f"The gradient of {self._label(parameter)} changed after backward had sent it, "
                    "and the change is lost. Call optimizer.synchronize() before clipping or "
                    "unscaling.",
                    RuntimeWarning,
                    stacklevel=1,
                )
                return

    def _label(self, parameter: Tensor) -> str:
        if parameter in self.settings.names:
            return self.settings.names[parameter]
        return f"parameter {[id(p) for p in self._parameters].index(id(parameter))}"


def _plan(parameters: list[Tensor], groups: int | Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """A group is one bucket for each dtype and device in it. The rest are bucketed by size."""
    count = len(parameters)
    if isinstance(groups, int):
        parts = [list(range(count * n // groups, count * (n + 1) // groups)) for n in range(groups)]
    else:
        indices = {parameter: index for index, parameter in enumerate(parameters)}
        parts = [[indices[p] for p in group if p in indices] for group in groups]
    plan = [bucket for part in parts for bucket in plan_buckets(parameters, part, math.inf)]
    rest = set(range(count)).difference(*parts)
    plan += plan_buckets(parameters, rest, Options.fusion_threshold_mb)
    return [[parameters[index] for index in bucket] for bucket in plan]


def _edition(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), times_written(gradient))


def _rows(parameter: Tensor) -> Tensor:
    """The gradient, sparse in its first dimension only, as every rank can make it."""
    gradient = parameter.grad
    if gradient is None:
        indices = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
        values = parameter.new_empty(0, *parameter.shape[1:])
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        return gradient
    return gradient.to_dense().to_sparse(1)
