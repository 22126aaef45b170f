"""Combines the ranks' gradients during backward.

A hook packs each gradient into its bucket, and the route starts reducing full buckets in the
background. Hooks never wait. When backward ends, the ranks exchange one byte of flags for each
parameter. From those all ranks see the same picture of what is left to do: buckets that lacked a
gradient here, and loose gradients, which are those that no bucket carried in their final form.

A small gradient stays in `.grad` until then, and is simply sent again if it has changed. A large
one moves into its bucket, to save its memory, and whatever arrives later is added to the result.
"""

import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fusedcomm.training.reducer import diagnoses, heap
from fusedcomm.training.reducer.backward_pass import BackwardPass
from fusedcomm.training.reducer.buckets import Scale
from fusedcomm.training.reducer.events import Events, Origin
from fusedcomm.training.reducer.flags import (
    FROZEN,
    LOOSE,
    MISPLACED,
    MOVED,
    NOT_FINITE,
    SPARSE,
    SPOILT,
    STARTED,
    TRAINS,
    USED,
    Poll,
    Rider,
    merge,
)
from fusedcomm.training.reducer.layout import Layout
from fusedcomm.training.reducer.loose import Loose, reduce_loose
from fusedcomm.training.reducer.loss_weights import LossWeights
from fusedcomm.training.reducer.routes import Route

_LEAST_MOVED_BYTES = 2**16  # below this, the hook that moving needs costs more than the memory
_KEPT_LAYOUTS = 4  # enough for optimizers that take turns; gradual unfreezing never looks back


class Reducer:
    """Reduces each backward pass that runs inside `reducing(True)`.

    Other passes only accumulate, and are included in the next reduction. `settle` and a reducing
    backward pass are collectives. With `is_final`, that function says whether a parameter's new
    gradient is the one to send, and only `settle` ends a reduction.
    """

    moves = True  # whether large gradients move into their buckets

    def __init__(self, route: Route, is_final: Callable[[Tensor], bool] | None = None) -> None:
        self.route, self._comm, self._is_final = route, route.comm, is_final
        self._sums_once = route.op == "sum" and not route.sums_again
        self._hooks: list[RemovableHandle] = []
        self._indices: dict[Tensor, int] = {}
        self._flags = bytearray()
        self._pass: BackwardPass | None = None
        self._contributes = Poll(route.comm)
        self.active = False
        self.reduces_once = False  # whether a reducing pass sets `active` back
        self.riders: list[Rider] = []
        self.weights: LossWeights | None = None  # without which all contributors weigh the same
        self.spare_bits = 0  # eight for the owner, which every exchange of flags ORs over the ranks
        self.heard_bits = 0  # the result of the latest
        self.warn_if_not_finite = True
        self.events = Events(route.comm, route.options)
        self.events.collect = self._collect_not_finite
        self.reductions = 0  # how many times the flags have been exchanged
        self.contributors = 0  # in the latest of them

    def track(
        self, named: Mapping[str, Tensor], unbucketed: Container[Tensor], owner: str = ""
    ) -> None:
        """Between backward passes: these are the parameters from now on.

        Gradients that are yet to be reduced stay so, and those of a new parameter count as such.
        """
        if self._pass is not None:
            self._undo_failed_pass(self._pass)
        self._remove_hooks()
        known = {parameter: self._flags[index] for parameter, index in self._indices.items()}
        self._names, self._parameters = list(named), list(named.values())
        self._indices = {parameter: index for index, parameter in enumerate(self._parameters)}
        # One backward pass may end in several modules' reducers, which must not be confused.
        digest = zlib.crc32(repr(self._names).encode())
        self._label = f"the end of backward for {owner} {digest:08x}"
        self._unbucketed = unbucketed
        self._layouts: dict[bytes, Layout] = {}
        self._incoming: dict[int, Tensor] = {}
        self._large: set[int] = set()
        self._reset()
        for index, parameter in enumerate(self._parameters):
            if known and parameter.grad is not None:
                self._flags[index] = known.get(parameter, USED) & USED
            if parameter.is_floating_point() or parameter.is_complex():
                self._add_hooks(index, parameter)
        heap.keep_room_for(self._parameters[index] for index in self._large)

    @contextmanager
    def reducing(self, active: bool) -> Iterator[None]:
        previous, self.active = self.active, active
        try:
            yield
        finally:
            self.active = previous

    def join_backward(self, contributes: bool) -> None:
        """From inside a backward pass, which then counts even if it reaches no parameter."""
        self._enter_pass(None)
        self._contributes.here |= contributes

    def begin(self) -> Layout:
        """Begins a reduction of the parameters that now train, unless one has begun."""
        return self._layout or self._begin(bytes(p.requires_grad for p in self._parameters))

    def settle(self) -> int:
        """Joins one reduction without a backward pass. Returns how many ranks contributed."""
        with torch.no_grad():
            if self._pass is not None:
                self._undo_failed_pass(self._pass)
            self._reduce()
        return self.contributors

    def mark_unreduced(self) -> None:
        """Says that the present gradients were not made by backward, and are yet to be reduced."""
        for index, parameter in enumerate(self._parameters):
            self._flags[index] |= USED * (parameter.grad is not None)

    def close(self) -> None:
        self._remove_hooks()
        self._layouts.clear()

    def _reset(self) -> None:
        self._flags = bytearray(len(self._parameters))
        self._layout: Layout | None = None
        self._trainable = b""
        self._spoilt: set[int] = set()
        self._spent: Tensor | None = None  # a parameter whose `.grad` is to be freed

    def _add_hooks(self, index: int, parameter: Tensor) -> None:
        # A frozen parameter may train later, but takes a hook only while it requires a gradient.
        trains = parameter.requires_grad
        parameter.requires_grad_(True)
        self._hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
        if self.moves and self._is_final is None and parameter.nbytes >= _LEAST_MOVED_BYTES:
            self._large.add(index)
        if index in self._large or (self._sums_once and self._comm.rank != 0):
            self._hooks.append(parameter.register_hook(partial(self._on_incoming, index)))
        parameter.requires_grad_(trains)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_incoming(self, index: int, gradient: Tensor) -> None:
        parameter, flags = self._parameters[index], self._flags[index]
        if flags & (MOVED | LOOSE) == MOVED:
            parameter.grad = None
            self._spent = None if self._spent is parameter else self._spent
        # A sum that backward is about to add to must enter the next sum once, so rank 0 keeps it.
        elif self._sums_once and self._comm.rank != 0 and not flags and parameter.grad is not None:
            self._incoming[index] = gradient

    def _on_gradient(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None:  # a custom Function may give none
            return
        final = self.active if self._is_final is None else self._is_final(parameter)
        if (index := self._indices.get(parameter)) is None:
            return
        if self._is_final is None:
            self._enter_pass(index).reached.append(index)
        if self._spent is not None:  # only now, since the user's own hooks on it ran after ours
            self._spent.grad, self._spent = None, None
        if index in self._incoming:
            gradient.detach().copy_(self._incoming.pop(index))
        self._flags[index] |= USED
        if self._layout is not None and index in self._layout.packed:
            self._flags[index] |= LOOSE
        elif final:
            layout = self.begin()
            self._pack(layout, index, gradient)
            if self._flags[index] & MOVED and layout.frees(index):
                self._spent = parameter
            layout.start_full_buckets()

    def _enter_pass(self, index: int | None) -> BackwardPass:
        """`index` names a parameter to whose gradient the pass has already added."""
        if self._pass is not None and self._pass.failed:
            self._undo_failed_pass(self._pass, index)
        if self._pass is None:
            self._pass = BackwardPass(self._parameters, self._on_backward_end)
            if index is not None:
                self._pass.had_gradient[index] = bool(self._flags[index])
        return self._pass

    def _on_backward_end(self) -> None:
        self._pass = None
        if self.active:
            self.active = not self.reduces_once
            if self.route.sends_all:
                self.begin()
            self.settle()

    def _undo_failed_pass(self, failed: BackwardPass, current: int | None = None) -> None:
        """An error has cut a pass short, and the program has caught it. Its batch is left out."""
        self._pass = None
        if not failed.take_back(current):
            last, here = self._names[failed.reached[-1]], [self._comm.rank]
            diagnoses.refuse_failed_pass(self.route, last, here, "added to earlier ones")
        for index in failed.reached:
            self._flags[index] = 0
        if self._layout is not None and self._layout.handles:
            self._spoilt = self._layout.packed.copy()
        elif self._layout is not None:
            self._layout.begin()
        self._spent, self._contributes.here = None, False
        self._incoming.clear()

    def _begin(self, trainable: bytes) -> Layout:
        layout = self._layouts.pop(trainable, None)
        if layout is None:
            members = [
                index
                for index, parameter in enumerate(self._parameters)
                if trainable[index] and parameter not in self._unbucketed
            ]
            layout = Layout(self.route, self._parameters, self._names, members)
            if len(self._layouts) == _KEPT_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        self._layout = self._layouts[trainable] = layout
        self._trainable = trainable
        layout.origin = self.events.origin or Origin(self.reductions)
        layout.begin()
        return layout

    def _pack(self, layout: Layout, index: int, gradient: Tensor | None) -> None:
        if index in layout.places:
            if gradient is not None and gradient.is_sparse:
                self._flags[index] |= LOOSE
                gradient = None
            elif gradient is not None and index in self._large:
                self._flags[index] |= MOVED
            layout.pack(index, gradient)

    def _contribution(self, index: int) -> Tensor | None:
        """What this rank puts in for a parameter, which may be a gradient reduced before."""
        if self._flags[index] & (MOVED | LOOSE) == MOVED:
            return None
        counts = self._comm.rank == 0 if self._sums_once else self._contributes.here
        return self._parameters[index].grad if counts or self._flags[index] & USED else None

    def _reduce(self) -> None:
        flags, of_buckets = self._exchange_flags()
        self.reductions += 1
        layout = self._agreed_layout(flags)
        if self.contributors or layout is not None:
            places = {} if layout is None else layout.places
            used = [index for index, flag in enumerate(flags) if flag & USED]
            loose = {
                i: Loose(self._parameters[i], self._contribution(i), bool(flags[i] & SPARSE))
                for i in used
                if flags[i] & LOOSE or i not in places
            }
            for each in loose.values():
                each.parameter.grad = None
            if layout is not None:
                self._start_rest(layout, lambda i: bool(flags[i] & USED or of_buckets[i] & STARTED))
            scale = self._scale()
            if layout is not None:
                misplaced = [bool(of_buckets[indices[0]] & MISPLACED) for indices in layout.plan]
                layout.finish(
                    (i for i in used if i not in loose or flags[i] & MOVED), scale, misplaced
                )
            reduce_loose(self.route, list(loose.values()), scale)
            if self.warn_if_not_finite and any(flag & NOT_FINITE for flag in set(flags)):
                self.events.warn(self._parameters)
        self._contributes.here = False
        self._reset()

    def _collect_not_finite(self) -> None:
        for layout in self._layouts.values():
            for origin, index in layout.not_finite(wait=True):
                self.events.note(origin, self._names[index])

    def _scale(self) -> Scale:
        if self.weights is None:
            return self.route.scale(self.contributors or 1)
        return self.route.scale(
            self.weights.take_total(self.route.channel, self._parameters[0].device)
        )

    def _exchange_flags(self) -> tuple[bytearray, bytearray]:
        """Returns those of the parameters, and those of the buckets."""
        flags, layout = self._flags, self._layout
        for index, parameter in enumerate(self._parameters):
            if flags[index] & MOVED:
                self._contributes.here = True
            if (gradient := parameter.grad) is None:
                flags[index] *= bool(flags[index] & MOVED)
            elif flags[index]:
                self._contributes.here = True
                flags[index] |= SPARSE * gradient.is_sparse
                if layout is not None and index not in layout.packed:
                    self._pack(layout, index, gradient)  # only an earlier micro-batch used it
        of_buckets = bytearray(len(flags))
        if layout is not None:
            if self.route.sends_all:
                self._start_rest(layout, lambda _: True)
            for origin, index in layout.not_finite():
                self.events.note(origin, self._names[index])
                flags[index] |= NOT_FINITE
            for bucket, indices in zip(layout.buckets, layout.plan, strict=True):
                started = bucket.number < len(layout.handles)
                of_buckets[indices[0]] = STARTED * started | MISPLACED * (not bucket.relocated)
        mine = flags.copy()
        for index, trains in enumerate(self._trainable if layout else b""):
            mine[index] |= TRAINS if trains else FROZEN
        for index in self._spoilt:
            mine[index] |= SPOILT | LOOSE
        riders = [self._contributes, *self.riders, *filter(None, [self.weights])]
        parts = [mine, of_buckets, bytearray([self.spare_bits])]
        mine, of_buckets, spare = merge(self.route, self._label, parts, riders)
        self.contributors, self.heard_bits = sum(self._contributes.ranks), spare[0]
        return mine, of_buckets

    def _agreed_layout(self, flags: bytearray) -> Layout | None:
        kinds = set(flags)
        if clashing := [kind for kind in kinds if kind & TRAINS and kind & FROZEN]:
            index = min(map(flags.index, clashing))
            ranks = diagnoses.ranks_where(self.route, not self._parameters[index].requires_grad)
            diagnoses.refuse_uneven_freezing(self.route, self._names[index], ranks)
        if clashing := [kind for kind in kinds if kind & SPOILT and kind & MOVED]:
            index = min(map(flags.index, clashing))
            ranks = diagnoses.ranks_where(self.route, index in self._spoilt)
            fate = "summed with the other ranks'"
            diagnoses.refuse_failed_pass(self.route, self._names[index], ranks, fate)
        if self._layout is None and any(kind & TRAINS for kind in kinds):
            return self._begin(bytes(bool(flag & TRAINS) for flag in flags))
        return self._layout

    def _start_rest(self, layout: Layout, needed: Callable[[int], bool]) -> None:
        """Starts each remaining bucket that has a needed parameter."""
        for number in range(len(layout.handles), len(layout.plan)):
            indices = layout.plan[number]
            if any(map(needed, indices)):
                for index in indices:
                    if index not in layout.packed:
                        self._pack(layout, index, self._contribution(index))
                layout.start(number)
