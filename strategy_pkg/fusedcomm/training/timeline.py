"""One Chrome trace of all ranks' collectives, which Perfetto opens."""

import json
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

from fusedcomm.comm import Communicator, trace
from fusedcomm.comm.gather import allgather_object

MOST_SPANS = 100_000  # on each rank; the latest are kept


class Timeline:
    """Starting and `finish` are collectives. Rank 0 writes the file."""

    def __init__(self, comm: Communicator, path: str | os.PathLike[str]) -> None:
        self._comm, self._path = comm, Path(path).expanduser().absolute()
        self._write("")  # so that a bad path fails now, and not after the run
        self._spans: deque[trace.Span] = deque(maxlen=MOST_SPANS)
        self._record = self._spans.append
        trace.watch(comm.job_ranks[comm.rank], self._record)

    def abandon(self) -> None:
        trace.unwatch(self._record)

    def finish(self) -> None:
        self.abandon()
        # Hosts' clocks differ, so each rank counts back from the moment this barrier ends.
        self._comm.barrier("the end of the timeline")
        now = time.monotonic_ns()
        spans = [s._replace(start_ns=s.start_ns - now, end_ns=s.end_ns - now) for s in self._spans]
        ranks = allgather_object(self._comm, spans, "the timeline")
        self._write(json.dumps({"traceEvents": _events(ranks)}) if self._comm.rank == 0 else "")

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


def _events(ranks: list[list[trace.Span]]) -> list[dict[str, Any]]:
    origin = min((span.start_ns for spans in ranks for span in spans), default=0)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(ranks):
        events.append(
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        )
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
