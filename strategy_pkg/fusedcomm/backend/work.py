"""A Communicator's handle as torch's Work, with a future for those who ask."""

import threading
from collections import deque
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from fusedcomm.comm import CommError, Communicator, Handle, name_ranks


class Work(dist.Work):
    def __init__(
        self, comm: Communicator, handle: Handle, outputs: list[Tensor], notifier: "Notifier"
    ) -> None:
        super().__init__()
        self._comm, self._handle, self._outputs = comm, handle, outputs
        self._notifier = notifier
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch's value for no timeout is zero.
        seconds = timeout.total_seconds() if timeout else None
        if not self._handle.wait(seconds):
            comm = self._comm
            absent = name_ranks([comm.job_ranks[rank] for rank in comm.absent_ranks()])
            raise CommError(
                f"A wait timed out on rank {comm.job_ranks[comm.rank]} after {seconds:g} s: "
                f"{absent} did not arrive."
            )
        return True

    def is_completed(self) -> bool:
        if not self._handle.finished():
            return False
        self.exception()  # waiting is what delivers results that came through the host
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._handle.finished():
                self._handle.wait()
        except CommError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # Future.set_exception crashes DDP's reducer; an error raised in a callback does not.
            ended: Future[None] = Future()
            handle, outputs = self._handle, self._outputs
            self._future = ended.then(lambda _: outputs if handle.wait() else [])
            self._notifier.complete_when_ended(handle, ended)
        return self._future


class Notifier:
    """Completes one group's futures, on a thread that starts with the first of them."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Handle, Future[None]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def complete_when_ended(self, handle: Handle, future: Future[None]) -> None:
        if handle.finished():
            future.set_result(None)
            return
        with self._changed:
            self._waiting.append((handle, future))
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="fusedcomm-futures")
                self._thread.daemon = True
                self._thread.start()

    def close(self) -> None:
        """Call after closing the communicator, which ends every handle."""
        with self._changed:
            thread, self._thread = self._thread, None
            self._changed.notify()
        if thread is not None and thread is not threading.current_thread():
            thread.join(timeout=5)

    def _serve(self) -> None:
        while self._complete_next():
            pass

    def _complete_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._thread is None)
            if not self._waiting:
                return False
            handle, future = self._waiting.popleft()
        try:
            handle.wait()
        except CommError:
            pass  # the future's callback waits again, and raises it there
        finally:
            future.set_result(None)
        return True
