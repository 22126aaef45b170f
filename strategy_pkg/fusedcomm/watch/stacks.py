"""The Python stacks of another process, which `faulthandler` writes without the GIL.

A process that offers its stacks writes them into a memory file when it gets SIGURG. That signal is
ignored by default, so it cannot harm a process that it reaches by mistake. Reading the frames of a
thread that is running is not safe, though. So a rank writes its stacks by itself while it can, and
is sent the signal only when some thread has long kept the GIL, and so stands still. A worker may be
busy, and so writes the frames of only the thread that the signal has interrupted.
"""

import ctypes
import faulthandler
import fcntl
import os
import platform
import re
import signal
import time
from contextlib import suppress
from typing import BinaryIO

from fusedcomm.watch.processes import is_stopped, memory_file, new_memory_file

_NAME = "fusedcomm-stacks"
_TGKILL = {"x86_64": 234, "aarch64": 131}  # older C libraries lack the function
_PAUSE, _LOOKS = 0.01, 25
FRESH_SECONDS = 1.0
RENEW_SECONDS = 2.0  # how often a process that stands still writes its own

_descriptor: int | None = None


def offer(as_rank: bool = False) -> None:
    """From now on, in this process and, as workers, in those that are forked from it."""
    with suppress(OSError):  # a sandbox may forbid it
        if _descriptor is None:
            _open()
            os.register_at_fork(after_in_child=_open)
        if as_rank and _descriptor is not None:
            faulthandler.register(signal.SIGURG, _descriptor, all_threads=True, chain=True)


def _open() -> None:
    global _descriptor
    inherited, _descriptor = _descriptor, new_memory_file(_NAME)
    fcntl.fcntl(_descriptor, fcntl.F_SETFL, os.O_APPEND)
    faulthandler.register(signal.SIGURG, _descriptor, all_threads=False, chain=True)
    if inherited is not None:
        os.close(inherited)


def write_own() -> None:
    if _descriptor is not None:
        with suppress(BlockingIOError):  # someone is reading them
            fcntl.flock(_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(_descriptor, 0)
            faulthandler.dump_traceback(_descriptor)
            fcntl.flock(_descriptor, fcntl.LOCK_UN)


def are_offered(pid: int) -> bool:
    return memory_file(pid, _NAME) is not None


def read(pid: int, signalled: int | None, thread: int | None = None) -> list[str]:
    """One thread's frames, the innermost last, or none if they cannot be had.

    Unless fresh ones are there, the thread with the kernel's id `signalled` is made to write them.
    `thread` is Python's id of the wanted one, if that is another.
    """
    if is_stopped(pid) or not (path := memory_file(pid, _NAME)):
        return []
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        _lock(file)
        found = os.fstat(file.fileno())
        oldest = FRESH_SECONDS + RENEW_SECONDS * (signalled is None)
        if not found.st_size or time.time() - found.st_mtime > oldest:
            if signalled is None:
                return []
            file.truncate(0)
            ctypes.CDLL(None).syscall(_TGKILL[platform.machine()], pid, signalled, signal.SIGURG)
            _await_writing(file)
        heading = "Stack" if thread is None else f"[Tt]hread 0x0*{thread:x}"
        text = file.read().decode(errors="replace")
        if section := re.search(rf"{heading} .*\n((?:  .*\n)*)", text):
            return [line.strip() for line in reversed(section[1].splitlines())]
    return []


def _lock(file: BinaryIO) -> None:
    for _ in range(_LOOKS):
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_PAUSE)
    raise TimeoutError


def _await_writing(file: BinaryIO) -> None:
    size = 0
    for _ in range(_LOOKS):
        time.sleep(_PAUSE)
        before, size = size, os.fstat(file.fileno()).st_size
        if size and size == before:
            return
