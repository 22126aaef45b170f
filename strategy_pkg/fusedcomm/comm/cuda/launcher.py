"""Hands device calls to a link, once the host channel has been asked to compare them.

A call starts after what the caller's stream held when it was made, and `wait` puts the waiter's
stream behind it. The host never waits for the device.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import Call
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.ballot import NO_TURN, Ballot
from fusedcomm.comm.cuda.collectives import Collectives
from fusedcomm.comm.cuda.kernels import is_plain
from fusedcomm.comm.cuda.link import Link
from fusedcomm.comm.cuda.monitor import Launch, Monitor
from fusedcomm.comm.cuda.nccl import NcclLink
from fusedcomm.comm.streams import Marks, OwnStreams, follow, mark
from fusedcomm.comm.transport import Handle, Joined, Transport
from fusedcomm.comm.worker import Task, Worker

T = TypeVar("T")


class Launcher(ABC):
    def __init__(self, link: Link, channels: list[Transport]) -> None:
        """Tensors on this rank's other devices travel by way of the link's."""
        self.link, self.monitor = link, Monitor(link, channels)
        self._job_rank = channels[0].job_ranks[link.rank]
        self._collectives, self._streams = Collectives(link), OwnStreams()

    @abstractmethod
    def start(
        self, host: Transport, call: Call, blocking: bool, previous: Launch | None
    ) -> Launch | None:
        """`previous` is the channel's latest. None if all ranks must take the host's way."""

    def close(self) -> None:
        self.monitor.close()

    def _devices(self, call: Call) -> list[torch.device]:
        return [*{t.device for t in call.tensors()} - {self.link.device}, self.link.device]

    def _on_own_streams(self, call: Call, ready: Marks, done: Marks) -> None:
        with self._streams.current(ready), torch.inference_mode():
            follow(ready, call.tensors())
            call.dispatch(self._collectives)
            done.update(mark(ready))

    def _guarded(self, host: Transport, name: str, work: Callable[[], T]) -> T:
        """The peers launch this call too, so a failure here is the end of the link."""
        try:
            with self.monitor.launching:
                if self.monitor.fault:
                    raise CommError(self.monitor.fault)
                return work()
        except BaseException as error:
            reason = f"Rank {self._job_rank} failed in {name} over {self.link.name}: {error!r}"
            own = error.fault if isinstance(error, CommError) else self._own_fault(reason)
            health = host.health()  # if a peer is the cause, this names it
            fault = self.monitor.fail(health.fault or health.departure or own)
            if isinstance(error, Exception):
                raise CommError(fault) from error
            raise

    def _own_fault(self, reason: str) -> Fault:
        return Fault.aborted([self._job_rank], reason)


class WorkerLauncher(Launcher):
    """For one channel, on a link whose calls wait for peers, and so need a thread."""

    def __init__(self, link: Link, channel: Transport) -> None:
        super().__init__(link, [channel])
        self._worker = Worker("fusedcomm-cuda")
        # Or the thread would create a context on the first GPU.
        self._worker.submit(partial(system.streams(link.device).set_device, link.device))
        self._lock = threading.RLock()  # keeps the host's and the worker's orders the same

    def start(self, host: Transport, call: Call, blocking: bool, previous: Launch | None) -> Launch:
        name, ready = call.kind, mark(self._devices(call))
        done: Marks = {}
        interruption = self._own_fault(f"Rank {self._job_rank} was interrupted in {name}.")

        def run() -> None:
            check.wait()
            self._guarded(host, name, partial(self._on_own_streams, call, ready, done))

        def interrupted() -> None:
            self.monitor.fail(interruption)

        task = Task(run, lambda s: Fault.timed_out(name, self._job_rank, s, []), interrupted)
        with self._lock:
            check = host.start(call._replace(ballot=Ballot().tensor), False)
            launch = Launch(name, self.monitor, [check, task], partial(follow, done))
            self.monitor.watch(host, launch)
            self._worker.submit(task.run)
        return launch

    def close(self) -> None:
        super().close()
        self._worker.close()


class NcclLauncher(Launcher):
    """For all channels of a group. NCCL matches calls by order, which must be one on all ranks.

    The channels' calls may interleave differently from rank to rank, as buckets and SyncBatchNorm's
    do when ranks use different parameters. So each comparison also says at which turn a rank would
    launch the call. A blocking call waits for the answer, and goes through the host if the turns
    differ. Any other is launched at once, and fails if they do.
    """

    link: NcclLink

    def __init__(self, link: NcclLink, channels: list[Transport]) -> None:
        super().__init__(link, channels)
        self._turn = 0
        self._next_turn = threading.RLock()

    def start(
        self, host: Transport, call: Call, blocking: bool, previous: Launch | None
    ) -> Launch | None:
        if blocking:
            return self._run(host, call, previous)
        with self._next_turn:
            ballot = Ballot(self._turn, launched=True)
            check = _Counted(host.start(call._replace(ballot=ballot.tensor), False), ballot, call)
            return self._launch(host, call, check, partial(self._enqueue, call, previous))

    def _run(self, host: Transport, call: Call, previous: Launch | None) -> Launch | None:
        """On the caller's stream, which would have to wait for any other."""
        # Waiting for the turn could deadlock with ranks whose threads came in the other order.
        has_turn = self._next_turn.acquire(blocking=False)
        try:
            ballot = Ballot(self._turn if has_turn else NO_TURN)
            check = _Counted(host.start(call._replace(ballot=ballot.tensor), True), ballot, call)
            if previous and not previous.released:
                previous.wait()
            if not (ballot.unanimous() or ballot.launched()):
                return None
            work = partial(self._on_current_streams, call, check)
            return self._launch(host, call, check, work, released=True)
        finally:
            if has_turn:
                self._next_turn.release()

    def _launch(
        self,
        host: Transport,
        call: Call,
        check: Handle,
        work: Callable[[], Callable[[], object]],
        released: bool = False,
    ) -> Launch:
        def watched() -> Launch:
            self._turn += 1
            launch = Launch(call.kind, self.monitor, [check], work())
            launch.released = released
            self.monitor.watch(host, launch)
            return launch

        return self._guarded(host, call.kind, watched)

    def _on_current_streams(self, call: Call, check: Handle) -> Callable[[], object]:
        check.wait()
        with torch.inference_mode():
            call.dispatch(self._collectives)
        return partial(follow, mark(self._devices(call)))

    def _enqueue(self, call: Call, previous: Launch | None) -> Callable[[], object]:
        unfollowed = (
            previous if previous and not (previous.released or previous.confirmed) else None
        )
        if self._is_bucket(call) and (not unfollowed or isinstance(unfollowed.follow, _OnNccl)):
            flat = call.outputs[0][0]
            return _OnNccl(self.link.start_allreduce(flat, call.op or "sum"), flat)
        ready = mark(self._devices(call))
        done: Marks = {}
        if unfollowed:
            with self._streams.current([self.link.device]):
                unfollowed.follow()
        self._on_own_streams(call, ready, done)
        return partial(follow, done)

    def _is_bucket(self, call: Call) -> bool:
        """Whether NCCL can take the call as it is, on torch's own stream."""
        if call.kind != "all_reduce" or call.op == "adasum" or len(call.outputs[0]) != 1:
            return False
        flat = call.outputs[0][0]
        simple = is_plain(flat) and flat.is_contiguous() and not flat.is_complex()
        return simple and flat.device == self.link.device and flat.numel() > 0


class _OnNccl:
    """Puts the current stream behind a call on torch's own, and keeps that call's tensor."""

    def __init__(self, work: torch.distributed.Work, flat: torch.Tensor) -> None:
        self._work, self._flat = work, flat

    def __call__(self) -> None:
        self._work.wait()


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
