"""One call of `fit`: where it stands, and what it has learned that a checkpoint will need."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from fusedcomm._torch_private import BatchNorm, own_buffers
from fusedcomm.backend.world import collectives_started, data_exchanges_started
from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.data.ends import Ends
from fusedcomm.lightning.data.feed import Bookmark, Feed
from fusedcomm.lightning.data.shape import Recut
from fusedcomm.lightning.data.source import comes_from
from fusedcomm.lightning.ranks.hosted import DRAWS, Hosted
from fusedcomm.lightning.ranks.own_gradients import Unreduced
from fusedcomm.lightning.ranks.place import as_rank
from fusedcomm.lightning.ranks.setups import Setups
from fusedcomm.lightning.resume.attributes import Attributes
from fusedcomm.lightning.resume.notices import Notices
from fusedcomm.lightning.resume.partial import Applied, Gradients
from fusedcomm.lightning.resume.position import Counters, Position, Stage
from fusedcomm.lightning.resume.record import Record, Values
from fusedcomm.lightning.resume.step_edits import StepEdits
from fusedcomm.lightning.state import metric_states, own_state, plain, randomness
from fusedcomm.lightning.state.digests import digest
from fusedcomm.lightning.state.reloading import Loaded, copy_checkpoint
from fusedcomm.options import Options
from fusedcomm.training.sync_batchnorm import SyncBatchNorm

# The parts of the user's code of which it matters whether they communicate.
Code = Literal["training_step", "loaders", "validation_step", "validation_end"]

LIGHTNING = ("lightning", "pytorch_lightning")
RANDOM = "random streams, such as dropout's"
STATISTICS = "batch statistics and other buffers that training_step changes"
_LARGE_ELEMENTS = 2**14


class Loops(Protocol):
    """What only Lightning's private API can tell."""

    def counters(self) -> Counters: ...
    def progress(self) -> dict[str, Any]: ...
    def modes(self) -> dict[str, bool]: ...
    def logged(self) -> dict[str, Any]: ...
    def reset_by_lightning(self, in_epoch: bool) -> set[int]: ...
    def validation_workers(self) -> list[bool]: ...
    def loaded_at(self) -> tuple[int | None, int | None]: ...
    def owners_of(self, stage: Stage) -> list[tuple[str, Any]]: ...
    def batch_index(self) -> int: ...
    def takes_iterator(self) -> bool: ...


@dataclass(frozen=True)
class Snapshot:
    """A device's state at a mark. What is None has not changed since, or was not worth keeping."""

    random: list[randomness.State]  # these lists are by its logical ranks
    bookmarks: list[Bookmark]
    loaded_at: int | None  # the epoch of its training loaders
    logged: dict[str, Any] | None = None
    metrics: metric_states.States | None = None
    gradients: tuple[Gradients, Any] | None = None  # with their loss weight
    own_gradients: list[Unreduced] | None = None  # the same, where each rank has its own
    buffers: list[dict[str, Tensor]] | None = None
    leaves: dict[own_state.Path, Any] = field(default_factory=dict)
    attributes: list[Values] | None = None
    modes: dict[str, bool] | None = None
    weights: int | None = None  # their digest


@dataclass
class Resuming:
    """A checkpoint that has been loaded, until training goes on from it."""

    record: Record
    loader_states: list[Any]  # rank 0's, as Lightning saves them
    has_data_state: bool  # whether the user's code may have told a sampler its place
    loaded: Loaded  # attributes that loading has set
    checkpoint: dict[str, Any]  # as it was read
    # Of survivors, as loaded. To their program the fit is no resume, so it may initialise again.
    weights: dict[str, Tensor]

    def as_seen_by(self, rank: int) -> dict[str, Any]:
        """A copy with this logical rank's own values."""
        own, state = copy_checkpoint(self.checkpoint), self.record.for_rank(rank)
        own_state.apply_patches(own, state.patches if state else [])
        return own


class Run:
    def __init__(self, trainer: Any, comm: Communicator, options: Options, loops: Loops) -> None:
        self.trainer, self.comm, self.options, self.loops = trainer, comm, options, loops
        self.module = trainer.lightning_module
        self.ranks = Hosted(trainer, comm.size, comm.size, comm.rank, not loops.takes_iterator())
        self.ranks_settled = False  # whether those are the ones that the run will have
        self.stretch = 1  # of the accumulation, in place of logical ranks that cannot be hosted
        self.ordered = False  # whether sums go by logical ranks, for the same bits on any devices
        self.conditions = ""  # on which those depend, in such a run
        self.recut: Recut | None = None
        self.acts_as: int | None = None  # the logical rank whose training_step comes next
        self.same_streams: tuple[str, ...] = randomness.STREAMS
        self.streams_parted = False  # whether a hook made them differ before ranks were hosted
        self.communicates: dict[str, bool] = {}  # by `Code`, where that has run
        self.ends, self.setups, self.notices = Ends(comm), Setups(), Notices(comm)
        self.position = Position(loops.counters, self._snapshot)
        self.resuming: Resuming | None = None
        self.resumed: Record | None = None  # until the first optimizer step after it
        self.shuffled_like: Record | None = None  # for loaders that are made again later
        self.loaded: Loaded = []
        self.deferred: dict[str, dict[str, Any]] = {}  # by callback, for as long as `resumed`
        self.holds_gradients = False  # which the next batch must add to, not clear
        self.accumulation_setting: int = trainer.accumulate_grad_batches
        self.batches_per_epoch: float | None = None
        # Going back over a batch needs copies, which are made only if someone may save then.
        savers = map(_saves_on_exception, [*trainer.callbacks, trainer.datamodule])
        self.guarded = any(savers)
        self._requeues = getattr(trainer.strategy.cluster_environment, "auto_requeue", False)
        self.lineage = self.launch = 0
        self.repeats_from: int | None = None  # the step from which a rescue went on
        self.on_trial = False  # of the Tuner's
        self.applied = Applied()
        self.torn = False  # whether an optimizer was interrupted in its update
        self.state_ahead = False  # whether an update was undone, except in the optimizer's state
        self.outputs: dict[str, Any] = {}  # the numbers that the latest training_step returned
        self.traits: set[str] = set()  # what makes this program depend on its ranks
        self.attributes = Attributes(trainer, comm)
        self.edits = StepEdits(self.module, self.attributes)
        self.first_flags: dict[str, bool] = {}
        self.first_modes: dict[str, bool] = {}
        self.first_digests: dict[str, int | None] = {}
        self._buffers_watched = self._has_stepped = False
        self.look_around()

    def look_around(self) -> None:
        """Finds the objects that have state. Modules come and go, but not in every batch."""
        self.ranks.look()
        self.metrics = metric_states.find_metrics(self.module, self.trainer.callbacks)
        layers = self.module.named_modules()
        self._buffers = [(name and f"{name}.", own_buffers(layer)) for name, layer in layers]
        # The others count what was saved and how long it took, which going back does not undo.
        self._stateful = [
            each
            for each in self.trainer.callbacks
            if each not in self.trainer.checkpoint_callbacks and each.state_key != "Timer"
            if getattr(each.state_dict, "__qualname__", "") != "Callback.state_dict"
        ]

    def compare_streams(self) -> None:
        """A collective."""
        state = randomness.capture()
        mine = {name: digest(state[name]) for name in self.same_streams}
        everyone = allgather_object(self.comm, mine, "the random streams")
        self.same_streams = tuple(n for n in mine if all(each[n] == mine[n] for each in everyone))

    def compare_draws(self) -> None:
        """A collective. Hosted ranks follow their device's draws, which is right if all do so."""
        if self.ranks.size <= self.comm.size:
            return
        everyone = allgather_object(self.comm, self.ranks.take_draws(), "the random streams")
        ends: dict[Any, Any] = {}
        alike = all(ends.setdefault(k, end) == end for each in everyone for k, end in each.items())
        moved = {frozenset(stream for stream, _ in each) for each in everyone}
        if self.streams_parted or not alike or len(moved) > 1:
            self.ranks.inexact.add(DRAWS)

    def note_beginning(self) -> None:
        self.first_flags = {name: p.requires_grad for name, p in self.module.named_parameters()}
        self.first_modes = self.loops.modes()
        saved = self.module.state_dict().keys()
        self.first_digests = {
            k: digest(b) for k, b in self.module.named_buffers() if k not in saved
        }

    @property
    def feed(self) -> Feed:
        """Of the logical rank whose turn it is."""
        return self.ranks.current.feed

    @property
    def divisor(self) -> int:
        """Of the devices' summed gradients. One that is a power of two is in the losses already."""
        ranks, devices = self.ranks.size, self.comm.size
        return devices if math.frexp(devices / ranks)[0] == 0.5 and not self.ordered else ranks

    def disorder(self) -> str | None:
        """Why gradients cannot be summed by logical ranks."""
        reasons = {
            "a ddp_comm_hook sums the gradients": self.options.ddp_comm_hook,
            "compression rounds each device's gradients": self.options.compression,
            "split_batches=True cuts batches": self.options.split_batches,
            "manual optimization cannot take turns": not self.module.automatic_optimization,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @contextmanager
    def watching(self, code: Code) -> Iterator[None]:
        count = data_exchanges_started if code == "loaders" else collectives_started
        before = count()
        yield
        self.communicates[code] = self.communicates.get(code, False) or count() != before

    def training_step(self, step: Callable[[], Any]) -> Any:
        """A few in each epoch tell what training depends on."""
        index, random = self.loops.batch_index(), self.ranks.random
        watches_random = RANDOM not in self.traits and (index < 3 or index % 32 == 0)
        watches_buffers = STATISTICS not in self.traits and index in (0, 1)
        before = watches_random and random(), watches_buffers and self._statistics()
        edits = self.edits.watching() if self.guarded and index in (0, 1) else nullcontext()
        place: AbstractContextManager[Any] = nullcontext()
        if self.acts_as is not None:
            place = as_rank(self.acts_as, self.ranks.size)
        elif self.ranks.apart:
            place = self.setups.of_the_process(only_numbers=True)
        with edits, place, self.watching("training_step"):
            output = step()
        self._buffers_watched |= watches_buffers and index == 1
        augments = any(source.drew for source in self.feed.sources)
        if augments or (watches_random and not randomness.same(random(), before[0])):
            self.traits.add(RANDOM)
        if watches_buffers and (before[1] is None or self._statistics() != before[1]):
            self.traits.add(STATISTICS)
        return output

    def harmless(self) -> set[str]:
        """Of what the logical ranks find inexact, that which this program cannot notice."""
        is_plain = all(shape.strided and not shape.draws for shape in self.feed.shapes)
        return {DRAWS} if is_plain and RANDOM not in self.traits else set()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """If an optimizer's hook raises after the update, the step counts, for a GradScaler too."""
        self._has_stepped = False
        try:
            yield
        except BaseException:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            if self._has_stepped and scaler is not None:
                scaler.update()
            raise

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        if self.ranks.current is not self.ranks.first:  # under Adasum each has a step of its own
            return
        self.position.optimizer_stepped()
        self.resumed, self.deferred = None, {}
        if not self.module.automatic_optimization:
            self.applied.note(optimizer)

    def has_other_weights(self) -> bool:
        """Than at the start of the present validation, if someone may save during that."""
        before = (mark := self.position.mark()) and mark.snapshot.weights
        return before is not None and before != digest(list(self.module.parameters()))

    def waiting_gradients(self) -> tuple[Gradients, Any]:
        steps = self.trainer.strategy.steps
        return self.applied.waiting(self.module), steps and steps.loss_weight_state

    def own_gradients(self) -> list[Unreduced] | None:
        return self.ranks.gradients.unreduced(self.module) if self.ranks.gradients else None

    def logged_state(self) -> tuple[dict[str, Any], metric_states.States]:
        return self.loops.logged(), metric_states.capture(self.metrics)

    def _statistics(self) -> int | None:
        """A digest of the buffers, or None if a layer normalises by its rank's batch."""
        if has_own_statistics(self.module):
            return None
        layers = [each for each in self.module.modules() if not isinstance(each, SyncBatchNorm)]
        return digest([list(layer.buffers(recurse=False)) for layer in layers])

    def _snapshot(self, stage: Stage | None) -> Snapshot:
        early_end = stage == "epoch_end"
        guarded = self.guarded or (stage == "trained" and self._requeues)
        light = stage in ("ready", "epoch_start") and not self.guarded
        # Where accumulated batches run side by side, a save goes back to the first of them.
        lasting = not light or self.ranks.size < self.comm.size
        found: dict[str, Any] = {"random": self.ranks.streams(), "bookmarks": []}
        found["loaded_at"] = self.loops.loaded_at()[0]
        for rank in self.ranks.ranks:
            with self.ranks.identity(rank) if lasting else nullcontext():
                found["bookmarks"].append(rank.feed.bookmark(lasting))
        if not light:
            found["logged"], found["metrics"] = self.logged_state()
        if stage is None or early_end:
            found["gradients"] = self.waiting_gradients()
            found["own_gradients"] = self.own_gradients()
        if stage != "ready":
            found["modes"] = self.loops.modes()
        deep = early_end or (stage == "trained" and guarded)
        if early_end or (stage is not None and guarded):
            found["buffers"], found["attributes"] = [], []
            for rank in self.ranks.ranks:
                with self.ranks.turn(rank) if rank.slot else nullcontext():
                    found["buffers"].append(self._held_buffers(every=stage != "ready"))
                    held = self.attributes.everything() if deep else self.edits.attributes()
                    found["attributes"].append(self.attributes.values() | held)
            found["leaves"] = self._leaves(deep=stage != "ready" and stage != "trained")
        elif stage != "ready":
            found["attributes"] = [self.attributes.values(), *({} for _ in self.ranks.ranks[1:])]
        if deep:
            found["weights"] = digest(list(self.module.parameters()))
        return Snapshot(**found)

    def _held_buffers(self, every: bool) -> dict[str, Tensor]:
        """Large ones that batches leave alone, such as masks, are not worth a copy for each."""
        every = every or STATISTICS in self.traits or not self._buffers_watched
        return self.edits.parameters() | {
            prefix + name: buffer.clone()
            for prefix, table in self._buffers
            for name, buffer in table.items()
            if buffer is not None and (every or buffer.numel() < _LARGE_ELEMENTS)
        }

    def _leaves(self, deep: bool) -> dict[own_state.Path, Any]:
        """What hooks may change, as paths into a checkpoint. Only a `deep` copy covers tensors."""
        trainer = self.trainer
        if not (deep or self._stateful or trainer.datamodule is not None):
            return {}
        parts: dict[Any, Any] = {"callbacks": {c.state_key: c.state_dict() for c in self._stateful}}
        for key in self.deferred.keys() & parts["callbacks"].keys():
            state = parts["callbacks"][key]
            parts["callbacks"][key] = state | own_state.not_taken_up(self.deferred[key], state)
        if trainer.datamodule is not None:
            parts[type(trainer.datamodule).__qualname__] = trainer.datamodule.state_dict()
        if deep:
            configs = enumerate(trainer.lr_scheduler_configs)
            parts["lr_schedulers"] = {i: config.scheduler.state_dict() for i, config in configs}
            parts["optimizer_states"] = {
                i: {"param_groups": {j: {"lr": g.get("lr")} for j, g in enumerate(o.param_groups)}}
                for i, o in enumerate(trainer.optimizers)
            }
        parts = copy.deepcopy(parts) if deep else plain.copy_containers(parts)
        return {path: v for path, v in own_state.leaves(parts) if not (type(v) is dict and not v)}


def is_users(owner: Any, hook: str) -> bool:
    """Whether the hook is one that Lightning did not write."""
    function = getattr(owner, hook, None)
    return callable(function) and not comes_from(function, *LIGHTNING)


def has_dropout(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Dropout) and m.p and m.training for m in module.modules())


def has_own_statistics(module: nn.Module) -> bool:
    layers = (each for each in module.modules() if not isinstance(each, SyncBatchNorm))
    return any(isinstance(layer, BatchNorm) and layer.training for layer in layers)


def has_synced_statistics(module: nn.Module) -> bool:
    return any(isinstance(layer, SyncBatchNorm) for layer in module.modules())


def _saves_on_exception(owner: Any) -> bool:
    default = getattr(owner, "save_on_exception", hasattr(owner, "ckpt_path"))
    return bool(default) or is_users(owner, "on_exception")
