"""Hands one segment of shared memory to all ranks of a host.

The first rank creates the segment and passes its descriptor over a Unix socket, whose random name
lives in no file system. It serves only peers of the same user who present a random token. Steps
are separated by exchanges, so no socket call ever blocks, and all ranks learn of any failure.
"""

import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from fusedcomm._core import CommError, Segment, name_ranks

T = TypeVar("T")
Exchange = Callable[[Any], list[Any]]  # an allgather of values that JSON can hold


def share_segment(
    exchange: Exchange,
    rank: int,
    job_ranks: Sequence[int],
    part_bytes: int,
    attach: Callable[[Segment], T],
) -> T:
    """Returns what `attach` made of the segment, once that has succeeded on every rank."""

    def step(action: Callable[[], Any]) -> list[Any]:
        try:
            outcome = [action(), None]
        except (OSError, CommError) as error:
            outcome = [None, str(error)]
        values, errors = zip(*exchange(outcome), strict=True)
        if first := next(filter(None, errors), None):
            failed = [job_ranks[r] for r, error in enumerate(errors) if error == first]
            raise CommError(f"Shared memory could not be set up on {name_ranks(failed)}: {first}.")
        return list(values)

    attached: list[T] = []
    with ExitStack() as cleanup:
        side = (_Giver if rank == 0 else _Taker)(cleanup, len(job_ranks), part_bytes)
        invitation = step(side.invite)[0]
        step(lambda: side.connect(*invitation))
        step(side.give)
        step(lambda: attached.append(attach(Segment(side.take(), rank, side.size, part_bytes))))
    return attached[0]


class _Side:
    def __init__(self, cleanup: ExitStack, size: int, part_bytes: int) -> None:
        self.size = size
        self._cleanup = cleanup
        self._part_bytes = part_bytes

    def invite(self) -> list[str] | None:
        return None

    def connect(self, name: str, token: str) -> None:
        pass

    def give(self) -> None:
        pass

    def take(self) -> int:
        raise NotImplementedError

    def _open_socket(self) -> socket.socket:
        opened = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        opened.setblocking(False)
        return opened


class _Giver(_Side):
    def invite(self) -> list[str]:
        self._descriptor = Segment.create(self.size, self._part_bytes)
        self._cleanup.callback(os.close, self._descriptor)
        name, self._token = f"fusedcomm-{secrets.token_hex(16)}", secrets.token_hex(16)
        self._listener = self._open_socket()
        self._listener.bind("\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        return [name, self._token]

    def give(self) -> None:
        # All peers are in the backlog by now, perhaps among strangers.
        for _ in range(socket.SOMAXCONN):
            try:
                peer, _ = self._listener.accept()
            except BlockingIOError:
                return
            with peer:
                if _same_user(peer) and self._presents_token(peer):
                    socket.send_fds(peer, [b"segment"], [self._descriptor])

    def take(self) -> int:
        return self._descriptor

    def _presents_token(self, peer: socket.socket) -> bool:
        peer.setblocking(False)
        try:
            return secrets.compare_digest(peer.recv(64), self._token.encode())
        except OSError:
            return False


class _Taker(_Side):
    def connect(self, name: str, token: str) -> None:
        self._giver = self._open_socket()
        try:
            self._giver.connect("\0" + name)
        except ConnectionRefusedError:
            raise CommError("the group's first rank is on another host or network") from None
        if not _same_user(self._giver):
            raise CommError("the group's first rank runs as another user")
        self._giver.send(token.encode())

    def take(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._giver, 64, 1)
        if not descriptors:
            raise CommError("no file descriptor arrived; the process may have too many open files")
        self._cleanup.callback(os.close, descriptors[0])
        return descriptors[0]


def _same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
