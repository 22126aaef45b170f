"""A mixin for the validation and test loops."""

from contextlib import nullcontext
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from typing_extensions import override

from fusedcomm.lightning.data.padding import Padding, is_known, reads_padding
from fusedcomm.lightning.private import hosting
from fusedcomm.lightning.private.data import Made
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.private.progress import persistent_loaders, raise_if_terminated
from fusedcomm.lightning.private.shared_step import SharedStep
from fusedcomm.lightning.private.validation_turns import InTurns, takes_turns
from fusedcomm.lightning.ranks.hosted import Sharing
from fusedcomm.lightning.resume.run import Run
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.metric_states import even_out_lists, find_metrics

_END = "the last batch has run; with exact_eval, ranks may run unequal numbers of batches"
_DRAWS = "The devices share out a validation that draws random numbers, so those differ."


class EvaluationLoop(Base):
    """With exact_eval, metrics are reduced only once every rank has run all of its batches."""

    own_attributes = ("paddings", "made_for", "own_buffers")

    _combined_loader: Any
    paddings: dict[int, Padding]  # by the loader's number
    made_for: tuple[Any, bool] | None = None  # which logical ranks, and whether to take turns
    in_turns = False
    own_buffers: dict[Any, list[Any]]  # which no broadcast has made alike, as in an accumulation
    caller: str | None = None  # the hook inside which it runs, as under the Tuner

    @property
    def fit(self) -> Run | None:
        return self.trainer.strategy.run if self.trainer.state.fn == "fit" else None

    @override
    def setup_data(self) -> None:
        if (run := self.fit) is None:
            self.set_up_own()
            return
        wanted = run.ranks, takes_turns(run) and not self.takes_iterator()
        stands = self._combined_loader is not None and not self._should_reload_val_dl
        if stands and (wanted == self.made_for or (not run.ranks.apart and not self.in_turns)):
            return
        again = stands or bool(run.resuming and run.resuming.record.loaded_at[1] is not None)
        running = stands and any(each._iterator for each in persistent_loaders(self.trainer))
        loaded_at, self._combined_loader = self._last_val_dl_reload_epoch, None
        self.made_for, self.in_turns = wanted, wanted[1] and self.set_up_turns(run, again)
        if not self.in_turns:
            with run.setups.of_the_process(), hosting.calling_factory(run, "validation", again):
                self.set_up_own()
        if stands:
            self._last_val_dl_reload_epoch = loaded_at
        for loader in persistent_loaders(self.trainer) if running else ():
            with run.ranks.keeping_streams():  # which starting them has drawn from already
                iter(loader)

    def set_up_own(self) -> None:
        super().setup_data()
        if self._combined_loader is not None:
            self.set_padding_apart(self._combined_loader)

    def set_up_turns(self, run: Run, again: bool) -> bool:
        """Returns False if the loaders cannot be made for logical ranks."""
        source, parts = self._data_source, []
        made, sure = hosting.ask_for_loaders(run, source, "validation", again)
        side_by_side = made[0]._mode != "sequential" and len(made[0].flattened) > 1
        if side_by_side or not (
            sure or hosting.can_host(run, made[0].flattened, must_differ=False)
        ):
            return False
        for rank in reversed(run.ranks.ranks):
            self._combined_loader, self._data_source = None, Made(source, made[rank.slot])
            try:
                with hosting.preparing(run, rank):
                    self.set_up_own()
            finally:
                self._data_source = source
            parts.insert(0, (self._combined_loader.flattened, self._max_batches, self.paddings))
        loaders = [
            InTurns(run, [(own[n], limits[n], padded.get(n)) for own, limits, padded in parts])
            for n in range(self.num_dataloaders)
        ]
        self._combined_loader.flattened, self._max_batches = (
            loaders,
            [each.limit for each in loaders],
        )
        return True

    def takes_iterator(self) -> bool:
        module, has = (
            self.trainer.lightning_module,
            lightning(self.trainer, "is_param_in_hook_signature"),
        )
        step = module.test_step if self.trainer.testing else module.validation_step
        return bool(has(step, "dataloader_iter", explicit=True))

    def set_padding_apart(self, combined: Any) -> None:
        loaders = list(combined.flattened)
        apart = (self._is_sequential or len(loaders) == 1) and not self.takes_iterator()
        self.paddings = {}
        for number, loader in enumerate(loaders):
            if not reads_padding(loader) or self._max_batches[number] < len(loader):
                continue
            if apart and is_known(loader):
                self.paddings[number] = padding = Padding(loader)
                loaders[number] = padding.loader
                self._max_batches[number] += padding.added
            else:
                rank_zero_warn(
                    f"Evaluation loader {number} repeats samples to give all ranks equally many. "
                    "They count twice, since a sampler with its own order, loaders that are read "
                    "side by side, or a step that takes the iterator hides which ones they are."
                )
        combined.flattened = loaders

    @override
    def on_run_start(self) -> None:
        self.loaders_seen: set[int | None] = set()
        super().on_run_start()
        # After the hooks, as under DDP, since they may swap in averaged buffers.
        if (parallel := self.trainer.strategy.parallel) is not None:
            self.trainer.strategy.run.ranks.buffers_are_shared |= parallel.before_forward(False)
        differ = (run := self.fit) and self.in_turns and not run.ranks.buffers_are_shared
        self.own_buffers = run.ranks.variables.unequal_buffers() if run and differ else {}

    @override
    def run(self) -> Any:
        self.caller = self.trainer.lightning_module._current_fx_name
        outputs = super().run()
        self.trainer.strategy.comm.barrier("the end of evaluation")  # as at the end of training
        if self.fit is not None and self.caller is None:
            self.fit.compare_draws()
        return outputs

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, loader: int, *args: Any) -> None:
        self.loaders_seen.add(loader if self.indexed else None)
        run = self.fit
        with run.watching("validation_step") if run else nullcontext():
            if run and self.in_turns:
                self.step_in_turns(run, batch, batch_idx, loader, *args)
            else:
                watches = (
                    run and run.ranks.apart and not (batch_idx or self.trainer.sanity_checking)
                )
                before = run.ranks.random() if run and watches else None
                self.step_alone(batch, batch_idx, loader, *args)
                if run and before and not randomness.same(before, run.ranks.random()):
                    run.ranks.inexact.add(_DRAWS)
        if not self.batch_progress.is_last_batch:
            self.heed_signals(busy=True)

    def step_alone(self, batch: Any, batch_idx: int, loader: int, *args: Any) -> None:
        counts = self.paddings[loader].counts(batch_idx) if loader in self.paddings else None
        if counts is None:
            super()._evaluation_step(batch, batch_idx, loader, *args)
            return
        with SharedStep(self.trainer, uneven=True) as step, step.turn(counts):
            super()._evaluation_step(batch, batch_idx, loader, *args)

    def step_in_turns(self, run: Run, turns: list[Any], *args: Any) -> None:
        alone = run.communicates.get("validation_step") is False
        uneven = any(counts is not None for _, _, counts in turns)
        # What a validation adds up by hand is to cover all of the device's samples.
        with SharedStep(self.trainer, uneven) as step, run.ranks.round(Sharing.EVERYTHING):
            for rank, batch, counts in reversed(turns):
                run.ranks.switch(rank)
                turn = step.turn(counts is not False, not rank.slot, rank is turns[0][0])
                buffers = run.ranks.variables.showing(self.own_buffers, rank.slot)
                with turn, buffers, run.ranks.identity() if alone else nullcontext():
                    super()._evaluation_step(batch, *args)

    @override
    def _on_evaluation_epoch_end(self) -> None:
        with self.fit.watching("validation_end") if self.fit else nullcontext():
            super()._on_evaluation_epoch_end()

    def heed_signals(self, busy: bool) -> None:
        """A rank that has run out of batches stays to answer those that have not."""
        trainer = self.trainer
        while trainer.state.fn == "fit" and not trainer.sanity_checking:
            anyone_is = trainer._signal_connector.act_while_validating(busy)
            raise_if_terminated(trainer)
            if busy or not anyone_is:
                return

    @override
    def _store_dataloader_outputs(self) -> None:
        if not self.trainer.strategy.options.exact_eval:
            self.heed_signals(busy=False)
            if self.fit and self.in_turns:
                even_out_lists(self.fit.comm, self.fit.metrics, _END)
            super()._store_dataloader_outputs()

    @override
    def on_run_end(self) -> Any:
        if self.trainer.strategy.options.exact_eval:
            self.heed_signals(busy=False)
            loaders: list[int | None] = [*range(self.num_dataloaders)] if self.indexed else [None]
            self._results.fill_in(set(loaders) - self.loaders_seen, _END)
            metrics = find_metrics(self.trainer.lightning_module, self.trainer.callbacks)
            even_out_lists(self.trainer.strategy.comm, metrics, _END)
            self._has_run = not self.trainer.sanity_checking
            for loader in loaders:
                self._results.dataloader_idx = loader
                super()._store_dataloader_outputs()
        return super().on_run_end()

    @property
    def indexed(self) -> bool:
        return bool(self._is_sequential and self.num_dataloaders > 1)
