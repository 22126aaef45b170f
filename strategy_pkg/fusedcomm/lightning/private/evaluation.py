"""A mixin for the validation and test loops."""

from typing import Any

Base: Any = object

_END = "the last batch has run; with exact_eval, ranks may run unequal numbers of batches"


class EvaluationLoop(Base):
    """With exact_eval, metrics are reduced only once every rank has run all of its batches."""

    def run(self) -> Any:
        outputs = super().run()
        self.trainer.strategy.comm.barrier("the end of evaluation")  # as at the end of training
        return outputs

    def on_run_start(self) -> None:
        self._loaders_seen: set[int | None] = set()
        super().on_run_start()

    def _evaluation_step(self, batch: Any, batch_idx: int, loader: int, *args: Any) -> None:
        self._loaders_seen.add(loader if self._indexed else None)
        super()._evaluation_step(batch, batch_idx, loader, *args)

    def _store_dataloader_outputs(self) -> None:
        if not self.trainer.strategy.options.exact_eval:
            super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        if self.trainer.strategy.options.exact_eval:
            loaders: list[int | None] = [*range(self.num_dataloaders)] if self._indexed else [None]
            self._results.fill_in(set(loaders) - self._loaders_seen, _END)
            self._has_run = not self.trainer.sanity_checking
            for loader in loaders:
                self._results.dataloader_idx = loader
                super()._store_dataloader_outputs()
        return super().on_run_end()

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.trainer.strategy.run.stage = "validated"
        super()._on_evaluation_end(*args, **kwargs)

    @property
    def _indexed(self) -> bool:
        return bool(self._is_sequential and self.num_dataloaders > 1)
