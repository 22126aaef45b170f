"""A call that a Python thread runs for the caller.

Even a blocking call is handed over, because a thread inside gloo does not answer Ctrl-C.
"""

import threading
from collections.abc import Callable

import torch

from fusedcomm._core import CommError
from fusedcomm.comm.communicator import Handle


class Task(Handle):
    def __init__(
        self,
        job: Callable[[], None],
        explain_delay: Callable[[float], str],
        interrupted: Callable[[], None],
    ) -> None:
        """`job` raises nothing but CommError."""
        self._job: Callable[[], None] | None = job
        self._explain_delay, self._interrupted = explain_delay, interrupted
        self._ended = threading.Event()
        self._error: str | None = None

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        try:
            with torch.inference_mode():  # which may write to any tensor
                job()
        except CommError as error:
            self._error = str(error)
        finally:
            del job
            self._ended.set()

    def wait(self, timeout: float | None = None) -> bool:
        try:
            if not self._ended.wait(timeout and min(timeout, threading.TIMEOUT_MAX)):
                return False
        except KeyboardInterrupt:
            self._interrupted()
            raise
        if self._error is not None:
            raise CommError(self._error)
        return True

    def finished(self) -> bool:
        return self._ended.is_set()

    def explain_delay(self, seconds: float) -> str:
        return self._explain_delay(seconds)
