"""Writes a local file so that its path holds one whole checkpoint at every moment."""

import contextlib
import fcntl
import os
import secrets
import socket
import time
import zlib
from pathlib import Path
from typing import Any

import torch

_ABANDONED_SECONDS = 3600  # since the last write, for a file of another host


def host_tag() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def write_durably(checkpoint: dict[str, Any], path: Path, sync: bool = True) -> None:
    """That holds after a kill, while other jobs write to the path, and with `sync` a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    partial = path.with_name(f".fusedcomm-{host_tag()}-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"\0")  # which says that the lock has been taken
            file.seek(0)
            torch.save(checkpoint, file)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own error
            raise error.__context__ from None
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(folder)
    os.close(folder)


def remove_abandoned(folder: Path) -> None:
    """What killed writers have left. A live one holds a lock, which other hosts may not see."""
    for partial in folder.glob(".fusedcomm-*.partial"):
        with contextlib.suppress(OSError), partial.open("rb+") as file:
            status = os.fstat(file.fileno())
            lock_tells = partial.name.startswith(f".fusedcomm-{host_tag()}-") and status.st_size
            if lock_tells or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
