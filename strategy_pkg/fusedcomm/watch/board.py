"""The page of memory on which a rank shows where it is."""

import json
import mmap
import os
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

from fusedcomm.watch.processes import memory_file, new_memory_file

_NAME, _BYTES = "fusedcomm-board-1", 8192  # the name changes with the format
_HEAD = struct.Struct("qII")  # the step, and the entry's length and checksum
_STEP_BYTES = 8
LONGEST_TEXT = 200  # of a call or a command, each of whose characters JSON may make twelve


class Entry(NamedTuple):
    job: str
    command: str
    rank: int
    size: int
    thread: int = 0  # Python's id of the one that runs the Trainer, or 0 while none does
    writer: int = 0  # the kernel's id of the one that writes this
    call: str = ""  # the latest
    waits: bool = False  # whether it is inside that call
    since: float = 0  # when it entered or left it; this and the next are the monotonic clock's
    written: float = 0


class Board:
    def __init__(self, entry: Entry) -> None:
        descriptor = new_memory_file(_NAME)
        try:
            os.ftruncate(descriptor, _BYTES)
            self._memory = mmap.mmap(descriptor, _BYTES)
        finally:
            os.close(descriptor)  # the mapping keeps a descriptor of its own
        # The training thread writes this itself, so it is right even if that then keeps the GIL.
        self.step = memoryview(self._memory)[:_STEP_BYTES].cast("q")
        self.step[0] = -1
        self.write(entry)

    def write(self, entry: Entry) -> None:
        text = json.dumps(entry).encode()
        page = _HEAD.pack(0, len(text), zlib.crc32(text)) + text
        self._memory[_STEP_BYTES : len(page)] = page[_STEP_BYTES:]

    def close(self) -> None:
        self.step.release()
        self._memory.close()


def read(pid: int) -> tuple[Entry, int | None] | None:
    """With the step, if training has begun. None unless the process is a rank."""
    if path := memory_file(pid, _NAME):
        with suppress(OSError, struct.error), open(path, "rb", buffering=0) as file:
            for _ in range(100):  # a read may fall inside a write
                page = os.pread(file.fileno(), _BYTES, 0)
                step, length, checksum = _HEAD.unpack_from(page)
                if length and zlib.crc32(text := page[_HEAD.size :][:length]) == checksum:
                    return Entry(*json.loads(text)), None if step < 0 else step
    return None
