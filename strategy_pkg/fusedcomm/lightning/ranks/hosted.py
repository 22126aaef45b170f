"""The logical ranks on this device, of which one at a time has its turn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from fusedcomm.lightning.data.feed import Feed
from fusedcomm.lightning.ranks.copies import Mirror
from fusedcomm.lightning.ranks.own_gradients import OwnGradients
from fusedcomm.lightning.ranks.own_updates import OwnUpdates
from fusedcomm.lightning.ranks.place import as_rank
from fusedcomm.lightning.ranks.placement import hosted
from fusedcomm.lightning.ranks.variables import Variables
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.digests import digest

# What may keep a run in turns from being exact, and shows only as it goes on.
DRAWS = "Code outside the steps draws random numbers, which the logical ranks cannot all follow."
LATE_EDIT = "A large tensor began to change in place, and did so in every turn until that was seen."
OWN_LOADERS = "A hook changes a loader's own part of the data, and reaches only one logical rank's."


class Sharing(Enum):
    """What the turns of a round have in common, and so add up, besides lists and metrics."""

    NOTHING = auto()
    ATTRIBUTES = auto()
    EVERYTHING = auto()  # but their random streams


@dataclass
class LogicalRank:
    number: int
    feed: Feed
    slot: int = 0
    random: randomness.State = field(default_factory=dict)  # as its latest turn left them
    random_at: dict[str, randomness.State | None] = field(default_factory=dict)
    loading: tuple[Any, Any] = (None, None)  # Lightning's combined loader and fetcher


class Hosted:
    """Outside the turns, all is as for the first of them. With one rank a device, nothing moves.

    A device that hosts none stands in for one, whose loaders it never reads.
    """

    def __init__(self, trainer: Any, size: int, devices: int, device: int, fetches: bool) -> None:
        self.size, self.apart = size, size != devices  # whether ranks and devices are two things
        self.numbers = hosted(size, devices, device)
        self.ranks = [
            LogicalRank(number, Feed(number, size, fetches), slot)
            for slot, number in enumerate(self.numbers or [device % size])
        ]
        self.first = self.current = self.ranks[0]
        # For the pieces that other devices have loaded.
        self.guest = LogicalRank(self.first.number, self.first.feed, len(self.ranks))
        self.inexact: set[str] = set()
        self.updates: OwnUpdates | None = None
        self.gradients: OwnGradients | None = None  # which only training steps switch
        self.buffers_are_shared = False  # whether rank 0's have been broadcast since the last turn
        self.on_switch: Callable[[LogicalRank], None] = lambda _: None
        self._trainer, self._depth, self.sharing = trainer, 0, Sharing.NOTHING
        self._mirror = Mirror([])
        self._notes_draws = size > devices
        self._draws: dict[tuple[str, int | None], int | None] = {}
        self._generators: list[Any] = []
        module: nn.Module = trainer.lightning_module
        data = [trainer.datamodule] if trainer.datamodule is not None else []
        self.variables = Variables(module if self.apart else nn.Module(), data, len(self.ranks) + 1)
        self.look()
        for rank in (*self.ranks, self.guest) if self.apart else ():
            rank.random = self.random()

    @property
    def real(self) -> list[LogicalRank]:
        return self.ranks[: len(self.numbers)]

    def look(self) -> None:
        """Outside the turns. Finds the objects that have state."""
        trainer = self._trainer
        owners = [*trainer.lightning_module.modules(), *trainer.callbacks, trainer.datamodule]
        self._generators = randomness.generators_of(owners)
        if self.apart:
            self.variables.look()

    def mirror_loaders(self) -> None:
        self._mirror = Mirror([[s.loader for s in rank.feed.sources] for rank in self.ranks])

    def loaders_were_edited(self) -> bool:
        """Since the latest turn."""
        return self._mirror.changes.pending()

    def random(self) -> randomness.State:
        """The streams of the rank whose turn it is."""
        feed = self.current.feed
        state = randomness.capture([*feed.generators, *self._generators], self._device)
        return state | {"held": [source.held_generators.states() for source in feed.sources]}

    def restore_random(self, state: randomness.State) -> None:
        feed = self.current.feed
        randomness.restore(state, [*feed.generators, *self._generators], self._device)
        for source, states in zip(feed.sources, state.get("held", ()), strict=False):
            source.held_generators.restore(states)

    def streams(self) -> list[randomness.State]:
        """Of all of them, without a turn."""
        now = self.random()
        if self.apart and not self._depth:
            self._follow_draws(now)
        return [now if rank is self.current else rank.random for rank in self.ranks]

    def take_draws(self) -> dict[tuple[str, int | None], int | None]:
        """Outside the turns. Where draws there have taken a stream, by its name and its start."""
        self.streams()
        draws, self._draws = self._draws, {}
        return draws

    def identity(self, rank: LogicalRank | None = None) -> AbstractContextManager[Any]:
        return as_rank((rank or self.current).number, self.size) if self.apart else nullcontext()

    @contextmanager
    def round(self, sharing: Sharing = Sharing.NOTHING) -> Iterator[None]:
        """Around any number of switches."""
        if not self.apart:
            yield
            return
        if not self._depth:
            self._follow_draws(self.random())
            self.inexact |= {OWN_LOADERS} if not self._mirror.apply() else set()
            if sharing is not Sharing.EVERYTHING:
                self.variables.enter(self.buffers_are_shared)
                self.buffers_are_shared = False
        before = self.current, self.sharing
        self._depth, self.sharing = self._depth + 1, sharing
        try:
            yield
        finally:
            self.switch(before[0])
            sharing = self.sharing
            self._depth, self.sharing = self._depth - 1, before[1]
            if not self._depth:  # what happens from here on happens to all
                self.first.random = self.random()
                self._mirror.forget()
                if sharing is not Sharing.EVERYTHING:
                    self.variables.switch(0, sharing is Sharing.ATTRIBUTES)
                    self.inexact |= {LATE_EDIT} if self.variables.leave() else set()

    def switch(self, rank: LogicalRank) -> None:
        if rank is self.current:
            return
        if rank is self.guest and self.current is not self.first:
            self.switch(self.first)
        previous, old = self.current, self.random()
        previous.random, self.current = old, rank
        if rank is self.guest:
            self.variables.switch(0, self.sharing is Sharing.ATTRIBUTES)
            self.variables.copy_to(rank.slot)
        if self.sharing is not Sharing.EVERYTHING:
            self.variables.switch(rank.slot, self.sharing is Sharing.ATTRIBUTES)
        self.restore_random(rank.random)
        if self.updates is not None:
            self.updates.switch(rank.slot)
        self.on_switch(rank if rank is not self.guest else self.first)

    @contextmanager
    def turn(self, rank: LogicalRank) -> Iterator[Any]:
        with self.round(), self.identity(rank) as place:
            self.switch(rank)
            yield place

    @contextmanager
    def keeping_streams(self) -> Iterator[None]:
        """Outside the turns. Whatever any rank draws inside it leaves no trace."""
        states, inexact, draws = self.streams(), set(self.inexact), dict(self._draws)
        yield
        for rank, state in zip(self.ranks, states, strict=True):
            rank.random = state
        self.restore_random(states[0])
        self.inexact, self._draws = inexact, draws

    @contextmanager
    def probing(self, wanted: bool = True, late: bool = False) -> Iterator[None]:
        """Inside a turn. Finds the large tensors that it changes in place."""
        if wanted and len(self.ranks) + (self.current is self.guest) > 1:
            self.variables.begin_probe()
        yield
        if self.variables.end_probe() and late:
            self.inexact.add(LATE_EDIT)

    @property
    def _device(self) -> torch.device:
        device: torch.device = self._trainer.strategy.root_device
        return device

    def _follow_draws(self, now: randomness.State) -> None:
        """On real ranks, each would have made the draws that were made outside the turns."""
        before, self.first.random = self.first.random, now
        if self._notes_draws and not randomness.same(before, now):
            for name in randomness.STREAMS:
                if (start := digest(before[name])) != (end := digest(now[name])):
                    self._draws[name, start] = end
            for rank in self.ranks[1:]:
                rank.random, follows = randomness.follow(rank.random, before, now)
                self.inexact |= set() if follows else {DRAWS}
