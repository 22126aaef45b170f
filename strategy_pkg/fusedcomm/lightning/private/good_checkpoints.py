"""Keeps weights that are not finite from replacing or removing a checkpoint."""

import warnings
from typing import Any

import fsspec
from typing_extensions import override

from fusedcomm.lightning.mixins import extend
from fusedcomm.lightning.private.names import Base, model_checkpoints
from fusedcomm.lightning.state.finite import finite_parameters
from fusedcomm.training.finite import not_finite


class Guard:
    """For one fit."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.said = trainer, set[str]()
        self.finite = finite_parameters(trainer.lightning_module)
        self.keepers = [(keeper, type(keeper)) for keeper in model_checkpoints(trainer)]
        for keeper, _ in self.keepers:
            extend(keeper, _ModelCheckpoint)

    def close(self) -> None:
        """After the `on_exception` hooks, which may save too. `lets_write` goes on working."""
        while self.keepers:
            keeper, kind = self.keepers.pop()
            keeper.__class__ = kind

    def lets_save(self) -> bool:
        """A collective, for ModelCheckpoint."""
        refuses = self.trainer.is_global_zero and self.refuses("ModelCheckpoint saves nothing")
        return not self.trainer.strategy.broadcast(refuses)

    def lets_write(self, path: Any) -> bool:
        """On the rank that writes. A new file does no harm, and may help to find the cause."""
        filesystem, inner_path = fsspec.core.url_to_fs(str(path))
        exists = self.trainer.strategy.writer.is_changing(path) or filesystem.exists(inner_path)
        return not (exists and self.refuses(f"{str(path)!r} is not overwritten"))

    def refuses(self, consequence: str) -> bool:
        if (names := self.spoilt()) and consequence not in self.said:
            self.said.add(consequence)
            warnings.warn(
                f"At step {self.trainer.global_step} the weights of {names[0]!r} are NaN or "
                f"infinite. For as long as they are, {consequence}. Resume from the last "
                'checkpoint, perhaps with nonfinite="skip".',
                RuntimeWarning,
                stacklevel=1,
            )
        return bool(names)

    def spoilt(self) -> list[str]:
        named = self.trainer.lightning_module.named_parameters()
        return not_finite({name: p for name, p in named if name in self.finite})


class _ModelCheckpoint(Base):
    """These two also keep its books, move its link and remove its older files."""

    @override
    def _save_topk_checkpoint(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not self.save_top_k or _may_save(trainer):
            super()._save_topk_checkpoint(trainer, *args, **kwargs)

    @override
    def _save_last_checkpoint(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not self.save_last or _may_save(trainer):
            super()._save_last_checkpoint(trainer, *args, **kwargs)


def _may_save(trainer: Any) -> bool:
    """After a failed teardown, the callback may go on to serve another Trainer."""
    guard = getattr(trainer.strategy, "guard", None)
    return not isinstance(guard, Guard) or guard.lets_save()
