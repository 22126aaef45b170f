"""Finds the ops that all ranks have submitted, and runs them.

In a cycle the ranks allgather their news: the ops that they have submitted since the last one.
Their ledgers then agree, so all come to the same verdicts without a coordinator, and run the same
fused transfers in the same order. The channel itself never sees a mismatch, which would end it.
"""

import pickle
from collections.abc import Hashable, Mapping, Sequence

from fusedcomm.comm import Communicator, Fault, name_ranks, streams
from fusedcomm.comm.gather import BytesGatherer
from fusedcomm.ops.ledger import Announcement, Ledger, Verdict
from fusedcomm.ops.movements import AllGather, AllToAll, Barrier, Broadcast
from fusedcomm.ops.reductions import AllReduce, ReduceScatter
from fusedcomm.ops.request import Collective, Request

_KINDS: dict[str, type[Collective]] = {
    kind.kind: kind for kind in (AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast, Barrier)
}
JOIN = "<join>"  # the name of the request that ends when all ranks have made it


class Negotiator:
    """One thread at a time may run cycles."""

    def __init__(self, channel: Communicator) -> None:
        self._channel = channel
        self._gather = BytesGatherer(channel)
        self._streams = streams.OwnStreams()
        self.ledger = Ledger(channel.job_ranks)
        self.heard_news = True  # in the last cycle, from any rank

    def cycle(
        self, fresh: Sequence[Request], overdue: Sequence[str], pending: Mapping[str, Request]
    ) -> list[Request]:
        """A blocking collective. Returns the pending requests that have ended, well or badly."""
        announcements = [_announce(request) for request in fresh if request.name != JOIN]
        my_news = announcements, len(announcements) < len(fresh), overdue
        mine = pickle.dumps(my_news)
        ledger = self.ledger
        self.heard_news = False
        given_up: list[str] = []
        for rank, message in enumerate(self._gather(mine, "agreeing on named ops")):
            announced, joins, names = my_news if message == mine else pickle.loads(message)
            self.heard_news |= bool(announced or joins)
            ledger.enter(rank, announced)
            given_up += names
            if joins:
                ledger.joined.append(rank)

        ended = self._run(ledger.settle(), pending)
        for name in given_up:
            absent = ledger.missing(name)
            if self._channel.rank in ledger.drop(name):
                ended.append(pending[name])
                pending[name].error = Fault.never_submitted(
                    f"The op {name!r}", self._channel.timeout, ledger.in_job(absent)
                )
        if len(ledger.joined) == self._channel.size:
            ended.append(pending[JOIN])
            pending[JOIN].extents, ledger.joined = ledger.joined, []
        return ended

    def _run(self, verdicts: Sequence[Verdict], pending: Mapping[str, Request]) -> list[Request]:
        ended = []
        fused: dict[Hashable, list[Request]] = {}
        for name, (kind, attributes, descriptions), extents, error in verdicts:
            stand_in = None
            if error is None and None in extents:
                mine = extents[self._channel.rank] is not None
                stand_in = _KINDS[kind](**attributes).stand_in([] if mine else descriptions)
                if stand_in is None:
                    joined = self.ledger.in_job(self.ledger.joined)
                    need = f"The {kind} {name!r} needs every rank"
                    error = Fault.aborted(
                        joined, f"{need}, and {name_ranks(joined)} called join()."
                    )
            request = stand_in
            if extents[self._channel.rank] is not None:
                request = pending[name]
                request.error = error
                ended.append(request)
            if request is not None and error is None:
                request.name, request.extents = name, extents
                # One tensor on the host would take those on a device through host memory too.
                key = request.collective.fusion_key(request), bool(request.marks)
                fused.setdefault(key, []).append(request)
        for requests in fused.values():
            self._transfer(requests)
        return ended

    def _transfer(self, requests: list[Request]) -> None:
        first = requests[0]
        if not (devices := {device for request in requests for device in request.marks}):
            return first.collective.transfer(self._channel, requests, first.name)
        with self._streams.current(devices):
            for request in requests:
                streams.follow(request.marks, [*request.inputs, *request.outputs])
            first.collective.transfer(self._channel, requests, first.name)
            done = streams.mark(devices)
        for request in requests:
            request.marks = done
        return None


def _announce(request: Request) -> Announcement:
    collective = request.collective
    descriptions = [collective.describe(tensor) for tensor in request.inputs]
    return request.name, (collective.kind, vars(collective), descriptions), request.extent
