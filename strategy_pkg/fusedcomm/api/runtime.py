"""Starting, stopping, and this rank's place in the job."""

import os
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from fusedcomm.api.launchers import start_default_group
from fusedcomm.api.process_sets import ProcessSet, add_process_set
from fusedcomm.api.session import Session, find_session, session
from fusedcomm.backend.world import world_communicator
from fusedcomm.options import Options


def init(
    comm: None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    timeout: float | timedelta | None = None,
) -> None:
    """Joins torch.distributed's default group, or starts it. A second call does nothing.

    `timeout` defaults to FUSEDCOMM_TIMEOUT seconds, or 30 minutes. A fusedcomm group that already
    exists keeps its own. Process sets can always be added later, so "dynamic" changes nothing.
    """
    if comm is not None:
        raise ValueError("fusedcomm takes no MPI communicator or list of ranks; use a ProcessSet.")
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}.")
    if is_initialized():
        return
    given = os.environ.get("FUSEDCOMM_TIMEOUT") if timeout is None else timeout
    limit = Options.read({"timeout": given}).timeout
    owns_group = not dist.is_initialized()
    if owns_group:
        start_default_group(limit)
    Session(world_communicator(limit.total_seconds()), owns_group)
    if not isinstance(process_sets, str):
        for process_set in process_sets or ():
            add_process_set(process_set)


def shutdown() -> None:
    """Ends what `init` started, without waiting for other ranks. Ops in flight fail."""
    if found := find_session():
        found.close()


def is_initialized() -> bool:
    return find_session() is not None


def rank() -> int:
    return session().rank


def size() -> int:
    return session().size


def local_rank() -> int:
    """This rank's position among the ranks of its host."""
    return session().local_rank


def local_size() -> int:
    return session().local_size


def cross_rank() -> int:
    """This rank's position among the ranks that have its local rank, one on each host."""
    return session().cross_rank


def cross_size() -> int:
    return session().cross_size
