"""Reads and sets where the Trainer is."""

from typing import Any

import torch

from fusedcomm.lightning.mixins import lightning_module_of
from fusedcomm.lightning.private.results import Entry, entries


def batches_done(trainer: Any) -> tuple[int, bool]:
    """How many batches of this epoch have been trained on, and whether another has begun."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    return current.processed, current.started > current.processed


def batch_is_ending(trainer: Any) -> bool:
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(current.processed > current.completed)


def validation_due(trainer: Any) -> bool:
    loop = trainer.fit_loop
    timed = trainer._val_check_time_interval is not None
    return not timed and bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def stock_position(checkpoint: dict[str, Any]) -> tuple[int, str, int, bool]:
    """The epoch, stage, batch count and end-of-data flag that Lightning's own counters imply."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    done, last = batches["current"]["processed"], batches["is_last_batch"]
    if epochs["processed"] > epochs["completed"]:
        return epochs["processed"] - 1, "epoch_end", done, last
    if epochs["started"] == epochs["processed"]:
        return epochs["processed"], "epoch_start", 0, False
    stage = "trained" if done > batches["current"]["completed"] else "validated"
    return epochs["processed"], stage if done else "epoch_start", done, last


def set_epoch(trainer: Any, epoch: int, started: bool) -> None:
    loop = trainer.fit_loop
    for tracker in loop.epoch_progress.current, loop.epoch_progress.total:
        tracker.ready = tracker.started = epoch + started
        tracker.processed = tracker.completed = epoch
    inner = loop.epoch_loop
    for each in (
        loop,
        inner,
        inner.val_loop,
        inner.automatic_optimization,
        inner.manual_optimization,
    ):
        each.on_iteration_done()  # which clears every flag of a restart


def set_batches(trainer: Any, in_epoch: int, last: bool, total: int | None) -> None:
    """A `total` of None keeps the count over all epochs, less what was begun and is redone."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if total is None:
        total = progress.total.processed
    progress.reset()
    progress.current.increment_by(in_epoch)
    progress.total.increment_by(total)
    progress.is_last_batch = last
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.reset_on_restart()


def total_batches(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def step_plateau_schedulers(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def restart_fetcher(trainer: Any) -> None:
    """Starts the loaders again, on the epoch and batch that have been set."""
    loop = trainer.fit_loop
    set_sampler_epoch = lightning_module_of(trainer, "loops.fit_loop")._set_sampler_epoch
    for loader in loop._combined_loader.flattened:
        set_sampler_epoch(loader, trainer.current_epoch)
    with trainer.strategy.run.feed.driven():
        iter(loop._data_fetcher)
    loop._data_fetcher.fetched += loop.epoch_loop.batch_progress.current.ready
    loop._data_fetcher._start_profiler = loop.epoch_loop._on_before_fetch
    loop._data_fetcher._stop_profiler = loop.epoch_loop._on_after_fetch


def takes_iterator(trainer: Any) -> bool:
    """Whether training_step fetches its own batches."""
    signatures = lightning_module_of(trainer, "utilities.signature_utils")
    step = trainer.lightning_module.training_step
    return bool(signatures.is_param_in_hook_signature(step, "dataloader_iter", explicit=True))


def validation_workers(trainer: Any) -> list[bool]:
    """For each validation loader, whether it has persistent workers running."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    loaders = combined.flattened if combined is not None else []
    persistent = (loader for loader in loaders if getattr(loader, "persistent_workers", False))
    return [loader._iterator is not None for loader in persistent]


def start_validation_workers(trainer: Any, running: list[bool]) -> None:
    """Starting them takes a random number, which the saved run had taken already."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if any(running):
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
        persistent = (loader for loader in loaders if getattr(loader, "persistent_workers", False))
        for loader, ran in zip(persistent, running, strict=False):
            if ran:
                iter(loader)


def logged(trainer: Any) -> dict[str, Any]:
    """The latest value of each metric, and the training metrics that are accumulating."""
    latest = trainer._logger_connector._callback_metrics
    accumulating = entries(trainer.fit_loop.epoch_loop._results)
    return {
        "latest": {k: v.detach().cpu() for k, v in latest.items() if isinstance(v, torch.Tensor)},
        "accumulating": {k: e for k, e in accumulating.items() if e["value"] is not None},
    }


def restore_latest(trainer: Any, latest: dict[str, torch.Tensor]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics |= {k: v.to(device) for k, v in latest.items()}


def restore_accumulating(trainer: Any, metrics: dict[str, tuple[Entry, bool]]) -> None:
    trainer._logger_connector._first_loop_iter = False  # or the next self.log would reset them
    for key, (entry, empty) in metrics.items():
        trainer.fit_loop.epoch_loop._results.add(key, entry, empty)


def wrapped_sampler(sampler: Any) -> Any:
    """The user's sampler inside Lightning's DistributedSamplerWrapper, or None."""
    wraps = type(sampler).__name__ == "DistributedSamplerWrapper"
    return getattr(sampler.dataset, "_sampler", None) if wraps else None
