"""Every use of gloo: it carries bytes from one rank to another, and nothing else.

Its collectives are not used, because they lack dtypes and ops, end the process when sizes differ,
and cannot say which peer they are waiting for.
"""

import contextlib
from collections.abc import Iterable
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm._torch_private import gloo_options

# The watchdog keeps the time. A wait that ran out in gloo would close every connection.
_FOREVER = timedelta(days=3650)
# gloo picks among the network interfaces by a tag's remainder, and `cut` reaches only one of them.
_TAG_STEP = 5040

Posts = Iterable[tuple[int, Tensor]]  # peers, each with a contiguous tensor


class Tag(IntEnum):
    """Between two ranks, messages with one tag arrive in order."""

    COLLECTIVES = 0
    MESSAGES = 1
    QUESTIONS = 2
    ANSWERS = 3
    FAREWELLS = 4
    UNUSED = 5


class LinkLost(Exception):
    def __init__(self, peer: int) -> None:
        self.peer = peer


class Posted(NamedTuple):
    """A send or receive, which must be kept until it has ended."""

    peer: int
    work: dist.Work

    def wait(self, limit: timedelta = _FOREVER) -> None:
        try:
            self.work.wait(limit)
        except RuntimeError:
            raise LinkLost(self.peer) from None


class Wire:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, address: str
    ) -> None:
        """A blocking collective that connects every pair of ranks. `address` may be empty."""
        self.peers = [peer for peer in range(size) if peer != rank]
        self.carrying = False  # whether a collective is waiting for the network
        limit = timedelta(seconds=timeout)
        options = gloo_options(address, limit) if address else limit
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, options)

    def send(self, peer: int, tensor: Tensor, tag: Tag) -> Posted:
        return self._post("send", peer, tensor, tag)

    def receive(self, peer: int, tensor: Tensor, tag: Tag) -> Posted:
        """The tensor may be longer than what was sent, but never shorter."""
        return self._post("recv", peer, tensor, tag)

    def post(self, sends: Posts, receives: Posts) -> list[Posted]:
        """Begins one step of a collective. Both ends of a pair must begin their steps in order."""
        posted = [self.receive(*post, Tag.COLLECTIVES) for post in receives if post[1].numel()]
        return posted + [self.send(*post, Tag.COLLECTIVES) for post in sends if post[1].numel()]

    def finish(self, step: list[Posted]) -> None:
        self.carrying = True
        for posted in step:
            posted.wait()
        self.carrying = False

    def exchange(self, sends: Posts, receives: Posts) -> None:
        self.finish(self.post(sends, receives))

    def has_lost(self, ranks: Iterable[int]) -> bool:
        """Whether the connections to all of them have closed. gloo shows that only on a post."""
        for rank in ranks:
            with contextlib.suppress(LinkLost):
                if rank in self.peers:
                    self._receive_nothing(rank)
                return False
        return True

    def cut(self) -> None:
        """Closes every connection, which ends every wait. Any thread may call it."""
        # gloo does that when a wait runs out on any connection that is still open.
        for peer in self.peers:
            with contextlib.suppress(LinkLost):
                self._receive_nothing(peer).wait(timedelta(milliseconds=1))
        self._gloo = None

    def _receive_nothing(self, peer: int) -> Posted:
        return self.receive(peer, torch.empty(1, device="cpu"), Tag.UNUSED)

    def _post(self, verb: str, peer: int, tensor: Tensor, tag: Tag) -> Posted:
        if (gloo := self._gloo) is None:
            raise LinkLost(peer)
        try:
            return Posted(peer, getattr(gloo, verb)([tensor], peer, tag * _TAG_STEP))
        except RuntimeError:
            raise LinkLost(peer) from None
