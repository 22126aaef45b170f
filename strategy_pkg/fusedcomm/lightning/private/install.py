"""Puts the mixins on a Trainer."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from fusedcomm._autoload import LAUNCHER_VARIABLE
from fusedcomm._torch_needs import check_torch
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.lightning.arguments import check_name, describe
from fusedcomm.lightning.explain import failures
from fusedcomm.lightning.explain.watch import Watch, watch_of
from fusedcomm.lightning.metrics import EpochValues
from fusedcomm.lightning.mixins import extend, overriding
from fusedcomm.lightning.private import names
from fusedcomm.lightning.private.checkpoints import Checkpoints, Saving
from fusedcomm.lightning.private.data import Samplers
from fusedcomm.lightning.private.elastic import follow_torchrun, torchruns_store, under_torchrun
from fusedcomm.lightning.private.epoch_loop import EpochLoop
from fusedcomm.lightning.private.evaluation import EvaluationLoop
from fusedcomm.lightning.private.fit_loop import FitLoop
from fusedcomm.lightning.private.going_on import (
    fit_through_deaths,
    follow_survivors,
    wants_to_survive,
)
from fusedcomm.lightning.private.hooks import Profiler
from fusedcomm.lightning.private.names import Base
from fusedcomm.lightning.private.optimization import AutomaticOptimization, Optimization
from fusedcomm.lightning.private.rescuing import launching
from fusedcomm.lightning.private.results import LoggerConnector, Results
from fusedcomm.lightning.private.signals import Signals
from fusedcomm.lightning.ranks import place
from fusedcomm.lightning.rescue.survival import regrouped
from fusedcomm.lightning.state import bits
from fusedcomm.training.sync_batchnorm import convert_sync_batchnorm, revert_sync_batchnorm

_EPOCH_LOOP = "fit_loop.epoch_loop"
_EVALUATION_LOOPS = f"{_EPOCH_LOOP}.val_loop", "validate_loop", "test_loop"
# By their paths from the Trainer.
MIXINS: dict[str, Any] = {
    "": Saving,
    "fit_loop": FitLoop,
    _EPOCH_LOOP: EpochLoop,
    f"{_EPOCH_LOOP}.automatic_optimization": AutomaticOptimization,
    f"{_EPOCH_LOOP}.manual_optimization": Optimization,
    **dict.fromkeys(_EVALUATION_LOOPS, EvaluationLoop),
    **{f"{loop}._results": Results for loop in (_EPOCH_LOOP, *_EVALUATION_LOOPS)},
    "_checkpoint_connector": Checkpoints,
    "_data_connector": Samplers,
    "_logger_connector": LoggerConnector,
    "_signal_connector": Signals,
    "profiler": Profiler,
}


def extend_trainer(trainer: Any) -> None:
    names.check(trainer, MIXINS)
    for path, mixin in MIXINS.items():
        target = names.follow(trainer, path)
        extend(target, mixin)
        if mixin is Results:
            target.trainer, target.epoch_values = trainer, EpochValues()
    trainer.profiler.watched = trainer
    if type(trainer.strategy._layer_sync).__name__ == "TorchSyncBatchNorm":
        trainer.strategy._layer_sync = _SyncBatchNorm()


def evaluate_as_ddp_would(trainer: Any) -> None:
    """Lightning does without inference mode on gloo, and programs have come to rely on that."""
    if dist.get_default_backend_for_device(trainer.strategy.root_device) == "gloo":
        for loop in trainer.validate_loop, trainer.test_loop, trainer.predict_loop:
            loop.inference_mode = False


class Launching:
    """For a strategy. Lightning hands the Trainer to the launcher before it does anything else."""

    lightning_module: Any
    chosen_by_name: str | None = None
    # These two exist during a call of the Trainer's.
    during_call: ExitStack | None = None
    watch: Watch | None = None

    def _configure_launcher(self) -> None:
        check_torch()
        names.check_version(type(self))
        if under_torchrun(self):
            follow_torchrun(self)
        super()._configure_launcher()  # type: ignore[misc]
        extend(self.launcher, _Launcher)  # type: ignore[attr-defined]

    @property
    def distributed_sampler_kwargs(self: Any) -> dict[str, Any]:
        stock: dict[str, Any] = super().distributed_sampler_kwargs  # type: ignore[misc]
        differs = (
            under_torchrun(self) or place.current() is not None or dist.group.WORLD in regrouped
        )
        return stock | {"num_replicas": self.world_size} if differs else stock

    def setup_environment(self: Any) -> None:
        if under_torchrun(self) and not dist.is_initialized():
            device, timeout = self.root_device, self.options.timeout
            self.accelerator.setup_device(device)
            names.for_strategy(self, "_init_dist_connection")(
                self.cluster_environment,
                self.options.process_group_backend,
                store=torchruns_store(self.global_rank, self.world_size, timeout),
                timeout=timeout,
                device_id=None if device.type == "cpu" else device,
            )
        super().setup_environment()  # type: ignore[misc]

    def start_watch(self, comm: Communicator) -> None:
        """A collective."""
        if self.during_call is not None:
            self.during_call.close()  # the watch of a group that has lost ranks
            self.watch = watch_of(comm)
            self.during_call.enter_context(self.watch.running())

    def __repr__(self) -> str:
        # Lightning quotes this when it refuses the strategy of another of its packages.
        return describe(type(self))

    def attached_trainer(self) -> Any:
        return getattr(self.lightning_module, "_trainer", None)


class _Launcher(Base):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (trainer := kwargs.get("trainer")) is not None:
            names.check(trainer, MIXINS)  # before other ranks are started
            check_name(trainer.strategy.chosen_by_name, type(trainer))
            follow_survivors(trainer.strategy)
            bits.settle_threads(trainer.strategy.root_device)
        environment = getattr(self, "cluster_environment", None)
        if environment is not None and not environment.creates_processes_externally:
            os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
        with launching(trainer, args):
            return super().launch(partial(_run_on_rank, trainer, function), *args, **kwargs)


def _run_on_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    os.environ.pop(LAUNCHER_VARIABLE, None)
    if trainer is None:
        return function(*args, **kwargs)
    extend_trainer(trainer)
    evaluate_as_ddp_would(trainer)
    failures.forget()
    strategy = trainer.strategy
    with ExitStack() as during, overriding(strategy, during_call=during, watch=None):
        try:
            if wants_to_survive(trainer):
                return fit_through_deaths(trainer, args[0], partial(function, *args, **kwargs))
            return function(*args, **kwargs)
        except Exception as error:
            if strategy.timing is not None:
                strategy.timing.close()
            if strategy.watch is not None and failures.explain(error, strategy.watch):
                raise error.with_traceback(None) from None
            raise


def enable_no_backward_sync(fabric_strategy: Any) -> None:
    extend(fabric_strategy._backward_sync_control, _NoBackwardSync)


class _SyncBatchNorm:
    """Stands in for torch's, which refuses the CPU."""

    def apply(self, model: Any) -> Any:
        return convert_sync_batchnorm(model, world_communicator)

    def revert(self, model: Any) -> Any:
        return revert_sync_batchnorm(model)


class _NoBackwardSync(Base):
    def no_backward_sync(self, module: Any, enabled: bool) -> Any:
        return module.no_sync() if enabled else nullcontext()
