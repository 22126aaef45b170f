"""Starts torch.distributed's default group from what the launcher put in the environment."""

import os
import secrets
import stat
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from fusedcomm.comm.store_exchange import StoreExchange


class _Launcher(NamedTuple):
    """The names of its variables."""

    name: str
    rank: str
    size: str
    local_size: str = ""
    hosts: str = ""


# One may run inside another, as torchrun does under srun. The innermost comes first.
_LAUNCHERS = [
    _Launcher("torchrun", "RANK", "WORLD_SIZE"),
    _Launcher(
        "Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_NODES"),
    _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", hosts="SLURM_STEP_NUM_NODES"),
]


def start_default_group(timeout: timedelta) -> None:
    launcher = _find_launcher()
    rank, size = (0, 1) if launcher is None else (_number(launcher.rank), _number(launcher.size))
    if launcher is not None and not 0 <= rank < size:
        raise RuntimeError(f"{launcher.rank}={rank} does not fit {launcher.size}={size}.")
    store: dist.Store = dist.HashStore()
    if launcher is not None and size > 1:
        store = fresh_store(_meeting_place(launcher, rank, size, timeout), rank, size, timeout)
    dist.init_process_group("fusedcomm", timeout=timeout, store=store, rank=rank, world_size=size)


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A collective. A launcher's store outlives a group, whose keys must not mislead the next one.

    torchrun's count of restarts cannot tell attempts apart: each host keeps its own.
    """
    exchange = StoreExchange(
        dist.PrefixStore("attempts", store), rank, range(size), timeout.total_seconds()
    )
    return dist.PrefixStore(exchange(secrets.token_hex(8))[0], store)


def _find_launcher() -> _Launcher | None:
    # Batch scripts often export WORLD_SIZE alone, so one with both its variables comes first.
    for launcher in sorted(_LAUNCHERS, key=lambda it: not {it.rank, it.size} <= {*os.environ}):
        # A batch script has SLURM_PROCID too, but is no step and runs alone.
        if launcher.size in os.environ or (launcher.rank in os.environ and launcher.name != "srun"):
            return launcher
    return None


def _number(variable: str) -> int:
    value = os.environ.get(variable)
    if value is None or not value.isdecimal():
        found = "is not set" if value is None else f"is {value!r}"
        raise RuntimeError(f"fusedcomm.init() needs a number in {variable}, which {found}.")
    return int(value)


# Kept until exit, or a fast rank could reach a server that a slow rank 0 is about to stop.
_stores: dict[tuple[int, str], dist.Store] = {}


def _meeting_place(launcher: _Launcher, rank: int, size: int, timeout: timedelta) -> dist.Store:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    one_host = os.environ.get(launcher.local_size) == str(size) or (
        os.environ.get(launcher.hosts) == "1"
    )
    if missing and not one_host:
        raise RuntimeError(
            f"Rank {rank} of {size}, started by {launcher.name}, cannot find the others. Set "
            f"{' and '.join(missing)} on every rank: MASTER_ADDR is rank 0's host, and MASTER_PORT "
            "a free port there."
        )
    key = os.getpid(), "" if missing else os.environ["MASTER_PORT"]
    if key not in _stores:
        if missing:
            path = _private_folder() / _launch_id(launcher)
            _stores[key] = dist.FileStore(str(path), size)
        else:
            _stores[key], _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    return _stores[key]


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"fusedcomm-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise RuntimeError(f"{folder} is not this user's alone. Remove it, or set TMPDIR.")
    return folder


def _launch_id(launcher: _Launcher) -> str:
    """The number and start time of the launcher's process, which all its ranks descend from.

    It is the nearest ancestor without a rank, since wrapper scripts may lie in between.
    """
    marker = f"\0{launcher.rank}=".encode()
    pid = os.getppid()
    while True:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        parent, started = int(fields[1]), fields[19]
        try:
            has_rank = marker in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        except PermissionError:
            has_rank = False
        if not has_rank or parent == 0:
            return f"{pid}-{started}"
        pid = parent
