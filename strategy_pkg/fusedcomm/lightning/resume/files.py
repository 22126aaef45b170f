"""Rank 0 reads and writes checkpoints, and every rank learns how that went."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from fusedcomm.comm import Communicator
from fusedcomm.lightning.resume.record import Record
from fusedcomm.training.state import broadcast_object

Checkpoint = dict[str, Any]


def load(comm: Communicator, read: Callable[[], Checkpoint], path: Any) -> Checkpoint:
    def checked() -> Checkpoint:
        try:
            checkpoint = read()
        except (EOFError, OSError, RuntimeError) as error:
            seeks_outside = isinstance(error, OSError) and error.errno == errno.EINVAL
            if seeks_outside or isinstance(error, EOFError) or "PytorchStreamReader" in str(error):
                raise ValueError(f"the file is cut short or damaged ({error!r})") from error
            raise
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError("it is not a Lightning checkpoint, as it has no 'state_dict'")
        Record.read(checkpoint)
        return checkpoint

    loaded: Checkpoint = _on_rank_zero(comm, checked, f"load the checkpoint {path}")
    return loaded


def save(
    comm: Communicator | None, io: Any, checkpoint: Checkpoint, path: Any, storage_options: Any
) -> None:
    def write() -> None:
        filesystem, local_path = fsspec.core.url_to_fs(str(path))
        # A plugin of the user's, or a store whose writes are atomic anyway, is left to itself.
        stock = type(io).__name__ == "TorchCheckpointIO" and storage_options is None
        if stock and isinstance(filesystem, LocalFileSystem):
            write_durably(checkpoint, Path(local_path))
        else:
            io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    if comm is None:
        write()
    else:
        _on_rank_zero(comm, write, f"save the checkpoint {path}")


def write_durably(checkpoint: Checkpoint, path: Path) -> None:
    """The path holds the old file or the new one at every moment, also after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so that what a killed run left behind is overwritten.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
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


def for_rank(checkpoint: Checkpoint, comm: Communicator) -> Checkpoint:
    """With this rank's own optimizer states, if it had any and the world size is the same."""
    record = Record.read(checkpoint)
    if record is None or comm.rank == 0 or len(record.optimizer_states) != comm.size - 1:
        return checkpoint
    return checkpoint | {"optimizer_states": record.optimizer_states[comm.rank - 1]}


@contextlib.contextmanager
def blaming(path: Any, trouble: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError) as error:
        raise RuntimeError(f"The checkpoint {path} {trouble}: {error}") from error


def _on_rank_zero(comm: Communicator, action: Callable[[], Any], what: str) -> Any:
    result = failure = cause = None
    if comm.rank == 0:
        try:
            result = action()
        except Exception as error:
            cause, message = error, f"Rank 0 cannot {what}: {error}"
            missing = isinstance(error, FileNotFoundError)
            failure = (FileNotFoundError if missing else RuntimeError)(message)
    result, failure = broadcast_object(comm, (result, failure), 0, "a checkpoint")
    if failure is not None:
        raise failure from cause
    return result
