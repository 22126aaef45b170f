"""A loader that cannot be dealt, but whose sampler can be run for each of the first run's ranks.

Rank 0 runs it for all those virtual ranks, since only its random streams are the first run's. It
broadcasts their batches of keys, and every rank loads its shares of them.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.resume import randomness
from fusedcomm.lightning.resume.digests import digest, digest_keys
from fusedcomm.lightning.resume.indexed import Indexed, is_stock, parts_of
from fusedcomm.lightning.resume.passes import Parts, Pass, Saved, repeat
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.shares import ceil_div, share_out
from fusedcomm.lightning.resume.source import Cursor
from fusedcomm.lightning.resume.virtual_ranks import VirtualRanks, copies_of
from fusedcomm.training.state import broadcast_object

_CUT = (
    "Some of the batch sampler's batches are cut into pieces, which changes a loss that is not a "
    "mean over their samples."
)
_SECOND_HAND = (
    "Rank 0's random streams were lost, so later epochs differ if the sampler draws from them."
)


class Virtual(Indexed):
    def __init__(
        self, loader: Any, comm: Communicator, unwrap: Callable[[Any], Any], size: int, least: int
    ) -> None:
        """A piece of a batch has at `least` so many samples."""
        super().__init__(loader, comm, unwrap, may_deal=False)
        self.ranks = VirtualRanks(self.samplers, self.parts.generators, size)
        self.turns, self._least = ceil_div(size, comm.size), least
        self.weights: dict[int, list[float]] = {}  # of the shares that have been loaded, by batch
        self._witnesses = [0]  # the virtual ranks whose batches a pass's digests cover
        self._saved: Saved = {}  # their entries in the checkpoint, as one
        self._heard: Saved | None = None  # on the other ranks, how rank 0's pass began
        self._lengths, self._warned = self.ranks.lengths(), False
        if all(self._lengths):
            self.set_length(min(each or 0 for each in self._lengths) * self.turns)
            self.shape = replace(self.shape, length=len(self.loader))

    def fits(self, record: Record, epoch: int) -> bool:
        """A collective. Whether the virtual ranks give what the saved ones gave in that epoch."""
        entries = [rank["loaders"][0] for rank in record.ranks]
        self._saved = _joined(entries[:1] if record.virtual_ranks else entries)
        if not self._saved:
            return False
        self._witnesses = self._saved["ranks"]
        self._saved["taken"] = self._saved["taken"] // record.turns * self.turns
        length = record.shapes[0].length
        fits = (length and length // record.turns) in self._lengths
        if self._comm.rank == 0 and fits:
            fits = False
            # The user's code may raise anything when the guess about it is wrong.
            with suppress(Exception), randomness.rewound(None, self.parts.generators):
                fits = self._try_on_copies(epoch)
        # The broadcasts keep their order among other calls only if all ranks read equally far.
        everyone = allgather_object(self._comm, (fits, self._prefetches), "trying the sampler")
        return all(each == (True, self._prefetches) for each in everyone)

    def _try_on_copies(self, epoch: int) -> bool:
        copies, saved = copies_of(self.samplers), self._saved["pass"]
        if hasattr(inner := getattr(copies[0], "sampler", None), "set_epoch"):
            inner.set_epoch(epoch)  # type: ignore[union-attr]
        ranks = VirtualRanks(copies, self.parts.generators, self.ranks.size)
        parts = parts_of(copies, self.parts.generators)
        again, found = self._replay(partial(Pass, ranks, parts, self._digest), parts)
        batches = again.furthest()[1]
        # Copies of a sampler that cut out its shard when it was made would all give that shard.
        differ = len({digest_keys(batch[:]) for batch in batches}) == ranks.size
        differ |= len(self._witnesses) == ranks.size
        shown = "first" in saved | saved.get("coming", {})
        return found and shown and differ and not ranks.parted and digest(batches) is not None

    def _replay(self, begin: Callable[[], Pass], parts: Parts) -> tuple[Pass, bool]:
        saved = self._saved
        again, found = repeat(begin, parts, saved["pass"], saved["taken"] // self.turns)
        return again, found and ("read" not in saved or again.reaches(*saved["read"]))

    def seek(self, entry: Saved, own: bool, live: bool) -> list[str]:
        entry |= self._saved
        placed, done = None, entry["taken"] // self.turns
        if self._comm.rank == 0:
            self._pass = placed = self._replay(self._begin, self.parts)[0]
        self._heard = entry["pass"] | {"last": None}
        keys = partial(self._keys, placed, done) if live else None
        self._start_at(entry, False, keys, entry["taken"], 0)
        cuts = self.ranks.size % self._comm.size != 0 and not is_stock(self._sampler)
        return [_CUT] * cuts + [_SECOND_HAND] * ("heard" in entry) + self._lost(entry, False)

    def cursor(self, lasting: bool) -> Cursor:
        last = self._pass.item(self.taken // self.turns) if self._pass else None
        return super().cursor(lasting)._replace(last=last)

    def describe(self, cursor: Cursor, finished: bool) -> tuple[Saved, list[str]]:
        entry, inexact = super().describe(cursor, finished)
        if self._comm.rank != 0:  # for a rescue without rank 0
            entry |= {"pass": cursor.more["heard"], "states": None, "heard": True}
        return entry | {"ranks": self._witnesses}, inexact

    def _more(self, lasting: bool) -> dict[str, Any]:
        return super()._more(lasting) | {"heard": self._heard}

    def _digest(self, keys: Any) -> int:
        return sum(digest_keys(keys[rank]) for rank in self._witnesses)

    def _begin(self) -> Pass:
        return Pass(self.ranks, self.parts, self._digest, self._prefetches + 1)

    def _own_keys(self) -> Iterator[Any]:
        self._pass, self._heard = self._begin() if self._comm.rank == 0 else None, None
        return self._keys(self._pass, 0)

    def _keys(self, current: Pass | None, first: int) -> Iterator[Any]:
        self.weights, asked = {}, 0
        for number in itertools.count(first):
            batches = self._hear(current, number)
            if batches is None:
                return
            sizes = list(map(len, batches))
            shares = share_out(sizes, self._comm.size, self._comm.rank, self._least)
            self.weights[number] = [share.weight for _, share in shares]
            for virtual, (positions, _) in shares:
                asked += 1
                if current is not None:  # as far as the first run's workers had it read by now
                    early = min(asked, self._prefetches)
                    current.read_ahead(first + early + ceil_div(asked - early, self.turns))
                # An empty share loads one sample, to give the hooks a batch of the right form.
                yield batches[virtual][positions.start : max(positions.stop, 1)]

    def _hear(self, current: Pass | None, number: int) -> Any:
        """A collective. The virtual ranks' next batches, or None at their end."""
        news = None
        if current is not None and (batches := next(current, None)) is not None:
            news = batches, None if number else current.describe(True, None)
        if self.ranks.parted and not self._warned:
            self._warned = True
            rank_zero_warn(
                "This resume is not exact. The sampler draws unequal amounts of random numbers on "
                "the first run's ranks, so its orders differ from here on."
            )
        batches, began = broadcast_object(self._comm, news, 0, "the next keys") or (None, None)
        self._heard = began or self._heard
        return batches


def _joined(entries: list[Saved]) -> Saved:
    """The first entry, with digests that are the sums of all. Empty unless all have a pass."""
    if not all(entry.get("pass") and "ranks" in entry for entry in entries):
        return {}
    joined: Saved = entries[0] | {"pass": _summed([entry["pass"] for entry in entries])}
    if all("read" in entry for entry in entries):
        joined["read"] = joined["read"][0], sum(entry["read"][1] for entry in entries)
    return joined | {"ranks": [rank for entry in entries for rank in entry["ranks"]]}


def _summed(passes: list[Saved]) -> Saved:
    joined = dict(passes[0])
    for name in "first", "last":
        if joined.get(name) is not None:
            joined[name] = sum(each.get(name) or 0 for each in passes)
    if "coming" in joined:
        joined["coming"] = _summed([each.get("coming", {}) for each in passes])
    return joined
