"""Which rank has submitted which op. All ranks keep one, and enter the same news in it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusedcomm.comm import Fault
from fusedcomm.comm.mismatch import explain_mismatch
from fusedcomm.ops.request import Description

# An op's kind, its attributes and its tensors: all on which the ranks must agree.
Terms = tuple[str, dict[str, Any], list[Description]]
# A name, its terms, and the rank's extent.
Announcement = tuple[str, Terms, Any]


class Verdict(NamedTuple):
    name: str
    terms: Terms
    extents: list[Any]  # None for a rank that has joined
    error: Fault | None


class Ledger:
    def __init__(self, job_ranks: Sequence[int]) -> None:
        self._job_ranks = job_ranks
        self._entries: dict[str, dict[int, Announcement]] = {}
        self.joined: list[int] = []  # in order of arrival

    def enter(self, rank: int, announcements: Sequence[Announcement]) -> None:
        for announcement in announcements:
            self._entries.setdefault(announcement[0], {})[rank] = announcement

    def settle(self) -> list[Verdict]:
        """Removes the ops that no longer wait for anyone, in the order of their first mention."""
        size, joined = len(self._job_ranks), self.joined
        complete = [
            name
            for name, entry in self._entries.items()
            if len(entry) == size or (joined and not self.missing(name))
        ]
        return [self._judge(name, self._entries.pop(name)) for name in complete]

    def missing(self, name: str) -> list[int]:
        """Any thread may ask."""
        entry = self._entries.get(name, {})
        return [r for r in range(len(self._job_ranks)) if r not in entry and r not in self.joined]

    def drop(self, name: str) -> list[int]:
        """Returns the ranks that had submitted the op."""
        return list(self._entries.pop(name, ()))

    def in_job(self, ranks: Sequence[int]) -> list[int]:
        return sorted(self._job_ranks[rank] for rank in ranks)

    def _judge(self, name: str, entry: dict[int, Announcement]) -> Verdict:
        terms = next(iter(entry.values()))[1]
        extents: list[Any] = [None] * len(self._job_ranks)
        agreed = True
        for rank, (_, theirs, extent) in entry.items():
            extents[rank] = extent
            agreed = agreed and theirs == terms
        return Verdict(name, terms, extents, None if agreed else self._explain(name, entry))

    def _explain(self, name: str, entry: dict[int, Announcement]) -> Fault:
        claims = {self._job_ranks[rank]: _aspects(terms) for rank, (_, terms, _) in entry.items()}
        cure = "Every rank must submit the same op under one name."
        return explain_mismatch(f"The op {name!r}", claims, cure)


def _aspects(terms: Terms) -> Iterator[str]:
    """Each makes sense to compare only if those before it are equal."""
    kind, attributes, tensors = terms
    yield f"called {kind}"
    yield from (f"passed {key}={value}" for key, value in attributes.items())
    yield f"passed {len(tensors)} tensors"
    for index, (dtype, shape, device) in enumerate(tensors):
        sizes = ", ".join("*" if size is None else str(size) for size in shape)
        place = f" as tensor {index}" if len(tensors) > 1 else ""
        yield f"passed {dtype}[{sizes}]{place}"
        yield f"passed a tensor on {device}{place}"
