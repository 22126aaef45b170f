"""Gives a run its logical ranks, and makes each one's training loaders."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.utils.data import DataLoader

from fusedcomm._torch_private import copy_loader
from fusedcomm.backend.world import collectives_started
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.mixins import overriding
from fusedcomm.lightning.private import hooks
from fusedcomm.lightning.private.data import TrainingData, takes_any_rank
from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.ranks import copies
from fusedcomm.lightning.ranks.hosted import Hosted, LogicalRank
from fusedcomm.lightning.ranks.own_updates import OwnUpdates
from fusedcomm.lightning.ranks.place import current
from fusedcomm.lightning.ranks.placement import ceil_div, unhosted
from fusedcomm.lightning.rescue.survival import regrouped
from fusedcomm.lightning.resume.attributes import Phase
from fusedcomm.lightning.resume.plan import has_other_batch_size, wanted_ranks
from fusedcomm.lightning.resume.run import Resuming, Run, has_synced_statistics, is_users
from fusedcomm.lightning.state import own_state, randomness, reloading
from fusedcomm.lightning.state.digests import digest
from fusedcomm.options import Options

T = TypeVar("T")

_PREBUILT = (
    "the training loader has its process's rank inside it, and cannot be asked for another. Make "
    "it in train_dataloader(), from trainer.global_rank and trainer.world_size"
)

_latest_ranks: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()  # by module, where it was hosted


def inherited_ranks(module: Any, options: Options) -> int | None:
    """For a later fit without a checkpoint, which an uninterrupted script would run on as many."""
    if options.logical_ranks or not options.keep_global_batch:
        return None
    world = dist.group.WORLD
    return _latest_ranks.get(module) or (regrouped.get(world) if world else None)


def set_up_training(loop: Any, set_up: Callable[[], None], at_saved_epoch: bool) -> None:
    """A collective. `set_up` is Lightning's own way to make the loaders of one rank."""
    run: Run = loop.current
    if run.ranks_settled:
        _make_loaders(run, set_up, may_refuse=False)
        return
    run.ranks_settled = at_saved_epoch
    _settle_ranks(run, set_up)
    _latest_ranks.pop(run.module, None)
    if run.ranks.apart and not run.options.logical_ranks:
        _latest_ranks[run.module] = run.ranks.size


def _settle_ranks(run: Run, set_up: Callable[[], None]) -> None:
    record, devices = run.resuming.record if run.resuming else None, run.comm.size
    wanted = wanted_ranks(record, run.options, devices, run.accumulation_setting)
    if record is None:
        wanted = inherited_ranks(run.module, run.options) or wanted
    obstacle = find_obstacle(run) if wanted != devices else None
    if wanted != devices and not obstacle:
        _host(run, wanted)
        obstacle = None if _make_loaders(run, set_up, may_refuse=True) else _PREBUILT
        if not obstacle and not _user_has_chosen(run) and not (obstacle := _unequal_batches(run)):
            return
    _host(run, devices)
    _make_loaders(run, set_up, may_refuse=False)
    if record is not None and wanted == record.logical_ranks == devices:
        keeps = record.accumulation_setting == run.accumulation_setting
        _stretch(run, record.stretch if keeps and run.options.keep_global_batch else 1)
    elif obstacle and not _user_has_chosen(run):
        accumulates = wanted % devices == 0 and run.module.automatic_optimization
        _stretch(run, wanted // devices if accumulates else 1)
        run.notices.add([f"{unhosted(wanted, run.stretch if accumulates else None)}: {obstacle}."])


def _user_has_chosen(run: Run) -> bool:
    """A collective. Whether the loaders have another batch size than those that were saved."""
    if run.resuming is None or run.options.logical_ranks or not run.ranks_settled:
        return False
    record, ranks = run.resuming.record, run.ranks.ranks
    mine = any(has_other_batch_size(record, rank.number, rank.feed.shapes) for rank in ranks)
    return any(allgather_object(run.comm, mine, "the batch size"))


def _stretch(run: Run, factor: int) -> None:
    if factor != run.stretch:
        run.stretch, run.trainer.accumulate_grad_batches = factor, factor * run.accumulation_setting


def must_meet(run: Run) -> bool:
    """Whether the ranks' steps meet one another, as far as is known, and so cannot take turns."""
    communicates = run.communicates.get("training_step") or has_synced_statistics(run.module)
    return communicates or not run.module.automatic_optimization


def find_obstacle(run: Run) -> str | None:
    scaled = getattr(run.trainer.precision_plugin, "scaler", None) is not None
    reasons = {
        "training_step takes the iterator": not run.feed.fetches,
        "each has its own weights under model_averaging_period": run.options.model_averaging_period,
        "the loaders' code exchanges data between ranks": (
            run.setups.exchanges_data or run.communicates.get("loaders")
        ),
        "under Adasum each has to take a step of its own, which a step that communicates, manual "
        "optimization and a GradScaler rule out": (
            run.options.op == "adasum" and (must_meet(run) or scaled)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _unequal_batches(run: Run) -> str | None:
    """A collective."""
    if not (run.communicates.get("training_step") or has_synced_statistics(run.module)):
        return None
    size, devices = run.ranks.size, run.comm.size
    divides = all(size * (shape.batch_size or 1) % devices == 0 for shape in run.feed.shapes)
    if all(allgather_object(run.comm, divides, "the batch size")):
        return None
    return "training_step communicates, and their batches cannot be shared out equally"


def _host(run: Run, size: int) -> None:
    trainer, comm = run.trainer, run.comm
    if size == run.ranks.size:
        return
    if run.ranks.apart:
        run.setups.go_back()
    ranks = run.ranks = Hosted(trainer, size, comm.size, comm.rank, run.feed.fetches)
    if ranks.apart:
        ranks.on_switch = lambda rank: _show_loaders(trainer.fit_loop, rank)
        if run.options.op == "adasum":
            ranks.updates = OwnUpdates(comm, trainer, size)
        for rank in *ranks.ranks[1:], ranks.guest:
            with ranks.turn(rank):
                same = () if rank is ranks.guest else run.same_streams
                randomness.branch(f"{rank.slot} on {comm.rank}", same, trainer.strategy.root_device)
    if run.setups.owners and ranks.apart:
        guard = run.module in run.setups.owners
        with reloading.keeping_tensors(run.module, {}) if guard else nullcontext():
            for_each(run, lambda _: _set_up_again(run))
    if run.resuming is not None:
        load_users_state(run, run.resuming, run.setups.owners)


def _set_up_again(run: Run) -> None:
    with reloading.keeping_layers(run.module):
        run.setups.repeat(run.trainer.state.fn)


def _show_loaders(loop: Any, rank: LogicalRank) -> None:
    if rank.loading[0] is not None:
        loop._combined_loader, loop._data_fetcher = rank.loading


def load_users_state(run: Run, resuming: Resuming, rebuilt: list[Any]) -> None:
    """Each rank's own. Lightning has loaded the first's, which the `rebuilt` objects have lost."""
    module, data, ranks = run.module, run.trainer.datamodule, run.ranks
    files = [resuming.as_seen_by(rank.number) for rank in ranks.ranks]
    key = type(data).__qualname__

    def differ(part: Callable[[dict[str, Any]], Any]) -> bool:
        return len({digest(part(each)) for each in files}) > 1

    def modules_part(file: dict[str, Any]) -> Any:
        return {k: v for k, v in own_state.personal(file).items() if k[0] not in ("callbacks", key)}

    of_data = key in files[0] and (data in rebuilt or differ(lambda file: file[key]))
    of_module = module in rebuilt or differ(modules_part)
    of_module = of_module and is_users(module, "on_load_checkpoint")
    with reloading.keeping_tensors(module, {}) if of_module else nullcontext():
        for rank in reversed(ranks.ranks):
            with ranks.turn(rank), reloading.keeping_layers(module):
                if of_module:
                    failed = hooks.call_apart(
                        run.trainer, module, "on_load_checkpoint", files[rank.slot]
                    )
                    run.notices.add(failed)
                if of_data:
                    data.load_state_dict(files[rank.slot][key])


def for_each(run: Run, call: Callable[[LogicalRank], T]) -> list[T]:
    """In each rank's turn, the first one's last. If it communicates, all devices call as often."""
    ranks, before, results = run.ranks, collectives_started(), {}
    for rank in reversed(ranks.ranks):
        with ranks.turn(rank):
            results[rank.slot] = call(rank)
    missing = ceil_div(ranks.size, run.comm.size) - len(ranks.ranks)
    for _ in range(missing if collectives_started() != before else 0):
        with ranks.turn(ranks.first):
            results[0] = call(ranks.first)
    return [results[rank.slot] for rank in ranks.ranks]


@contextmanager
def calling_factory(run: Run, phase: Phase, again: bool) -> Iterator[None]:
    """In a rank's turn. If the first run has made this call, `again` it must leave no trace."""
    rank, data, stateful = run.ranks.current, run.trainer.datamodule, []
    if not again:
        rank.random_at[phase] = randomness.capture()
        with run.attributes.watching(phase):
            yield
        return
    if run.resuming is not None and (own := run.resuming.record.for_rank(rank.number)):
        rank.random_at[phase] = own.random_at.get(phase)
        saved = run.resuming.as_seen_by(rank.number).get(type(data).__qualname__) if data else None
        # One that has yet to hand the loaded state to its loaders must not be given it again.
        with suppress(Exception):
            stateful = [data] if saved and digest(data.state_dict()) == digest(saved) else []
    with (
        randomness.rewound(rank.random_at.get(phase)),
        reloading.keeping_states(stateful, []),
        run.attributes.repeating(phase) if run.resuming else nullcontext(),
    ):
        yield


def ask_for_loaders(run: Run, source: Any, phase: Phase, again: bool) -> tuple[list[Any], bool]:
    """A collective. Each rank's as a CombinedLoader, and if they are sure to be its own."""
    trainer, kind = run.trainer, lightning(run.trainer, "CombinedLoader")
    mode = "max_size_cycle" if phase == "load" else "sequential"
    asked = bool(run.setups.owners)

    def ask(_: LogicalRank) -> Any:
        nonlocal asked
        with calling_factory(run, phase, again):
            made = lightning(trainer, "_request_dataloader")(source)
        asked = asked or bool((place := current()) and place.asked)
        return copy.copy(made) if isinstance(made, kind) else kind(made, mode)

    made = for_each(run, ask)
    firsts = set(map(id, made[0].flattened))
    for each in made[1:]:  # Lightning writes the rank into a loader
        each.flattened = [
            copy_loader(one, {}) if id(one) in firsts and isinstance(one, DataLoader) else one
            for one in each.flattened
        ]
    sure = asked or all(takes_any_rank(trainer, loader) for loader in made[0].flattened)
    return made, all(allgather_object(run.comm, sure, "the loaders' ranks"))


@contextmanager
def preparing(run: Run, rank: LogicalRank) -> Iterator[None]:
    """For Lightning's own work on a rank's loaders, whose collectives a device makes only once."""
    silent = {"barrier": lambda *_, **__: None, "reduce": lambda value, *_, **__: value}
    with run.ranks.turn(rank), overriding(run.trainer.strategy, **silent if rank.slot else {}):
        yield


def _make_loaders(run: Run, set_up: Callable[[], None], may_refuse: bool) -> bool:
    loop, ranks, again = run.trainer.fit_loop, run.ranks, run.resuming is not None
    source = loop._data_source
    for rank in ranks.ranks:
        rank.feed.hold(again or not ranks.numbers)
        rank.loading = None, None

    def prepare(made: Any, shared: set[int]) -> None:
        loop._combined_loader, loop._data_source = None, TrainingData(source, run, made, shared)
        try:
            set_up()
        finally:
            loop._data_source = source
        ranks.current.loading = loop._combined_loader, loop._data_fetcher

    if not ranks.apart:
        with calling_factory(run, "load", again):
            prepare(None, set())
        return True
    made, sure = ask_for_loaders(run, source, "load", again)
    if may_refuse and not sure and not can_host(run, made[0].flattened, must_differ=True):
        return False
    shared = copies.shared_ids(each.flattened for each in made)
    for rank in reversed(ranks.ranks):
        with preparing(run, rank):
            prepare(made[rank.slot], shared)
    ranks.mirror_loaders()
    return True


def can_host(run: Run, loaders: list[Any], must_differ: bool) -> bool:
    """A collective. Whether they give a rank the same on all devices, and so hold no rank inside.

    That cannot show on one device, so training loaders `must_differ` for another rank too.
    """
    common, size = [run.trainer, run.module, run.trainer.datamodule], run.ranks.size
    firsts = [
        copies.first_batch(
            loaders, common, rank, size, seed=rank * ("torch" not in run.same_streams)
        )
        for rank in range(min(1 + must_differ, size))
    ]
    answers = None not in firsts and len(set(firsts)) == len(firsts)
    everyone = allgather_object(run.comm, (answers, firsts[0]), "the loaders' ranks")
    return all(theirs == (True, firsts[0]) for theirs in everyone)
