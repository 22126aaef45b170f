"""Finds out which call each rank entered last, while this one is kept waiting."""

from collections.abc import Iterable, Sequence

from fusedcomm._core import Sighting
from fusedcomm.comm.network.notices import Notices
from fusedcomm.comm.network.wire import Tag, Wire


class RollCall:
    """Only the watchdog's lock holder may ask, listen or close."""

    def __init__(self, wire: Wire, job_ranks: Sequence[int]) -> None:
        self.number = 0  # of collectives that this rank has entered
        self.last_call = ""
        self._job_ranks = job_ranks
        self._questions = Notices(wire, Tag.QUESTIONS, 1)
        self._answers = Notices(wire, Tag.ANSWERS, 128)
        self._heard: dict[int, tuple[int, str]] = {}
        self.unanswered: set[int] = set()

    def ask(self, peers: Iterable[int]) -> None:
        for peer in set(peers) - self.unanswered:
            self.unanswered.add(peer)
            self._questions.send(peer, "")

    def listen(self) -> None:
        for peer in self._questions.collect():
            self._answers.send(peer, f"{self.number} {self.last_call}")
        for peer, answer in self._answers.collect().items():
            number, _, call = answer.partition(" ")
            self._heard[peer] = int(number), call
            self.unanswered.discard(peer)

    def behind(self, peers: Iterable[int]) -> list[int]:
        """Those of `peers` that are not known to have reached this rank's collective."""
        return [peer for peer in peers if self._heard.get(peer, (0, ""))[0] < self.number]

    def sightings(self, peers: Iterable[int]) -> list[Sighting]:
        by_state: dict[tuple[str, bool], list[int]] = {}
        for peer in peers:
            state = ("", True) if peer in self.unanswered else (self._heard[peer][1], False)
            by_state.setdefault(state, []).append(self._job_ranks[peer])
        return [Sighting(ranks, *state) for state, ranks in by_state.items()]

    def close(self) -> None:
        self._questions.close()
        self._answers.close()
