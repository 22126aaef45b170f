"""Mixins for the training loops.

A resumed run does not use Lightning's restart logic. Its counters are set to the saved position,
and from there it goes on like a run that was never stopped.
"""

from collections import OrderedDict
from typing import Any

import torch

from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.mixins import extend, lightning_module_of
from fusedcomm.lightning.private import progress
from fusedcomm.lightning.private.fetcher import Fetcher
from fusedcomm.lightning.resume.run import Run

Base: Any = object


def _run(loop: Any) -> Run:
    run: Run = loop.trainer.strategy.run
    return run


class _CountingSource:
    """Tells the feed how many loaders there are, before Lightning prepares the first."""

    def __init__(self, source: Any, trainer: Any) -> None:
        self._source, self._trainer = source, trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def dataloader(self) -> Any:
        kind = lightning_module_of(self._trainer, "utilities").CombinedLoader
        loaders = self._source.dataloader()
        combined = loaders if isinstance(loaders, kind) else kind(loaders, "max_size_cycle")
        cycles = combined._mode == "max_size_cycle"
        self._trainer.strategy.run.feed.expect(len(combined.flattened), cycles)
        return loaders


class FitLoop(Base):
    def setup_data(self) -> None:
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        run = _run(self)
        if run.resume is not None:
            self._combined_loader_states_to_load = []  # rank 0's; the feed has each rank's
        source = self._data_source
        self._data_source = _CountingSource(source, self.trainer)
        try:
            with run.feed.driven():
                super().setup_data()
        finally:
            self._data_source = source
        if self._data_fetcher is not None and self._combined_loader is not None:
            self._end_at_shortest()
            if hasattr(self._data_fetcher, "batches"):  # not the one for `dataloader_iter`
                extend(self._data_fetcher, Fetcher)
                self._data_fetcher.run = run

    def _end_at_shortest(self) -> None:
        trainer, loader = self.trainer, self._combined_loader
        lengths = allgather_object(trainer.strategy.comm, self.max_batches, "the epoch's length")
        if min(lengths) == max(lengths):
            return
        _run(self).feed.warn_uneven([r for r, n in enumerate(lengths) if n == min(lengths)])
        self.max_batches = self._data_fetcher.length = min(lengths)
        loader.limits = [min(limit, self.max_batches) for limit in loader.limits]
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(self.max_batches * trainer.val_check_interval))

    def run(self) -> None:
        run = _run(self)
        if run.resume is not None:
            progress.set_epoch(self.trainer, run.resume.epoch, started=False)
            self.setup_data()
            if self._combined_loader is not None:
                run.take_position()
        super().run()

    @property
    def done(self) -> bool:
        resume = _run(self).resume
        if resume is not None and resume.stage in ("trained", "validated"):
            return False  # the last step was taken, but not what follows it
        return bool(super().done)

    def on_advance_start(self) -> None:
        run = _run(self)
        if run.resume is not None and run.resume.stage != "epoch_start":
            return
        run.begin_epoch()
        super().on_advance_start()
        self.trainer.strategy.parallel.follow_module()
        run.stage = "ready"

    def on_advance_end(self) -> None:
        run, loop, strategy = _run(self), self.epoch_loop, self.trainer.strategy
        strategy.parallel.check()
        if run.feed.deals_empty_shares:
            loop._results.fill_in({None}, "the end of the epoch")
        # Lightning ends the epoch when it stops early, but a resumed run has to finish it.
        stopped = self.trainer.should_stop or self.trainer.global_step == self.max_steps
        if stopped and not loop._num_ready_batches_reached():
            super().on_advance_end()
            return
        run.stage = "epoch_end"
        super().on_advance_end()
        run.epoch, run.stage = self.trainer.current_epoch, "epoch_start"

    def on_run_end(self) -> None:
        super().on_run_end()
        # A rank that waits in a collective of its own must meet a call, or it would only time out.
        self.trainer.strategy.comm.barrier("the end of training")
        self.trainer.strategy.timing.report(self.trainer)


class EpochLoop(Base):
    _validation_due: bool | None = None  # overrules Lightning's own reckoning

    def reset(self) -> None:
        if _run(self).resume is None:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        run = _run(self)
        resume = run.resume
        if resume is None:
            super().on_run_start(data_fetcher)
            return
        progress.restart_fetcher(self.trainer)
        run.continue_epoch()
        if resume.stage in ("trained", "validated"):
            self._validation_due = resume.stage == "trained" and resume.validation_due
            self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        with self.trainer.strategy.timing.step():
            self._train_on_shares(data_fetcher)

    def _train_on_shares(self, data_fetcher: Any) -> None:
        run, strategy = _run(self), self.trainer.strategy
        self.trainer._signal_connector.act_together()
        run.stage = "training"
        *earlier, last = run.feed.shares(self.batch_idx + 1)
        for share in earlier:
            with strategy.metric_sync.kept_local(share.some_empty):
                strategy.steps.weight = share.weight
                self._accumulate(data_fetcher)
        strategy.steps.weight = last.weight
        data_fetcher.emptied = not last.weight and strategy.lightning_module.automatic_optimization
        try:
            with strategy.metric_sync.kept_local(last.some_empty):
                super().advance(data_fetcher)
        except StopIteration:
            run.stage = "ready"
            raise

    def _accumulate(self, data_fetcher: Any) -> None:
        """Runs one more micro-batch within the coming batch, whose index and hooks it shares."""
        trainer, module = self.trainer, self.trainer.lightning_module
        call, batch_idx = lightning_module_of(trainer, "trainer.call"), self.batch_idx + 1
        batch = next(data_fetcher.iterator)[0]
        present = trainer.strategy.steps.weight != 0
        if present:
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        if present:
            _call_batch_hooks(trainer, call, "on_train_batch_start", batch, batch_idx)
        kwargs = self._build_kwargs(OrderedDict(), batch, batch_idx)
        output = self.automatic_optimization.accumulate(batch_idx, kwargs)
        if present:
            _call_batch_hooks(trainer, call, "on_train_batch_end", output, batch, batch_idx)

    def _broadcast_sigterm_tensor(self) -> None:
        pass  # `advance` has done this, for a signal to any rank

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self._validation_due is not None:
            return self._validation_due
        return bool(super()._should_check_val_fx(data_fetcher))

    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer, run = self.trainer, _run(self)
        due = torch.tensor(self._should_check_val_fx(data_fetcher), device="cpu")
        if trainer._val_check_time_interval is not None:  # the ranks' clocks differ
            trainer.strategy.comm.broadcast([due], 0, "whether to validate")
        run.stage, self._validation_due = "trained", bool(due)
        try:
            if self._validation_due:
                trainer._signal_connector.act_together()
            super().on_advance_end(data_fetcher)
        finally:
            self._validation_due = None
        run.stage = "ready"


class AutomaticOptimization(Base):
    def run(self, *args: Any) -> Any:
        output = super().run(*args)
        return {} if self.trainer.strategy.steps.skipped else output

    def accumulate(self, batch_idx: int, kwargs: Any) -> Any:
        closure = self._make_closure(kwargs, self.trainer.optimizers[0], batch_idx)
        with self.trainer.strategy.block_backward_sync():
            closure()
        _run(self).holds_gradients = True
        return closure.consume_result().asdict()

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Any:
        run = _run(self)
        held, run.holds_gradients = run.holds_gradients, False
        return None if held else super()._make_zero_grad_fn(batch_idx, optimizer)


def _call_batch_hooks(trainer: Any, call: Any, hook: str, *args: Any) -> None:
    """Lightning's own callbacks count or save whole batches, so they sit these out."""
    everyone = trainer.callbacks
    theirs = ("lightning.pytorch.", "pytorch_lightning.")
    trainer.callbacks = [
        callback
        for callback in everyone
        if callback not in trainer.checkpoint_callbacks
        and not getattr(callback, hook).__module__.startswith(theirs)
    ]
    try:
        call._call_callback_hooks(trainer, hook, *args)
    finally:
        trainer.callbacks = everyone
    call._call_lightning_module_hook(trainer, hook, *args)
