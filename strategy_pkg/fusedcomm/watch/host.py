"""Looks at the ranks of this host, and ends those that a failed job has left stuck."""

import os
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from fusedcomm.watch import board, stacks
from fusedcomm.watch.processes import children_by_parent, is_stopped

BEAT_SECONDS = 0.25  # how often a rank writes its board
STILL_SECONDS = 1.0  # after so long in one place it writes its stacks too
_SILENT_SECONDS = 2.0
_MOST_AT_ONCE = 64

State = Literal["waiting", "running", "holding the GIL", "stopped", "outside the Trainer"]


class Sighting(NamedTuple):
    job: str
    command: str
    rank: int
    size: int
    host: str
    pid: int
    step: int | None
    state: State
    call: str  # the one in which it waits, or else what it did last, if that is known
    seconds: float  # for which it has been there
    stack: list[str]
    workers: list[tuple[int, list[str]]]  # their ids and stacks


def look(pids: Iterable[int], with_stacks: bool = False) -> list[Sighting]:
    """At those of the processes that are ranks."""
    if not with_stacks:
        return [found for pid in pids if (found := _look(None, pid))]
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        return [found for found in pool.map(partial(_look, children_by_parent()), pids) if found]


def end(pids: Iterable[int], how: signal.Signals) -> None:
    """Signals those of the ranks that are still inside the Trainer, and kills their workers."""
    children = children_by_parent()
    for rank in look(pids):
        if rank.state != "outside the Trainer":
            for pid in rank.pid, *_workers(children, rank.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, how if pid == rank.pid else signal.SIGKILL)


def _look(children: dict[int, list[int]] | None, pid: int) -> Sighting | None:
    if (found := board.read(pid)) is None:
        return None
    (entry, step), now = found, time.monotonic()
    state: State = "waiting" if entry.waits else "running"
    call, since = entry.call, entry.since
    if not entry.thread:
        state = "outside the Trainer"
    elif is_stopped(pid):
        state, call, since = "stopped", "", entry.written
    elif now - entry.written > _SILENT_SECONDS:
        state, call, since = "holding the GIL", "", entry.written
    stack, workers = [], []
    if children is not None and entry.thread:
        # The writer is idle, whereas a signal to the training thread could cut its sleep short.
        silent = now - entry.written > stacks.FRESH_SECONDS
        stack = stacks.read(pid, entry.writer if silent else None, entry.thread)
        ids = list(_workers(children, pid))
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            workers = list(zip(ids, pool.map(stacks.read, ids, ids), strict=True))
    who = entry.job, entry.command, entry.rank, entry.size, socket.gethostname(), pid
    return Sighting(*who, step, state, call, round(now - since, 1), stack, workers)


def _workers(children: dict[int, list[int]], pid: int) -> Iterator[int]:
    """Its descendants that offer their stacks. It may have started other ranks too."""
    for child in children.get(pid, ()):
        if board.read(child) is None:
            if stacks.are_offered(child):
                yield child
            yield from _workers(children, child)
