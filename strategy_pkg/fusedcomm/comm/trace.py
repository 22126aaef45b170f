"""Watches the time that threads spend in collectives, on any transport.

With no watcher and no torch profiler running, a call pays for one test.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import profiler

from fusedcomm._torch_private import is_profiling

_CALLS = (
    *("allreduce", "allgather", "broadcast", "reduce_scatter", "alltoall", "barrier"),
    *("send", "recv"),
)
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


Watcher = Callable[[Span], None]

_watchers: dict[Watcher, int] = {}  # with the job rank that each watches
_inside = threading.local()
tensor_names: dict[str, Sequence[str]] = {}  # by label


def watch(job_rank: int, watcher: Watcher) -> None:
    _watchers[watcher] = job_rank


def unwatch(watcher: Watcher) -> None:
    _watchers.pop(watcher, None)


def is_on() -> bool:
    return bool(_watchers) or is_profiling()


def name_tensors(label: str, names: Sequence[str]) -> None:
    """Says what the calls with this label carry."""
    if len(tensor_names) >= _MOST_NAMED:
        tensor_names.clear()
    tensor_names[label] = names


def instrument(transport: type) -> None:
    for name in _CALLS:
        if name in vars(transport):
            setattr(transport, name, _instrumented(vars(transport)[name]))


def _instrumented(method: Callable[..., Any]) -> Callable[..., Any]:
    code = method.__code__
    parameters = code.co_varnames[1 : code.co_argcount]

    @functools.wraps(method)
    def call(comm: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return method(comm, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False), **kwargs)
        size = _nbytes(given.get("inputs", given.get("tensors", given.get("tensor"))))
        span = functools.partial(
            _span, comm.job_ranks[comm.rank], method.__name__, given.get("label", ""), size
        )
        with span(waits=False):
            handle = method(comm, *args, **kwargs)
        return handle if given.get("blocking", "tensor" not in given) else _Watched(handle, span)

    return call


class _Watched:
    def __init__(self, handle: Any, span: Callable[..., Any]) -> None:
        self._handle, self._span = handle, span

    def wait(self, timeout: float | None = None) -> Any:
        with self._span(waits=True):
            return self._handle.wait(timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)


@contextmanager
def _span(job_rank: int, call: str, label: str, nbytes: int, waits: bool) -> Iterator[None]:
    if getattr(_inside, "span", False):  # one transport calling another
        yield
        return
    name = f"fusedcomm::{'wait_' * waits}{call}"
    _inside.span, start = True, time.monotonic_ns()
    try:
        with profiler.record_function(name) if is_profiling() else nullcontext():
            yield
    finally:
        _inside.span = False
        span = Span(call, label, nbytes, waits, threading.get_ident(), start, time.monotonic_ns())
        for watcher, watched in list(_watchers.items()):
            if watched == job_rank:
                watcher(span)


def _nbytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return sum(map(_nbytes, value)) if isinstance(value, list | tuple) else 0
