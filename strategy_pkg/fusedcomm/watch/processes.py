"""What /proc tells of this user's processes. One that has gone, or is hidden, has nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def own_processes() -> Iterator[int]:
    for entry in os.scandir("/proc"):
        with suppress(OSError):
            if entry.name.isdecimal() and entry.stat().st_uid == os.geteuid():
                yield int(entry.name)


def new_memory_file(name: str) -> int:
    """It bears its maker's id, since forked children and readers have it open too."""
    return os.memfd_create(f"{name}-{os.getpid()}")


def memory_file(pid: int, name: str) -> str | None:
    """The path by which to open the one of this name that the process has made."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor) == f"/memfd:{name}-{pid} (deleted)":
                    return descriptor.path
    return None


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger."""
    return _stat(pid)[0] in "Tt"


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in own_processes():
        children.setdefault(_stat(pid)[1], []).append(pid)
    return children


def _stat(pid: int) -> tuple[str, int]:
    """The state and the parent."""
    with suppress(OSError, ValueError):
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
        return state.decode(), int(parent)
    return "X", 0
