"""Puts the mixins on a Trainer, and takes them off again."""

from abc import ABC
from contextlib import nullcontext
from typing import Any

from fusedcomm.backend.world import world_communicator
from fusedcomm.lightning.mixins import extend, restore
from fusedcomm.lightning.private.connectors import Checkpoints, Loaders, Signals
from fusedcomm.lightning.private.evaluation import EvaluationLoop
from fusedcomm.lightning.private.loops import AutomaticOptimization, EpochLoop, FitLoop
from fusedcomm.lightning.private.results import Results
from fusedcomm.training.sync_batchnorm import convert_sync_batchnorm, revert_sync_batchnorm


def extend_trainer(trainer: Any) -> None:
    for target, mixin in _targets(trainer):
        extend(target, mixin)
    for loop in _logging_loops(trainer):
        loop._results.strategy = trainer.strategy
    if type(trainer.strategy._layer_sync).__name__ == "TorchSyncBatchNorm":
        trainer.strategy._layer_sync = _SyncBatchNorm()


def restore_trainer(strategy: Any) -> None:
    trainer = strategy.lightning_module and strategy.lightning_module._trainer
    if trainer is None:
        return
    for target, _ in _targets(trainer):
        restore(target)
    for loop in _logging_loops(trainer):
        vars(loop._results).pop("strategy", None)
    for config in strategy.lr_scheduler_configs:
        restore(config.scheduler)


def enable_no_backward_sync(fabric_strategy: Any) -> None:
    extend(fabric_strategy._backward_sync_control, _NoBackwardSync)


def _logging_loops(trainer: Any) -> list[Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return [epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def _targets(trainer: Any) -> list[tuple[Any, type]]:
    epoch_loop, *evaluation_loops = _logging_loops(trainer)
    return [
        (trainer.fit_loop, FitLoop),
        (epoch_loop, EpochLoop),
        (epoch_loop.automatic_optimization, AutomaticOptimization),
        *((loop, EvaluationLoop) for loop in evaluation_loops),
        *((loop._results, Results) for loop in _logging_loops(trainer)),
        (trainer._checkpoint_connector, Checkpoints),
        (trainer._data_connector, Loaders),
        (trainer._signal_connector, Signals),
    ]


class _SyncBatchNorm:
    """Stands in for torch's, which refuses the CPU."""

    def apply(self, model: Any) -> Any:
        return convert_sync_batchnorm(model, world_communicator)

    def revert(self, model: Any) -> Any:
        return revert_sync_batchnorm(model)


class _NoBackwardSync(ABC):  # noqa: B024 (for the same object layout as Lightning's class)
    def no_backward_sync(self, module: Any, enabled: bool) -> Any:
        return module.no_sync() if enabled else nullcontext()
