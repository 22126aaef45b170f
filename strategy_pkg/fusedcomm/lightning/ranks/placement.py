"""Which device hosts a logical rank, and which runs each part of a step. Arithmetic only.

In a round, every logical rank has one batch, or several accumulated ones where there are devices
to spare. Each batch is one item. A piece is the stretch of an item's rows that one device runs, and
a device takes one turn for each of its pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

# Batches stay whole; or those that would leave devices waiting are cut; or each device gets an
# equal part of all of them as one batch, because its step has to meet the other devices'.
Mode = Literal["whole", "cut", "joined"]


class Piece(NamedTuple):
    item: int
    rows: range


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def hosted(ranks: int, devices: int, device: int) -> range:
    """Neighbours, and device 0 has rank 0 and never fewer than another."""
    if ranks < devices:
        return range(device, device + (device < ranks))
    return range(ceil_div(ranks * device, devices), ceil_div(ranks * (device + 1), devices))


@dataclass(frozen=True)
class Placement:
    ranks: int
    devices: int
    mode: Mode = "whole"
    abreast: int = 1  # how many of a logical rank's accumulated batches make a round
    least: int = 1  # the fewest rows in a piece, since batch norm refuses a single sample

    @property
    def items(self) -> int:
        """Item i is of rank i % ranks, and is the round's batch i // ranks."""
        return self.ranks * self.abreast

    @property
    def moves_batches(self) -> bool:
        """Whether a device may run what another has loaded."""
        return self.abreast > 1 or (self.mode != "whole" and self.items % self.devices != 0)

    @property
    def turns(self) -> int:
        return 1 if self.mode == "joined" else ceil_div(self.items, self.devices)

    @property
    def idle(self) -> float:
        """The part of the devices' time in which they wait for the one with the most to do."""
        return 0 if self.mode != "whole" else 1 - self.items / (self.turns * self.devices)

    def host_of(self, rank: int) -> int:
        return next(d for d in range(self.devices) if rank in hosted(self.ranks, self.devices, d))

    def pieces(self, rows: list[int]) -> list[list[Piece]]:
        """By device. `rows` has each item's: none if it is absent, and one if it cannot be cut."""
        whole = [list(hosted(len(rows), self.devices, device)) for device in range(self.devices)]
        kept = len(rows) // self.devices
        if self.mode == "joined" and self.moves_batches:
            kept = 0
        elif not (self.mode == "cut" and self.moves_batches):
            kept = len(rows)
        shared = self._share_out([item for items in whole for item in items[kept:]], rows)
        return [
            [Piece(item, range(rows[item])) for item in items[:kept] if rows[item]] + more
            for items, more in zip(whole, shared, strict=True)
        ]

    def _share_out(self, items: list[int], rows: list[int]) -> list[list[Piece]]:
        """Lays the items end to end, and gives each device an equal stretch."""
        least = 1 if self.mode == "joined" else self.least
        units = [max(rows[item] // least, bool(rows[item])) for item in items]
        spans = list(zip(items, pairwise(accumulate(units, initial=0)), strict=True))
        shares = []
        for device in range(self.devices):
            mine, share = hosted(sum(units), self.devices, device), []
            for item, (start, end) in spans:
                first, last = max(start, mine.start), min(end, mine.stop)
                stop = rows[item] if last == end else (last - start) * least
                share += [Piece(item, range((first - start) * least, stop))] * (first < last)
            shares.append(share)
        return shares


def spread(
    placement: Placement,
    abreast: int,
    split: bool | None,
    may_cut: Callable[[], bool],
    may_postpone: bool = True,
) -> Placement:
    """Gives spare devices up to `abreast` accumulated batches of a rank, and then pieces."""
    abreast = abreast if placement.ranks < placement.devices else 1
    if split is None and placement.ranks * abreast < placement.devices:
        split = may_cut()
    placement = replace(placement, abreast=abreast if may_postpone else 1)
    cuts = split and placement.items % placement.devices
    return replace(placement, mode="cut") if cuts else placement


def what_differs(placement: Placement, noise: list[str], manual: bool) -> list[str]:
    """From real ranks. `noise` is what needs a batch to run whole, in its own rank's turn."""
    moved = {"cut": "Batches are cut", "joined": "Batches are joined or cut"}.get(placement.mode)
    moved = moved or ("Accumulated batches run side by side" if placement.abreast > 1 else None)
    reasons = {
        f"{moved}, so these differ: {' and '.join(noise)}.": moved and noise,
        "Under manual optimization a device's batches are joined, which changes a loss that "
        "is not a mean over samples.": manual and placement.ranks > placement.devices,
    }
    return [reason for reason, holds in reasons.items() if holds]


def unhosted(ranks: int, accumulated: int | None) -> str:
    fate = f"{accumulated} batches are accumulated" if accumulated else "the global batch changes"
    return f"The devices cannot host {ranks} logical ranks, so {fate}"


def describe(placement: Placement, why_whole: str = "") -> str:
    """What is done, what it costs, and which option changes it."""
    ranks, turns, idle = placement.ranks, placement.turns, f"{placement.idle:.0%}"
    subject = f"{ranks} logical rank{'s' * (ranks > 1)}"
    if placement.mode == "joined":
        return (
            f"the batches of {subject} are joined or cut into one for each device, since the step "
            "cannot take turns. That is exact for a loss that is a mean over samples; "
            "keep_global_batch=False keeps the batch size instead"
        )
    if placement.mode == "cut":
        return (
            f"the batches of {subject} are cut to load the devices evenly, which is exact for a "
            "loss that is a mean over samples; split_batches=False keeps them whole"
        )
    does = f"run whole batches, {turns} in turn on a device" if turns > 1 else "run whole batches"
    does += ", accumulated ones side by side" * (placement.abreast > 1)
    if placement.idle:
        return (
            f"{subject} {does}, which leaves the devices idle for {idle} of the time{why_whole}; "
            "split_batches=True evens the load"
        )
    return f"{subject} {does}; keep_global_batch=False lets the global batch follow the devices"
