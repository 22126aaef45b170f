"""Mixins for the objects through which the loops read their data."""

from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from fusedcomm.lightning.exact_eval import ExactShare
from fusedcomm.lightning.mixins import extend
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.resume.orders import whole_order
from fusedcomm.lightning.resume.shares import ceil_div
from fusedcomm.lightning.resume.source import length_of
from fusedcomm.lightning.resume.tap import untapped


class TrainingData:
    """Stands in for the source of the training loaders, to put them in the feed's care."""

    def __init__(self, source: Any, trainer: Any) -> None:
        self.source, self.trainer = source, trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def __reduce__(self) -> Any:
        return type(self.source), (self.source.instance, self.source.name)

    def dataloader(self) -> Any:
        kind, loaders = lightning(self.trainer, "CombinedLoader"), self.source.dataloader()
        combined = loaders if isinstance(loaders, kind) else kind(loaders, "max_size_cycle")
        extend(combined, Combined)
        combined.trainer, combined.feed = self.trainer, None
        return combined


class Combined(Base):
    """For the CombinedLoader of a fit. It iterates over the feed's sources, not the loaders."""

    own_attributes = ("trainer", "feed", "reads_ahead")

    @override
    def __iter__(self) -> Any:
        trainer = self.trainer
        if (
            trainer is None
            or trainer.state.fn != "fit"
            or trainer.fit_loop._combined_loader is not self
        ):
            self.feed = None
            return super().__iter__()
        if self.feed is None:
            self.feed = trainer.fit_loop.open_feed(self)
        self.feed.begin_epoch(trainer.current_epoch)
        inner = lightning(trainer, "CombinedLoader")(self.feed.sources, self._mode)
        inner.limits = self.limits
        self._iterator = iter(inner)._iterator
        self.reads_ahead = self.feed.may_deal and length_of(self) is None
        return self

    @override
    def __next__(self) -> Any:
        if self.feed is None:
            return super().__next__()
        self.feed.reads_ahead(self.reads_ahead)
        try:
            first = super().__next__()
        except StopIteration:
            self.feed.reads_ahead(False)
            raise
        if not self.feed.groups_batches:
            return first
        rest = islice(iter(super().__next__, None), self.feed.turns - 1)
        return [batch for batch, *_ in (first, *rest)], *first[1:]

    @override
    def __len__(self) -> int:
        return ceil_div(super().__len__(), self.feed.turns if self.feed else 1)

    @override
    def reset(self) -> None:
        for source in self.feed.sources if self.feed else ():
            source.close()
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}


class Fetcher(Base):
    """Ends the epoch on all ranks together."""

    own_attributes = ("feed",)

    @override
    def __next__(self) -> Any:
        try:
            item = super().__next__()
        except StopIteration:
            self.feed.agree_on_end(batches_left=0)
            raise
        left = self.feed.agree_on_end(batches_left=1 if self.done else 2)
        if left < 2:
            self.done, self.batches = True, []
        if left == 0:
            raise StopIteration
        self.feed.compare_first(item[0])
        return item


class EvaluationLoaders(Base):
    """For the data connector."""

    @override
    def _prepare_dataloader(self, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        strategy = self.trainer.strategy
        dataloader = untapped(dataloader) if isinstance(dataloader, DataLoader) else dataloader
        if mode != "train" and strategy.options.exact_eval and isinstance(dataloader, DataLoader):
            sampler = dataloader.sampler
            own = (
                type(sampler) is DistributedSampler and sampler.num_replicas == strategy.world_size
            )
            if own or self._requires_distributed_sampler(dataloader):
                users = getattr(dataloader.batch_sampler, "sampler", sampler)
                whole = whole_order(sampler) if own else users
                share = ExactShare(whole, strategy.global_rank, strategy.world_size)
                return lightning(self.trainer, "_update_dataloader")(dataloader, share, mode)
        return super()._prepare_dataloader(dataloader, shuffle, mode)
