"""Decides how a resumed run cuts its data, and where in it to go on. Pure functions."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from fusedcomm.lightning.resume.position import Point
from fusedcomm.lightning.resume.record import Record, Shape
from fusedcomm.lightning.resume.shares import Batching, Deal, Epoch, Remainder, ceil_div


@dataclass(frozen=True)
class World:
    """The run that resumes."""

    size: int
    shapes: tuple[Shape, ...]
    accumulation_setting: int = 1
    keep_global_batch: bool = True
    no_accumulation: str | None = None  # what rules it out, if anything does
    least_share: int = 1
    virtual_ranks: int = 0  # for how many of them its sampler has proved able to run
    # These are known only once the loaders have been batched.
    batches_per_epoch: float = math.inf
    steps_left: int | None = None  # before `max_steps`
    max_epochs: int | None = None


@dataclass(frozen=True)
class Plan:
    point: Point
    accumulation: int
    deal: Deal | None  # None leaves the loaders to make their own batches
    turns: int  # how many of those a rank runs as one
    # Whether each rank's loaders go on from their own saved place, or just from `point.batches`.
    same_places: bool
    same_order: bool  # whether the saved epoch's order still fits the data
    pace: Fraction  # a step-based scheduler's old steps for each new one
    steps_left: int
    inexact: tuple[str, ...]
    summary: str


def own_epochs(size: int, shapes: tuple[Shape, ...]) -> tuple[Epoch, ...]:
    """The batches that the loaders make by themselves, or nothing unless all are strided."""
    if not all(shape.strided for shape in shapes):
        return ()
    return tuple(
        _epoch(s, Batching(size, s.batch_size or 1, size * (s.batch_size or 1))) for s in shapes
    )


def choose_deal(record: Record, world: World) -> Deal | None:
    """The old batches if the global batch is to stay, or None if the loaders' own will do."""
    epochs = _wanted_epochs(record, world)
    if not epochs:
        return None
    own = own_epochs(world.size, world.shapes)
    if world.no_accumulation and _deal(epochs, world).most_turns() > 1:
        epochs = own
    # Ranks draw the same order from a sampler only while their random streams are equal.
    parted = record.dealt or not record.holds_each_of(world.size)
    if epochs != own or (parted and any(shape.draws for shape in world.shapes)):
        return _deal(epochs, world)
    return None


def choose_virtual_ranks(record: Record, world: World) -> int:
    """For a lone loader that cannot be dealt: the ranks to run its sampler for, if it can be.

    The ranks' own loaders may differ, so this does not look at them.
    """
    if len(record.shapes) != 1 or record.epochs or not world.keep_global_batch:
        return 0
    resized = record.world_size != world.size and record.turns == 1
    ranks = record.virtual_ranks or (record.loader_batches if resized else 0)
    may = ranks <= world.size or not world.no_accumulation
    return ranks if may and record.accumulation_setting == world.accumulation_setting else 0


def choose_turns(record: Record, world: World) -> int:
    """For loaders that cannot be dealt: how many of their batches a rank runs as one.

    More than one keeps the global batch on a half, a third or a quarter of the first run's ranks.
    """
    if world.virtual_ranks:
        return ceil_div(world.virtual_ranks, world.size)
    turns, odd = divmod(record.loader_batches, world.size)
    may = world.keep_global_batch and not (world.no_accumulation or record.epochs or odd)
    same_setting = record.accumulation_setting == world.accumulation_setting
    if not (may and same_setting and turns and len(record.shapes) == len(world.shapes)):
        return 1
    if own_epochs(world.size, world.shapes):
        return 1
    for old, new in zip(record.shapes, world.shapes, strict=True):
        # The user may have made up for the ranks with larger batches, which only a length shows.
        if record.world_size != world.size and old.length and new.length:
            alike = round(new.length * record.turns / old.length) == turns
        else:
            alike = record.world_size == world.size or old.batch_size is not None
        if not alike or old.batch_size != new.batch_size:
            return 1
    return turns


def plan(record: Record, world: World) -> Plan:
    point, inexact = record.point, list(record.inexact)
    same_setting = record.accumulation_setting == world.accumulation_setting
    accumulation = (same_setting and record.accumulation) or world.accumulation_setting
    deal, turns = choose_deal(record, world), choose_turns(record, world)
    epochs = deal.epochs if deal else own_epochs(world.size, world.shapes)
    comparable = len(epochs) == len(record.epochs) > 0
    before, now = _widths(record, world, epochs)
    same_batch = before * (record.accumulation or 1) == now * accumulation or not record.world_size
    same_data = _same_data(record, world)
    same_places = (
        record.holds_each_of(world.size)
        and same_data
        and before == now
        and len(record.ranks[0]["loaders"]) == len(world.shapes)
        and not (deal or record.dealt or record.virtual_ranks)
    )

    batches = 0
    if not point.in_epoch:
        pass
    elif comparable and same_data and len(epochs) == 1:
        batches, epoch = _place(record, epochs[0], int(world.batches_per_epoch))
        deal = _deal((epoch,), world) if deal or epoch.remainder else None
    elif (
        same_places or world.virtual_ranks or (comparable and same_data and epochs == record.epochs)
    ):
        batches = int(min(point.batches, world.batches_per_epoch))
    else:
        batches = _same_fraction(record, world.batches_per_epoch)
        if point.batches and not point.last_batch:
            inexact.append(_why_misplaced(record, world, batches, before == now))
    if (wanted := _wanted_epochs(record, world)) and wanted != epochs:
        inexact.append(
            f"Keeping the global batch of {before * (record.accumulation or 1)} would need "
            f"gradient accumulation, which {world.no_accumulation} rules out. Going on as with "
            f"keep_global_batch=False, at {now * accumulation}."
        )
    inexact += _lost_with_the_ranks(record, world)
    if not (comparable or world.virtual_ranks):
        inexact += _lost_with_the_loaders(record, world, before == now)

    total = point.total_batches
    if before != now and record.world_size and not math.isinf(world.batches_per_epoch):
        total = point.epoch * int(world.batches_per_epoch) + batches
    last = point.in_epoch and (point.last_batch or batches >= world.batches_per_epoch)
    new = replace(point, batches=batches, total_batches=total, last_batch=last)
    left = _steps_left(world, new, world.batches_per_epoch, accumulation)
    pace = Fraction(1)
    if (
        not same_batch
        and left
        and record.batches_per_epoch
        and not math.isinf(record.batches_per_epoch)
    ):
        per_epoch = (
            record.batches_per_epoch if same_data else world.batches_per_epoch * now / before
        )
        old_left = _steps_left(world, point, math.ceil(per_epoch), record.accumulation or 1)
        pace = Fraction(old_left or left, left)
    summary = _summary(record, world, new, deal.epochs if deal else epochs, accumulation)
    return Plan(
        new, accumulation, deal, turns, same_places, same_data, pace, left, tuple(inexact), summary
    )


def _epoch(shape: Shape, batching: Batching) -> Epoch:
    return Epoch(batching, batching.positions(shape.samples or 0, shape.pads, shape.drops_last))


def _deal(epochs: tuple[Epoch, ...], world: World) -> Deal:
    return Deal(epochs, world.size, world.shapes[0].batch_size or 1, world.least_share)


def _wanted_epochs(record: Record, world: World) -> tuple[Epoch, ...]:
    own = own_epochs(world.size, world.shapes)
    if not own or len(own) != len(record.epochs):
        return ()
    old, width = [epoch.batching for epoch in record.epochs], own[0].batching.width
    setting = record.accumulation_setting or 1
    if len(own) == 1 and width * world.accumulation_setting == old[0].width * setting:
        return (_epoch(world.shapes[0], replace(old[0], width=width)),)
    sizes = [[shape.batch_size for shape in side.shapes] for side in (record, world)]
    if world.keep_global_batch and sizes[0] == sizes[1] and setting == world.accumulation_setting:
        return tuple(map(_epoch, world.shapes, old))
    return own


def _widths(record: Record, world: World, epochs: tuple[Epoch, ...]) -> tuple[int, int]:
    """The samples in one batch over all ranks, then and now, as far as they can be compared."""
    if epochs and record.epochs:
        return sum(e.batching.width for e in record.epochs), sum(e.batching.width for e in epochs)
    before, now = (sum(s.batch_size or 0 for s in side.shapes) for side in (record, world))
    if not (before and now):
        before = now = 1
    batches = world.virtual_ranks or world.size * choose_turns(record, world)
    return before * (record.loader_batches or world.size), now * batches


def _same_data(record: Record, world: World) -> bool:
    if not record.shapes:
        resized = record.world_size != world.size
        return resized or record.batches_per_epoch in (None, world.batches_per_epoch)
    samples = [[shape.samples for shape in side.shapes] for side in (record, world)]
    # A dataset that the user shards has another length on another number of ranks.
    sharded = record.world_size != world.size and not record.epochs
    return sharded or samples[0] == samples[1]


def _place(record: Record, epoch: Epoch, length: int) -> tuple[int, Epoch]:
    """The batches done by the first sample that is not yet trained on, and the epoch from there."""
    old, batching, done = record.epochs[0], epoch.batching, record.point.batches
    position = old.position(done)
    if batching == old.batching and epoch.end == old.end:
        return min(done, length), old
    if record.point.last_batch or done >= (record.batches_per_epoch or 0):
        return length, epoch
    same_cut = replace(batching, width=0) == replace(old.batching, width=0)
    if same_cut and old.remainder is None and position % batching.width == 0:
        return min(position // batching.width, length), epoch
    # Count back from the end, so that the epoch has the length that the Trainer expects.
    left = ceil_div(old.last_position - position, batching.width)
    first = max(_same_fraction(record, length) if length < len(epoch) else 0, length - left)
    return first, replace(epoch, remainder=Remainder(first, position, old.last_position))


def _same_fraction(record: Record, length: float) -> int:
    before, batches = record.batches_per_epoch, record.point.batches
    if math.isinf(length):
        return batches
    if record.point.last_batch:
        return int(length)
    if before is None or math.isinf(before):
        return min(batches, int(length) - 1)
    return int(batches * length // before)


def _why_misplaced(record: Record, world: World, batches: int, same_width: bool) -> str:
    if record.world_size is None:
        return (
            f"This checkpoint was not written by fusedcomm. The epoch goes on at batch {batches}, "
            "which is exact if the world size, batch size and seed are as before. Random streams, "
            "such as dropout's, start afresh."
        )
    if record.shapes and not _same_data(record, world):
        had, has = (" + ".join(str(s.samples) for s in side.shapes) for side in (record, world))
        return (
            f"The training data had {had} samples and now has {has}, so this epoch goes on from "
            "the same fraction of another order."
        )
    return (
        "These training loaders cannot be dealt anew after a change of world size or length. The "
        "epoch goes on from the same fraction, so it may repeat some samples and miss others"
        f"{'' if same_width else ', and the global batch is not kept'}."
    )


def _lost_with_the_ranks(record: Record, world: World) -> list[str]:
    if record.world_size is None or record.holds_each_of(world.size):
        return []
    if record.world_size == world.size:
        lost = " and ".join(record.needs_own_state)
        return [f"Only one rank could save its state, so the others lose their {lost}."] * bool(
            lost
        )
    lost = ", ".join([*record.needs_own_state, *record.needs_same_size])
    return [f"On another number of ranks these differ: {lost}."] * bool(lost)


def _lost_with_the_loaders(record: Record, world: World, same_width: bool) -> list[str]:
    point = record.point
    resized = record.virtual_ranks or record.world_size not in (None, world.size)
    told = point.in_epoch and point.batches and not point.last_batch  # by `_why_misplaced`
    if told or not (resized and world.keep_global_batch):
        return []
    lost = "their batches may hold other samples" if same_width else "the global batch is not kept"
    return [f"These training loaders cannot be dealt anew, so {lost}."]


def _steps_left(world: World, point: Point, per_epoch: float, accumulation: int) -> int:
    """Until training ends, or in one epoch if it never does. 0 if that is unknown."""
    if math.isinf(per_epoch):
        return 0
    each = ceil_div(int(per_epoch), accumulation)
    limits = [] if world.steps_left is None else [world.steps_left]
    if world.max_epochs is not None:
        over = point.last_batch or point.stage == "epoch_end"
        done = each if over else point.batches // accumulation
        limits.append((world.max_epochs - point.epoch) * each - done)
    return max(0, min(limits, default=each))


def _summary(
    record: Record, world: World, point: Point, epochs: tuple[Epoch, ...], accumulation: int
) -> str:
    size, epoch = world.size, point.epoch + (point.stage == "epoch_end")
    ranks = f"on {size}" if record.world_size in (None, size) else f"{record.world_size} -> {size}"
    start = f"fusedcomm: resuming {ranks} rank{'s' * (size > 1)} at epoch {epoch}"
    if not (epochs and record.epochs):
        turns = choose_turns(record, world)
        how = f"accumulating {turns * accumulation} batches" if turns > 1 else "splitting batches"
        keeps = turns > 1 or 0 < world.virtual_ranks < size
        return f"{start}, batch {point.batches}" + f"; {how} to keep the global batch" * keeps
    one = len(epochs) == 1
    start += f", sample {epochs[0].position(point.batches)}" if one else f", batch {point.batches}"
    before, width = _widths(record, world, epochs)
    before, now = before * (record.accumulation or 1), width * accumulation
    own = size * sum(shape.batch_size or 0 for shape in world.shapes)
    if now != before:
        return f"{start}; the global batch changes from {before} to {now}"
    if width == own:
        return f"{start}; the global batch stays {now}"
    turns = ceil_div(width, own) * accumulation
    how = f"accumulating {turns} batches" if width > own else "splitting batches"
    return f"{start}; {how} to keep the global batch of {now}"
