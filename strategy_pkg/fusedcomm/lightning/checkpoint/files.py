"""One rank reads and writes checkpoints, and every rank learns how that went."""

import contextlib
import errno
import zipfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from fusedcomm.comm import Communicator
from fusedcomm.lightning.checkpoint.durable import write_durably
from fusedcomm.lightning.resume.record import Record
from fusedcomm.training.state import broadcast_object

Checkpoint = dict[str, Any]

_CHECKPOINT_STARTS = (b"PK", b"\x80")  # a zip, or a pickle as torch wrote before 1.6


def load(
    comm: Communicator, io: Any, read: Callable[[], Checkpoint], path: Any, root: int
) -> Checkpoint:
    """A collective."""
    checked = partial(read_checked, read, _file_at(io, path))
    loaded: Checkpoint = on_one_rank(comm, checked, f"load the checkpoint {path}", root)
    return loaded


def read_checked(read: Callable[[], Checkpoint], path: Any) -> Checkpoint:
    """Its errors say what is wrong with the file. The path is None if there is no such file."""
    checkpoint = _read(read, path)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError("it is not a Lightning checkpoint, as it has no 'state_dict'")
    Record.read(checkpoint)
    return checkpoint


def load_alone(rank: int, io: Any, read: Callable[[], Checkpoint], path: Any) -> Checkpoint:
    try:
        return _read(read, _file_at(io, path))
    except Exception as error:
        message = f"Rank {rank} cannot load the checkpoint {path}: {error}"
        raise error_like(type(error), message, getattr(error, "errno", None)) from error


def write(io: Any, checkpoint: Checkpoint, path: Any, storage_options: Any) -> None:
    # A plugin of the user's, or a store whose writes are atomic anyway, is left to itself.
    if _is_stock(io) and storage_options is None:
        filesystem, local_path = fsspec.core.url_to_fs(str(path))
        if isinstance(filesystem, LocalFileSystem):
            write_durably(checkpoint, Path(local_path))
            return
    io.save_checkpoint(checkpoint, path, storage_options=storage_options)


def on_one_rank(comm: Communicator, action: Callable[[], Any], what: str, root: int = 0) -> Any:
    """A collective. All ranks get the action's result, or raise its error."""
    result = failure = cause = None
    if comm.rank == root:
        try:
            result = action()
        except Exception as error:
            # A class that was made inside a function cannot be named to another process.
            cause, kind = error, next(k for k in type(error).__mro__ if "<" not in k.__qualname__)
            failure = kind, f"Rank {root} cannot {what}: {error}", getattr(error, "errno", None)
    result, failure = broadcast_object(comm, (result, failure), root, "a checkpoint", to_host=True)
    if failure is not None:
        raise error_like(*failure) from cause
    return result


@contextlib.contextmanager
def blaming(path: Any, trouble: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError) as error:
        raise error_like(type(error), f"The checkpoint {path} {trouble}: {error}") from error


def is_damaged(path: Any) -> bool:
    """Of a file that cannot be loaded: whether its bytes are to blame."""
    try:
        with _open(path) as file, zipfile.ZipFile(file) as archive:
            return archive.testzip() is not None
    except (zipfile.BadZipFile, EOFError, FileNotFoundError):
        return True


def _file_at(io: Any, path: Any) -> Any:
    is_file = _is_stock(getattr(io, "checkpoint_io", io)) and not str(path).startswith("http")
    return path if is_file else None


def _read(read: Callable[[], Checkpoint], path: Any) -> Checkpoint:
    try:
        checkpoint = read()
    except Exception as error:
        if cause := _diagnose(error, path):
            raise error_like(type(error), cause) from error
        raise
    if path is not None:
        _check_contents(path)
    return checkpoint


def _is_stock(io: Any) -> bool:
    kind = type(io)
    return kind.__name__ == "TorchCheckpointIO" and kind.__module__.startswith("lightning")


def _open(path: Any) -> Any:
    filesystem, inner_path = fsspec.core.url_to_fs(str(path))
    return filesystem.open(inner_path)


def _diagnose(error: Exception, path: Any) -> str | None:
    start = None
    if path is not None:
        with contextlib.suppress(OSError), _open(path) as file:
            start = file.read(256).lstrip()
    if start == b"":
        return "the file is cut short: it is empty"
    if start and not start.startswith(_CHECKPOINT_STARTS):
        return f"it is not a checkpoint, but begins with {start[:40]!r}"
    seeks_outside = isinstance(error, OSError) and error.errno == errno.EINVAL
    if seeks_outside or isinstance(error, EOFError) or "PytorchStreamReader" in str(error):
        return f"the file is cut short or damaged ({error!r})"
    return None


def _check_contents(path: Any) -> None:
    """torch writes a CRC for each tensor, and never reads it."""
    with _open(path) as file:
        if not zipfile.is_zipfile(file):
            return
        with zipfile.ZipFile(file) as archive:
            # There is none after `torch.serialization.set_crc32_options(False)`.
            wrong = any(part.CRC for part in archive.infolist()) and archive.testzip()
    if wrong:
        raise ValueError(f"the file is damaged: its part {wrong!r} does not match its checksum")


def error_like(kind: Any, message: str, number: int | None = None) -> Exception:
    error = _also_runtime_error(kind)(message)
    if isinstance(error, OSError):
        error.errno = number
    return error


@cache
def _also_runtime_error(kind: type[Exception]) -> type[Exception]:
    """Programs catch the error of the library that failed, or else any RuntimeError."""
    if kind is RuntimeError or kind is Exception:
        return RuntimeError
    bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)

    class Failure(*bases):  # type: ignore[misc]
        def __init__(self, message: str) -> None:
            self.args = (message,)

        def __str__(self) -> str:
            return str(self.args[0])

        def __reduce__(self) -> Any:
            return error_like, (kind, self.args[0], getattr(self, "errno", None))

    Failure.__name__, Failure.__module__ = kind.__name__, kind.__module__
    return Failure
