"""Where a fit's time went."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info

from fusedcomm._torch_private import is_in_backward
from fusedcomm.comm import Communicator, trace
from fusedcomm.comm.gather import allgather_object
from fusedcomm.options import Options
from fusedcomm.training.timeline import Timeline


class Timing:
    """Counts the time for which training steps are held up in collectives.

    The slowest rank never waits for the others, so its count is the cost of communicating, and what
    the others count beyond that is waiting.
    """

    def __init__(self, comm: Communicator, options: Options) -> None:
        self._comm, self._options = comm, options
        self._thread: int | None = None
        self._step_ns = self._held_ns = 0
        self._timeline = Timeline(comm, options.timeline) if options.timeline else None
        trace.watch(comm.job_ranks[comm.rank], self._count)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._thread, start = threading.get_ident(), time.monotonic_ns()
        try:
            yield
        finally:
            self._thread = None
            self._step_ns += time.monotonic_ns() - start

    def report(self, trainer: Any) -> None:
        """A collective."""
        if self._timeline is not None:
            self._timeline.finish()
        ranks = allgather_object(self._comm, (self._step_ns, self._held_ns), "the end of training")
        shares = [held / steps for steps, held in ranks if steps]
        if len(shares) < 2:
            return
        communicating, slowest = min(shares), shares.index(min(shares))
        waiting = sum(shares) / len(shares) - communicating
        rank_zero_info(
            f"fusedcomm: steps spent {communicating:.1%} of their time communicating and "
            f"{waiting:.1%} waiting for other ranks; the slowest is rank {slowest}"
        )
        figures = {"communicating": communicating, "waiting": waiting, "slowest_rank": slowest}
        for logger in trainer.loggers if self._options.log_timing else ():
            named = {f"fusedcomm/{name}": value for name, value in figures.items()}
            logger.log_metrics(named, trainer.global_step)

    def close(self) -> None:
        trace.unwatch(self._count)
        if self._timeline is not None:
            self._timeline.abandon()

    def _count(self, span: trace.Span) -> None:
        # On a GPU, backward runs on a thread of autograd's while the step's own one waits.
        in_backward = self._thread is not None and is_in_backward()
        if span.thread == self._thread or in_backward:
            self._held_ns += span.end_ns - span.start_ns
