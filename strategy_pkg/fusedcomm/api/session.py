"""What `init` sets up. It hangs on the default group, and ends when that is freed."""

import os
import socket
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from fusedcomm.backend.process_group import ProcessGroup
from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.ops.team import Team


class Subset(NamedTuple):
    """A registered process set. A rank outside it has neither a group nor a team."""

    number: int
    group: ProcessGroup | None
    team: Team | None


class Session:
    """The constructor is a blocking collective."""

    def __init__(self, comm: Communicator, owns_group: bool) -> None:
        self.rank, self.size, self.owns_group = comm.rank, comm.size, owns_group
        self.world = Team(comm)
        self.subsets: dict[tuple[int, ...], Subset] = {}
        self.subsets_made = 0
        node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK")
        hosts = allgather_object(comm, (socket.gethostname(), node), "fusedcomm.init")
        local, cross = _neighbours(hosts, comm.rank)
        self.local_rank, self.local_size = local.index(comm.rank), len(local)
        self.cross_rank, self.cross_size = cross.index(comm.rank), len(cross)
        group = dist.group.WORLD
        assert group is not None
        _sessions[group] = self
        self._stop = weakref.finalize(group, _stop_engines, self.world, self.subsets)

    def close(self) -> None:
        self._stop()
        for subset in self.subsets.values():
            if subset.group is not None:
                dist.destroy_process_group(subset.group)
        assert dist.group.WORLD is not None
        del _sessions[dist.group.WORLD]
        if self.owns_group:
            dist.destroy_process_group()


_sessions: "weakref.WeakKeyDictionary[dist.ProcessGroup, Session]" = weakref.WeakKeyDictionary()


def find_session() -> Session | None:
    group = dist.group.WORLD
    return None if group is None else _sessions.get(group)


def session() -> Session:
    found = find_session()
    if found is None:
        raise ValueError("fusedcomm has not been initialized; call init() first.")
    return found


def _neighbours(hosts: Sequence[object], rank: int) -> tuple[list[int], list[int]]:
    """The ranks on this rank's host, and those with its local rank on any host."""
    by_host: dict[object, list[int]] = {}
    for other, host in enumerate(hosts):
        by_host.setdefault(host, []).append(other)
    local = by_host[hosts[rank]]
    place = local.index(rank)
    return local, sorted(ranks[place] for ranks in by_host.values() if place < len(ranks))


def _stop_engines(world: Team, subsets: dict[tuple[int, ...], Subset]) -> None:
    for team in [world, *(subset.team for subset in subsets.values())]:
        if team is not None:
            team.engine.close()
