"""One fit's rescue: where it goes on from, when it takes a snapshot, and how it ends.

A snapshot is an ordinary checkpoint, which all ranks take together between two batches. After a
failure whoever is left writes those bytes, so nothing is undone and none of the user's code runs.
"""

import logging
import math
import pickle
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from lightning_utilities.core.rank_zero import rank_zero_info

from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.checkpoint import files
from fusedcomm.lightning.explain.failures import describe
from fusedcomm.lightning.rescue.choosing import Read, awaits_end_hooks, choose
from fusedcomm.lightning.rescue.folder import File, Progress, RescueFolder
from fusedcomm.lightning.rescue.host import Host
from fusedcomm.lightning.rescue.identity import Identity
from fusedcomm.lightning.rescue.pace import Pace
from fusedcomm.lightning.rescue.snapshots import Snapshot, Snapshots
from fusedcomm.lightning.rescue.watch import Watch
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.run import Run
from fusedcomm.lightning.state.finite import finite_parameters, not_finite
from fusedcomm.training.state import broadcast_object
from fusedcomm.training.step.gate import NotFiniteError

_log = logging.getLogger(__name__)
_LABEL = "the rescue folder"


class Survivors(Protocol):
    verdict: Any

    def let_go(self) -> None: ...


def folder_of(trainer: Any) -> Path | None:
    options = trainer.strategy.options
    folder = options.rescue or (options.min_ranks and Path(trainer.default_root_dir, "rescue"))
    return Path(folder).expanduser().absolute() if folder else None


class Rescue:
    def __init__(
        self, run: Run, path: Path, identity: Identity | None, survivors: Survivors | None
    ) -> None:
        """A collective. Without an identity the fit is a trial, and leaves the folder alone."""
        self._run, self._comm, self._is_trial = run, run.comm, identity is None
        mine = identity or Identity(""), secrets.randbits(32), secrets.randbits(32)
        identity, run.lineage, run.launch = broadcast_object(run.comm, mine, 0, _LABEL)
        self._folder, self._found, trouble = RescueFolder(path, identity, run.lineage), [], ""
        try:
            self._found = self._folder.prepare()
        except OSError as error:
            trouble = f"Rank {run.comm.rank} cannot write to rescue={path}: {error}"
        if troubles := list(filter(None, allgather_object(run.comm, trouble, _LABEL))):
            raise RuntimeError(troubles[0])
        self._pace, self._validation_seconds = Pace(), math.inf
        self._survivors, self._goes_on = survivors, bool(survivors and survivors.verdict)
        self._kept: tuple[Host, Snapshots, Watch] | None = None  # until it is released
        self._watch: Watch | None = None
        self._dump: Callable[[], files.Checkpoint] | None = None  # while the fit itself trains
        self._is_current = False  # whether the latest snapshot is from just before this validation
        self.wanted = survivors is not None and not self._goes_on  # the same on all ranks

    @property
    def latest(self) -> Snapshot | None:
        return self._kept[1].latest if self._kept else None

    def choose(self, last: Any, read: Read) -> tuple[Any, int]:
        """A collective. The file for `ckpt_path="last"`, and a rank that has it."""
        found = [] if self._is_trial else self._found
        if chosen := choose(self._run, self._folder, found, last, read):
            return chosen.path, chosen.rank
        rank_zero_info(
            f"fusedcomm: nothing to resume from in {self._folder.path}, so training starts afresh"
        )
        return None, 0

    def resumed(self, path: Any, record: Record | None, as_last: bool) -> None:
        """Only `"last"` and a rescue file go on with a lineage. Any other file begins a new one."""
        file = File.named(Path(str(path)))
        if record is not None and (file or as_last) and not self._is_trial:
            self._run.lineage = self._folder.lineage = record.lineage
            self._folder.start = file.path.name if file else ""
            self._run.repeats_from = record.point.global_step

    @contextmanager
    def running(self, dump: Callable[[], files.Checkpoint]) -> Iterator[None]:
        """A collective, around the training. `dump` is one too."""
        if not self._goes_on:
            self._say_what_stays()
        if self._is_trial:
            yield
            return
        host, self._finite = Host(self._comm), finite_parameters(self._run.module)
        snapshots = Snapshots(self._comm, host)
        self._watch = Watch(self._comm, host, snapshots, self._folder, self._survivors is not None)
        self._kept, self._dump, keeps = (host, snapshots, self._watch), dump, False
        try:
            yield
        except Exception:
            keeps = self._survivors is not None
            raise
        finally:
            self._watch.close()
            self._watch = self._dump = None
            snapshots.keep_only_latest()
            del snapshots  # which a traceback would keep
            if not keeps:
                self.release()
        trainer = self._run.trainer
        self._folder.clear(Progress(trainer.global_step, trainer.current_epoch))

    @property
    def is_due(self) -> bool:
        """By rank 0's clock. All ranks hear of it at the end of a batch, and set `wanted`."""
        return self._comm.rank == 0 and self._pace.is_due()

    @property
    def is_good_place(self) -> bool:
        return not (
            self._run.trainer.validating or awaits_end_hooks(self._run, self._run.position.point())
        )

    @property
    def lets_validation_end(self) -> bool:
        """After SIGTERM, since stopping in the middle would repeat some steps."""
        return self._watch is not None and self._watch.may_answer and not self._is_current

    def between_steps(self) -> None:
        """A collective."""
        if self.wanted:
            self._take()

    @contextmanager
    def validating(self, scheduled: bool) -> Iterator[None]:
        """A collective. A snapshot that would fall due in the middle is taken before."""
        due = broadcast_object(self._comm, self._pace.is_due(self._validation_seconds), 0, _LABEL)
        self._is_current = due and scheduled and self.is_good_place and self._take()
        start = time.monotonic()
        yield
        self._validation_seconds = time.monotonic() - start

    def save(self, cause: BaseException, together: bool) -> None:
        """Never raises. `together` says that all ranks have stopped at the same place."""
        if self._watch is None or (self._survivors and isinstance(cause, Exception)):
            return
        if together:
            if self.is_good_place and not self._run.trainer.should_stop:
                with suppress(Exception):  # the one before is still there
                    self._take()
        elif not isinstance(cause, NotFiniteError):  # which all ranks raise
            self._comm.abort(f"it raised {describe(cause)}")  # or other hosts would wait to write
        self.write()

    def write(self) -> None:
        if self._kept is not None:
            self._kept[2].write()

    def release(self) -> None:
        """The snapshots' memory."""
        if self._kept is not None:
            self._kept[0].close()
        self._kept = None

    def _take(self) -> bool:
        run, comm = self._run, self._comm
        if self._dump is None or self._kept is None or run.on_trial or run.resuming:
            return False
        self.wanted, snapshots = False, self._kept[1]
        comm.barrier("a snapshot")  # waiting for a slow rank is no part of its cost
        start = time.monotonic()
        trained = [(n, p) for n, p in run.module.named_parameters() if p.requires_grad]
        mine = {name: p for name, p in trained[comm.rank :: comm.size] if name in self._finite}
        can = snapshots.has_room() and not not_finite(mine)
        if can := all(allgather_object(comm, can, "a snapshot")):
            try:
                with run.ranks.keeping_streams():
                    checkpoint = self._dump()
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                message = f"Rank {comm.rank} cannot take a snapshot for `rescue`: {error}"
                raise files.error_like(type(error), message) from error
            snapshots.take(checkpoint, Progress.at(run.trainer.global_step, run.position.point()))
        if can and self._survivors is not None:
            self._survivors.let_go()
        self._pace.took(time.monotonic() - start, snapshots.grew or not can)
        return can

    def _say_what_stays(self) -> None:
        """A collective."""
        mine = [str(file.path) for file in self._found if not self._folder.owns(file)]
        others = [path for theirs in allgather_object(self._comm, mine, _LABEL) for path in theirs]
        if others and self._comm.rank == 0:
            _log.warning(
                "fusedcomm: this fit does not go on from %s, and leaves it there%s. To go on from "
                "it, pass it as ckpt_path",
                others[0],
                f" with {more} more" if (more := len(set(others)) - 1) else "",
            )
