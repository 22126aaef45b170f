"""Each logical rank's own values of what its turns change in the module and the DataModule.

On a real rank, a counter, a hidden state or a batch norm's statistics are its own. So a device
keeps one slot for each rank, and swaps what any turn has changed: attributes by binding them anew,
and tensors that change in place by exchanging their memory. Slot 0 is the one that stands outside
the turns, and what changes there changes in all slots.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fusedcomm._torch_private import own_buffers, times_written
from fusedcomm.comm.memory import HOST

Table = dict[str, Any]

ABSENT: Any = object()
_SMALL_BYTES = 2**21  # of tensors that do not train, which are swapped without waiting for proof


class Changes:
    """Notices the entries of some dicts that are bound anew."""

    def __init__(self, tables: list[Table]) -> None:
        self._seen = [(table, table.copy()) for table in tables]

    def pending(self) -> bool:
        return any(_differs(table, seen) for table, seen in self._seen)

    def since_last(self) -> Iterator[tuple[Table, str, Any, Any]]:
        """Each with its old and its new value."""
        for table, seen in self._seen:
            if _differs(table, seen):
                old = seen.copy()
                seen.clear()
                seen.update(table)
                for key in old | seen:
                    if (before := old.get(key, ABSENT)) is not (now := table.get(key, ABSENT)):
                        yield table, key, before, now


def _differs(table: Table, seen: Table) -> bool:
    return len(table) != len(seen) or not all(map(is_, table.values(), seen.values()))


def bind(table: Table, key: str, value: Any) -> None:
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


class Variables:
    def __init__(self, module: nn.Module, others: list[Any], slots: int) -> None:
        """The attributes of the `others` count too."""
        self._module, self._others, self._slots, self._slot = module, others, slots, 0
        self._bound: dict[tuple[int, str], tuple[Table, list[Any]]] = {}  # a value for each slot
        self._memory: dict[Tensor, list[Tensor]] = {}
        self._versions: dict[Tensor, int] = {}  # as the latest turn left them
        self._changes = Changes([])
        self._probed: dict[Tensor, Tensor] = {}
        self.look()

    def own_attributes(self, slot: int) -> dict[tuple[str, str], Any]:
        """The module's that are other objects than in slot 0, by their layer and their name."""
        names = {id(vars(layer)): name for name, layer in self._module.named_modules()}
        bases = (k for k in type(self._module).__mro__ if k.__name__ == "LightningModule")
        lightnings = vars(next(bases)()) if self._bound else {}
        return {
            (names[table], key): values[slot]
            for (table, key), (_, values) in self._bound.items()
            if table in names and values[slot] is not values[0] and key not in lightnings
        }

    def look(self) -> None:
        """Outside the turns. Layers come and go, but not in every batch."""
        self._share_attributes()
        layers = [layer for layer in self._module.modules() if not isinstance(layer, Metric)]
        tables = [*map(vars, [*layers, *self._others]), *map(own_buffers, layers)]
        self._changes = Changes(tables)
        held = [value for table in tables for value in table.values() if isinstance(value, Tensor)]
        tensors = dict.fromkeys([*held, *self._module.parameters()])
        self._tensors = list(filter(_is_plain, tensors))
        self._memory = {t: self._memory[t] for t in self._tensors if t in self._memory}
        room = _SMALL_BYTES
        for tensor in sorted(self._tensors, key=lambda tensor: tensor.nbytes):
            if not tensor.requires_grad and (room := room - tensor.nbytes) >= 0:
                self._follow(tensor, tensor)
        self._still = [t for t in self._tensors if t not in self._memory and not t.requires_grad]

    def enter(self, shares_buffers: bool) -> None:
        """Before a round of turns. Parameters are the same on all ranks, and so begin alike."""
        self._share_attributes()
        shares_buffers = shares_buffers and bool(self._memory or self._bound)
        buffers = set(self._module.buffers()) if shares_buffers else ()
        for tensor in self._memory:
            if self._was_written(tensor) or tensor in buffers or isinstance(tensor, nn.Parameter):
                self._share_memory(tensor, range(1, self._slots))
        for values in self._bound_tensors():
            if self._was_written(first := values[0]) or first in buffers:
                values[1:] = [v if v is first else first.detach().clone() for v in values[1:]]
        self._versions = {tensor: times_written(tensor) for tensor in self._still}

    def leave(self) -> bool:
        """After a round, in slot 0. Returns whether a tensor has changed that was not swapped."""
        written = (t for t, version in self._versions.items() if times_written(t) != version)
        late = [tensor for tensor in written if tensor not in self._memory]
        for tensor in late:
            self._follow(tensor, tensor)
        own = [*self._memory, *(values[0] for values in self._bound_tensors())]
        self._versions = {tensor: times_written(tensor) for tensor in own}
        return bool(late)

    def unequal_buffers(self) -> dict[Tensor, list[Tensor]]:
        """Outside the turns. Those that are not the same in all slots, with each one's memory."""
        bound = {values[0]: values for values in self._bound_tensors()}
        slots = ((t, bound.get(t) or self._memory.get(t, [])) for t in self._module.buffers())
        return {
            tensor: memory
            for tensor, memory in slots
            if not self._was_written(tensor)
            and all(map(_is_plain, memory))
            and not all(_same_bits(tensor, own) for own in memory[1:-1])
        }

    @contextmanager
    def showing(self, buffers: dict[Tensor, list[Tensor]], slot: int) -> Iterator[None]:
        """For a turn that has only these for itself, and all else in common with slot 0."""
        firsts = {tensor: tensor.data for tensor in buffers if slot}
        for tensor in firsts:
            tensor.data = buffers[tensor][slot].data
        try:
            yield
        finally:
            for tensor, first in firsts.items():
                tensor.data = first
            self._versions |= {tensor: times_written(tensor) for tensor in buffers}

    def switch(self, slot: int, shared: bool = False) -> None:
        """If the turn that ends was `shared`, the attributes that it has set are all slots'."""
        if shared:
            self._share_attributes()
        for table, key, old, new in self._changes.since_last():
            entry = self._bound.setdefault((id(table), key), (table, [old] * self._slots))
            entry[1][self._slot] = new
        if slot == self._slot:
            return
        for (_, key), (table, values) in self._bound.items():
            bind(table, key, values[slot])
        for _ in self._changes.since_last() if self._bound else ():
            pass
        for tensor, memory in self._memory.items():
            memory[self._slot], tensor.data = tensor.data, memory[slot]
        self._slot = slot

    def copy_to(self, slot: int) -> None:
        """From slot 0, which must be the present one."""
        for _, values in self._bound.values():
            values[slot] = values[0]
        for tensor in self._memory:
            self._share_memory(tensor, range(slot, slot + 1))

    @torch.no_grad()
    def take_parameters(self, slot: int) -> None:
        """Into slot 0, which must be the present one, when it has had no turn of its own."""
        for tensor, memory in self._memory.items():
            if isinstance(tensor, nn.Parameter):
                tensor.data.copy_(memory[slot])

    def begin_probe(self) -> None:
        """An edit through `.data` leaves no trace, so some turns are compared with a copy."""
        unknown = (tensor for tensor in self._tensors if tensor not in self._memory)
        self._probed = {tensor: tensor.detach().to(HOST, copy=True) for tensor in unknown}

    def end_probe(self) -> bool:
        """Returns whether the turn has changed any more tensors."""
        probed, self._probed = self._probed, {}
        moved = [t for t, old in probed.items() if not _same_bits(t.detach().to(HOST), old)]
        for tensor in moved:
            self._follow(tensor, probed[tensor])
        return bool(moved)

    def _was_written(self, tensor: Tensor) -> bool:
        """Since the latest round."""
        return times_written(tensor) != self._versions.get(tensor)

    def _bound_tensors(self) -> list[list[Any]]:
        """Each slot's value of the attributes that turns bind anew, where slot 0's is a tensor."""
        entries = (values for _, values in self._bound.values())
        return [v for v in entries if isinstance(v[0], Tensor) and not v[0].is_inference()]

    def _follow(self, tensor: Tensor, start: Tensor) -> None:
        if tensor not in self._memory:
            copies = (start.detach().to(tensor.device, copy=True) for _ in range(self._slots))
            self._memory[tensor] = list(copies)

    def _share_attributes(self) -> None:
        for table, key, old, new in self._changes.since_last():
            if not self._slot and _is_plain(new) and new.nbytes <= _SMALL_BYTES:
                if isinstance(old, Tensor):
                    self._memory.pop(old, None)
                self._follow(new, new)
            if (entry := self._bound.get((id(table), key))) is not None:
                entry[1][:] = [new] * self._slots

    def _share_memory(self, tensor: Tensor, slots: range) -> None:
        memory, now = self._memory[tensor], tensor.data
        for slot in slots:
            own = memory[slot]
            fits = (own.shape, own.dtype, own.device) == (now.shape, now.dtype, now.device)
            memory[slot] = own.copy_(now) if fits else now.clone()


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.is_leaf


def _same_bits(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
