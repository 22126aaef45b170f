"""Applies a plan to the Trainer, in place of Lightning's restart logic.

`place` sets the counters, before `on_train_start`. `go_on` restores everything else, just before
the first epoch. `enter_epoch` finishes the batch in which the checkpoint was saved.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.private import hooks, hosting, progress, same_bits
from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.ranks.hosted import LogicalRank
from fusedcomm.lightning.resume import restoring
from fusedcomm.lightning.resume.plan import World, plan
from fusedcomm.lightning.resume.position import Point
from fusedcomm.lightning.resume.recording import goes_on_reading
from fusedcomm.lightning.resume.run import Resuming, Run, is_users
from fusedcomm.lightning.state import own_state, randomness, reloading

_EPOCH_START, _LOAD = "on_train_epoch_start", "on_load_checkpoint"


def epoch_of_loaders(run: Run) -> int:
    """In which the first run had last asked for its training loaders."""
    assert run.resuming is not None
    point, (loaded, _) = run.resuming.record.point, run.resuming.record.loaded_at
    epoch = point.epoch + (point.stage == "epoch_end")
    every = run.trainer.reload_dataloaders_every_n_epochs
    return epoch if not every else epoch - epoch % every if loaded is None else loaded


def _pass_epoch(point: Point) -> int:
    """The epoch of the loaders' latest pass."""
    return point.epoch - (point.stage == "epoch_start" and not goes_on_reading(point))


def _world(run: Run) -> World:
    """A collective."""
    trainer, mine = run.trainer, [rank.feed.shapes for rank in run.ranks.real]
    return World(
        run.comm.size,
        [shapes for theirs in allgather_object(run.comm, mine, "resuming") for shapes in theirs],
        run.accumulation_setting,
        run.stretch,
        trainer.num_training_batches,
        trainer.max_steps - trainer.global_step if trainer.max_steps >= 0 else None,
        trainer.max_epochs if trainer.max_epochs >= 0 else None,
    )


class Resumption:
    @classmethod
    def place(cls, run: Run) -> "Resumption | None":
        if run.resuming is None:
            return None
        trainer, loop, point = run.trainer, run.trainer.fit_loop, run.resuming.record.point
        progress.set_epoch(trainer, point.epoch + (point.stage == "epoch_end"), started=False)
        run.attributes.restore()
        if not run.ranks_settled:
            loop._combined_loader = None
        with progress.at_epoch(trainer, epoch_of_loaders(run)):
            loop.setup_data()
        return None if loop._combined_loader is None else cls(run, run.resuming)

    def __init__(self, run: Run, resuming: Resuming) -> None:
        self.run, self.trainer = run, run.trainer
        self.resuming, self.record = resuming, resuming.record
        self.plan = plan(self.record, _world(run))
        self.point = self.plan.point
        self.device = self.record.for_device(run.comm.rank, run.comm.size)
        survival = self.trainer.strategy.survival
        goes_on = survival is not None and survival.verdict is not None
        run.notices.summary = survival.news(self.record) if goes_on else self.plan.summary
        run.notices.add(self.plan.inexact)
        progress.set_counters(self.trainer, self.point)
        restoring.restore_flags(run, self.record)
        # Now as well as in `go_on`, which a run that has no epoch left never reaches.
        own_state.restore_tensors(run.module, resuming.weights)
        restoring.restore_tensors(run, self.record)
        self.load_validation_data()
        val_loop = self.trainer.fit_loop.epoch_loop.val_loop
        val_loop._seen_batches_per_dataloader.update(self.device.validated)
        latest = {name: value.to(run.module.device) for name, value in self.device.latest.items()}
        self.trainer._logger_connector._callback_metrics |= latest
        if not run.ranks.apart:  # or else the line waits for the first batch, to say how it runs
            run.notices.say()

    def load_validation_data(self) -> None:
        trainer, loaded = self.trainer, self.record.loaded_at[1]
        if loaded is not None or any(self.device.validation_workers):
            with progress.at_epoch(trainer, trainer.current_epoch if loaded is None else loaded):
                trainer.validating, loop = True, trainer.fit_loop.epoch_loop.val_loop
                if trainer.reload_dataloaders_every_n_epochs:  # the sanity check's are of today
                    loop._combined_loader = None
                loop.setup_data()
                trainer.training = True

    def go_on(self) -> None:
        run, trainer, record, point = self.run, self.trainer, self.record, self.point
        run.resuming, run.resumed, run.shuffled_like = None, record, record
        run.loaded, run.recut = self.resuming.loaded, self.plan.recut
        own_state.restore_tensors(run.module, self.resuming.weights)
        if point.in_epoch:
            self.start_epoch_again()
            trainer.accumulate_grad_batches = self.plan.accumulation
        run.attributes.restore()
        restoring.restore_flags(run, record)
        # Starting a loader takes random numbers, so this comes before the streams are restored.
        for rank in reversed(run.ranks.real):
            with run.ranks.turn(rank):
                self.start_loaders(rank)
        run.ends.was_uneven = any(each.ended is not None for each in record.ranks.values())
        running = self.device.validation_workers
        for loader, ran in zip(progress.persistent_loaders(trainer), running, strict=False):
            if ran:
                iter(loader)
        same_bits.prepare(run)
        run.notices.add(restoring.restore_state(run, record, self.plan))
        run.ranks.take_draws()
        run.ranks.inexact.clear()  # of what was drawn and set before that
        if point.in_epoch or record.owed:
            trainer._logger_connector._first_loop_iter = False  # or `self.log` would reset them
            for key, (entry, empty) in restoring.accumulating(run, record).items():
                trainer.fit_loop.epoch_loop._results.add(key, entry, empty)
        run.position.resumed(point, bool(record.gradients))
        if point.stage == "epoch_end":
            self.finish_epoch()
        if not point.in_epoch:
            self.warn()

    def start_epoch_again(self) -> None:
        """The hooks set what no checkpoint holds. What one does hold is loaded over that."""
        run, trainer = self.run, self.trainer
        needless = tuple(
            lightning(trainer, f"LearningRate{each}") for each in ("Finder", "Monitor")
        )
        owners = [owner for _, owner in hooks.owners_of(trainer, _EPOCH_START) if owner is not None]
        owners = [
            o for o in [trainer.progress_bar_callback, *owners] if o and not isinstance(o, needless)
        ]
        saved = self.record.for_rank(run.ranks.first.number)
        states = [
            each.random_at.get("epoch") for each in [saved, *self.record.ranks.values()] if each
        ]
        if state := next(filter(None, states), None):
            run.ranks.restore_random(state)
        run.ranks.first.random_at["epoch"] = run.ranks.random()
        acts = any(owner is not trainer.progress_bar_callback for owner in owners)
        with self.loaded_afterwards(owners) if acts else nullcontext():
            for owner in owners:
                run.notices.add(hooks.call_apart(trainer, owner, _EPOCH_START))
        if acts and run.ranks.apart:  # what has just been loaded has reached all of its ranks
            hosting.load_users_state(run, self.resuming, [])

    @contextmanager
    def loaded_afterwards(self, owners: list[Any]) -> Iterator[None]:
        run, trainer = self.run, self.trainer
        same = self.record.logical_ranks == run.ranks.size
        checkpoint = self.resuming.as_seen_by(run.ranks.first.number if same else 0)
        stateful = [each for each in [*trainer.callbacks, trainer.datamodule] if each is not None]
        kinds = [schedule["kind"] for schedule in self.record.schedules]
        schedules = checkpoint.get("lr_schedulers", [])
        with (
            reloading.keeping_optimizers(trainer, kinds, schedules, run.notices.add),
            reloading.keeping_tensors(run.module, checkpoint["state_dict"]),
            reloading.keeping_states(stateful, run.loaded),
            run.attributes.repeating("epoch"),
        ):
            yield
            if any(is_users(owner, _EPOCH_START) for owner in owners):
                with reloading.keeping_layers(run.module):
                    again = reloading.copy_checkpoint(checkpoint)
                    for owner in [run.module, *trainer.callbacks]:
                        if is_users(owner, _LOAD):
                            run.notices.add(hooks.call_apart(trainer, owner, _LOAD, again))

    def start_loaders(self, rank: LogicalRank) -> None:
        run, point, (combined, fetcher) = self.run, self.point, rank.loading
        for loader in combined.flattened:
            lightning(self.trainer, "_set_sampler_epoch")(loader, _pass_epoch(point))
        own = restoring.own_of(run, self.record, rank) if self.plan.same_places else None
        ended = own.ended if own and goes_on_reading(point) else None
        live, cycles = goes_on_reading(point) and ended is None, combined._mode == "max_size_cycle"
        entries = restoring.loader_entries(run, self.resuming, self.plan, cycles)
        with randomness.rewound(None):
            for source, entry in zip(rank.feed.sources, entries, strict=True):
                source.passes = entry["passes"]
                run.notices.add(source.seek(entry, own is not None, live))
                source.resumed = None if live else entry
            rank.feed.hold(False)
            if live:
                if state := own and own.random_at.get("read_ahead"):
                    randomness.restore(state, rank.feed.generators)
                iter(fetcher)
                read = restoring.batches_read(entries) if own else point.batches
                fetcher.fetched += read - point.batches  # Lightning adds the rest
                combined._iterator._idx += read
                if cycles:
                    combined._iterator._consumed = [entry["passes"] > 1 for entry in entries]
        rank.feed.ended = ended

    def call_owed(self, *args: Any) -> None:
        hook = hooks.ROUNDS[self.point.stage]
        savers = {each.state_key: each for each in self.trainer.checkpoint_callbacks}
        for name, owner in hooks.owners_of(self.trainer, hook):
            if (owner := savers.get(name, owner)) is not None and name in self.record.owed:
                self.run.notices.add(hooks.call_apart(self.trainer, owner, hook, *args))

    def finish_epoch(self) -> None:
        trainer, connector = self.trainer, self.trainer._logger_connector
        with progress.at_epoch(trainer, self.point.epoch):
            if self.record.owed:
                connector.epoch_end_reached()
                self.call_owed()
                connector.on_epoch_end()
                connector.reset_results()
            trainer.fit_loop.epoch_loop.update_lr_schedulers(
                "epoch", update_plateau_schedulers=True
            )
        self.point = replace(self.point, stage="epoch_start", epoch=self.point.epoch + 1)

    @contextmanager
    def keeping_rates(self) -> Iterator[None]:
        """A callback that makes a scheduler again, as SWA does, must not move the learning rate."""
        trainer = self.trainer
        before = [config.scheduler for config in trainer.lr_scheduler_configs]
        rates = [(group, group.get("lr")) for o in trainer.optimizers for group in o.param_groups]
        yield
        saved = {schedule["kind"] for schedule in self.record.schedules}
        new = (c.scheduler for c in trainer.lr_scheduler_configs if c.scheduler not in before)
        if not before and any(type(scheduler).__name__ in saved for scheduler in new):
            for group, rate in rates:
                group["lr"] = rate

    def start_reading(self, fetcher: Any) -> None:
        """In a rank's turn. Lightning takes a resumed run's loaders for started."""
        point = self.point
        if not point.in_epoch and point.epoch > 0 and self.trainer.fit_loop.is_resuming:
            iter(fetcher)

    def enter_epoch(self) -> None:
        trainer, point, loop = self.trainer, self.point, self.trainer.fit_loop.epoch_loop
        fetcher = trainer.fit_loop._data_fetcher
        if not point.in_epoch:
            return
        if point.stage == "stepped":
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if point.last_batch:
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if point.stage == "validated":
            trainer.validating = True
            self.call_owed()
            trainer.training = True
        elif point.batch_unfinished:  # the batch itself is gone
            self.call_owed(self.device.outputs, None, point.batches - 1)
        self.warn()
        if point.batch_unfinished:
            due = point.validation_due
            loop.validation_due = progress.validation_due(trainer) if due is None else due
            loop.on_advance_end(fetcher)

    def warn(self) -> None:
        if not self.run.ranks.apart:
            self.run.notices.warn(together=True)
