"""The one line that says how a run goes on, and the one warning that says what is not exact."""

from collections.abc import Iterable

from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object


class Notices:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.summary = ""  # of a resume
        self._waiting: dict[str, None] = {}
        self._said: set[str] = set()

    def add(self, reasons: Iterable[str]) -> None:
        self._waiting |= dict.fromkeys(reason for reason in reasons if reason not in self._said)

    def say(self, placement: str = "") -> None:
        if parts := [part for part in (self.summary, placement) if part]:
            rank_zero_info(f"fusedcomm: {'; '.join(parts)}")

    def warn(self, together: bool) -> None:
        """`together` makes it a collective. Otherwise the other ranks' reasons wait for one."""
        if not together and self._comm.rank != 0:
            return
        reasons, self._waiting = list(self._waiting), {}
        if together:
            everyone = allgather_object(self._comm, reasons, "resuming")
            reasons = list(dict.fromkeys(reason for theirs in everyone for reason in theirs))
        self._said.update(reasons)
        if reasons:
            subject = "This resume is" if self.summary else "These logical ranks are"
            rank_zero_warn(f"{subject} not exact. {' '.join(reasons)}")
