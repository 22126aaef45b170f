"""One Chrome trace of all ranks' collectives, which Perfetto opens."""

import fcntl
import json
import os
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusedcomm.comm import Communicator, trace
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.waiting import looks

MOST_SPANS = 100_000  # on each rank; the latest are kept
_LOCK_SECONDS = 10


class Timeline:
    """Starting and `finish` are collectives. Rank 0 writes the file."""

    def __init__(self, comm: Communicator, path: str | os.PathLike[str]) -> None:
        self._comm, self._path = comm, Path(path).expanduser().absolute()
        self._write("")  # so that a bad path fails now, and not after the run
        self._spans: deque[trace.Span] = deque(maxlen=MOST_SPANS)
        self._record = self._spans.append
        self._name: str = allgather_object(comm, secrets.token_hex(8), "the timeline")[0]
        self._began_ns, self._written = time.monotonic_ns(), False
        trace.watch(comm.job_ranks[comm.rank], self._record)

    def abandon(self) -> None:
        trace.unwatch(self._record)

    def salvage(self) -> None:
        """When the ranks cannot `finish` together, each one adds its spans to its host's file."""
        self.abandon()
        if self._written:
            return
        self._written = True
        head = f'{{"otherData": {{"run": "{self._name}"}}, "traceEvents": ['.encode()
        events = _events(self._comm.rank, list(self._spans), self._began_ns)
        tail = json.dumps(events)[1:].encode() + b"}"
        with suppress(OSError):  # the error that has led here matters more
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                for _ in looks(_LOCK_SECONDS):
                    with suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        follows = os.pread(file.fileno(), len(head), 0) == head
                        file.truncate(file.seek(0, os.SEEK_END) - len(b"]}") if follows else 0)
                        file.write((b"," if follows else head) + tail)
                        break

    def finish(self) -> None:
        self.abandon()
        # Hosts' clocks differ, so each rank counts back from the moment this barrier ends.
        self._comm.barrier("the end of the timeline")
        now = time.monotonic_ns()
        spans = [s._replace(start_ns=s.start_ns - now, end_ns=s.end_ns - now) for s in self._spans]
        ranks = allgather_object(self._comm, spans, "the timeline")
        self._written = True
        self._write(_trace_of(ranks) if self._comm.rank == 0 else "")

    def _write(self, text: str) -> None:
        failure = None
        if self._comm.rank == 0:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("w" if text else "a") as file:
                    file.write(text)
            except OSError as error:
                failure = f"Rank 0 cannot write the timeline {self._path}: {error}"
        if failure := allgather_object(self._comm, failure, "the timeline")[0]:
            raise OSError(failure)


def _trace_of(ranks: list[list[trace.Span]]) -> str:
    origin = min((span.start_ns for spans in ranks for span in spans), default=0)
    events = [event for rank, spans in enumerate(ranks) for event in _events(rank, spans, origin)]
    return json.dumps({"traceEvents": events})


def _events(rank: int, spans: list[trace.Span], origin: int) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    ]
    threads: dict[int, int] = {}
    for span in spans:
        details: dict[str, Any] = {"bytes": span.nbytes}
        if span.label in trace.tensor_names and not span.waits:
            details["tensors"] = list(trace.tensor_names[span.label])
        name = f"{span.call}: {span.label}" if span.label else span.call
        events.append(
            {
                "ph": "X",
                "name": f"wait for {name}" if span.waits else name,
                "cat": "wait" if span.waits else "call",
                "pid": rank,
                "tid": threads.setdefault(span.thread, len(threads)),
                "ts": (span.start_ns - origin) / 1000,
                "dur": (span.end_ns - span.start_ns) / 1000,
                "args": details,
            }
        )
    return events
