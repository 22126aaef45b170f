"""Watches the time that threads spend in collectives, on any transport.

With no watcher and no torch profiler running, a call pays for one test.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from torch.autograd import profiler

from fusedcomm._torch_private import is_profiling
from fusedcomm.comm.call import Call
from fusedcomm.comm.transport import Handle, Joined, Transport

T = TypeVar("T")

_NAMES = {"all_reduce": "allreduce", "all_gather": "allgather", "all_to_all": "alltoall"}
_MOST_NAMED = 4096


class Span(NamedTuple):
    """A stretch in which a thread was starting a call, running it, or waiting for it."""

    call: str
    label: str
    nbytes: int
    waits: bool
    thread: int
    start_ns: int
    end_ns: int


class Visit:
    """A thread's stay in a call, as another thread sees it."""

    __slots__ = "end_ns", "failed", "kind", "label", "start_ns"

    def __init__(self, kind: str, label: str, start_ns: int) -> None:
        self.kind, self.label, self.start_ns = kind, label, start_ns
        self.end_ns, self.failed = 0, False


Watcher = Callable[[Span], None]

_watchers: dict[Watcher, int] = {}  # with the job rank that each watches
tensor_names: dict[str, Sequence[str]] = {}  # by label
visits: dict[int, Visit] = {}  # by thread, the latest of each
_following = False


@contextmanager
def following() -> Iterator[None]:
    """Keeps `visits` up to date, even with no watcher."""
    global _following
    visits.clear()
    _following = True
    try:
        yield
    finally:
        _following = False


def watch(job_rank: int, watcher: Watcher) -> None:
    _watchers[watcher] = job_rank


def unwatch(watcher: Watcher) -> None:
    _watchers.pop(watcher, None)


def is_on() -> bool:
    return _following or bool(_watchers) or is_profiling()


def name_tensors(label: str, names: Sequence[str]) -> None:
    """Says what the calls with this label carry."""
    if len(tensor_names) >= _MOST_NAMED:
        tensor_names.clear()
    tensor_names[label] = names


def start(transport: Transport, call: Call, blocking: bool) -> Handle:
    nbytes = sum(t.numel() * t.itemsize for part in call.inputs or call.outputs for t in part)
    subject = transport.job_ranks[transport.rank], call.kind, call.label
    handle = _timed(*subject, nbytes, False, partial(transport.start, call, blocking))
    return handle if blocking else _Watched(handle, partial(_timed, *subject, nbytes, True))


class _Watched(Joined):
    def __init__(self, handle: Handle, timed: Callable[[Callable[[], bool]], bool]) -> None:
        self.parts, self._timed = [handle], timed

    def wait(self, timeout: float | None = None) -> bool:
        return self._timed(partial(self.parts[0].wait, timeout))


def _timed(rank: int, kind: str, label: str, nbytes: int, waits: bool, work: Callable[[], T]) -> T:
    call, thread = _NAMES.get(kind, kind), threading.get_ident()
    visit = visits[thread] = Visit(kind, label, time.monotonic_ns())
    try:
        if not is_profiling():
            return work()
        with profiler.record_function(f"fusedcomm::{'wait_' * waits}{call}"):
            return work()
    except BaseException:
        visit.failed = True
        raise
    finally:
        visit.end_ns = time.monotonic_ns()
        span = Span(call, label, nbytes, waits, thread, visit.start_ns, visit.end_ns)
        for watcher, watched in list(_watchers.items()):
            if watched == rank:
                watcher(span)
