"""Turns a fault on any host into an error on every rank.

The host's channel holds a rank's one reason for failure, and ends waits in shared memory. This
thread does the rest: it keeps the time, watches the host's other ranks while gloo is waiting, and
on a failure tells every peer why and cuts the wire. A rank's last notice is its farewell: how
many collectives it has entered, and the reason, unless it leaves in good order.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import Call
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.network.notices import Notices
from fusedcomm.comm.network.roll_call import ANSWER_SECONDS, RollCall
from fusedcomm.comm.network.wire import LinkLost, Tag, Wire
from fusedcomm.comm.waiting import looks

_INTERVAL = 0.05


@dataclass
class Running:
    number: int
    name: str
    call: str  # the name and the label
    assembled: bool = False  # whether all ranks are known to have entered it
    waited: float = 0
    next_question: float = 1.5 * _INTERVAL  # so not before it has lasted from one look to the next


class Watchdog:
    def __init__(
        self,
        host: HostTransport,
        wire: Wire,
        rank: int,
        job_ranks: Sequence[int],
        hosts: list[list[int]],
        timeout: float,
    ) -> None:
        self._left: dict[int, int] = {}  # ranks, and how many collectives they had entered
        self._host, self._wire, self.timeout = host, wire, timeout
        self._job_ranks, self._job_rank, self._hosts = job_ranks, job_ranks[rank], hosts
        self._farewells = Notices(wire, Tag.FAREWELLS, 2048)
        self.roll = RollCall(host, wire, job_ranks)
        self._running: Running | None = None
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fusedcomm-watchdog", daemon=True)
        self._thread.start()

    def enter(self, call: Call) -> Running:
        """Numbers and times a collective, until `leave`."""
        number = self.roll.number = self.roll.number + 1
        name = self.roll.last_call = f"{call.kind} #{number}"
        self._host.endpoint.enter(call.kind, number, call.label)
        self._running = Running(number, name, f"{name} ({call.label})" if call.label else name)
        return self._running

    def leave(self) -> None:
        self._running = None
        self._host.endpoint.leave()

    def blame(self, call: str, error: Exception) -> CommError:
        """Fails the group because of an exception in `call`. Returns the group's first reason."""
        if isinstance(error, LinkLost):
            fault = self._explain_loss(call, error.peer)
        elif isinstance(error, CommError):
            fault = error.fault
        else:
            reason = f"{call} failed on rank {self._job_rank}: {error!r}"
            fault = Fault.aborted([self._job_rank], reason)
        self.fail(fault)
        return CommError(self._host.health().fault)

    def fail(self, fault: Fault) -> None:
        """Returns when the peers have been told, so the process may exit."""
        self._host.abort(fault)
        self._end()

    def interrupt(self) -> None:
        self.fail(Fault.aborted([self._job_rank], f"Rank {self._job_rank} was interrupted."))

    def absent_ranks(self) -> list[int]:
        running = self._running
        if running is None or running.assembled or running.waited < ANSWER_SECONDS:
            return []
        return self.roll.behind(self._wire.peers)

    def explain_delay(self, call: str, seconds: float, peers: Sequence[int] | None = None) -> Fault:
        """Asks all ranks where they are. The wait was for `peers`, or for the collective."""
        awaited = set(self._wire.peers if peers is None else peers)
        running = self._running if peers is None else None
        with self._lock:
            roll = self.roll
            roll.ask(self._wire.peers)
            for _ in self._briefly():
                self._listen()
                if not awaited & roll.unanswered:
                    break
            if peers is None:
                awaited = {*roll.behind(awaited), *roll.unanswered}
            inside = (running.name, running.assembled) if running else ("", False)
            sightings = roll.sightings(awaited, *inside)
        return Fault.timed_out(call, self._job_rank, seconds, sightings)

    def has_left(self, peer: int) -> bool:
        """Whether a peer whose connection has closed left in good order.

        Its own farewell has come by then. Only the ranks of its host can still tell of its death.
        """
        witnesses = next(members for members in self._hosts if peer in members)
        for waited in self._briefly():
            self._listen()
            if peer in self._left:
                return True
            if waited > 2 * _INTERVAL and self._wire.has_lost(witnesses):
                break
        return False

    def close(self) -> None:
        self._end()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _watch(self) -> None:
        looked = time.monotonic()
        while not self._ended.wait(_INTERVAL):
            # A job that was suspended as a whole has not been waiting for anyone.
            elapsed, looked = min(1, time.monotonic() - looked), time.monotonic()
            self._host.endpoint.show_life()
            self._listen()
            if running := self._running:
                self._attend(running, elapsed)
            if self._host.health().fault:
                self._end()

    def _attend(self, running: Running, elapsed: float) -> None:
        # Every collective ends with a step in shared memory. So a rank of this host that had gone
        # before this one was seen waiting for the network has not finished it.
        departures = self._host.endpoint.find_departures(running.call, True)
        if departures and self._wire.carrying:
            self._host.abort(departures)
        if gone := [self._job_ranks[p] for p, n in self._left.copy().items() if n < running.number]:
            self._host.abort(Fault.left(running.call, self._job_rank, gone))
        running.waited += elapsed
        if running.waited >= self.timeout + _INTERVAL:
            fault = self.explain_delay(running.call, self.timeout)
            if self._running is running:
                self._host.abort(fault)
        elif not running.assembled and running.waited >= running.next_question:
            running.next_question = 1.25 * running.waited + 0.2
            with self._lock:
                self.roll.ask(self.roll.behind(self._wire.peers))

    def _listen(self) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self.roll.listen()
            for peer, farewell in self._farewells.collect().items():
                number, _, reason = farewell.partition(" ")
                if reason:
                    self._host.abort(Fault.decode(reason))
                else:
                    self._left[peer] = int(number)

    def _briefly(self) -> Iterator[float]:
        return takewhile(lambda _: not self._host.health().fault, looks(ANSWER_SECONDS))

    def _explain_loss(self, call: str, peer: int) -> Fault:
        if self.has_left(peer):
            return Fault.left(call, self._job_rank, [self._job_ranks[peer]])
        return Fault.disconnected(call, self._job_rank, self._job_ranks[peer])

    def _end(self) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self._ended.set()
            reason = fault.encode() if (fault := self._host.health().fault) else ""
            for peer in self._wire.peers:
                self._farewells.send(peer, f"{self.roll.number} {reason}")
            self._farewells.flush(timedelta(seconds=ANSWER_SECONDS))
            self._wire.cut()
            self._farewells.close()
            self.roll.close()
