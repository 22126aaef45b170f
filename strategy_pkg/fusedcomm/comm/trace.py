"""Watches the time that threads spend in collectives, on any transport.

Outside `following`, with no watcher and no torch profiler running, a call pays for one test.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from time import monotonic_ns
from typing import NamedTuple, TypeVar

from torch.autograd import profiler

from fusedcomm._torch_private import is_in_backward, is_profiling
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
    """A thread's stay in a call, as another thread sees it. An `__init__` would cost too much."""

    __slots__ = "end_ns", "failed", "kind", "label", "start_ns"

    kind: str
    label: str
    start_ns: int
    end_ns: int  # 0 until then
    failed: bool


@dataclass(slots=True)
class Held:
    """For how long calls have held up one thread, and the backward passes that it waits for."""

    thread: int = 0
    ns: int = 0


Watcher = Callable[[Span], None]
_Subject = tuple[int, str, str, int]  # a job rank, and a call's kind, label and bytes

_watchers: dict[Watcher, int] = {}  # with the job rank that each watches
tensor_names: dict[str, Sequence[str]] = {}  # by label
visits: dict[int, Visit] = {}  # by thread, the latest of each
held = Held()
_following = False


@contextmanager
def following() -> Iterator[None]:
    """Keeps `visits` and `held`, which is this thread's, up to date even with no watcher."""
    global _following
    visits.clear()
    _following, held.thread = True, get_ident()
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
    """Every call of a fit comes through here, so spans are made only if someone wants them."""
    subject = None
    if _watchers or is_profiling():
        nbytes = sum(t.numel() * t.itemsize for part in call.inputs or call.outputs for t in part)
        subject = transport.job_ranks[transport.rank], call.kind, call.label, nbytes
        handle = _visit(
            call.kind, call.label, _timed, subject, False, transport.start, call, blocking
        )
    elif blocking:
        return _visit(call.kind, call.label, transport.start, call, True)
    else:
        handle = transport.start(call, False)
    return handle if blocking else _Watched(handle, call.kind, call.label, subject)


class _Watched(Joined):
    def __init__(self, handle: Handle, kind: str, label: str, subject: _Subject | None) -> None:
        self.parts, self._kind, self._label, self._subject = [handle], kind, label, subject

    def wait(self, timeout: float | None = None) -> bool:
        wait: Callable[..., bool] = self.parts[0].wait
        if self._subject is not None:
            wait = partial(_timed, self._subject, True, wait)
        return _visit(self._kind, self._label, wait, timeout)


def _visit(kind: str, label: str, work: Callable[..., T], *arguments: object) -> T:
    visit, began = Visit(), monotonic_ns()
    visit.kind, visit.label, visit.start_ns = kind, label, began
    visit.end_ns, visit.failed = 0, False
    visits[thread := get_ident()] = visit
    try:
        return work(*arguments)
    except BaseException:
        visit.failed = True
        raise
    finally:
        visit.end_ns = ended = monotonic_ns()
        # On a GPU, backward runs on a thread of autograd's while the step's own one waits.
        if thread == held.thread or is_in_backward():
            held.ns += ended - began


def _timed(subject: _Subject, waits: bool, work: Callable[..., T], *arguments: object) -> T:
    rank, kind, label, nbytes = subject
    call, began = _NAMES.get(kind, kind), monotonic_ns()
    try:
        if not is_profiling():
            return work(*arguments)
        with profiler.record_function(f"fusedcomm::{'wait_' * waits}{call}"):
            return work(*arguments)
    finally:
        span = Span(call, label, nbytes, waits, get_ident(), began, monotonic_ns())
        for watcher, watched in list(_watchers.items()):
            if watched == rank:
                watcher(span)
