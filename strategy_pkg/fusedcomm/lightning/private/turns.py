"""One batch of every logical rank, where those are not the devices. It stands for `advance`.

Each phase gives every rank its turn: fetching, the hooks that begin a batch, and the step. In the
step the device's first rank goes last, so that the reduction and the optimizer's step, which come
with the last backward pass, find the module as that rank has left it.
"""

from collections import OrderedDict
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from fusedcomm.backend.world import collectives_started
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.data.ends import Batch
from fusedcomm.lightning.mixins import overriding
from fusedcomm.lightning.private import hooks, same_bits
from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.private.placing import Placing, to_device
from fusedcomm.lightning.private.shared_step import SharedStep
from fusedcomm.lightning.ranks.cutting import Misfit, join_batches, join_outputs
from fusedcomm.lightning.ranks.hosted import LogicalRank, Sharing
from fusedcomm.lightning.ranks.place import as_rank
from fusedcomm.lightning.ranks.placement import Placement
from fusedcomm.lightning.ranks.sharing import Work, join_up, share_out
from fusedcomm.lightning.resume.run import Run, is_users
from fusedcomm.lightning.state.weightless import emptied
from fusedcomm.training.state import broadcast_object
from fusedcomm.training.step.adasum import AdasumStep

_START, _ZERO, _END = "on_train_batch_start", "on_before_zero_grad", "on_train_batch_end"
_MET = "Code that runs in turns has communicated, and met the other devices but not their ranks."
_SKIPPED = (
    "A step returned no loss for a batch that was cut or joined, and so left out other samples."
)
_TRANSFERS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


@dataclass
class Turn:
    rank: LogicalRank  # whose state it runs in
    batch: Any
    share: float
    index: int
    acts_as: int | None
    output: Any = None


class Turns:
    def __init__(self, loop: Any, run: Run) -> None:
        self.loop, self.run, self.ranks, self.trainer = loop, run, run.ranks, run.trainer
        self.steps, self.placing = run.trainer.strategy.steps, Placing(run)
        self.placement = Placement(run.ranks.size, run.comm.size)
        self.loaded: dict[int, Any] = {}  # this round's batches so far, by their items
        self.rounds = 0
        self.sample: Any = None  # the first batch, for the trials
        self.blank: Any = None  # a batch without rows, for the hooks of a device that has none
        self.blank_output: Any = None
        self.in_step = run.ranks.size
        self.contributed = {rank.number for rank in run.ranks.real}  # to this optimizer step
        self.present: Turn | None = None
        self.is_last = True  # whether that is the device's last
        owners = [*self.trainer.callbacks, run.module]
        # The user's hooks that each turn needs. Lightning's own count or time whole batches.
        self.hooked = {h: [o for o in owners if is_users(o, h)] for h in (_START, _ZERO, _END)}
        self.hooked[_END] = [o for o in self.hooked[_END] if hooks.sees_batch(self.trainer, o)]
        movers = (run.module, self.trainer.datamodule)
        self.prepares = bool(self.hooked[_START]) or any(
            is_users(o, h) for o in movers for h in _TRANSFERS
        )
        self.counts = self.steps.can_count_ranks and not self.placing.searches()
        if self.counts:
            self.steps.count_ranks(self.count_ranks, run.divisor / run.ranks.size)

    def advance(self) -> None:
        loop, trainer, progress = self.loop, self.trainer, self.loop.batch_progress
        index = loop.batch_idx + 1
        self.ranks.buffers_are_shared |= trainer.strategy.parallel.before_forward(reduces=False)
        with ExitStack() as whole, ExitStack() as apart:
            apart.enter_context(self.ranks.round())
            batch, own = self.fetch(index)
            progress.is_last_batch = batch.last
            self.place(index, batch, own)
            progress.increment_ready()
            turns, uneven = self.share_out(index, batch, own)
            logs = whole.enter_context(SharedStep(trainer, uneven))
            if ends_epoch := self.start(turns, logs):
                progress.is_last_batch = True
            else:
                progress.increment_started()
                with trainer.profiler.profile("run_training_batch"):
                    self.train(turns, batch, logs, apart)
            apart.close()
            progress.increment_processed()
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if loop._num_ready_batches_reached():
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            if ends_epoch:
                self.loaded = {}
                raise StopIteration
            self.end(turns, index, logs)
        progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()
        self.rounds += 1
        self.warn()

    def warn(self) -> None:
        """A collective."""
        notices = self.run.notices
        if self.rounds:
            if self.probes:
                same_bits.review(self.run)
            notices.add(self.placing.inexact(self.placement) if self.probes else ())
            notices.add(sorted(self.ranks.inexact - self.run.harmless()))
            notices.warn(together=self.probes or self.loop.batch_progress.is_last_batch)

    @property
    def probes(self) -> bool:
        """At first, and then ever more rarely."""
        return self.rounds & (self.rounds - 1) == 0

    def probing(self, wanted: bool) -> AbstractContextManager[None]:
        return self.ranks.probing(wanted and self.probes, late=self.rounds > 2)

    def fetch(self, index: int) -> tuple[Batch, dict[int, Any]]:
        own = {}
        for rank in reversed(self.ranks.real):
            self.ranks.switch(rank)
            with self.ranks.identity():
                if (item := rank.loading[1].fetch_own(index)) is not None and item[0] is not None:
                    own[rank.number] = item[0]
        batches = [own.get(rank.number) for rank in self.ranks.real]
        return self.ranks.first.loading[1].agree(index, batches), own

    def place(self, index: int, batch: Batch, own: dict[int, Any]) -> None:
        comm, sample = self.run.comm, next(iter(own.values()), None)
        if not self.rounds:
            have = allgather_object(comm, sample is not None, "the first batch")
            if any(have) and not all(have):
                lent = broadcast_object(comm, sample, have.index(True), "the first batch")
                sample = lent if sample is None else sample
            self.sample, self.blank = sample, emptied(sample)
        offset = index % self.trainer.accumulate_grad_batches
        if (begins := offset == 0) or self.placement.abreast == 1:
            self.placement = self.placing.choose(self.sample, self.placing.may_postpone(offset))
            self.placing.say(self.sample)
        self.in_step = batch.in_step
        own_gradients = self.ranks.gradients
        if begins:
            self.contributed = set()
            if own_gradients and not self.run.holds_gradients:
                own_gradients.begin_step()
        elif (
            not self.rounds and own_gradients and self.run.resumed and self.run.resumed.rank_weights
        ):
            sets = zip(self.ranks.real, own_gradients.unreduced(self.run.module), strict=False)
            self.contributed = {rank.number for rank, (gradients, _) in sets if gradients}
        elif not self.rounds:  # a resume inside the step
            start = index - index % self.trainer.accumulate_grad_batches
            ended = (rank for rank in self.ranks.real if rank.feed.ended is not None)
            self.contributed -= {rank.number for rank in ended if (rank.feed.ended or 0) <= start}

    def share_out(self, index: int, batch: Batch, own: dict[int, Any]) -> tuple[list[Turn], bool]:
        """The device's turns, its first rank's first, and whether any device may have none."""
        run, placement, size = self.run, self.placement, self.ranks.size
        offset, loaders, work = index % placement.abreast, len(run.feed.sources), []
        self.loaded |= {offset * size + number: each for number, each in own.items()}
        if postpones := placement.abreast > 1 and self.loop._should_accumulate():
            run.position.batch_postponed()
        else:
            equal = placement.mode == "joined" and bool(run.communicates.get("training_step"))
            work, inexact = share_out(run.comm, placement, self.loaded, loaders, equal)
            if placement.mode == "joined":
                work, unjoined = join_up(run.comm, work, loaders)
                inexact += unjoined
            self.loaded = {}
            run.notices.add(inexact)
        turns = [self.turn_for(each, index - offset, not at) for at, each in enumerate(work)]
        # Under Adasum a rank's optimizer steps even if it has no batch left.
        for rank in self.ranks.ranks if self.ranks.updates else [self.ranks.first]:
            if not any(turn.rank is rank for turn in turns):
                turns.append(Turn(rank, self.blank, 0, index, None))
        turns.sort(key=lambda turn: turn.rank is not self.ranks.first)
        spare = size < run.comm.size or placement.moves_batches or postpones
        if len(batch.active) < size or (size < run.comm.size and placement.mode != "joined"):
            self.loop.busiest = placement.host_of(batch.active[0])
        return turns, spare or len(batch.active) < size or placement.mode == "joined"

    def turn_for(self, work: Work, first_index: int, leads: bool) -> Turn:
        ranks, (offset, number) = self.ranks, divmod(work.item, self.ranks.size)
        if self.placement.mode == "joined":
            return Turn(ranks.first, work.batch, work.share, first_index, None)
        hosted = (rank for rank in ranks.real if rank.number == number and work.whole)
        rank = next(hosted, ranks.guest)
        if ranks.size < self.run.comm.size:
            rank = ranks.first if leads else ranks.guest
        return Turn(rank, work.batch, work.share, first_index + offset, number)

    def as_its_rank(self, turn: Turn) -> Any:
        return nullcontext() if turn.acts_as is None else as_rank(turn.acts_as, self.ranks.size)

    def start(self, turns: list[Turn], logs: SharedStep) -> bool:
        """These hooks may prepare the data, so each turn has them. Only the first counts."""
        trainer, answer, before = self.trainer, None, collectives_started()
        for turn in turns:
            leads = turn is turns[0]
            if self.prepares:
                self.ranks.switch(turn.rank)
            probing = self.probing(self.prepares and leads)
            with probing, self.as_its_rank(turn), logs.turn(turn.share, leads, last=False):
                turn.batch = to_device(trainer, turn.batch)
                if leads:
                    trainer._logger_connector.on_batch_start(turn.batch)
                    answer = hooks.call_round(trainer, _START, turn.batch, self.loop.batch_idx)
                    call = lightning(trainer, "_call_strategy_hook")
                    call(trainer, _START, turn.batch, self.loop.batch_idx)
                elif self.hooked[_START] and turn.share:
                    self.call_again(_START, turn.batch, turn.index)
        if self.hooked[_START] and collectives_started() != before:  # the others call it as often
            self.ranks.switch(self.ranks.guest)
            for _ in range(self.placement.turns - len(turns)):
                with logs.turn(0, False, False):
                    self.call_again(_START, to_device(trainer, self.blank), turns[0].index)
        if is_users(self.run.module, _START):
            return any(allgather_object(self.run.comm, answer == -1, "the start of a batch"))
        return False

    def call_again(self, hook: str, *args: Any) -> None:
        self.trainer._logger_connector.on_batch_start(args[-2])
        hooks.call_again(self.trainer, self.hooked[hook], hook, *args)

    def zero_grad(self, optimizer: Any, clears: bool) -> None:
        """Every turn has the hook, in which a teacher may move, but only one clears."""
        automatic = self.loop.automatic_optimization
        if self.is_last:
            automatic._on_before_zero_grad(optimizer)
        elif self.hooked[_ZERO]:
            hooks.call_again(self.trainer, self.hooked[_ZERO], _ZERO, optimizer)
        if clears:
            automatic._optimizer_zero_grad(self.loop.batch_idx, optimizer)

    def train(self, turns: list[Turn], batch: Batch, logs: SharedStep, apart: ExitStack) -> None:
        plugin, run = self.trainer.precision_plugin, self.run
        joined = self.placement.mode == "joined"
        among = batch.weight if self.counts else run.comm.size / len(batch.active)
        after_backward, holds = plugin.post_backward, run.holds_gradients
        own_gradients, steps = self.ranks.gradients, not self.loop._should_accumulate()

        def post_backward(loss: Any, module: Any) -> Any:
            if self.present is not turns[0] and not self.ranks.updates:
                return loss.detach()  # real ranks have the hook once, with the reduced gradients
            if self.present is turns[0]:
                self.leave(turns, apart)
            return after_backward(loss, module)

        if self.ranks.updates and (adasum := AdasumStep.of(self.trainer.optimizers[0])):
            adasum.combine = self.ranks.updates.combine
        in_turns = not (joined and len(turns) == 1) and run.module.automatic_optimization
        with overriding(plugin, post_backward=post_backward) if in_turns else nullcontext():
            for turn in reversed(turns):
                self.ranks.switch(turn.rank)
                if own_gradients and own_gradients.switch(turn.rank.slot, last=steps):
                    run.holds_gradients = holds
                last = self.is_last = turn is turns[0]
                self.present, run.acts_as = turn, turn.acts_as
                if last and self.placement.mode != "whole":  # it also steps for ranks that do not
                    self.ranks.sharing = Sharing.ATTRIBUTES
                probing = self.probing(turn is turns[-1] and not last)
                weighing = self.steps.weighing(self.steps.weight_of(turn.share, among), joined)
                logs.is_latest = turn.index == self.loop.batch_idx
                settles = last or not run.module.automatic_optimization
                try:
                    with probing, weighing, logs.turn(turn.share, last, settles):
                        self.trainer._logger_connector.on_batch_start(turn.batch)
                        turn.output = self.step(turn, last)
                        logs.output = turn.output if turn.share and not last else logs.output
                finally:
                    run.acts_as, logs.is_latest = None, True
                if self.placement.mode != "whole" and self.steps.skipped:
                    run.notices.add([_SKIPPED])
        if not joined and run.communicates.get("training_step"):
            run.notices.add([_MET])

    def leave(self, turns: list[Turn], apart: ExitStack) -> None:
        """After the last backward pass. What follows is done once for the device."""
        if not turns[0].share and (other := next((each for each in turns if each.share), None)):
            self.ranks.variables.take_parameters(other.rank.slot)
        apart.close()

    def step(self, turn: Turn, last: bool) -> Any:
        loop, index = self.loop, self.loop.batch_idx
        kwargs = loop._build_kwargs(OrderedDict(), turn.batch, turn.index)
        if not self.run.module.automatic_optimization:
            return loop.manual_optimization.run(kwargs)
        automatic, optimizer = loop.automatic_optimization, self.trainer.optimizers[0]
        if last:
            return automatic.run(optimizer, index, kwargs)
        if not self.ranks.updates:
            return automatic.accumulate(optimizer, index, kwargs)
        counted = automatic.optim_progress.state_dict()
        with self.trainer.strategy.block_backward_sync():  # or the next turn would get new buffers
            output = automatic.run(optimizer, index, kwargs)
        automatic.optim_progress.load_state_dict(counted)
        return output

    def count_ranks(self) -> float:
        """A rank counts in the mean if any of its batches in this step has had a loss."""
        if self.placement.moves_batches or self.placement.mode == "joined":
            return self.in_step / self.run.comm.size
        if self.present is not None and self.present.share and not self.steps.skipped:
            self.contributed.add(self.present.rank.number)
        return len(self.contributed)

    def end(self, turns: list[Turn], index: int, logs: SharedStep) -> None:
        """The hooks run once, on the device's batches together, unless those cannot be joined."""
        real = [turn for turn in turns if turn.share] or turns[:1]
        batch, output, share = real[0].batch, real[0].output, real[0].share
        if self.hooked[_END] and (self.placement.turns > 1 or self.placement.moves_batches):
            # The hooks may communicate, so all devices choose alike.
            joined = self.joined(real)
            if all(allgather_object(self.run.comm, joined is not None, "joining batches")):
                assert joined is not None
                batch, output, share = joined
            else:
                self.end_apart(real[1:], logs)
        if self.hooked[_END] and self.ranks.size < self.run.comm.size:
            # Hooks that read the outputs of a postponed batch are shown an earlier one's.
            postponed = bool(self.placement.abreast > 1 and self.loop._should_accumulate())
            output = self.blank_output if postponed and self.blank_output else output
            self.blank_output = emptied(output)
        with logs.turn(share):
            self.trainer._logger_connector.on_batch_start(batch)
            hooks.call_round(self.trainer, _END, output, batch, index)
            self.trainer._logger_connector.on_batch_end()

    def joined(self, turns: list[Turn]) -> tuple[Any, Any, float] | None:
        shares = [turn.share for turn in turns]
        with suppress(Misfit):
            batch = join_batches([turn.batch for turn in turns], len(self.run.feed.sources))
            return batch, join_outputs([turn.output for turn in turns], shares), sum(shares)
        return None

    def end_apart(self, turns: list[Turn], logs: SharedStep) -> None:
        with self.ranks.round(Sharing.ATTRIBUTES):
            for turn in turns:
                self.ranks.switch(turn.rank)
                probing = self.probing(turn is turns[0])
                with probing, self.as_its_rank(turn), logs.turn(turn.share, False, False):
                    self.call_again(_END, turn.output, turn.batch, turn.index)
