"""A Python thread that runs jobs in order, their handles, and a keeper of those."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import torch

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.transport import Handle


class Worker:
    """Its thread starts with the first job. Jobs must not raise."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._lock = threading.RLock()
        self._closed = False

    def submit(self, job: Callable[[], None]) -> None:
        """After `close`, the caller runs the job itself."""
        with self._lock:
            if not self._closed:
                if self._thread.ident is None:
                    self._thread.start()
                self._jobs.put(job)
                return
        job()

    def backlog(self) -> int:
        return self._jobs.qsize()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        """Call once whatever the remaining jobs wait for has ended."""
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        if self._thread.is_alive() and not self.is_current():
            self._thread.join(timeout=5)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and with it the job's tensors


class Task(Handle):
    """A call that some Python thread runs for the caller."""

    def __init__(
        self,
        job: Callable[[], None],
        explain_delay: Callable[[float], Fault],
        interrupted: Callable[[], None],
    ) -> None:
        """`job` raises nothing but CommError."""
        self._job: Callable[[], None] | None = job
        self._explain_delay, self._interrupted = explain_delay, interrupted
        # Held until the job has ended. An Event would add a tenth to a small call between hosts.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._ended = False
        self._fault: Fault | None = None

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        try:
            with torch.inference_mode():  # which may write to any tensor
                job()
        except CommError as error:
            self._fault = error.fault
        finally:
            del job
            self._ended = True
            self._unfinished.release()

    def wait(self, timeout: float | None = None) -> bool:
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        try:
            if not self._ended and self._unfinished.acquire(timeout=limit):
                self._unfinished.release()
        except KeyboardInterrupt:
            self._interrupted()
            raise
        if self._ended and self._fault is not None:
            raise CommError(self._fault)
        return self._ended

    def finished(self) -> bool:
        return self._ended

    def explain_delay(self, seconds: float) -> Fault:
        return self._explain_delay(seconds)


class Unfinished:
    """Holds handles until they have ended, in any order, at a constant cost for each."""

    def __init__(self) -> None:
        self._handles: deque[Handle] = deque()
        self._lock = threading.RLock()

    def add(self, handle: Handle) -> None:
        with self._lock:
            self._handles.append(handle)
            # Looking at two for each one added keeps the ended ones from piling up.
            for _ in range(min(2, len(self._handles) - 1)):
                oldest = self._handles.popleft()
                if not oldest.finished():
                    self._handles.append(oldest)

    def __bool__(self) -> bool:
        with self._lock:
            while self._handles and self._handles[0].finished():
                self._handles.popleft()
            return bool(self._handles)

    def __iter__(self) -> Iterator[Handle]:
        with self._lock:
            return iter([handle for handle in self._handles if not handle.finished()])

    def clear(self) -> None:
        with self._lock:
            self._handles.clear()
