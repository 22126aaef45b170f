"""Decides how a resumed run cuts its data, and where in it to go on."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fusedcomm.lightning.resume.deal import Deal, interleave
from fusedcomm.lightning.resume.feed import Feed, batches_into_pass, is_stateful, replay_of
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.shares import Epoch, Layout, Remainder, ceil_div


@dataclass(frozen=True)
class Settings:
    """What the user has set, and the layout that was followed under those settings."""

    batch_size: int
    accumulation: int
    layout: Layout

    @property
    def global_batch(self) -> int:
        return self.layout.width * self.accumulation


def choose_layout(deal: Deal, accumulation: int, before: Settings, keep: bool) -> Layout:
    """The old layout if the global batch is to stay, and otherwise this world's own."""
    if deal.native.width * accumulation == before.global_batch:
        return replace(before.layout, width=deal.native.width)
    unchanged = (deal.batch_size, accumulation) == (before.batch_size, before.accumulation)
    return before.layout if keep and unchanged else deal.native


def needs_accumulation(deal: Deal) -> bool:
    return any(len(deal.shares(batch)) > 1 for batch in {0, max(0, len(deal) - 1)})


def saved_epoch(saved: dict[str, Any]) -> Epoch:
    remainder = saved["remainder"] and Remainder(**saved["remainder"])
    return Epoch(Layout(**saved["layout"]), saved["end"], remainder)


def place_deal(deal: Deal, record: Record, batches_per_epoch: int) -> int:
    """Points the deal at the first sample not yet trained on. Returns the batches done by then."""
    assert record.deal is not None and record.batches_per_epoch is not None
    old, layout = saved_epoch(record.deal), deal.epoch.layout
    position = old.position(record.batches)
    same_cut = (layout.ranks, layout.batch_size) == (old.layout.ranks, old.layout.batch_size)
    if record.deal["samples"] != deal.samples:
        rank_zero_warn(
            f"The training data had {record.deal['samples']} samples and now has {deal.samples}, "
            "so this epoch goes on from the same fraction of another order."
        )
        deal.first_batch = _same_fraction(record, batches_per_epoch)
        return deal.first_batch
    deal.order = interleave([rank["loaders"][0] for rank in record.ranks])
    if layout == old.layout and deal.epoch.end == old.end:
        deal.use(layout, old.remainder)
        deal.first_batch = record.batches
    elif record.batches >= record.batches_per_epoch:
        deal.first_batch = batches_per_epoch
    elif same_cut and old.remainder is None and position % layout.width == 0:
        deal.first_batch = position // layout.width
    else:
        # Count back from the end, so that the epoch has the length that the Trainer expects.
        left = ceil_div(old.last_position - position, layout.width)
        limited = batches_per_epoch < len(deal)
        first = _same_fraction(record, batches_per_epoch) if limited else 0
        deal.first_batch = max(first, batches_per_epoch - left)
        deal.use(layout, Remainder(deal.first_batch, position, old.last_position))
    return min(deal.first_batch, batches_per_epoch)


def place_others(feed: Feed, record: Record, rank: int, size: int, batches_per_epoch: float) -> int:
    """The same for loaders that are not dealt, which can be exact only on the same world size."""
    same = record.world_size == size and len(record.ranks) == size and record.deal is None
    same = same and len(record.ranks[rank]["loaders"]) == len(feed.loaders)
    same = same and record.batches_per_epoch == batches_per_epoch
    batches = _same_fraction(record, batches_per_epoch)
    restarted = False
    for number, loader in enumerate(feed.loaders):
        saved = record.ranks[rank]["loaders"][number] if same else None
        if feed.deal is not None:
            feed.deal.first_batch = batches
        elif (replay := replay_of(loader)) is not None:
            replay.skip(batches_into_pass(loader, batches, feed.cycles), saved)
        elif is_stateful(loader) and saved is not None:
            loader.load_state_dict(saved)
        else:
            restarted = True
    if record.last_batch or not batches:
        return batches
    if restarted:
        rank_zero_warn(
            f"The training data cannot be moved to batch {batches}, so it starts from its "
            "beginning and this epoch repeats samples. torchdata's StatefulDataLoader continues "
            "a stream exactly, on the same number of ranks."
        )
    elif record.world_size is None:
        rank_zero_warn(
            f"This checkpoint was not written by fusedcomm. The epoch goes on at batch {batches}, "
            "which is exact if the world size, batch size and seed are as before. Random streams, "
            "such as dropout's, start afresh."
        )
    elif not same:
        rank_zero_warn(
            "These training loaders cannot be dealt anew after a change of world size or length. "
            "The epoch goes on from the same fraction, so it may repeat some samples and miss "
            "others, and the global batch is not kept."
        )
    return batches


def summary(record: Record, deal: Deal | None, size: int, batches: int, accumulation: int) -> str:
    ranks = f"on {size}" if record.world_size in (None, size) else f"{record.world_size} -> {size}"
    start = f"fusedcomm: resuming {ranks} rank{'s' * (size > 1)} at epoch {record.epoch}"
    if deal is None or record.deal is None:
        return f"{start}, batch {batches}"
    start += f", sample {deal.epoch.position(batches)}"
    now = deal.epoch.layout.width * accumulation
    before = record.deal["layout"]["width"] * (record.accumulation or 1)
    turns = ceil_div(deal.epoch.layout.width, deal.native.width)
    if now != before:
        return f"{start}; the global batch changes from {before} to {now}"
    if turns > 1:
        how = f"accumulating {turns * accumulation} batches"
    elif deal.epoch.layout.width < deal.native.width:
        how = "splitting batches"
    else:
        return f"{start}; the global batch stays {now}"
    return f"{start}; {how} to keep the global batch of {now}"


def _same_fraction(record: Record, batches_per_epoch: float) -> int:
    before = record.batches_per_epoch
    if math.isinf(batches_per_epoch):
        return record.batches
    if record.last_batch:
        return int(batches_per_epoch)
    if before is None or math.isinf(before):
        return min(record.batches, int(batches_per_epoch) - 1)
    return int(record.batches * batches_per_epoch // before)
