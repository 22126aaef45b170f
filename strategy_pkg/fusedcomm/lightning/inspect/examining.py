"""Reads one checkpoint, and finds out where it stands and whether it is sound."""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import fsspec
import torch

from fusedcomm._torch_private import pytree
from fusedcomm.lightning.checkpoint import files
from fusedcomm.lightning.inspect.foreseeing import Resume, foresee
from fusedcomm.lightning.private.progress import follow_edits
from fusedcomm.lightning.resume.position import Point
from fusedcomm.lightning.resume.record import Record
from fusedcomm.training.finite import not_finite


@dataclass
class Report:
    """None stands for what the file does not tell."""

    path: str
    whole: bool | None = False
    trouble: str | None = None
    finite: bool | None = None
    not_finite: list[str] = field(default_factory=list)
    step: int | None = None
    epoch: int | None = None
    batches: int | None = None  # done in that epoch
    logical_ranks: int | None = None
    devices: int | None = None
    global_batch: int | None = None
    resume: Resume | None = None


class _NeedsCodeError(Exception):
    """The file may well be sound."""


class _Inert:
    """Takes the place of a class or function that the file names."""

    filled_as: type | None = None

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, _: Any) -> None:
        pass

    def __setitem__(self, *_: Any) -> None:
        type(self).filled_as = OrderedDict

    def extend(self, _: Any) -> None:
        type(self).filled_as = list


class _Rehearsal(pickle.Unpickler):
    """Finds out which of a file's classes are containers, with nothing real behind any name."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.kinds: dict[str, type[_Inert]] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self.kinds.setdefault(f"{module}.{name}", type("Inert", (_Inert,), {}))

    def persistent_load(self, _: Any) -> None:
        pass


def _stand_ins(file: IO[bytes]) -> list[Any]:
    """For all names beyond torch's own. torch fills only the containers that it knows."""
    with zipfile.ZipFile(file) as archive:
        parts = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
        if (part := next(parts, None)) is None:
            raise ValueError("it is an archive, but not one of torch's")
        if not part.CRC:  # as after `torch.serialization.set_crc32_options(False)`
            del part.CRC
        rehearsal = _Rehearsal(io.BytesIO(archive.read(part)))
    file.seek(0)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    rehearsal.load()

    def stand_in(name: str) -> type:
        container = rehearsal.kinds.get(name, _Inert).filled_as
        return type("Plain", (), {"__new__": lambda *_: container()}) if container else _Inert

    return [(stand_in(name), name) for name in named]


def examine(path: str, devices: int | None) -> Report:
    try:
        return _report(path, files.read_checked(partial(_load, path), path), devices)
    except _NeedsCodeError as error:
        return Report(path, whole=None, trouble=str(error))
    except Exception as error:  # a file may hold anything
        return Report(path, trouble=str(error) or repr(error))


def _load(path: str) -> Any:
    filesystem, inner_path = fsspec.core.url_to_fs(path)
    with filesystem.open(inner_path) as file:
        is_zip = zipfile.is_zipfile(file)
        maps = is_zip and "local" in filesystem.protocol  # so the file need not fit in memory
        try:
            with torch.serialization.safe_globals(_stand_ins(file) if is_zip else []):
                file.seek(0)
                return torch.load(inner_path if maps else file, "cpu", weights_only=True, mmap=maps)
        except pickle.UnpicklingError:  # whose message advises to run the file's code
            kind = _NeedsCodeError if is_zip else ValueError
            raise kind("it cannot be read without running code that it names") from None


def _report(path: str, checkpoint: files.Checkpoint, devices: int | None) -> Report:
    states, _ = pytree.tree_flatten_with_path(checkpoint.get("optimizer_states", []))
    tensors = {f"optimizer_states{pytree.keystr(place)}": value for place, value in states}
    spoilt = not_finite(checkpoint["state_dict"] | tensors)
    record = Record.read(checkpoint)
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is not None:
        record = follow_edits(record, loop)
    record = record or Record(Point(int(checkpoint.get("epoch", 0))))
    point, rows = record.point, sum(shape.batch_size or 0 for shape in record.shapes)
    step = checkpoint.get("global_step", 0) if point.global_step is None else point.global_step
    resume = None
    if devices is not None:
        resume = Resume("is not possible, since the file holds only weights", [], is_exact=False)
        if loop is not None and "optimizer_states" in checkpoint:
            resume = foresee(record, checkpoint, devices)
    lacks = record.logical_ranks is not None and not record.is_whole
    return Report(
        path,
        whole=not lacks,
        trouble="it lacks the state of some ranks, which had failed" if lacks else None,
        finite=not spoilt,
        not_finite=spoilt,
        step=int(step),
        epoch=point.epoch + (point.stage == "epoch_end"),
        batches=point.batches * point.in_epoch,
        logical_ranks=record.logical_ranks,
        devices=record.world_size,
        global_batch=rows * (record.logical_ranks or 0) * (record.accumulation or 1) or None,
        resume=resume,
    )
