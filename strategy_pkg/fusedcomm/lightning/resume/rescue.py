"""Saves the last finished step when a fit fails, and finds that file again."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from fusedcomm.comm import CommError
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.resume import files
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.recording import add_record
from fusedcomm.lightning.resume.rescue_files import Age, RescueFolder
from fusedcomm.lightning.resume.run import Run
from fusedcomm.training.state import broadcast_object

Dump = Callable[[], files.Checkpoint]

_log = logging.getLogger(__name__)
_HEAD_START_SECONDS = 0.1  # of rank 0, whose buffers are the ones that count
_TORN_WAITS_SECONDS = 1.0  # for a rank whose weights are whole


class Rescue:
    def __init__(self, run: Run, folder: str) -> None:
        """A collective."""
        self._run, self._path = run, Path(folder).expanduser().absolute()
        self._folder = RescueFolder(self._path)
        trouble = self._try_folder()
        found = allgather_object(run.comm, (trouble, self._folder.newest()), "the rescue folder")
        if troubles := [trouble for trouble, _ in found if trouble]:
            raise RuntimeError(troubles[0])
        # The best file on any host, with the first rank that sees it.
        offers = [(best[0], best[1], -rank) for rank, (_, best) in enumerate(found) if best]
        self._newest = max(offers, default=None)
        launch = max(_milliseconds(time.time()), self._newest[0].launch + 1 if self._newest else 0)
        run.launch = broadcast_object(run.comm, launch, 0, "the rescue folder")
        self._say_what_is_lost()

    def choose(self, last: Any, read: Callable[[Any], files.Checkpoint]) -> tuple[Any, int]:
        """A collective. The newer of the rescue and the user's `last`, and the rank that has it."""
        if self._newest is None:
            if last is None:
                rank_zero_info("fusedcomm: nothing to resume from, so training starts afresh")
            return last, 0
        age, path, rank = self._newest

        def is_newer() -> bool:
            checkpoint = read(last)
            launch = (record := Record.read(checkpoint)) and record.launch
            if not launch:
                filesystem, inner = fsspec.core.url_to_fs(str(last))
                launch = _milliseconds(filesystem.modified(inner).timestamp())
            return bool(Age(launch, True, checkpoint["global_step"]) >= age)

        what = f"compare the checkpoint {last} with {path}"
        if last is not None and files.on_one_rank(self._run.comm, is_newer, what):
            return last, 0
        return path, -rank

    def save(self, dump: Dump, cause: BaseException, together: bool) -> None:
        """Never raises. `together` says that all ranks have stopped at the same place."""
        run, rank = self._run, self._run.comm.rank
        if run.resuming is not None:  # the file that it came from still holds
            return
        try:
            common = self._of_all_ranks(dump) if together else None
            if common is None:
                # The others stop waiting for this rank, and a hook's collective fails at once.
                run.comm.abort(f"it raised {type(cause).__name__}")
            time.sleep(_TORN_WAITS_SECONDS if run.torn else _HEAD_START_SECONDS * bool(rank))
            mark = run.position.mark()
            step = (mark and mark.point.global_step) or run.trainer.global_step
            path = self._folder.offer(
                Age(run.launch, not run.torn, step),
                lambda: common or self._of_this_rank(dump),
                run.options.timeout.total_seconds(),
            )
        except Exception as error:
            _log.error("fusedcomm: rank %d could not write a rescue file: %r", rank, error)
        else:
            if path is not None:
                _log.warning("fusedcomm: rank %d rescued step %d to %s", rank, step, path)

    def clear(self) -> None:
        self._folder.clear()

    def _of_all_ranks(self, dump: Dump) -> files.Checkpoint | None:
        run = self._run
        with contextlib.suppress(CommError):
            checkpoint = dump()
            add_record(run, checkpoint, together=True)
            return broadcast_object(run.comm, checkpoint, 0, "the rescue file")
        return None

    def _of_this_rank(self, dump: Dump) -> files.Checkpoint:
        run = self._run
        if run.options.shard_optimizer or run.options.op == "adasum":
            run.comm.confirm()  # other steps have done so before they began
        run.alone = True
        try:
            return dump()
        finally:
            run.alone = False

    def _try_folder(self) -> str | None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            return f"Rank {self._run.comm.rank} cannot write to rescue={self._path}: {error}"
        return None

    def _say_what_is_lost(self) -> None:
        options = self._run.options
        if self._run.comm.size > 1 and options.shard_optimizer:
            rank_zero_warn(
                "A dead rank's shard of the optimizer cannot be rescued. A rescue file will keep "
                "the weights, schedules and place, and the optimizer's state will start afresh."
            )
        elif self._run.comm.size > 1 and options.op == "adasum":
            rank_zero_warn(
                "Under Adasum each rank has an optimizer state of its own. A rescue file will "
                "keep only its writer's, which all ranks then take."
            )


def _milliseconds(seconds: float) -> int:
    return int(1000 * seconds)
