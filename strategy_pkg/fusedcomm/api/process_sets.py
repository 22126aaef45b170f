"""Subsets of the ranks that run ops among themselves."""

import operator
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from fusedcomm.api.session import Subset, find_session, session
from fusedcomm.backend.process_group import ProcessGroup
from fusedcomm.comm import CommError, name_ranks
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.mismatch import explain_mismatch
from fusedcomm.ops.team import Team


class ProcessSet:
    """Usable once every rank of the job has passed it to `init` or `add_process_set`."""

    def __init__(self, ranks: Iterable[int]) -> None:
        try:
            self._ranks = tuple(sorted({operator.index(rank) for rank in ranks}))
        except TypeError:
            raise ValueError(f"A ProcessSet takes a list of ranks, not {ranks!r}.") from None

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    @property
    def process_set_id(self) -> int | None:
        """None unless it is registered, like the answers of the methods below."""
        found = find_session()
        return found.subsets[self._ranks].number if found and self._ranks in found.subsets else None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def included(self) -> bool | None:
        return None if self.process_set_id is None else session().rank in self.ranks

    def rank(self) -> int | None:
        """This rank's position in the set, or -1."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(session().rank) if self.included() else -1

    def __repr__(self) -> str:
        return f"ProcessSet({self.ranks})"


class _Everyone(ProcessSet):
    @property
    def ranks(self) -> list[int]:
        found = find_session()
        return list(range(found.size)) if found else []

    @property
    def process_set_id(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "global_process_set"


global_process_set: ProcessSet = _Everyone([])


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. All ranks of the job call this, members or not, in the same order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    now, ranks = session(), process_set.ranks
    _agree("add_process_set", ranks)
    if not ranks or ranks[0] < 0 or ranks[-1] >= now.size:
        raise ValueError(f"A process set needs ranks from 0 to {now.size - 1}, not {ranks}.")
    if tuple(ranks) in now.subsets or len(ranks) == now.size:
        raise ValueError(f"There already is a process set of {name_ranks(ranks)}.")
    group = dist.new_group(ranks, timedelta(seconds=now.world.comm.timeout), "fusedcomm")
    now.subsets_made += 1
    now.subsets[tuple(ranks)] = (
        Subset(now.subsets_made, group, Team(group.comm))
        if isinstance(group, ProcessGroup)
        else Subset(now.subsets_made, None, None)
    )
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks of the job call this. Returns False for the global set, or an unregistered one."""
    if not process_set.process_set_id:
        return False
    _agree("remove_process_set", process_set.ranks)
    _, group, team = session().subsets.pop(tuple(process_set.ranks))
    if team is not None:
        team.engine.close()
        dist.destroy_process_group(group)
    return True


def team_of(process_set: ProcessSet) -> Team:
    now = session()
    if process_set is global_process_set:
        return now.world
    if not isinstance(process_set, ProcessSet) or process_set.process_set_id is None:
        raise ValueError(f"{process_set!r} is not registered; pass it to add_process_set first.")
    team = now.subsets[tuple(process_set.ranks)].team
    if team is None:
        raise ValueError(f"Rank {now.rank} is not in {process_set!r}.")
    return team


def _agree(function: str, ranks: list[int]) -> None:
    everyone = allgather_object(session().world.comm, ranks, function)
    if any(theirs != ranks for theirs in everyone):
        claims = {rank: [f"passed {theirs}"] for rank, theirs in enumerate(everyone)}
        raise CommError(explain_mismatch(function, claims, "Every rank must pass the same set."))
