"""One call of `fit`: keeps track of where it is, records that, and takes it up again."""

import math
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from fusedcomm.comm import CommError, Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.private import progress
from fusedcomm.lightning.resume import partial, plan, randomness, schedules
from fusedcomm.lightning.resume.deal import Deal
from fusedcomm.lightning.resume.feed import Feed
from fusedcomm.lightning.resume.record import Record, Stage
from fusedcomm.options import Options
from fusedcomm.training.state import gather_object

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Run:
    def __init__(self, trainer: "Trainer", comm: Communicator, options: Options) -> None:
        self._trainer, self._comm, self._options = trainer, comm, options
        self.feed = Feed(comm, options.op == "sum", self._lay_out)
        self.feed.may_deal = not progress.takes_iterator(trainer)
        self.epoch = trainer.current_epoch
        self.stage: Stage = "epoch_start"
        self.resume: Record | None = None  # until training has gone on
        self.holds_gradients = False  # which the next batch must add to, not clear
        self._accumulation = trainer.accumulate_grad_batches
        self._settings: plan.Settings | None = None
        self._seed: int | None = None
        self._paces: dict[int, schedules.Pace] = {}
        self._required_grad: dict[str, bool] = {}

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """A collective. If the group has failed, it records what rank 0 knows by itself."""
        trainer, comm = self._trainer, self._comm
        if self.resume is not None:  # nothing has been trained since it was loaded
            if self.resume.world_size is not None:
                self.resume.write(checkpoint)
            return
        record = self._position()
        mine = {
            "random": randomness.capture(trainer.strategy.root_device, self.feed.generators()),
            "loaders": self.feed.describe(),
            "samplers": [sampler.state_dict() for sampler in self.feed.stateful_samplers()],
            "validation_workers": progress.validation_workers(trainer),
            **progress.logged(trainer),
        }
        try:
            record.ranks = allgather_object(comm, mine, "saving a checkpoint")
            if self._is_mid_step(record):
                record.gradients = partial.collect_gradients(comm, trainer.lightning_module)
            if self._options.op == "adasum":
                states = checkpoint["optimizer_states"] if comm.rank else []
                record.optimizer_states = gather_object(comm, states, "optimizer states")[1:]
        except CommError:
            record.ranks = [mine | {"loaders": [None] * len(mine["loaders"])}]
            self._rewind_to_step(record)
        record.write(checkpoint)

    def _position(self) -> Record:
        trainer, stage = self._trainer, self.stage
        batches, unfinished = progress.batches_done(trainer)
        if stage == "training":
            stage = "trained" if progress.batch_is_ending(trainer) else "ready"
        flags = {name: p.requires_grad for name, p in trainer.lightning_module.named_parameters()}
        record = Record(
            epoch=self.epoch,
            stage=stage,
            batches=0 if stage == "epoch_start" else batches,
            last_batch=stage in ("trained", "validated", "epoch_end") and trainer.is_last_batch,
            validation_due=stage == "trained" and progress.validation_due(trainer),
            world_size=self._comm.size,
            batches_per_epoch=trainer.num_training_batches,
            accumulation=trainer.accumulate_grad_batches,
            accumulation_setting=self._accumulation,
            requires_grad={k: v for k, v in flags.items() if self._required_grad.get(k, v) != v},
            schedules=[
                schedules.describe(config.scheduler, self._paces.get(i, schedules.Pace()))
                for i, config in enumerate(trainer.lr_scheduler_configs)
            ],
            deal=None if self.feed.deal is None else self.feed.deal.describe(),
        )
        if stage == "ready" and (unfinished or self.holds_gradients):
            self._rewind_to_step(record)  # the gradients hold part of a batch
        return record

    def _is_mid_step(self, record: Record) -> bool:
        inside = record.batches % self._trainer.accumulate_grad_batches != 0
        return inside and not record.last_batch and record.stage != "epoch_end"

    def _rewind_to_step(self, record: Record) -> None:
        if self._is_mid_step(record):
            record.batches -= record.batches % self._trainer.accumulate_grad_batches
            record.stage, record.gradients = "ready", []

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Called before the loaders are made, since their length may depend on the record."""
        self.resume = record = Record.read(checkpoint)
        if record is None and "loops" in checkpoint:
            self.resume = Record(*progress.stock_position(checkpoint))  # type: ignore[arg-type]
        elif record is not None and record.deal is not None:
            layout = plan.saved_epoch(record.deal).layout
            accumulation = record.accumulation_setting or 1
            self._settings = plan.Settings(record.deal["batch_size"], accumulation, layout)
            self._seed = record.deal["seed"]

    def _lay_out(self, deal: Deal) -> None:
        if self._settings is None:
            return
        deal.sampler.seed = self._seed if self._seed is not None else deal.sampler.seed
        keep = self._options.keep_global_batch
        deal.use(plan.choose_layout(deal, self._accumulation, self._settings, keep))
        if plan.needs_accumulation(deal) and (obstacle := self._obstacle_to_accumulation()):
            deal.use(deal.native)
            rank_zero_warn(
                f"Keeping the global batch of {self._settings.global_batch} would need gradient "
                f"accumulation, which {obstacle} rules out. Going on as with "
                f"keep_global_batch=False, at {deal.native.width * self._accumulation}."
            )
        self._settings = plan.Settings(deal.batch_size, self._accumulation, deal.epoch.layout)

    def _obstacle_to_accumulation(self) -> str | None:
        if not self._trainer.lightning_module.automatic_optimization:
            return "manual optimization"
        if any(isinstance(o, torch.optim.LBFGS) for o in self._trainer.optimizers):
            return "LBFGS"
        return None

    def take_position(self) -> None:
        """Called once the loaders exist, and Lightning has restored what it knows."""
        trainer, record, feed = self._trainer, self.resume, self.feed
        assert record is not None
        self._note_trainable()
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(record.requires_grad.get(name, parameter.requires_grad))
        if record.accumulation_setting == self._accumulation:
            trainer.accumulate_grad_batches = record.accumulation or 1
        if record.ranks:
            progress.restore_latest(trainer, self._own(record)["latest"])
        if record.stage == "epoch_end":
            progress.step_plateau_schedulers(trainer)
            record.epoch, record.stage, record.last_batch = record.epoch + 1, "epoch_start", False
            record.batches = 0

        length, batches = trainer.num_training_batches, 0
        if record.stage == "epoch_start":
            pass
        elif feed.deal is not None and record.deal is not None:
            batches = plan.place_deal(feed.deal, record, int(length))
        else:
            batches = plan.place_others(feed, record, self._comm.rank, self._comm.size, length)
        same_count = record.batches_per_epoch in (None, length) or math.isinf(length)
        total = None if same_count else record.epoch * int(length) + batches
        progress.set_epoch(trainer, record.epoch, started=record.stage != "epoch_start")
        progress.set_batches(trainer, batches, record.last_batch, total)
        if record.world_size is None and record.stage == "trained":
            record.validation_due = progress.validation_due(trainer)
        self.epoch, self.stage = record.epoch, record.stage
        self._paces = schedules.resume(trainer, record, batches)
        accumulation = trainer.accumulate_grad_batches
        rank_zero_info(plan.summary(record, feed.deal, self._comm.size, batches, accumulation))

    def begin_epoch(self) -> None:
        trainer = self._trainer
        self._note_trainable()
        if self.feed.deal is not None and (trainer.current_epoch > 0 or self.resume is not None):
            self.feed.deal.next_epoch()
        self.epoch, self.stage = trainer.current_epoch, "epoch_start"
        if self.resume is not None:
            self._restore_randomness(self.resume)
            self.resume = None

    def continue_epoch(self) -> None:
        """Called after the loaders have started, which takes random numbers."""
        trainer, record, comm = self._trainer, self.resume, self._comm
        assert record is not None
        self.resume = None
        self._restore_randomness(record)
        saved = [rank["accumulating"] for rank in record.ranks] or [{}]
        progress.restore_accumulating(
            trainer, partial.share_out_metrics(saved, comm.rank, comm.size)
        )
        if record.gradients:
            scale = (record.world_size or 1) / comm.size if self._options.op == "sum" else 1
            partial.restore_gradients(comm, trainer.lightning_module, record.gradients, scale)
            self.holds_gradients = True
            if (reducer := trainer.strategy.parallel.reducer) is not None:  # type: ignore[attr-defined]
                reducer.mark_unreduced()

    def _own(self, record: Record) -> dict[str, Any]:
        return record.ranks[self._comm.rank if len(record.ranks) == self._comm.size else 0]

    def _note_trainable(self) -> None:
        for name, parameter in self._trainer.lightning_module.named_parameters():
            self._required_grad.setdefault(name, parameter.requires_grad)

    def _restore_randomness(self, record: Record) -> None:
        if not record.ranks:
            return
        comm, own = self._comm, self._own(record)
        progress.start_validation_workers(self._trainer, own["validation_workers"])
        for sampler, state in zip(self.feed.stateful_samplers(), own["samplers"], strict=False):
            sampler.load_state_dict(state)
        device = self._trainer.strategy.root_device
        randomness.restore(own["random"], device, self.feed.generators())
        # Rank 0 keeps its stream on any world size, so custom samplers draw what they would have.
        if len(record.ranks) != comm.size and comm.rank != 0:
            randomness.branch(own["random"], f"{comm.rank} of {comm.size}")
