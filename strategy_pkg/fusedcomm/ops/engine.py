"""Keeps one set of ranks' named ops moving.

A rank runs cycles only while it has pending requests. That is enough, since an op waits for every
rank anyway, and it lets an idle rank sleep. A thread that waits for a request runs the cycles
itself; a background thread runs them when nobody does.
"""

import itertools
import os
import threading
import time
import warnings

from fusedcomm.comm import CommError, Communicator, Fault, name_ranks, streams
from fusedcomm.ops.negotiator import JOIN, Negotiator
from fusedcomm.ops.request import Request

# The background thread gives small requests company: it starts once none has come for a while.
_LINGER_SECONDS = 0.001
_MOST_LINGERS = 5
_AMPLE_BYTES = 2**20
# When every rank waits for a different op, cycles bring no news, and are spaced out up to this.
_LONGEST_PAUSE_SECONDS = 0.05
_STALL_SECONDS = 60.0
_JOIN_SECONDS = 5.0  # passes only if `close` has interrupted a holder of the lock


class Engine:
    """Owns `channel`. Any thread may call it."""

    def __init__(self, channel: Communicator) -> None:
        self.channel = channel
        self.joins = 0  # how many have ended
        self._negotiator = Negotiator(channel)
        self.job_rank = channel.job_ranks[channel.rank]
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal handler or a finalizer may call `close`
        self._work = threading.Condition(self._lock)  # for the background thread
        self._turn = threading.Condition(self._lock)  # for threads that wait or pause
        self._stopped = threading.Event()
        self._pending: dict[str, Request] = {}  # oldest first
        self._fresh: list[Request] = []  # not yet announced
        self._unnamed = 0
        self._home = streams.HomeDevice()
        self._cycler: int | None = None  # the thread that is in a cycle
        self._waiters = 0
        self._last_news = 0.0
        self._failure: Fault | None = None
        self._threads = [
            threading.Thread(target=target, name=f"fusedcomm {role}", daemon=True)
            for role, target in (("named ops", self._serve), ("stall watch", self._watch))
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, request: Request, name: str | None, attended: bool) -> None:
        """Never waits for a peer. With `attended`, the caller is about to `wait`."""
        if os.getpid() != self._pid:
            raise CommError("A forked child cannot use its parent's group.")
        with self._lock:
            if self._failure is not None:
                request.error, request.done = self._failure, True
                return
            if name is None:
                self._unnamed += 1
                name = f"unnamed #{self._unnamed}"
            self.require_free(name)
            request.name, request.submitted = name, time.monotonic()
            self._pending[name] = request
            self._fresh.append(request)
            self._home.note(request.marks)
            if self._cycler is not None:
                self._turn.notify_all()
            elif not attended:
                self._work.notify()

    def require_free(self, name: str | None) -> None:
        if name in self._pending:
            raise ValueError("an op of that name is in flight; synchronize it, or use another name")

    def wait(self, request: Request) -> None:
        """Returns when the request is done, with or without an error."""
        with self._lock:
            self._waiters += 1
            try:
                while not request.done:
                    if self._cycler is None:
                        self._cycle()
                    elif self._cycler == threading.get_ident():
                        raise CommError("A signal handler waited for an op during another one.")
                    else:
                        self._turn.wait()
            finally:
                self._waiters -= 1
                if self._pending:
                    self._work.notify()

    def close(self) -> None:
        """Leaves without waiting for peers. Pending requests fail."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._pending:
                names = self._name_pending()
                self.channel.abort(f"Rank {self.job_rank} shut down while waiting for {names}.")
            self._stopped.set()
            self._work.notify()
            self._turn.notify_all()
            while self._cycler not in (None, threading.get_ident()):
                self._turn.wait()
            self._fail(Fault.aborted([self.job_rank], f"Rank {self.job_rank} has shut down."))
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)
        self.channel.close()

    def _cycle(self) -> None:
        """Takes the lock held, and releases it while it communicates."""
        self._cycler = threading.get_ident()
        try:
            if not self._fresh and not self._negotiator.heard_news:
                quiet = time.monotonic() - self._last_news
                self._turn.wait(min(quiet / 4, _LONGEST_PAUSE_SECONDS))
            fresh, self._fresh = self._fresh, []
            overdue = [request.name for request in self._older_than(self.channel.timeout)]
            self._lock.release()
            try:
                ended = self._negotiator.cycle(fresh, overdue, self._pending)
            finally:
                self._lock.acquire()
            if self._negotiator.heard_news:
                self._last_news = time.monotonic()
            for request in ended:
                del self._pending[request.name]
                request.done = True
                if request.name == JOIN:
                    self.joins += 1
                    self._unnamed = 0  # ranks that joined early have counted fewer
        except BaseException as error:
            own = Fault.aborted([self.job_rank], repr(error))
            cause = error.fault if isinstance(error, CommError) else own
            stop = f"Rank {self.job_rank} could not finish {self._name_pending()}"
            fault = cause.reworded(f"{stop}: {cause}")
            self.channel.abort(fault)
            self._fail(fault)
            if not isinstance(error, Exception):
                raise
        finally:
            self._cycler = None
            self._turn.notify_all()

    def _fail(self, fault: Fault) -> None:
        self._failure = self._failure or fault
        for request in self._pending.values():
            request.error, request.done = self._failure, True
        self._pending.clear()
        self._fresh.clear()

    def _name_pending(self) -> str:
        names = ", ".join(map(repr, itertools.islice(self._pending, 3)))
        return names + (f" and {len(self._pending) - 3} more" if len(self._pending) > 3 else "")

    def _older_than(self, seconds: float) -> list[Request]:
        """A join is never late: it lasts as long as the others have work."""
        limit = time.monotonic() - seconds
        old = []
        for request in self._pending.values():
            if request.submitted > limit:
                break
            if request.name != JOIN:
                old.append(request)
        return old

    def _serve(self) -> None:
        with self._lock:
            while not self._stopped.is_set():
                if self._unattended():
                    self._linger()
                if self._unattended():
                    self._home.adopt()
                    self._cycle()
                elif not self._stopped.is_set():
                    self._work.wait()

    def _unattended(self) -> bool:
        return bool(self._pending) and not (self._waiters or self._stopped.is_set())

    def _linger(self) -> None:
        seen = 0
        for _ in range(_MOST_LINGERS):
            count = len(self._fresh)
            size = sum(tensor.nbytes for request in self._fresh for tensor in request.inputs)
            if count <= seen or size >= _AMPLE_BYTES:
                return
            seen = count
            self._lock.release()
            time.sleep(_LINGER_SECONDS)
            self._lock.acquire()

    def _watch(self) -> None:
        patience = min(_STALL_SECONDS, self.channel.timeout / 2)
        while not self._stopped.wait(patience / 4):
            with self._lock:
                report = self._report_stalls(patience)
            if report:
                warnings.warn(report, RuntimeWarning, stacklevel=1)

    def _report_stalls(self, patience: float) -> str:
        stalled = [request for request in self._older_than(patience) if not request.reported]
        if not stalled or self._failure is not None:
            return ""
        ledger, absent = self._negotiator.ledger, self.channel.absent_ranks()
        lines = []
        for request in stalled:
            request.reported = True
            # News of a cycle that is still waiting for ranks is not in the ledger yet.
            missing = [rank for rank in ledger.missing(request.name) if rank != self.channel.rank]
            if missing := [rank for rank in missing if rank in absent] or missing:
                lines.append(f"{request.name!r} by {name_ranks(ledger.in_job(missing))}")
        if not lines:
            return ""
        more = f"; and {len(lines) - 5} more" if len(lines) > 5 else ""
        return (
            f"Rank {self.job_rank} has waited over {patience:g} s for ops to be submitted: "
            f"{'; '.join(lines[:5])}{more}. They will time out after {self.channel.timeout:g} s. "
            "A rank that has run out of work should call join()."
        )
