"""Mixins for saving and loading, at the places that all ranks pass."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import fsspec
from typing_extensions import override

from fusedcomm.backend.world import uncounted
from fusedcomm.lightning.private import progress
from fusedcomm.lightning.private.background import saving_in_background
from fusedcomm.lightning.private.best_paths import naming_files_alike
from fusedcomm.lightning.private.hosting import inherited_ranks
from fusedcomm.lightning.private.names import Base, model_checkpoints
from fusedcomm.lightning.private.rescuing import rescuing
from fusedcomm.lightning.ranks import place
from fusedcomm.lightning.ranks.placement import hosted
from fusedcomm.lightning.rescue.rescue import folder_of
from fusedcomm.lightning.resume.plan import wanted_ranks
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.run import Resuming, is_users
from fusedcomm.lightning.state import own_state, reloading
from fusedcomm.training.state import broadcast_object


class Saving(Base):
    """For the Trainer itself."""

    may_host_ranks = False  # whether this is a fit whose logical ranks may not be its devices

    @override
    def _run(self, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (earlier := self.strategy.run) is not None and earlier.ranks.apart:
            earlier.setups.go_back()
        options, fits = self.strategy.options, self.state.fn == "fit"
        chosen = ckpt_path or options.logical_ranks or self.strategy.survival
        self.may_host_ranks = fits and bool(chosen or inherited_ranks(model, options))
        with place.answering() if self.may_host_ranks else nullcontext():
            return super()._run(model, ckpt_path, *args, **kwargs)

    @override
    def save_checkpoint(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        run = self.strategy.run
        if run is None or run.ranks.current is run.ranks.first:  # or else the hook is repeated
            with place.as_process(), uncounted(), self.strategy.together(filepath):
                super().save_checkpoint(filepath, *args, **kwargs)

    @override
    def _run_stage(self) -> Any:
        self.fit_loop.is_the_fit = self.state.fn == "fit"  # the Tuner runs that loop too
        rescue = self.strategy.rescue
        rescues = rescuing(self, rescue) if rescue else nullcontext()
        with naming_files_alike(self), rescues, saving_in_background(self):
            return super()._run_stage()


class Checkpoints(Base):
    wants_last = False
    loading: ExitStack | None = None  # while the file is one that a fit is to go on from

    @override
    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().dump_checkpoint(*args, **kwargs)
        self.trainer.strategy.add_record(checkpoint, together=False)
        return checkpoint

    @override
    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        self.trainer.strategy.writer.wait()
        rescues = state_fn == "fit" and folder_of(self.trainer) is not None
        self.wants_last = rescues and ckpt_path == "last"
        # Lightning looks for "last" among paths that have lost their protocol.
        keepers = model_checkpoints(self.trainer)
        for keeper in keepers:
            keeper._find_last_checkpoints = _LastWithProtocol(keeper)
        try:
            with warnings.catch_warnings():
                if self.wants_last:  # a rescue file may yet be found
                    warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
                return super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)
        finally:
            for keeper in keepers:
                del keeper._find_last_checkpoints

    @override
    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        strategy = self.trainer.strategy
        wants_last, self.wants_last = self.wants_last, False
        goes_on = self.loading is not None and strategy.survival and strategy.survival.verdict
        if goes_on:
            self._loaded_checkpoint = strategy.survival.checkpoint()
        else:
            self.read(checkpoint_path, weights_only, wants_last)
        checkpoint = self._loaded_checkpoint
        if self.trainer.state.fn != "fit" or not checkpoint:
            return
        record, run = Record.read(checkpoint), strategy.run
        if strategy.rescue is not None and self.loading is not None:
            strategy.rescue.resumed(self._ckpt_path, record, bool(wants_last or goes_on))
        size = run.ranks.size  # as when the Tuner goes back to a file of its own
        if self.loading is not None:
            size = wanted_ranks(record, run.options, run.comm.size, run.accumulation_setting)
        rank = next(iter(hosted(size, run.comm.size, run.comm.rank)), run.comm.rank % size)
        if self.loading is not None and "fit_loop" in checkpoint.get("loops", ()):
            self.loading.enter_context(self.resuming_from(record, rank, size))
        if record is not None and record.ranks:
            _make_own(checkpoint, record, rank if size == record.logical_ranks else 0)

    def read(self, path: Any, weights_only: bool | None, wants_last: bool) -> None:
        strategy = self.trainer.strategy
        if wants_last:
            read = partial(strategy.load_checkpoint, weights_only=weights_only)
            path, reader = strategy.rescue.choose(path, read)
        else:  # each rank has resolved "last" on its own disk, and only rank 0's answer counts
            path, reader = broadcast_object(strategy.comm, path, 0, "ckpt_path"), 0
        with strategy.together(path, reader):
            super().resume_start(path, weights_only)

    @override
    def restore_model(self) -> None:
        # Lightning widens the module only later, when the saved weights have been rounded.
        if self._loaded_checkpoint and self.trainer.precision == "64-true":
            self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)
        super().restore_model()

    @override
    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        try:
            with ExitStack() as stack:
                self.loading = stack if self.trainer.state.fn == "fit" else None
                super()._restore_modules_and_callbacks(*args, **kwargs)
        finally:
            self.loading = None

    @override
    def restore_optimizers(self) -> None:
        super().restore_optimizers()
        checkpoint, now = self._loaded_checkpoint, self.trainer.lightning_module.state_dict()
        dtypes = (
            (getattr(v, "dtype", None), now.get(k)) for k, v in checkpoint["state_dict"].items()
        )
        # A run that goes on in another precision does want its states cast.
        if all(dtype == getattr(tensor, "dtype", dtype) for dtype, tensor in dtypes):
            for pair in zip(self.trainer.optimizers, checkpoint["optimizer_states"], strict=False):
                reloading.restore_dtypes(*pair)

    @contextmanager
    def resuming_from(self, record: Record | None, rank: int, size: int) -> Iterator[None]:
        """Around the user's load hooks, which may edit the checkpoint."""
        trainer, checkpoint = self.trainer, self._loaded_checkpoint
        run, module, data = trainer.strategy.run, trainer.lightning_module, trainer.datamodule
        record = progress.follow_edits(record, checkpoint["loops"]["fit_loop"])
        untouched, loaded = reloading.copy_checkpoint(checkpoint), []
        owners = [o for o in [module, *trainer.callbacks] if is_users(o, "on_load_checkpoint")]
        with run.attributes.loading(record, rank, size), reloading.noting_loads(owners, loaded):
            yield
        if (loop := checkpoint.get("loops", {}).get("fit_loop")) is None:
            return
        survival = trainer.strategy.survival
        run.resuming = Resuming(
            progress.follow_edits(Record.read(checkpoint), loop),
            loop.get("state_dict", {}).get("combined_loader", []),
            type(data).__qualname__ in checkpoint or module in owners,
            loaded,
            untouched,
            reloading.copy_tensors(module) if survival and survival.verdict else {},
        )
        if (saved := run.resuming.record).ranks:
            run.communicates, run.same_streams = dict(saved.communicates), saved.same_streams
        states = checkpoint.get("callbacks", {})
        for callback in trainer.callbacks:
            if left := own_state.not_taken_up(
                states.get(callback.state_key), callback.state_dict()
            ):
                run.deferred[callback.state_key] = left
        trainer.fit_loop._combined_loader = None  # in case setup() has asked for it

    @override
    def restore(self, *args: Any, **kwargs: Any) -> None:
        """The Tuner goes back with this, perhaps while the user's checkpoint is half restored."""
        earlier = self._loaded_checkpoint, self._ckpt_path
        super().restore(*args, **kwargs)
        if earlier[0]:
            self._loaded_checkpoint, self._ckpt_path = earlier
            self.restore_callbacks()  # SWA does not save what it has loaded but not yet used


class _LastWithProtocol:
    def __init__(self, keeper: Any) -> None:
        self.find, self.keeper = keeper._find_last_checkpoints, keeper

    def __call__(self, trainer: Any) -> set[str]:
        folder = str(self.keeper.dirpath or "")
        if fsspec.utils.get_protocol(folder) == "file":
            return set(self.find(trainer))
        return {f"{folder.rstrip('/')}/{path.rpartition('/')[2]}" for path in self.find(trainer)}


def _make_own(checkpoint: dict[str, Any], record: Record, rank: int) -> None:
    """Changes rank 0's checkpoint into this logical rank's."""
    if 0 < rank <= len(record.optimizer_states):
        checkpoint["optimizer_states"] = record.optimizer_states[rank - 1]
    if (own := record.for_rank(rank)) is not None:
        own_state.apply_patches(checkpoint, own.patches)
