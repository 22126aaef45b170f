"""Calls that the native core is still working on."""

import threading
from collections import deque
from collections.abc import Sequence

from fusedcomm import _core
from fusedcomm.comm.native import Borrowed
from fusedcomm.comm.transport import Handle
from fusedcomm.comm.worker import Unfinished


class InFlight:
    """Keeps calls' tensors, since a caller may drop them and the handle while the core has them."""

    def __init__(self) -> None:
        self.collectives: deque[Pending] = deque()
        self.messages = Unfinished()
        self.lock = threading.RLock()

    def settle(self) -> None:
        """Lets go of the collectives that have ended."""
        with self.lock:
            while self.collectives and self.collectives[0].finished():
                self.collectives.popleft().release()

    def clear(self) -> None:
        self.collectives.clear()
        self.messages.clear()


class Pending(Handle):
    def __init__(
        self,
        owner: object,
        endpoint: _core.Endpoint,
        in_flight: InFlight,
        ticket: int | _core.Transfer,
        held: Borrowed,
    ) -> None:
        self._owner: object = owner  # which would close the endpoint if it were collected
        self._endpoint, self._in_flight = endpoint, in_flight
        self._ticket, self._held = ticket, held

    def wait(self, timeout: float | None = None) -> bool:
        if not self._endpoint.wait(self._ticket, timeout):
            return False
        self.release()
        self._in_flight.settle()
        return True

    def finished(self) -> bool:
        return self._endpoint.finished(self._ticket)

    def explain_delay(self, seconds: float) -> _core.Fault:
        return self._endpoint.explain_timeout(self._ticket, seconds)

    def release(self) -> None:
        # Locked, so that no second thread writes a result back after the first has returned.
        with self._in_flight.lock:
            self._held.write_back()
            self._held.clear()
            self._owner = None


class PendingMessage(Pending):
    job_ranks: Sequence[int]

    def source(self) -> int:
        assert isinstance(self._ticket, _core.Transfer)
        if not self.finished() or self._ticket.source is None:
            return super().source()
        return self.job_ranks.index(self._ticket.source)
