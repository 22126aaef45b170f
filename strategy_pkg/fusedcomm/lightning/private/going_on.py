"""Under `min_ranks`: runs the fit again in the survivors, as a resume from their snapshot."""

import atexit
import csv
import gc
import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only
from typing_extensions import override

from fusedcomm.comm import Fault
from fusedcomm.comm.memory import HOST
from fusedcomm.lightning.explain.failures import describe
from fusedcomm.lightning.mixins import extend, overriding
from fusedcomm.lightning.private.elastic import under_torchrun
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.rescue.survival import Survival, loss_behind, regrouped
from fusedcomm.lightning.resume.run import LIGHTNING, Run
from fusedcomm.lightning.state import own_state, plain
from fusedcomm.training.state import broadcast_object

_log = logging.getLogger(__name__)
# These expect the Trainer's own setting, and put theirs in its place as an epoch starts.
_SET_ACCUMULATION = "GradientAccumulationScheduler", "StochasticWeightAveraging"


def wants_to_survive(trainer: Any) -> bool:
    strategy = trainer.strategy
    fits = trainer.state.fn == "fit" and not trainer.fast_dev_run
    return bool(fits and strategy.options.min_ranks and not under_torchrun(strategy))


def fit_through_deaths(trainer: Any, module: Any, fit: Callable[[], None]) -> None:
    strategy, beginning = trainer.strategy, Beginning(trainer, module)
    strategy.join()
    processes = strategy.launcher.procs
    least, timeout = strategy.options.min_ranks, strategy.options.timeout.total_seconds()
    survival = Survival(strategy.comm, least, timeout, [each.pid for each in processes])
    for thread in threading.enumerate():  # it would end all ranks when one does
        if isinstance(thread, lightning(trainer, "_ChildProcessObserver")):
            vars(thread)["_run"] = lambda: True
    with (
        closing(survival),
        overriding(strategy, survival=survival, beginning=beginning),
        overriding(trainer, num_sanity_val_steps=trainer.num_sanity_val_steps),
    ):
        while True:
            try:
                return fit()
            except Exception as error:
                if not _goes_on(trainer, survival, error):
                    raise
            except BaseException:
                survival.write()  # the kept one, if the new group has none yet
                raise
            _end_lost(processes, survival)
            beginning.go_back()


def _goes_on(trainer: Any, survival: Survival, error: Exception) -> bool:
    strategy = trainer.strategy
    fault = loss_behind(error, strategy.comm) if dist.is_initialized() else None
    survival.keep(strategy.rescue, trainer.global_step)
    _abort(strategy, fault or f"it raised {describe(error)}")
    before = survival.meetings.members
    if fault is not None and not (refusal := survival.regroup(fault)):
        lost = {at for at, rank in enumerate(before) if rank not in survival.meetings.members}
        if strategy.watch is not None:  # one that never wakes would keep the job from ending
            atexit.register(strategy.watch.roster.act, "SIGKILL", lost)
        return True
    if fault is not None:
        _log.error("fusedcomm: rank %d cannot go on, since %s", survival.meetings.rank, refusal)
    survival.write()
    return False


def _abort(strategy: Any, reason: Fault | str) -> None:
    """So that the others come, whichever channel they are waiting in."""
    reducer = strategy.parallel and strategy.parallel.reducer
    for comm in strategy.comm, *(reducer.route.channels if reducer else ()):
        comm.abort(reason)


def _end_lost(processes: list[Any], survival: Survival) -> None:
    """One that is stuck would keep its device, and outlive the job."""
    kept = {survival.pids[rank] for rank in survival.meetings.members}
    for process in [each for each in processes if each.pid not in kept]:
        process.kill()
        processes.remove(process)
        threading.Thread(target=process.wait, daemon=True).start()


class Beginning:
    """What a resume takes for granted, since it usually finds a program that has just started."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self.dtypes = {name: each.dtype for name, each in own_state.tensors_of(module).items()}
        self.trainer, self.epochs = trainer, trainer.fit_loop.max_epochs
        stock = [c for c in trainer.callbacks if _is_stock(c)]
        self.callbacks = [(each, plain.copy_containers(dict(vars(each)))) for each in stock]
        self.accumulated = trainer.accumulate_grad_batches
        self.notes: Any = None

    def note(self, run: Run) -> None:
        """When training begins. A later run keeps to the first one's notes."""
        if self.notes is None:
            loggers = [each for each in self.trainer.loggers if "_version" in vars(each)]
            versions = broadcast_object(run.comm, [each._version for each in loggers], 0, "loggers")
            for logger, version in zip(loggers, versions, strict=False):
                logger._version = version  # for the rank that may come to be rank 0
            buffers = dict(run.module.named_buffers())
            self.buffers = {name: buffers[name].to(HOST, copy=True) for name in run.first_digests}
            self.notes = run.first_flags, run.first_modes, run.first_digests
        run.first_flags, run.first_modes, run.first_digests = self.notes

    def go_back(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        led = rank_zero_only.rank == 0  # type: ignore[attr-defined]
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_exception(trainer, trainer.lightning_module, None)
        self.reset_module()
        trainer.training = True
        trainer._teardown()
        self.reset_loops()
        for callback, table in self.callbacks:
            folder = {key: vars(callback)[key] for key in table.keys() & {"dirpath"}}
            vars(callback).clear()
            vars(callback).update(plain.copy_containers(table) | folder)
        follow_survivors(strategy)
        strategy.set_world_ranks()
        for logger in trainer.loggers if strategy.is_global_zero and not led else ():
            _append_to_its_file(logger)
        strategy.run, strategy.optimizers = None, []
        gc.collect()  # a device may have no room for the old buckets beside the new

    def reset_module(self) -> None:
        module, run = self.trainer.lightning_module, self.trainer.strategy.run
        if run is not None:
            run.setups.undo()
            for metric in run.metrics.values():
                metric.reset()
        if self.notes is not None:
            flags, modes, _ = self.notes
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(flags.get(name, parameter.requires_grad))
            for name, layer in module.named_modules():
                layer.training = modes.get(name, layer.training)
            own_state.restore_tensors(module, self.buffers)
        module.zero_grad()
        for name, tensor in own_state.tensors_of(module).items():  # as `setup` has first seen them
            tensor.data = tensor.data.to(self.dtypes.get(name, tensor.dtype))
        module._param_requires_grad_state, module._current_fx_name = {}, None

    def reset_loops(self) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        trainer.fit_loop.max_epochs, trainer.should_stop = self.epochs, False
        kinds = {kind.__name__ for each, _ in self.callbacks for kind in type(each).__mro__}
        if kinds.intersection(_SET_ACCUMULATION):
            trainer.accumulate_grad_batches = self.accumulated
        trainer.num_sanity_val_steps, loop.turns, loop.busiest = 0, None, None
        loop.val_loop.made_for, loop.val_loop.in_turns = None, False
        for results in loop._results, loop.val_loop._results:
            results.clear()
            results.epoch_values.close(0)
        trainer._logger_connector._first_loop_iter = None


def _append_to_its_file(logger: Any) -> None:
    """A CSVLogger begins by deleting what it finds, which here is the dead rank's log."""
    is_csv = any(kind.__name__ == "CSVLogger" for kind in type(logger).__mro__)
    if is_csv and (path := Path(logger.log_dir, "metrics.csv")).is_file():
        aside = path.rename(path.with_suffix(".kept"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            writer = logger.experiment
        with aside.rename(path).open(newline="", encoding="utf-8") as file:
            writer.metrics_keys = next(csv.reader(file), [])


def _is_stock(callback: Any) -> bool:
    """Whether Lightning's code keeps state in it. The user's own is left as it is."""
    kinds = (
        kind for kind in type(callback).__mro__ if kind.__name__ not in ("Callback", "Checkpoint")
    )
    return any(kind.__module__.partition(".")[0] in LIGHTNING for kind in kinds)


def follow_survivors(strategy: Any) -> None:
    """Any later call, of any Trainer, runs on the ranks that are left."""
    if dist.is_initialized() and dist.group.WORLD in regrouped:
        extend(strategy.cluster_environment, _Regrouped)


class _Regrouped(Base):
    @override
    def global_rank(self) -> int:
        return int(dist.group.WORLD.rank() if dist.group.WORLD else super().global_rank())

    @override
    def world_size(self) -> int:
        return int(dist.group.WORLD.size() if dist.group.WORLD else super().world_size())

    @override
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass
