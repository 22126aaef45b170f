"""Runs one channel's device calls in order, on streams of their own.

A call starts after what the caller's stream held when it was made, and `wait` puts the waiter's
stream behind it. The host never waits for the device. The ranks' agreement on the call is a
`check` that runs on the host channel meanwhile.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import Call
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.choice import choose_link
from fusedcomm.comm.cuda.collectives import Collectives
from fusedcomm.comm.streams import Marks, OwnStreams, follow, mark
from fusedcomm.comm.transport import Handle, Joined
from fusedcomm.comm.waiting import looks
from fusedcomm.comm.worker import Task, Worker

_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 5.0
_DIAGNOSIS_SECONDS = 2.0


class Launch(Joined):
    """Ends when its parts on the host have. The device may still be working then."""

    def __init__(self, parts: Sequence[Handle], done: Marks, lost: Sequence[Fault] = ()) -> None:
        """`lost` gets a fault if the link is aborted, which ends calls without results."""
        self.parts, self.done, self._lost = parts, done, lost
        self.owner: object = None  # which would close the launcher if it were collected

    def wait(self, timeout: float | None = None) -> bool:
        if not super().wait(timeout):
            return False
        if self._lost:
            raise CommError(self._lost[0])
        follow(self.done)
        return True

    def finished_on_device(self) -> bool:
        return self.finished() and all(event.query() for event in self.done.values())


class Launcher:
    def __init__(self, host: Communicator, store: dist.Store, device: torch.device) -> None:
        """A blocking collective. Tensors on this rank's other devices travel by way of `device`."""
        self._host, self._device = host, device
        self._job_rank = host.job_ranks[host.rank]
        self._who = f"Rank {self._job_rank}"
        self._streams = OwnStreams()
        with self._streams.current([device]), torch.inference_mode():
            self.link = choose_link(host, store, device)
        self._collectives = Collectives(self.link)
        self._closed = threading.Event()
        self._lost: list[Fault] = []
        self.latest = Launch([], {})
        self._unwatched: deque[tuple[str, Launch]] = deque()
        self._watch_due = False
        # It runs the calls if they wait for peers, and otherwise watches over them.
        self._worker = Worker("fusedcomm-cuda")
        # Or the thread would create a context on the first GPU.
        self._worker.submit(partial(system.streams(device).set_device, device))

    def start(self, call: Call, check: Handle) -> Launch:
        name = call.kind
        devices = [*{tensor.device for tensor in call.tensors()} - {self._device}, self._device]
        ready = mark(devices)
        done: Marks = {}
        task = Task(
            partial(self._run, call, check, ready, done),
            lambda seconds: Fault.timed_out(name, self._job_rank, seconds, []),
            lambda: self.abort(self._own_fault(f"{self._who} was interrupted in {name}.")),
        )
        self.latest = Launch([check, task], done, self._lost)
        if self.link.waits_for_peers:
            self._worker.submit(task.run)
        else:
            # On this thread, since launches on all NCCL communicators must keep the callers' order.
            self._unwatched.append((name, self.latest))
            if not self._watch_due:
                self._watch_due = True
                self._worker.submit(self._watch_all)
            task.run()
        return Launch([check, task], done, self._lost)

    def abort(self, fault: Fault) -> None:
        self._host.abort(fault)
        if self.link.waits_for_peers:  # the other kind is aborted by `_watch`, as that may block
            self.link.abort(fault)

    def close(self) -> None:
        """Lets the device finish what all ranks have launched, but waits for no peer's host."""
        if not self.latest.finished():
            self.abort(self._own_fault(f"{self._who} closed the group during a call."))
        idle = False
        with contextlib.suppress(RuntimeError):  # the device may have failed
            for waited in looks(self._host.timeout):
                fault, dead, _ = self._host.transport.health()
                if fault or (dead and waited > _CLOSE_SECONDS):
                    break
                if idle := self.latest.finished_on_device():
                    break
        self._closed.set()
        self._worker.submit(partial(self._close_link, idle))  # there, as it may block
        self._worker.close()

    def _close_link(self, idle: bool) -> None:
        with contextlib.suppress(RuntimeError):
            self.link.close(idle)

    def _run(self, call: Call, check: Handle, ready: Marks, done: Marks) -> None:
        if self.link.waits_for_peers or check.finished():
            check.wait()
        try:
            with self._streams.current(ready):
                follow(ready, call.tensors())
                call.dispatch(self._collectives)
                done.update(mark(ready))
        except BaseException as error:
            with contextlib.suppress(CommError):
                check.wait(_DIAGNOSIS_SECONDS)  # if a peer is the cause, this names it
            reason = f"{self._who} failed in {call.kind} over {self.link.name}: {error!r}"
            own = error.fault if isinstance(error, CommError) else self._own_fault(reason)
            self.abort(fault := self._host.failure() or own)
            if isinstance(error, Exception):
                raise CommError(fault) from error
            raise

    def _watch_all(self) -> None:
        """In batches, since a thread that woke for each call would take the GIL from the caller."""
        self._closed.wait(_POLL_SECONDS)
        self._watch_due = False
        for _ in range(len(self._unwatched)):
            self._watch(*self._unwatched.popleft())

    def _watch(self, name: str, launch: Launch) -> None:
        """Frees the device from a call that its peers will never complete."""
        check, task = launch.parts
        try:
            check.wait()
            for _ in looks(self._host.timeout, self._closed.wait):
                if launch.finished_on_device():
                    return
                fault, dead, _ = self._host.transport.health()
                if lost := Fault.died(name, self._job_rank, dead) if dead else fault:
                    raise CommError(lost)
            if not self._closed.is_set():
                raise CommError(
                    f"{self._who} waited {self._host.timeout:g} s for its GPU to finish {name}."
                )
        except RuntimeError as error:
            lost = error.fault if isinstance(error, CommError) else self._own_fault(str(error))
            self._lost.append(lost)
            self._host.abort(lost)
            with contextlib.suppress(CommError):
                task.wait(_DIAGNOSIS_SECONDS)  # NCCL is aborted mid-launch only if that is stuck
            with contextlib.suppress(RuntimeError):
                self.link.abort(lost)

    def _own_fault(self, reason: str) -> Fault:
        return Fault.aborted([self._job_rank], reason)
