"""A loader that cannot be dealt, but whose sampler can be run for each of the first run's ranks.

Every rank runs it for all those virtual ranks, so that whatever else it does, such as telling the
dataset the epoch, happens everywhere. Only rank 0's random streams are the first run's, so its
batches of keys are broadcast, and every rank loads its shares of them.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fusedcomm._torch_private import copy_loader, without_world
from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.resume import likeness, randomness
from fusedcomm.lightning.resume.digests import digest, digest_keys
from fusedcomm.lightning.resume.indexed import Indexed, is_stock, parts_of
from fusedcomm.lightning.resume.passes import Parts, Pass, Saved, repeat
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.shares import ceil_div, share_out
from fusedcomm.lightning.resume.source import Cursor, length_of
from fusedcomm.lightning.resume.virtual_ranks import VirtualRanks, copies_of
from fusedcomm.training.state import broadcast_object

_CUT = (
    "Some of the batch sampler's batches are cut into pieces, which changes a loss that is not a "
    "mean over their samples."
)
_SECOND_HAND = (
    "Rank 0's random streams were lost, so later epochs differ if the sampler draws from them."
)
# Each rank holds a copy of the sampler for each virtual one, and that may hold the whole order.
_MOST_KEYS = 2**25


class Virtual(Indexed):
    ranks: VirtualRanks  # once it fits

    def __init__(
        self, loader: Any, comm: Communicator, unwrap: Callable[[Any], Any], size: int, least: int
    ) -> None:
        """A piece of a batch has at `least` so many samples."""
        super().__init__(loader, comm, unwrap, may_deal=False)
        self.size, self.turns, self._least = size, ceil_div(size, comm.size), least
        self.weights: dict[int, list[float]] = {}  # of the shares that have been loaded, by batch
        self._saved: Saved = {}  # the saved ranks' entries, as one
        self._heard: Saved | None = None  # on the other ranks, how rank 0's pass began
        self._warned = False
        self._opened = None  # its entries pass on the saved ranks' likeness, and not its own

    def __len__(self) -> int:
        """In shares. The loader, which the user's code sees, keeps the first run's length."""
        return len(self.loader) * self.turns

    def fits(self, record: Record, epoch: int | None) -> bool:
        """A collective. Whether the virtual ranks have the saved ones' samplers.

        With an `epoch`, they must also give the batches that those gave in it.
        """
        entries = [rank["loaders"][0] for rank in record.ranks]
        entries = entries[:1] if record.virtual_ranks else entries
        if not all(entry.get("pass") and entry.get("likeness") for entry in entries):
            return False
        self._saved = _joined(entries)
        self._saved["taken"] = self._saved["taken"] // record.turns * self.turns
        likenesses = [entry["likeness"] for entry in entries]
        places = likeness.places_of(likenesses, self.samplers, self.loader.dataset)
        if not self._all_agree(places is not None) or places is None:
            return False
        fits, length = False, record.shapes[0].length
        # The user's code may raise anything in a place that it was not made for.
        # That includes asking torch about the ranks, which would tell it of the real ones.
        with suppress(Exception), without_world(), randomness.rewound(None, self.parts.generators):
            fits = self._try_on_copies(places, epoch, length and length // record.turns)
        if not self._all_agree(fits):
            return False
        self.ranks = VirtualRanks(self.samplers, self.parts.generators, places, self.size)
        self._tap.tapped_length = self._length
        self.loader = copy_loader(self.loader, {self._slot: self._tap})
        with randomness.rewound(None, self.parts.generators):
            self.shape = replace(self.shape, length=length_of(self))
        return True

    def _all_agree(self, fits: bool) -> bool:
        """The broadcasts keep their order among other calls only if all ranks read equally far."""
        everyone = allgather_object(self._comm, (fits, self._prefetches), "trying the sampler")
        return all(each == (True, self._prefetches) for each in everyone)

    def _try_on_copies(
        self, places: likeness.Places, epoch: int | None, length: int | None
    ) -> bool:
        copies, saved = copies_of(self.samplers), self._saved["pass"]
        ranks = VirtualRanks(copies, self.parts.generators, places, self.size)
        if self.size * (self.shape.samples or 0) > _MOST_KEYS or not ranks.sets_epochs_alike():
            return False
        lengths = ranks.lengths()  # which must not raise, even where there is nothing to compare
        if epoch is None:
            return True
        if length not in lengths:
            return False
        if hasattr(inner := getattr(copies[0], "sampler", None), "set_epoch"):
            inner.set_epoch(epoch)  # type: ignore[union-attr]
        parts = parts_of(copies, self.parts.generators)
        again, found = self._replay(partial(Pass, ranks, parts, self._digest), parts)
        batches = again.furthest()[1]
        # A rescue knows one rank's batches, which copies that ignore their rank would give too.
        differ = len({digest_keys(batch[:]) for batch in batches}) == self.size
        differ |= len(self._saved["ranks"]) == self.size
        shown = "first" in saved | saved.get("coming", {})
        return found and shown and differ and not ranks.parted and digest(batches) is not None

    def _length(self) -> int:
        lengths = self.ranks.lengths()
        if None in lengths:
            raise TypeError("The sampler has no length.")
        return min(each or 0 for each in lengths)

    def _replay(self, begin: Callable[[], Pass], parts: Parts) -> tuple[Pass, bool]:
        saved = self._saved
        again, found = repeat(begin, parts, saved["pass"], saved["taken"] // self.turns)
        return again, found and ("read" not in saved or again.reaches(*saved["read"]))

    def seek(self, entry: Saved, own: bool, live: bool) -> list[str]:
        entry |= self._saved
        self._pass, found = self._replay(self._begin, self.parts)
        self._heard = entry["pass"] | {"last": None}
        keys = partial(self._keys, self._pass, entry["taken"] // self.turns) if live else None
        self._start_at(entry, False, keys, entry["taken"], 0)
        cuts = self.size % self._comm.size != 0 and not is_stock(self._sampler)
        reasons = {
            _CUT: cuts,
            _SECOND_HAND: "heard" in entry,
            self._other_order: live and not found,
        }
        return [reason for reason, holds in reasons.items() if holds] + self._lost(entry, False)

    def cursor(self, lasting: bool) -> Cursor:
        last = self._pass.item(self.taken // self.turns) if self._pass else None
        return super().cursor(lasting)._replace(last=last)

    def describe(self, cursor: Cursor, finished: bool) -> tuple[Saved, list[str]]:
        entry, inexact = super().describe(cursor, finished)
        if self._comm.rank != 0:  # for a rescue without rank 0
            entry |= {"pass": cursor.more["heard"], "heard": True}
            entry.pop("read", None)
        return entry | {name: self._saved[name] for name in ("ranks", "likeness")}, inexact

    def _more(self, lasting: bool) -> dict[str, Any]:
        return super()._more(lasting) | {"heard": self._heard}

    def _digest(self, keys: Any) -> int:
        """Covers those virtual ranks of which the checkpoint had digests."""
        return sum(digest_keys(keys[rank]) for rank in self._saved["ranks"])

    def _begin(self) -> Pass:
        return Pass(self.ranks, self.parts, self._digest, self._prefetches + 1)

    def _own_keys(self) -> Iterator[Any]:
        self._pass, self._heard = self._begin(), None
        return self._keys(self._pass, 0)

    def _keys(self, current: Pass, first: int) -> Iterator[Any]:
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
                early = min(asked, self._prefetches)  # as far as the first run's workers had read
                current.read_ahead(first + early + ceil_div(asked - early, self.turns))
                # An empty share loads one sample, to give the hooks a batch of the right form.
                yield batches[virtual][positions.start : max(positions.stop, 1)]

    def _hear(self, current: Pass, number: int) -> Any:
        """A collective. The virtual ranks' next batches, or None at their end."""
        news = None
        if (batches := next(current, None)) is not None:
            news = batches, None if number else current.describe(True, None)
        if self.ranks.parted and not self._warned:
            self._warned = True
            rank_zero_warn(
                "This resume is not exact. The sampler's state, length or random streams would "
                "have come to differ from those on the first run's ranks, and so do its orders."
            )
        batches, began = broadcast_object(self._comm, news, 0, "the next keys") or (None, None)
        self._heard = began or self._heard
        return batches


def _joined(entries: list[Saved]) -> Saved:
    """The first entry, with digests that are the sums of all."""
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
