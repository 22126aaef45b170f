"""Where ranks run: which may share memory, and whether a process on this machine is still there."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusedcomm.comm import cores


class Place(NamedTuple):
    machine: str
    host: str
    affinity: list[int]
    quota: float


class Process(NamedTuple):
    table: str  # processes with the same one see each other's numbers
    pid: int
    started: str  # which tells it from a later process with that number

    def visible(self) -> bool:
        return bool(self.started) and self.table == _process_table()

    def alive(self) -> bool:
        return _start_time(self.pid) == self.started


def this_place() -> Place:
    """Equal hosts only suggest that ranks can share memory. The handshake proves it."""
    machine = _boot_id()
    # The handshake needs one user and one network namespace.
    host = f"{machine} {_namespace('net')} {os.geteuid()} {os.environ.get('FUSEDCOMM_HOST', '')}"
    return Place(machine, host, cores.affinity(), cores.cpu_quota())


def this_process() -> Process:
    # In a new PID namespace, /proc may still show the numbers of the old one.
    trusted = _link("/proc/self") == str(os.getpid())
    return Process(_process_table(), os.getpid(), _start_time(os.getpid()) if trusted else "")


def group_by_host(places: Sequence[Place]) -> list[list[int]]:
    hosts: dict[str, list[int]] = {}
    for rank, place in enumerate(places):
        hosts.setdefault(place.host, []).append(rank)
    return list(hosts.values())


def cores_per_rank(places: Sequence[Place], rank: int) -> int:
    """The whole cores that this rank's machine has for each of its ranks, on any host."""
    near = [place for place in places if place.machine == places[rank].machine]
    usable = cores.usable_cores([p.affinity for p in near], [p.quota for p in near])
    return int(usable // len(near))


def _process_table() -> str:
    # /proc may hide other users' processes.
    return f"{_boot_id()} {_namespace('pid')} {os.geteuid()}"


def _start_time(pid: int) -> str:
    """Empty once the process has ended, also as a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""
    return "" if not fields or fields[0] in b"ZX" else fields[19].decode()


def _boot_id() -> str:
    return cores.read(Path("/proc/sys/kernel/random/boot_id")).strip() or os.uname().nodename


def _namespace(kind: str) -> str:
    return _link(f"/proc/self/ns/{kind}")


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
