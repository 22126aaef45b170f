"""Timelines for plain PyTorch programs. Every rank calls both functions."""

import os
import weakref

from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.training.timeline import Timeline

_running: "weakref.WeakKeyDictionary[Communicator, Timeline]" = weakref.WeakKeyDictionary()


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Records every collective until `stop_timeline`. Horovod's `mark_cycles` has none to mark."""
    comm = world_communicator()
    if comm in _running:
        raise ValueError(f"Rank {comm.rank} is already recording a timeline.")
    _running[comm] = Timeline(comm, file_path)


def stop_timeline() -> None:
    """Rank 0 writes all ranks' records to the file."""
    comm = world_communicator()
    if comm not in _running:
        raise ValueError(f"Rank {comm.rank} is not recording a timeline.")
    _running.pop(comm).finish()
