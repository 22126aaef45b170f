"""A mixin for the loop over epochs. It reports what happens to the position."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from typing_extensions import override

from fusedcomm.comm import CommError
from fusedcomm.lightning.data.source import length_of
from fusedcomm.lightning.mixins import extend, overriding
from fusedcomm.lightning.private import hosting, progress, same_bits
from fusedcomm.lightning.private.data import Fetcher
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.private.resumption import Resumption, epoch_of_loaders
from fusedcomm.lightning.ranks.place import as_rank
from fusedcomm.lightning.resume.record import Values
from fusedcomm.lightning.resume.run import Run, is_users
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.metric_states import even_out_lists

_BY_RANK = (
    "on_train_epoch_start asks for its rank and then sets or draws something, but runs only once "
    "on each device."
)
_UNEQUAL = (
    "The devices host unequal parts of {0} logical ranks, and so of their batches. Use a number of "
    "devices that divides {0}, or keep_global_batch=False."
)


class FitLoop(Base):
    own_attributes = ("resumption", "untuned")

    _combined_loader: Any
    _data_fetcher: Any
    is_the_fit = False  # whether the next `run` is the user's fit, and not a trial of the Tuner's
    is_running = False
    resumption: Resumption | None = None  # until the first epoch after it starts
    untuned: Values | None = None

    @property
    def current(self) -> Run:
        run: Run = self.trainer.strategy.run
        return run

    @override
    def setup_data(self) -> None:
        run, trainer = self.current, self.trainer
        if trainer.state.fn != "fit" or run is None or not _trains(trainer):
            super().setup_data()
            return
        if self._combined_loader is not None and (run.resuming or not self._should_reload_train_dl):
            return
        if run.resuming is not None:
            self._combined_loader_states_to_load = []  # they are loaded with the position
        reloads = run.resuming and trainer.reload_dataloaders_every_n_epochs
        at_saved_epoch = not reloads or trainer.current_epoch == epoch_of_loaders(run)
        with overriding(trainer.strategy, configures=False):
            hosting.set_up_training(self, super().setup_data, at_saved_epoch)
        run.batches_per_epoch = self.max_batches
        # Lightning has planned the epoch, and now each rank reads to its own end.
        for combined, fetcher in (rank.loading for rank in run.ranks.ranks if rank.feed.fetches):
            combined.agreed = None
            extend(fetcher, Fetcher)
            fetcher.length, fetcher.run = length_of(combined), run

    @override
    def teardown(self) -> None:
        run = self.current
        for _, fetcher in (rank.loading for rank in run.ranks.ranks[1:]) if run else ():
            if fetcher is not None:
                fetcher.teardown()
        if self._data_fetcher is not None and self._data_fetcher.iterator is None:
            self._data_fetcher = None  # its start has failed, and Lightning would ask its length
        super().teardown()

    @override
    def run(self) -> None:
        run, is_the_fit, self.is_the_fit = self.current, self.is_the_fit, False
        if not is_the_fit:
            with self.on_trial():
                super().run()
            return
        run.note_beginning()
        if (beginning := self.trainer.strategy.beginning) is not None:
            beginning.note(run)
        self.epoch_loop.batches_run = 0
        if run.resuming is None:
            alike = run.same_streams
            run.compare_streams()
            run.streams_parted = alike != run.same_streams and not run.setups.owners
        if self.untuned is not None:
            run.attributes.follow(self.untuned)
        self.untuned, self.is_running = None, True
        try:
            self.resumption = Resumption.place(run)
            self.trainer._signal_connector.agree_to_stop()
            super().run()
        except CommError as error:
            differs = (fault := run.comm.failure()) is not None and fault.kind == "mismatch"
            if differs and run.ranks.size > run.comm.size and run.ranks.size % run.comm.size:
                error.args = (f"{error} {_UNEQUAL.format(run.ranks.size)}",)
            raise
        finally:
            self.resumption, self.is_running = None, False
            run.position.fit_ends()
        # A rank that waits in a collective of its own must meet a call, or it would only time out.
        run.comm.barrier("the end of training")
        self.trainer.strategy.timing.report(self.trainer)
        same_bits.report(run)
        self.trainer.strategy.steps.gradients.events.sum_up()

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """A resume that is under way waits for the Tuner."""
        run, was_running = self.current, self.is_running
        resuming, run.resuming, self.is_running = run.resuming, None, True
        if not was_running and self.untuned is None:
            self.untuned = run.attributes.everything()
        if resuming is not None:
            self._combined_loader = None
        try:
            with overriding(run, on_trial=True):
                yield
        finally:
            run.resuming, self.is_running = resuming, was_running
            if resuming is not None:
                self._combined_loader, run.ranks_settled = None, False

    @property
    @override
    def done(self) -> bool:
        point, owed = (
            (self.resumption.point, self.resumption.record.owed) if self.resumption else (None, ())
        )
        if point and (point.batch_unfinished or owed) and not point.stopped:
            return False  # the last step was taken, but not what follows it
        return bool(super().done)

    @override
    def on_run_start(self) -> None:
        super().on_run_start()
        run = self.current
        if not run.ranks.apart and self.resumption is None:  # the option may have been refused
            run.notices.warn(together=False)
        self.trainer._signal_connector.agree_to_stop()

    @override
    def on_advance_start(self) -> None:
        run, resumption, self.resumption = self.current, self.resumption, None
        run.look_around()
        self.epoch_loop.resumption = resumption
        if resumption is not None and resumption.point.in_epoch:
            self.start_epoch()  # for which Lightning calls no hook in the middle of an epoch
            resumption.go_on()
        else:
            if resumption is not None:
                resumption.go_on()
                if self.done:  # as a hook that was still owed may decide
                    raise StopIteration
            run.holds_gradients = False  # of an accumulation that a hook has cut short
            run.recut = None
            run.position.epoch_starts()
            self.trainer._signal_connector.act_together()
            progress.raise_if_terminated(self.trainer)
            if (rescue := self.trainer.strategy.rescue) is not None:
                rescue.between_steps()
            self.setup_data()
            run.ranks.first.random_at["epoch"] = run.ranks.random()
            rates = resumption.keeping_rates() if resumption else nullcontext()
            with run.attributes.watching("epoch"), rates:
                self.start_epoch()
        run.compare_draws()
        run.ranks.look()  # for what the hooks have added
        self.trainer._signal_connector.agree_to_stop()
        self.trainer.strategy.parallel.follow_module()

    def start_epoch(self) -> None:
        run, trainer = self.current, self.trainer
        if not run.ranks.apart:
            super().on_advance_start()
            return
        for rank in reversed(run.ranks.ranks):
            with run.ranks.turn(rank):
                for loader in self._combined_loader.flattened:
                    lightning(trainer, "_set_sampler_epoch")(loader, trainer.current_epoch)
        hooked = any(is_users(o, "on_train_epoch_start") for o in [run.module, *trainer.callbacks])
        before = hooked and (run.attributes.everything(), run.ranks.random())
        assert self._combined_loader._flattened
        # Outside the turns, what it tells the first rank's samplers would reach the others' too.
        with (
            overriding(self._combined_loader, _flattened=[]),
            as_rank(run.comm.rank, run.comm.size) as at,
        ):
            super().on_advance_start()
        if before and at.asked:
            draws = not randomness.same(before[1], run.ranks.random())
            if draws or run.attributes.changed_since(before[0]) or run.ranks.loaders_were_edited():
                run.notices.add([_BY_RANK])

    @override
    def on_advance_end(self) -> None:
        run, loop, trainer = self.current, self.epoch_loop, self.trainer
        self._restarting = False  # or Lightning would leave out the plateau schedulers
        trainer.strategy.steps.gradients.settle()
        trainer.strategy.parallel.check()
        if run.ranks.apart or run.ends.was_uneven:
            loop._results.fill_in({None}, "the end of the epoch")
            even_out_lists(run.comm, run.metrics, "the end of the epoch")
        stopped = trainer.should_stop or 0 <= self.max_steps <= trainer.global_step
        if stopped and not loop._num_ready_batches_reached():
            run.position.training_stops()
        run.position.epoch_ends()
        try:
            super().on_advance_end()
        except lightning(trainer, "SIGTERMException"):  # which it raises last of all
            run.position.epoch_ended()
            raise
        run.position.epoch_ended()
        trainer._signal_connector.act_together()
        progress.raise_if_terminated(trainer)


def _trains(trainer: Any) -> bool:
    return bool(trainer.limit_train_batches != 0 and trainer.fit_loop._data_source.is_defined())
