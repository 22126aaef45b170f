"""Hands device calls to a link, once the host channel has shown that all ranks have made them.

A launch can hold the host until the peers have made it too, since NCCL connects each algorithm at
its first use. A kernel that waits for a peer can do the same to any thread, since loading another
kernel may wait for the whole device. A call that was launched early would therefore deadlock with a
peer that makes it only after it has heard from this rank.

So a call is first *agreed*, by its comparison on the host, and only then *handed over* to the link.
A thread does that for asynchronous calls, which makes it certain whatever their callers do next.
A call starts after what the caller's stream held when it was made, and `wait` puts the waiter's
stream behind it.
"""

import contextlib
import threading
import time
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import Call, Tensors
from fusedcomm.comm.cuda.ballot import NO_TURN, Ballot
from fusedcomm.comm.cuda.collectives import Collectives
from fusedcomm.comm.cuda.link import Link
from fusedcomm.comm.cuda.monitor import Launch, Monitor
from fusedcomm.comm.streams import OwnStreams, follow, mark
from fusedcomm.comm.transport import Handle, Joined, Transport
from fusedcomm.comm.worker import Task, Worker

PATIENCE_SECONDS = 0.1  # for another group's call, whose ranks may be waiting for this one
_AS_IT_IS = contextlib.nullcontext()

# On each device, the latest asynchronous call of any group over NCCL.
_last_queued = weakref.WeakValueDictionary[torch.device, Launch]()


class Launcher(ABC):
    def __init__(self, link: Link, channels: list[Transport]) -> None:
        """Tensors on this rank's other devices travel by way of the link's."""
        self.link, self.monitor = link, Monitor(link, channels)
        self._job_rank = channels[0].job_ranks[link.rank]
        self._collectives, self._streams = Collectives(link), OwnStreams()
        self._worker = Worker("fusedcomm-cuda")
        # Or the thread would create a context on the first GPU.
        self._worker.submit(partial(self._streams.adopt, link.device))
        self._next_turn = threading.RLock()  # keeps the host's and the link's orders the same

    @abstractmethod
    def start(
        self, host: Transport, call: Call, blocking: bool, previous: Launch | None
    ) -> Launch | None:
        """`previous` is the channel's latest. None if all ranks must take the host's way."""

    def close(self) -> None:
        self.monitor.close()
        self._worker.close()

    def _devices(self, tensors: Tensors) -> list[torch.device]:
        home = self.link.device
        return [*{device for t in tensors if (device := t.device) != home}, home]

    def _queue(self, host: Transport, call: Call, check: Handle, ahead: Launch | None) -> Launch:
        """For the thread, which hands it over on streams of our own, and not before `ahead`."""
        ready = mark(self._devices(tensors := call.tensors()))

        def work() -> None:
            # The thread keeps to the link's stream, since a switch costs as much as a launch.
            with self._streams.current(ready) if len(ready) > 1 else _AS_IT_IS:
                follow(ready, tensors)
                call.dispatch(self._collectives)
                launch.done = mark(ready)

        launch = self._prepare(host, call, check, work, ahead)
        self._worker.submit(launch.handover.run)
        return launch

    def _prepare(
        self,
        host: Transport,
        call: Call,
        check: Handle,
        work: Callable[[], None],
        ahead: Launch | None,
    ) -> Launch:
        """The monitor watches it from now on, since only an abort ends a launch that is stuck."""
        name, rank = call.kind, self._job_rank

        def hand_over() -> None:
            try:
                check.wait()
            except CommError as error:
                raise CommError(self.monitor.fail(error.fault)) from None
            if ahead:
                ahead.await_handover()
            self._guarded(host, name, work)

        def interrupted() -> None:
            self.monitor.fail(Fault.aborted([rank], f"Rank {rank} was interrupted in {name}."))

        handover = Task(hand_over, lambda s: Fault.timed_out(name, rank, s, []), interrupted)
        launch = Launch(name, self.monitor, check, handover)
        self.monitor.watch(host, launch)
        return launch

    def _guarded(self, host: Transport, name: str, work: Callable[[], None]) -> None:
        """The peers launch this call too, so a failure here is the end of the link."""
        try:
            with self.monitor.launching:
                if self.monitor.fault:
                    raise CommError(self.monitor.fault)
                work()
        except BaseException as error:
            rank = self._job_rank
            reason = f"Rank {rank} failed in {name} over {self.link.name}: {error!r}"
            own = error.fault if isinstance(error, CommError) else Fault.aborted([rank], reason)
            health = host.health()  # if a peer is the cause, this names it
            fault = self.monitor.fail(health.fault or health.departure or own)
            if isinstance(error, Exception):
                raise CommError(fault) from error
            raise


class ChannelLauncher(Launcher):
    """For one channel, on a link of its own. Its calls wait for peers, so all take the thread."""

    def start(self, host: Transport, call: Call, blocking: bool, previous: Launch | None) -> Launch:
        with self._next_turn:
            check = host.start(call.compared(Ballot().tensor), False)
            return self._queue(host, call, check, None)


class NcclLauncher(Launcher):
    """For all channels of a group. NCCL matches calls by order, which must be one on all ranks.

    The channels' calls may interleave differently from rank to rank, as buckets and SyncBatchNorm's
    do when ranks use different parameters. So each comparison also carries the call's *turn*, a
    digest of the calls before it. If the turns differ, a blocking call goes through the host, and
    any other fails.

    NCCL also wants the calls of different groups on a device in one order, which is the order in
    which they were made. A blocking call that cannot keep to it has no turn.
    """

    _turn = 0
    _queued: Launch | None = None  # this group's latest asynchronous call

    def start(
        self, host: Transport, call: Call, blocking: bool, previous: Launch | None
    ) -> Launch | None:
        if blocking:
            return self._run(host, call, previous)
        with self._next_turn:
            ballot = Ballot(self._turn, queued=True)
            check = _Counted(host.start(call.compared(ballot.tensor), False), ballot, call)
            self._take_turn(call)
            launch = self._queue(host, call, check, _last_queued.get(self.link.device))
            self._queued = _last_queued[self.link.device] = launch
            return launch

    def _run(self, host: Transport, call: Call, previous: Launch | None) -> Launch | None:
        """On the caller's thread and stream, which would have to wait for any other."""

        def work() -> None:
            launch.released = True
            call.dispatch(self._collectives)
            launch.done = mark(self._devices(call.tensors()))

        # Waiting for the turn could deadlock with ranks whose threads came in the other order.
        has_turn = self._other_groups_are_done() and self._next_turn.acquire(blocking=False)
        try:
            ballot = Ballot(self._turn if has_turn else NO_TURN)
            check = _Counted(host.start(call.compared(ballot.tensor), True), ballot, call)
            if previous and not previous.released:
                previous.wait()
            if not (ballot.unanimous() or ballot.queued()):
                return None
            self._take_turn(call)
            launch = self._prepare(host, call, check, work, self._queued)
            launch.handover.run()
            return launch
        finally:
            if has_turn:
                self._next_turn.release()

    def _take_turn(self, call: Call) -> None:
        self._turn = zlib.crc32(f"{call.kind} {call.label}".encode(), self._turn)

    def _other_groups_are_done(self) -> bool:
        """Whether their calls have been handed over. Each is waited for only while it is new."""
        ahead = _last_queued.get(self.link.device)
        if ahead is None or ahead is self._queued:
            return True
        return ahead.await_handover(ahead.made_at + PATIENCE_SECONDS - time.monotonic())


class _Counted(Joined):
    """The comparison of a call, which also fails if the ranks' turns differ."""

    def __init__(self, check: Handle, ballot: Ballot, call: Call) -> None:
        self.parts, self._ballot, self._name = [check], ballot, f"{call.kind} ({call.label})"

    def wait(self, timeout: float | None = None) -> bool:
        if not self.parts[0].wait(timeout):
            return False
        if not self._ballot.unanimous():
            raise CommError(Fault.out_of_turn(self._name))
        return True
