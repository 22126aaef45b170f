"""Mixins for the objects through which the loops read their data."""

import sys
import warnings
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.data.ends import Batch
from fusedcomm.lightning.data.exact_eval import ExactShare
from fusedcomm.lightning.data.orders import whole_order
from fusedcomm.lightning.data.source import length_of
from fusedcomm.lightning.data.tap import untapped
from fusedcomm.lightning.mixins import extend
from fusedcomm.lightning.private.names import Base, lightning
from fusedcomm.lightning.private.shared_step import SharedStep
from fusedcomm.lightning.ranks import copies, place
from fusedcomm.lightning.resume import restoring
from fusedcomm.lightning.resume.run import Run
from fusedcomm.lightning.state.weightless import emptied
from fusedcomm.training.state import broadcast_object

_SHARED = "A loader cannot be copied for each logical rank, so they all read the same one."


class Made:
    """Stands in for the source of some loaders, which has been asked for them already."""

    def __init__(self, source: Any, made: Any) -> None:
        self.source, self.made = source, made

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def __reduce__(self) -> Any:
        return type(self.source), (self.source.instance, self.source.name)

    def dataloader(self) -> Any:
        return self.made


class TrainingData(Made):
    """Puts the training loaders in a feed's care, and asks for them unless they are `made`."""

    def __init__(self, source: Any, run: Run, made: Any, shared: set[int]) -> None:
        super().__init__(source, made)
        self.run, self.shared = run, shared

    def dataloader(self) -> Any:
        kind, loaders = lightning(self.run.trainer, "CombinedLoader"), self.made
        if loaders is None:
            with self.run.watching("loaders"):
                loaders = self.source.dataloader()
        combined = loaders if isinstance(loaders, kind) else kind(loaders, "max_size_cycle")
        extend(combined, Combined)
        combined.run, combined.shared = self.run, self.shared
        combined.feed = combined.agreed = None
        return combined


class Combined(Base):
    """For the CombinedLoader of a fit. It iterates over the feed's sources, not the loaders."""

    own_attributes = ("run", "shared", "feed", "reads_ahead", "agreed")

    run: Run
    feed: Any
    agreed: int | None = None  # the epoch's length on all ranks, while Lightning plans by it

    @override
    def __iter__(self) -> Any:
        run, trainer = self.run, self.run.trainer
        if trainer.state.fn != "fit" or trainer.fit_loop._combined_loader is not self:
            self.feed = self.agreed = None
            return super().__iter__()
        if first := self.feed is None:
            self.open()
        self.feed.begin_epoch()
        inner = lightning(trainer, "CombinedLoader")(self.feed.sources, self._mode)
        inner.limits = self.limits
        with run.watching("loaders"):
            self._iterator = iter(inner)._iterator
        self.reads_ahead = self.feed.fetches and length_of(self) is None
        if first:
            self.agree_on_length()
        return self

    def open(self) -> None:
        """Lightning has prepared the loaders, and has yet to ask for their joint length."""
        run, trainer, prepared = self.run, self.run.trainer, list(self.flattened)
        loaders, self.feed = prepared, run.feed
        try:
            common = [trainer, run.module, trainer.datamodule]
            if run.ranks.current.slot:
                loaders = [copies.own_copy(loader, common, self.shared) for loader in prepared]
        except Exception:
            run.notices.add([_SHARED])
        self.feed.open(loaders)
        if record := run.resuming.record if run.resuming else run.shuffled_like:
            restoring.restore_shapes(run, record)
        limits, parse = list(self.limits), lightning(trainer, "_parse_num_batches")
        for number, source in enumerate(self.feed.sources):
            if (length := length_of(source)) != length_of(prepared[number]):
                limits[number] = parse(trainer.state.stage, length, trainer.limit_train_batches)
        self.flattened, self.limits = [source.loader for source in self.feed.sources], limits

    def agree_on_length(self) -> None:
        """The device's first rank comes last, and speaks for all."""
        ranks = self.run.ranks
        if ranks.current.slot:
            self.agreed = length_of(self) and sys.maxsize
            return
        for rank in ranks.ranks[1:]:
            rank.loading[0].agreed = None
        lengths = [length_of(rank.loading[0] if rank.slot else self) for rank in ranks.real]
        self.agreed = self.run.ends.length(lengths, idles=self.feed.fetches)

    @override
    def __next__(self) -> Any:
        if self.feed is None:
            return super().__next__()
        self.feed.reads_ahead(self.reads_ahead)
        try:
            with self.run.watching("loaders"):
                return super().__next__()
        except StopIteration:
            self.feed.reads_ahead(False)
            raise

    @override
    def __len__(self) -> int:
        return super().__len__() if self.agreed is None else self.agreed

    @override
    def reset(self) -> None:
        for source in self.feed.sources if self.feed else ():
            source.close()
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}


class Fetcher(Base):
    """Ends the epoch on all ranks together. Until then, a rank without a batch borrows one."""

    own_attributes = ("run",)

    run: Run

    def fetch_own(self, index: int) -> Any:
        """In this rank's turn. None once its data has ended."""
        feed, item = self.run.feed, None
        if feed.ended is None:
            timing = self.run.trainer.strategy.timing
            timing.loading_starts()
            item = next(iter(super().__next__, None), None)
            timing.loading_ends()
            if item is None or self.done:
                feed.ended = index + (item is not None)
        return item

    def agree(self, index: int, batches: list[Any]) -> Batch:
        """A collective, for the fetcher that Lightning knows."""
        run, feeds = self.run, [rank.feed for rank in self.run.ranks.real]
        batch = run.ends.agree(feeds, run.ranks.size, index, run.trainer.accumulate_grad_batches)
        self.done = batch is None or batch.last
        if batch is None:
            raise StopIteration
        if not all(shape.strided for shape in run.feed.shapes):
            run.ends.compare_first(batches)
        return batch

    @override
    def __next__(self) -> Any:
        index = self.run.loops.batch_index() + 1
        item = self.fetch_own(index)
        batch = self.agree(index, [item and item[0]])
        return item if len(batch.active) == self.run.comm.size else self.borrow(item, batch)

    def borrow(self, item: Any, batch: Batch) -> Any:
        run, steps = self.run, self.run.trainer.strategy.steps
        loop, lender = run.trainer.fit_loop.epoch_loop, batch.active[0]
        # A step that no rank has run yet may turn out to communicate.
        seen = allgather_object(run.comm, run.communicates.get("training_step"), "the next batch")
        all_run = any(seen) or False not in seen or not run.module.automatic_optimization
        lent = item if all_run else emptied(item)
        lent = broadcast_object(run.comm, lent, lender, "a batch for the idle ranks")
        among = run.comm.size / len(batch.active) if all_run else batch.weight
        loop.in_batch.enter_context(step := SharedStep(run.trainer, uneven=True))
        loop.in_batch.enter_context(step.turn(float(item is not None)))
        loop.in_batch.enter_context(
            steps.weighing(steps.weight_of(item is not None, among), all_run)
        )
        loop.busiest = lender
        return item or lent


def takes_any_rank(trainer: Any, loader: Any) -> bool:
    """Whether its sampler is Lightning's or torch's, and so can be made for a logical rank."""
    if not isinstance(loader, DataLoader):
        return False
    return trainer._data_connector._requires_distributed_sampler(loader) or _is_for(
        loader.sampler, trainer.strategy.comm.rank, trainer.strategy.comm.size
    )


def _is_for(sampler: Any, rank: int, size: int) -> bool:
    is_stock = type(sampler) is DistributedSampler
    return is_stock and (sampler.rank, sampler.num_replicas) == (rank, size)


class Samplers(Base):
    """For the data connector."""

    @override
    def _prepare_dataloader(self, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            return super()._prepare_dataloader(dataloader, shuffle, mode)
        strategy, dataloader = self.trainer.strategy, untapped(dataloader)
        update, sampler = lightning(self.trainer, "_update_dataloader"), dataloader.sampler
        if (at := place.current()) and _is_for(sampler, strategy.comm.rank, strategy.comm.size):
            settings = sampler.shuffle, sampler.seed, sampler.drop_last
            sampler = DistributedSampler(sampler.dataset, at.size, at.rank, *settings)
            dataloader = update(dataloader, sampler, mode)
        if mode != "train" and strategy.options.exact_eval:
            own = _is_for(sampler, strategy.global_rank, strategy.world_size)
            if own or self._requires_distributed_sampler(dataloader):
                users = getattr(dataloader.batch_sampler, "sampler", sampler)
                whole = whole_order(sampler) if own else users
                share = ExactShare(whole, strategy.global_rank, strategy.world_size)
                return update(dataloader, share, mode)
        with warnings.catch_warnings():  # its padding does not count here
            warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            return super()._prepare_dataloader(dataloader, shuffle, mode)
