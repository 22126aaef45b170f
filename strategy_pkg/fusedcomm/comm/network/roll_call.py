"""Finds out where each rank is, while this one is kept waiting.

A question and its answer both say where their sender is. A stopped process can say nothing, so they
also say which other ranks of the sender's host are stalled, as their shared memory shows.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusedcomm._core import Sighting
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.network.notices import Notices
from fusedcomm.comm.network.wire import Tag, Wire

ANSWER_SECONDS = 0.5  # how long a live peer may take to answer, or its farewell to arrive
_MOST_STALLED = 8
_NOTICE_BYTES = 512  # which is enough for that many


class _Word(NamedTuple):
    number: int = 0
    last_call: str = ""
    stalled: Sequence[tuple[int, str]] = ()  # job ranks, and the calls that they are inside


class RollCall:
    """Only the watchdog's lock holder may ask, listen or close."""

    def __init__(self, host: HostTransport, wire: Wire, job_ranks: Sequence[int]) -> None:
        self.number = 0  # of collectives that this rank has entered
        self.last_call = ""
        self.sending: set[int] = set()  # peers of whose message only a part has arrived
        self.unanswered: set[int] = set()
        self._host, self._job_ranks = host, job_ranks
        self._questions = Notices(wire, Tag.QUESTIONS, _NOTICE_BYTES)
        self._answers = Notices(wire, Tag.ANSWERS, _NOTICE_BYTES)
        self._heard = dict.fromkeys(wire.peers, _Word())

    def ask(self, peers: Iterable[int]) -> None:
        word = self._word()
        for peer in set(peers) - self.unanswered:
            self.unanswered.add(peer)
            self._questions.send(peer, word)

    def listen(self) -> None:
        for peer, question in self._questions.collect().items():
            self._hear(peer, question)
            self._answers.send(peer, self._word())
        for peer, answer in self._answers.collect().items():
            self._hear(peer, answer)
            self.unanswered.discard(peer)

    def behind(self, peers: Iterable[int]) -> list[int]:
        """Those of `peers` that are not known to have reached this rank's collective."""
        return [peer for peer in peers if self._heard[peer].number < self.number]

    def sightings(self, awaited: set[int], collective: str, assembled: bool) -> list[Sighting]:
        """`collective` is the running one, if any. If `assembled`, all ranks have entered it."""
        witnessed = self._host.endpoint.stalled_ranks(ANSWER_SECONDS)
        for peer in self._heard.keys() - self.unanswered:
            witnessed.update(self._heard[peer].stalled)
        by_state: dict[tuple[str, bool, bool], list[int]] = {}
        for peer, word in self._heard.items():
            silent, job_rank = peer in self.unanswered, self._job_ranks[peer]
            if silent and job_rank in witnessed:
                state = witnessed[job_rank], True, False
            elif silent and peer in self.sending:
                state = "send", True, True
            elif silent and collective and (assembled or word.number == self.number):
                state = collective, True, True
            elif peer in awaited:
                state = "" if silent else word.last_call, False, silent
            else:
                continue
            by_state.setdefault(state, []).append(job_rank)
        return [Sighting(ranks, *state) for state, ranks in by_state.items()]

    def close(self) -> None:
        self._questions.close()
        self._answers.close()

    def _word(self) -> str:
        stalled = self._host.endpoint.stalled_ranks(ANSWER_SECONDS).items()
        some = list(itertools.islice(stalled, _MOST_STALLED))
        return json.dumps(_Word(self.number, self.last_call, some))

    def _hear(self, peer: int, text: str) -> None:
        # A question and an answer may overtake each other.
        if (word := _Word(*json.loads(text))).number >= self._heard[peer].number:
            self._heard[peer] = word
