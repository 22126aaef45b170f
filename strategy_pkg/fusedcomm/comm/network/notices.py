"""Short texts between ranks, which one thread can collect from all peers without waiting."""

import contextlib
from datetime import timedelta

from fusedcomm.comm.gather import as_tensor
from fusedcomm.comm.network.wire import LinkLost, Posted, Tag, Wire


class Notices:
    """gloo cannot be asked whether a receive has ended. So a receive from each peer is always
    posted, every notice fills its slot, and the slot's last byte shows that one has come.

    A rank sends a peer its next notice only when it knows that the last one has arrived.
    """

    def __init__(self, wire: Wire, tag: Tag, slot_bytes: int) -> None:
        self._wire, self._tag, self._slot_bytes = wire, tag, slot_bytes
        self._memory = bytearray(slot_bytes * (len(wire.peers) + 1))
        self._slots = as_tensor(self._memory).split(slot_bytes)
        self._receives: dict[int, Posted] = {}
        self._sends: dict[int, Posted] = {}
        for peer in wire.peers:
            self._listen(peer)

    def send(self, peer: int, text: str) -> None:
        """Never waits, and says nothing if the peer has gone."""
        length = self._slot_bytes - 1
        notice = bytearray(text.encode(errors="replace")[:length].ljust(length, b"\0") + b"\1")
        with contextlib.suppress(LinkLost):
            self._sends[peer] = self._wire.send(peer, as_tensor(notice), self._tag)

    def collect(self) -> dict[int, str]:
        length = self._slot_bytes - 1
        marks = self._memory[length :: self._slot_bytes]
        texts = {}
        for peer in [peer for peer, mark in enumerate(marks) if mark] if any(marks) else ():
            with contextlib.suppress(LinkLost, KeyError):
                self._receives.pop(peer).wait()
            start = peer * self._slot_bytes
            texts[peer] = self._memory[start : start + length].rstrip(b"\0").decode(errors="ignore")
            self._memory[start + length] = 0
            self._listen(peer)
        return texts

    def flush(self, limit: timedelta) -> None:
        """Waits until the notices have left. If one takes too long, the whole wire closes."""
        while self._sends:
            with contextlib.suppress(LinkLost):
                self._sends.popitem()[1].wait(limit)

    def close(self) -> None:
        self._receives.clear()
        self._sends.clear()

    def _listen(self, peer: int) -> None:
        with contextlib.suppress(LinkLost):
            self._receives[peer] = self._wire.receive(peer, self._slots[peer], self._tag)
