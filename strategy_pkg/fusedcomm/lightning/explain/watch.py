"""The thread that keeps a rank's board up to date, and speaks up when the rank is kept waiting."""

import logging
import os
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from fusedcomm._autoload import WATCHED_VARIABLE
from fusedcomm.comm import Communicator, name_ranks, trace
from fusedcomm.lightning.explain.roster import Roster
from fusedcomm.watch import stacks, words
from fusedcomm.watch.board import LONGEST_TEXT, Board, Entry
from fusedcomm.watch.host import BEAT_SECONDS, STILL_SECONDS, Sighting

NOTICE_SECONDS = 60.0
_MOST_STACKS = 3

log = logging.getLogger("fusedcomm")
_current: "Watch | None" = None


def watch_of(comm: Communicator) -> "Watch":
    """A collective the first time. It lasts until the process has another group."""
    global _current
    if _current is None or _current.comm() is not comm:
        if _current is not None:
            _current.close()
        _current = Watch(comm)
    return _current


class Watch:
    def __init__(self, comm: Communicator) -> None:
        self.comm, self.roster = weakref.ref(comm), Roster(comm)
        command = shlex.join(sys.argv)[:LONGEST_TEXT]
        self._idle = Entry(self.roster.job, command, comm.rank, comm.size)
        self._board: Board | None = None
        with suppress(OSError):  # a sandbox may forbid it
            self._board = Board(self._idle._replace(since=time.monotonic()))
        self.step = self._board.step if self._board else memoryview(bytearray(8)).cast("q")
        self._running = False
        self.raised = ""  # by the latest call of the Trainer's
        stacks.offer(as_rank=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a call of the Trainer's, which may be inside another."""
        if self._running or self._board is None:
            with nullcontext() if self._running else trace.following():
                yield
            return
        ended, self.raised = threading.Event(), ""
        entry = self._idle._replace(thread=threading.get_ident())
        beater = threading.Thread(
            target=self._beat, args=[self._board, entry, ended], name="fusedcomm-watch", daemon=True
        )
        self._running, self.step[0], os.environ[WATCHED_VARIABLE] = True, -1, "1"
        try:
            with trace.following():
                beater.start()
                yield
        finally:
            self._running = False
            os.environ.pop(WATCHED_VARIABLE, None)
            ended.set()
            if beater.is_alive():
                beater.join(timeout=5)

    def describe(self, ranks: Sequence[int]) -> list[str]:
        """Where these ranks are, with the stacks of the first few."""
        shown, others = ranks[:_MOST_STACKS], ranks[_MOST_STACKS:]
        seen = {rank.rank: words.describe(rank) for rank in self.roster.act("stacks", shown)}
        lost = "rank {} cannot be seen: its process has ended, or its host does not answer"
        lines = [line for rank in shown for line in seen.get(rank, [lost.format(rank)])]
        more = [f"`fusedcomm status` on their hosts shows {name_ranks(others)}"] if others else []
        return words.indented(lines + more)

    def close(self) -> None:
        self.roster.close()
        if self._board is not None:
            self._board.close()

    def _beat(self, board: Board, entry: Entry, ended: threading.Event) -> None:
        entry = entry._replace(writer=threading.get_native_id(), since=time.monotonic())
        latest, waited, looked, dumped = None, 0.0, entry.since, 0.0
        notice: _Notice | None = None
        while True:
            before, latest = latest, _latest_call()
            elapsed, looked = looked, time.monotonic()
            # A job that was suspended as a whole has not been waiting for anyone.
            waited = waited + min(1, looked - elapsed) if latest is before else 0
            if latest is not None:
                call = f"{latest.kind} ({latest.label})" if latest.label else latest.kind
                since = (latest.end_ns or latest.start_ns) / 1e9
                entry = entry._replace(
                    call=call[:LONGEST_TEXT], waits=not latest.end_ns, since=since
                )
            board.write(entry._replace(written=looked))
            is_due = dumped < entry.since or looked - dumped > stacks.RENEW_SECONDS
            if is_due and looked - entry.since > STILL_SECONDS - BEAT_SECONDS:
                stacks.write_own()
                dumped = looked
            if notice is not None and notice.is_over():
                notice = None
            if notice is None and latest and entry.waits and waited >= NOTICE_SECONDS:
                notice = _Notice(self, latest, entry.rank)
            if ended.wait(BEAT_SECONDS):
                break
        if notice is not None:
            notice.is_over()
        last = self.raised and f"it raised {self.raised}"[:LONGEST_TEXT]
        board.write(self._idle._replace(call=last, since=time.monotonic()))


def _latest_call() -> trace.Visit | None:
    """One in which a thread of the program's waits, or else the last to end."""
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("fusedcomm")}
    visits = [visit for thread, visit in trace.visits.copy().items() if thread not in ours]
    return max(visits, key=lambda v: (not v.end_ns, v.end_ns or -v.start_ns), default=None)


class _Notice:
    """Of all ranks that wait, only the first speaks.

    It looks around on a thread, so that a slow host cannot hold up this rank's board.
    """

    def __init__(self, watch: Watch, visit: trace.Visit, rank: int) -> None:
        self._watch, self._visit, self._rank = watch, visit, rank
        self._awaited = ""  # once it has spoken
        self._thread = threading.Thread(target=self._speak, name="fusedcomm-notice", daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Says so, if the wait has ended well."""
        if not self._visit.end_ns or self._thread.is_alive():
            return False
        if self._awaited and not self._visit.failed:
            seconds = (self._visit.end_ns - self._visit.start_ns) / 1e9
            log.warning(f"fusedcomm: the wait for {self._awaited} ended after {seconds:.0f} s.")
        return True

    def _speak(self) -> None:
        waiting: list[Sighting] = []
        for rank in self._watch.roster.survey():
            if rank.state == "waiting":
                if rank.rank < self._rank:
                    return
                waiting.append(rank)
        if (comm := self._watch.comm()) is None or self._visit.end_ns:
            return
        awaited = sorted(set(range(comm.size)) - {rank.rank for rank in waiting})
        whom = name_ranks(awaited) if awaited else "one another"
        seconds = (time.monotonic_ns() - self._visit.start_ns) / 1e9
        lines = [
            f"fusedcomm: waiting for {whom} for {seconds:.0f} s: {words.waiters(waiting)}. That is "
            f"no error until the timeout of {comm.timeout:g} s.",
            *self._watch.describe(awaited or [rank.rank for rank in waiting]),
        ]
        log.warning("\n".join(lines))
        self._awaited = whom
