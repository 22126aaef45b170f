"""Runs one channel's device calls in order, on streams of their own.

A call starts after what the caller's stream held when it was made, and `wait` puts the waiter's
stream behind it. The host never waits for the device. The ranks' agreement on the call is a
`check` that runs on the host channel meanwhile.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from fusedcomm._core import CommError, describe_death
from fusedcomm.comm.communicator import Communicator, Handle, Tensors
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.choice import choose_link
from fusedcomm.comm.cuda.collectives import Collectives
from fusedcomm.comm.network.task import Task
from fusedcomm.comm.streams import Marks, OwnStreams, follow, mark
from fusedcomm.comm.worker import Worker

Move = Callable[[Collectives], None]

_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 5.0
_DIAGNOSIS_SECONDS = 2.0


class Launch(Handle):
    """Ends when its steps on the host have. The device may still be working then."""

    def __init__(self, steps: Sequence[Handle], done: Marks, lost: Sequence[str] = ()) -> None:
        """`lost` gets a reason if the link is aborted, which ends calls without results."""
        self.steps, self.done, self._lost = steps, done, lost
        self.owner: object = None  # which would close the lane if it were collected

    def wait(self, timeout: float | None = None) -> bool:
        if not all(step.wait(timeout) for step in self.steps):
            return False
        if self._lost:
            raise CommError(self._lost[0])
        follow(self.done)
        return True

    def finished(self) -> bool:
        return all(step.finished() for step in self.steps)

    def finished_on_device(self) -> bool:
        return self.finished() and all(event.query() for event in self.done.values())

    def explain_delay(self, seconds: float) -> str:
        late = next((step for step in self.steps if not step.finished()), self.steps[-1])
        return late.explain_delay(seconds)


class Lane:
    def __init__(self, host: Communicator, store: dist.Store, device: torch.device) -> None:
        """A blocking collective. Tensors on this rank's other devices travel by way of `device`."""
        self._host, self._device = host, device
        self._who = f"Rank {host.job_ranks[host.rank]}"
        self._streams = OwnStreams()
        with self._streams.current([device]), torch.inference_mode():
            self.link = choose_link(host, store, device)
        self._collectives = Collectives(self.link)
        self._closed = threading.Event()
        self._lost: list[str] = []
        self.latest = Launch([], {})
        self._unwatched: deque[tuple[str, Launch]] = deque()
        self._watch_due = False
        # It runs the calls if they wait for peers, and otherwise watches over them.
        self._worker = Worker("fusedcomm-cuda")
        # Or the thread would create a context on the first GPU.
        self._worker.submit(partial(system.streams(device).set_device, device))

    def start(self, name: str, tensors: Tensors, check: Handle, move: Move) -> Launch:
        devices = [*{tensor.device for tensor in tensors} - {self._device}, self._device]
        ready = mark(devices)
        done: Marks = {}
        task = Task(
            partial(self._run, name, tensors, check, move, ready, done),
            lambda seconds: f"{self._who} waited {seconds:g} s for {name} over {self.link.name}.",
            partial(self.abort, f"{self._who} was interrupted in {name}."),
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

    def abort(self, reason: str) -> None:
        self._host.abort(reason)
        if self.link.waits_for_peers:  # the other kind is aborted by `_watch`, as that may block
            self.link.abort(reason)

    def close(self) -> None:
        """Lets the device finish what all ranks have launched, but waits for no peer's host."""
        if not self.latest.finished():
            self.abort(f"{self._who} closed the group during a call.")
        idle, end = False, time.monotonic() + self._host.timeout
        with contextlib.suppress(RuntimeError):  # the device may have failed
            while not (idle or self._host.failure() or time.monotonic() > end):
                if not (idle := self.latest.finished_on_device()):
                    time.sleep(_POLL_SECONDS)
                    if self._host.dead_ranks():
                        end = min(end, time.monotonic() + _CLOSE_SECONDS)
        self._closed.set()
        self._worker.submit(partial(self._close_link, idle))  # there, as it may block
        self._worker.close()

    def _close_link(self, idle: bool) -> None:
        with contextlib.suppress(RuntimeError):
            self.link.close(idle)

    def _run(
        self, name: str, tensors: Tensors, check: Handle, move: Move, ready: Marks, done: Marks
    ) -> None:
        if self.link.waits_for_peers or check.finished():
            check.wait()
        try:
            with self._streams.current(ready):
                follow(ready, tensors)
                move(self._collectives)
                done.update(mark(ready))
        except BaseException as error:
            with contextlib.suppress(CommError):
                check.wait(_DIAGNOSIS_SECONDS)  # if a peer is the cause, this names it
            reason = f"{self._who} failed in {name} over {self.link.name}: {error!r}"
            reason = self._host.failure() or (str(error) if type(error) is CommError else reason)
            self.abort(reason)
            if isinstance(error, Exception):
                raise CommError(reason) from error
            raise

    def _watch_all(self) -> None:
        """In batches, since a thread that woke for each call would take the GIL from the caller."""
        self._closed.wait(_POLL_SECONDS)
        self._watch_due = False
        for _ in range(len(self._unwatched)):
            self._watch(*self._unwatched.popleft())

    def _watch(self, name: str, launch: Launch) -> None:
        """Frees the device from a call that its peers will never complete."""
        check, task = launch.steps
        try:
            check.wait()
            end = time.monotonic() + self._host.timeout
            while not launch.finished_on_device() and not self._closed.wait(_POLL_SECONDS):
                if dead := self._host.dead_ranks():
                    raise CommError(describe_death(dead))
                if failure := self._host.failure():
                    raise CommError(failure)
                if time.monotonic() > end:
                    raise CommError(
                        f"{self._who} waited {self._host.timeout:g} s for its GPU to finish {name}."
                    )
        except RuntimeError as error:
            self._lost.append(str(error))
            self._host.abort(str(error))
            with contextlib.suppress(CommError):
                task.wait(_DIAGNOSIS_SECONDS)  # NCCL is aborted mid-launch only if that is stuck
            with contextlib.suppress(RuntimeError):
                self.link.abort(str(error))
