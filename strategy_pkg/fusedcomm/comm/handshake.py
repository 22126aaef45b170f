"""Hands one segment of shared memory to all ranks of a host.

The first rank creates the segment and passes its descriptor over a Unix socket, whose random name
lives in no file system. It serves only peers of the same user who present a random token. Steps
are separated by exchanges, so no socket call ever blocks, and all ranks learn of any failure.
"""

import errno
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from fusedcomm._core import CommError, Fault, Segment, name_ranks
from fusedcomm.comm.transport import Exchange

T = TypeVar("T")

# Another transport would run short of the same things.
_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.EAGAIN)


class CannotShare(CommError):
    """Some ranks are not able or not allowed to share memory. All ranks raise it together."""


def share_segment(
    exchange: Exchange,
    rank: int,
    job_ranks: Sequence[int],
    members: Sequence[int],
    part_bytes: int,
    attach: Callable[[Segment], T],
) -> T:
    """Returns what `attach` made of the segment, once that has succeeded on every rank.

    `members` are the ranks of this host. If the exchange spans hosts, each gets a segment.
    """

    def step(action: Callable[[], Any]) -> list[Any]:
        try:
            outcome = [action(), None, False]
        except OSError as error:
            outcome = [None, error.strerror or str(error), error.errno in _SHORTAGES]
        except CommError as error:
            outcome = [None, str(error), False]
        values, errors, shortages = zip(*exchange(outcome), strict=True)
        if any(errors):
            first = errors[shortages.index(True)] if any(shortages) else next(filter(None, errors))
            failed = [job_ranks[r] for r, error in enumerate(errors) if error == first]
            kind = CommError if any(shortages) else CannotShare
            reason = f"Shared memory could not be set up on {name_ranks(failed)}: {first}."
            raise kind(Fault.aborted(failed, reason))
        return list(values)

    attached: list[T] = []
    with ExitStack() as cleanup:
        role = _Side if len(members) == 1 else _Giver if rank == members[0] else _Taker
        side = role(cleanup, members.index(rank), len(members), part_bytes)
        invitation = step(side.invite)[members[0]]
        step(lambda: side.connect(*invitation))
        step(side.give)
        step(lambda: attached.append(attach(side.take())))
    return attached[0]


class _Side:
    """As it stands, a rank that is alone on its host, and needs only ordinary memory."""

    def __init__(self, cleanup: ExitStack, rank: int, size: int, part_bytes: int) -> None:
        self._rank, self._size = rank, size
        self._cleanup = cleanup
        self._part_bytes = part_bytes

    def invite(self) -> list[str]:
        return ["", ""]

    def connect(self, name: str, token: str) -> None:
        pass

    def give(self) -> None:
        pass

    def take(self) -> Segment:
        return Segment.within_process(1, self._part_bytes)[0]

    def _map(self, descriptor: int) -> Segment:
        return Segment(descriptor, self._rank, self._size, self._part_bytes)

    def _open_socket(self) -> socket.socket:
        opened = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        opened.setblocking(False)
        return opened


class _Giver(_Side):
    def invite(self) -> list[str]:
        self._descriptor = Segment.create(self._size, self._part_bytes)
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

    def take(self) -> Segment:
        return self._map(self._descriptor)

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
            raise CommError("the host's first rank cannot be reached") from None
        if not _same_user(self._giver):
            raise CommError("the host's first rank runs as another user")
        self._giver.send(token.encode())

    def take(self) -> Segment:
        _, descriptors, _, _ = socket.recv_fds(self._giver, 64, 1)
        if not descriptors:
            raise OSError(errno.EMFILE, "no file descriptor arrived: Too many open files")
        self._cleanup.callback(os.close, descriptors[0])
        return self._map(descriptors[0])


def _same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
