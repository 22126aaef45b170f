"""The keys of a strided loader while it is dealt.

Rank 0 draws the order of a user's sampler for all ranks, since their random streams have parted.
"""

from collections.abc import Iterator
from typing import Any

from fusedcomm.comm import Communicator
from fusedcomm.lightning.resume import orders, randomness
from fusedcomm.lightning.resume.passes import Parts, Pass, Saved
from fusedcomm.lightning.resume.record import Record, Shape
from fusedcomm.lightning.resume.shares import Deal
from fusedcomm.training.state import broadcast_object

# The passes behind the epoch's order, or else the one that is about to draw it.
Drawn = tuple[list[Saved], Pass | None]


class Dealer:
    def __init__(self, comm: Communicator, sampler: Any, parts: Parts, shape: Shape) -> None:
        self._comm, self._sampler, self._parts, self._shape = comm, sampler, parts, shape
        self.drawn: Drawn = [], None
        self.order: list[Any] | None = None  # of the pass that is resumed
        self._deferred: randomness.State | None = None

    def describe(self, drawn: Drawn) -> list[Saved]:
        passes, whole = drawn
        if self._comm.rank != 0 or not self._shape.draws:
            return []
        return passes or ([whole.describe(False, None)] if whole else [])

    def redraw(self, passes: list[Saved], live: bool) -> bool:
        """A collective. Returns whether the sampler gave the saved order again by itself."""
        order, repeats = None, True
        if self._comm.rank == 0:
            order, repeats = orders.redraw(self._sampler, self._parts, passes)
            if order and passes[0].get("early"):
                self._deferred = randomness.capture(self._parts.generators)
        if live:
            self.order = broadcast_object(self._comm, order, 0, "the epoch's order")
        self.drawn = passes, None
        return repeats

    def keys(self, deal: Deal, loader: int, batches: range, resumes: bool) -> Iterator[list[Any]]:
        order = self.order if resumes else None
        if order is None:
            draws = self._comm.rank == 0 or not self._shape.draws
            self.drawn = [], orders.begin_whole(self._sampler, self._parts) if draws else None
        return self._keys(deal, loader, batches, order)

    def _keys(
        self, deal: Deal, loader: int, batches: range, order: list[Any] | None
    ) -> Iterator[list[Any]]:
        order = order or self._draw()
        if self._deferred is not None:  # the moment has come at which the first run drew it
            randomness.restore(self._deferred, self._parts.generators)
            self.drawn = [each | {"early": False} for each in self.drawn[0]], None
            self._deferred = None
        for batch in batches:
            for share in deal.shares(batch, self._comm.rank, loader):
                # An empty share loads one sample, to give the hooks a batch of the right form.
                yield [order[at % len(order)] for at in share.positions or [0]]

    def _draw(self) -> list[Any]:
        whole, self.order = self.drawn[1], None
        order = orders.flatten(whole or ())
        if not self._shape.draws:
            return order
        if whole is not None:
            small = orders.for_file(order) if orders.is_saved(self._shape) else None
            self.drawn = [whole.describe(True, None) | {"order": small}], None
        return broadcast_object(self._comm, order, 0, "the epoch's order")


def saved_passes(record: Record, loader: int) -> list[Saved]:
    """Those from which the interrupted epoch's order was drawn, or nothing if it had not been.

    They are `early` if the checkpoint goes back to a moment before that.
    """
    if not record.ranks or len(record.ranks[0]["loaders"]) <= loader or not record.epochs:
        return []
    entries = [rank["loaders"][loader] for rank in record.ranks]
    passes = entries[0].get("drawn") or [entry["pass"] for entry in entries if entry.get("pass")]
    passes = [{"batch_size": record.shapes[loader].batch_size} | each for each in passes]
    for each in passes:
        if coming := each.pop("coming", None):
            each |= coming | {"early": True}
    if not passes or not all("first" in each or "order" in each for each in passes):
        return []
    if not record.dealt and len(passes) < (record.world_size or 0):
        # The other ranks left nothing. They drew as this one did, if they shared its seed.
        alike = {name: passes[0][name] for name in passes[0] if name not in ("first", "order")}
        passes += [alike] * ((record.world_size or 0) - len(passes))
    return passes
