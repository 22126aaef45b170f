"""A mixin for the loop over an epoch's batches. It reports what happens to the position."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from typing_extensions import override

from fusedcomm.lightning.private import progress, same_bits
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.private.turns import Turns
from fusedcomm.lightning.state import bits


class EpochLoop(Base):
    own_attributes = ("resumption", "in_batch", "turns")

    resumption: Any = None  # until the first batch after it
    turns: Turns | None = None
    batches_run = 0  # without turns, in this fit
    busiest: int | None = None  # a device that has had every step, if some others have not
    validation_due: bool | None = None  # overrules Lightning's own reckoning

    @override
    def run(self, data_fetcher: Any) -> None:
        try:
            super().run(data_fetcher)
        finally:
            self.resumption = None

    @override
    def reset(self) -> None:
        if self.resumption is None or not self.resumption.point.in_epoch:
            super().reset()

    @override
    def on_run_start(self, data_fetcher: Any) -> None:
        run = self.trainer.strategy.run
        for rank in reversed(run.ranks.ranks):
            with run.ranks.turn(rank):
                fetcher = rank.loading[1]
                super().on_run_start(fetcher)
                if self.resumption is not None:
                    self.resumption.start_reading(fetcher)
        same_bits.prepare(run)
        run.ends.begin_epoch(unsure=run.recut is not None or run.ranks.size < run.comm.size)
        if self.resumption is not None:
            self.resumption.enter_epoch()

    @override
    def advance(self, data_fetcher: Any) -> None:
        strategy = self.trainer.strategy
        done = self.batch_idx + 1  # an epoch's first snapshot comes before its hooks
        if strategy.rescue and done and not done % self.trainer.accumulate_grad_batches:
            strategy.rescue.between_steps()
        strategy.watch.step[0] = strategy.steps.gradients.step = self.global_step
        strategy.timing.batch_starts()
        strategy.run.position.batch_starts()
        self.trainer._signal_connector.batch_starts()
        if self.resumption is not None:
            # Only for hooks to see. With no validation due, Lightning makes nothing of it.
            self._restarting, self.resumption = self.trainer.fit_loop.restarting, None
        self.validation_due = False if self._restarting else None
        try:
            with ExitStack() as self.in_batch:
                if strategy.run.ranks.apart:
                    if self.turns is None or self.turns.ranks is not strategy.run.ranks:
                        self.turns = Turns(self, strategy.run)
                    self.turns.advance()
                else:
                    super().advance(data_fetcher)
                    self.batches_run += 1
                    if bits.are_wanted() and self.batches_run.bit_count() == 1:  # ever more rarely
                        same_bits.review(strategy.run)
                        strategy.run.notices.warn(together=False)
        finally:
            self.validation_due = None

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        pass  # `on_advance_end` has done this, for a signal to any rank

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self.validation_due is not None:
            return self.validation_due
        return bool(super()._should_check_val_fx(data_fetcher))

    @contextmanager
    def validating(self) -> Iterator[None]:
        trainer, rescue = self.trainer, self.trainer.strategy.rescue
        if rescue is not None and not rescue.is_good_place:
            trainer._signal_connector.received_sigterm = False  # it is heard again later
        progress.raise_if_terminated(trainer)
        scheduled = not trainer.should_stop or progress.validation_due(trainer)
        with rescue.validating(not trainer.should_stop) if rescue else nullcontext():
            trainer.strategy.run.position.validation_starts(scheduled)
            yield

    @override
    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer = self.trainer
        position, signals = trainer.strategy.run.position, trainer._signal_connector
        position.batch_ended()
        timed = trainer._val_check_time_interval is not None  # the ranks' clocks differ
        by_clock = self._should_check_val_fx(data_fetcher) if timed else None
        due = signals.act_together(after_batch=True, validates=by_clock)
        timing = trainer.strategy.timing
        timing.batch_ends()
        if timing.logs and self.is_logging_step():
            timing.log_interval(trainer.loggers, self._batches_that_stepped)
        if not timed or (trainer.should_stop and trainer.fit_loop._can_stop_early):
            due = self._should_check_val_fx(data_fetcher)
        if self.busiest is not None and (due or self._is_training_done or trainer.should_stop):
            trainer.strategy.parallel.take_parameters_of(self.busiest)
            self.busiest = None
        with self.validating() if due else nullcontext():
            self.validation_due = due
            try:
                super().on_advance_end(data_fetcher)
            except lightning(trainer, "SIGTERMException"):
                if not trainer.validating:  # Lightning raises it last of all
                    position.validation_ended()
                raise
            finally:
                self.validation_due = None
        position.validation_ended()
        if due:
            signals.act_together()
            if self.turns is not None and trainer.strategy.run.ranks.apart:
                self.turns.warn()
            if not self._is_training_done:
                progress.raise_if_terminated(trainer)

    def is_logging_step(self) -> bool:
        trainer = self.trainer
        accumulates = trainer.lightning_module.automatic_optimization and self._should_accumulate()
        return not accumulates and bool(trainer._logger_connector.should_update_logs)
