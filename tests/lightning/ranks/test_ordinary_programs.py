"""Habits of ordinary programs, on logical ranks against real processes."""

import copy
import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.support.models import make_trainer, samples, weights
from tests.support.resume import BATCH, ROUNDING, Chain, Leg, Program


class Base(Program):
    options = {"max_epochs": 2}


class Padded(Base):
    """Its batches have different widths, and so cannot be joined."""

    def collate(self, items):
        x, y, n = torch.utils.data.default_collate(items)
        return x, y, n, torch.ones(len(n), 1 + int(n.sum()) % 5)

    def train_dataloader(self):
        return DataLoader(samples(48), 4, shuffle=True, collate_fn=self.collate)


class PeeksAtValidation(Base):
    def on_validation_epoch_end(self):
        x, _, _ = next(iter(self.trainer.val_dataloaders))
        self(x.double())


class KeepsOutputs(Base):
    def build(self):
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append((loss := self.loss(batch)).detach())
        return loss

    def validation_step(self, batch):
        self.validated.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("val", torch.stack(self.validated).mean(), sync_dist=True)
        self.validated.clear()

    def on_train_epoch_end(self):
        self.log("train", torch.stack(self.trained).mean(), sync_dist=True)
        self.trained.clear()


class ScalesItsRate(Base):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05 * self.trainer.world_size)


class GathersAfterABatch(Padded):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.all_gather(batch[3].sum())


class BroadcastsBeforeABatch(Base):
    def on_train_batch_start(self, batch, batch_idx):
        self.size = self.trainer.strategy.broadcast(batch_idx)


class StepsItsScheduler(Padded):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.widest = batch[3].shape[1]
        self.schedule.step()


class Average(pl.Callback):
    def on_fit_start(self, trainer, module):
        self.shadow = module.a.weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *args):
        self.shadow.lerp_(module.a.weight.detach(), 0.1)


class Averaged(Padded):
    def callbacks(self):
        self.average = Average()
        return [self.average]

    def state(self):
        return {"average": self.average.shadow}


class Contrasts(Base):
    """It notes its rank in `setup`."""

    def setup(self, stage):
        self.rank = self.global_rank

    def embed(self, x):
        return self.a(x)

    def loss(self, batch):
        others = self.all_gather(mine := self.embed(batch[0]), sync_grads=True).view(-1, 4)
        labels = torch.arange(len(mine)) + self.rank * len(mine)
        return nn.functional.cross_entropy(mine @ others.T, labels)

    def validation_step(self, batch):
        pass


class ContrastsHookedFeatures(Contrasts):
    def build(self):
        self.features = {}
        self.a.register_forward_hook(lambda _, __, out: self.features.update(a=out))

    def embed(self, x):
        self(x)
        return self.features.pop("a")


class Teacher(Base):
    def build(self):
        self.target = copy.deepcopy(self.a).requires_grad_(False)

    def loss(self, batch):
        return super().loss([batch[0], batch[1] + self.target(batch[0])])

    def on_before_zero_grad(self, _):
        self.target.weight.data.lerp_(self.a.weight.data, 0.3)


class Divides(pl.LightningDataModule):
    def __init__(self, batch_size=12):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.splits = {"train": list(samples(48))}

    def setup(self, stage):
        rank, size = self.trainer.global_rank, self.trainer.world_size
        self.hparams.batch_size //= size
        self.splits["train"] = self.splits["train"][rank::size]

    def train_dataloader(self):
        return DataLoader(self.splits["train"], self.hparams.batch_size)

    def val_dataloader(self):
        return DataLoader(samples(12), 2)


class Divided(Base):
    options = Base.options | {"use_distributed_sampler": False}

    def data(self):
        return Divides()


class Everyday(Base):
    def build(self):
        self.drop = nn.Dropout(0.2)
        both = torchmetrics.MetricCollection(
            [torchmetrics.MeanSquaredError(), torchmetrics.R2Score()]
        )
        self.train_metrics, self.val_metrics = both.clone("train "), both.clone("val ")

    def val_dataloader(self):
        return DataLoader(samples(17), 2)

    def training_step(self, batch):
        out = self(self.drop(batch[0]))
        self.train_metrics(out[:, 0].detach(), batch[1][:, 0])
        self.log_dict(self.train_metrics, on_epoch=True)
        self.log("loss", loss := (out - batch[1]).square().mean(), on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.val_metrics.update(self(batch[0])[:, 0], batch[1][:, 0])
        self.log_dict(self.val_metrics)
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.AdamW(self.parameters()),
            self.trainer.estimated_stepping_batches,
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def callbacks(self):
        return [pl.callbacks.LearningRateMonitor(), pl.callbacks.EarlyStopping("val")]


class Centres(Base):
    """It binds a buffer anew, as DINO does, and another attribute that a hook clears in place."""

    def build(self):
        self.register_buffer("centre", torch.zeros(4))
        self.hidden = torch.zeros(4, dtype=torch.float64)

    def on_train_epoch_start(self):
        self.hidden.zero_()

    def training_step(self, batch):
        self.centre = self.centre.lerp(batch[0].mean(0), 0.3)
        self.hidden = self.hidden.lerp(batch[1].mean(0), 0.3)
        return self.loss([batch[0] - self.centre, batch[1] - self.hidden])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hidden"] = self.hidden

    def on_load_checkpoint(self, checkpoint):
        self.hidden = checkpoint["hidden"]


class ValidatesInsideAStep(Base):
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 3}

    def build(self):
        self.b = nn.BatchNorm1d(4)


class LogsTwice(Base):
    count = 16

    def training_step(self, batch):
        self.log("loss", batch[0].mean(), sync_dist=True)
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        return loss


def hosted(resumes, program, ranks, devices):
    leg = partial(Leg, strategy={"logical_ranks": ranks})
    return Chain(
        resumes.run(program, leg(ranks), name="whole"), [resumes.run(program, leg(devices))]
    )


def assert_same(chain):
    chain.assert_exact()
    assert chain.logged_distance()[0] < 1e-6, chain.logged_distance()


@pytest.mark.parametrize(
    ("program", "ranks", "devices"),
    [
        (PeeksAtValidation, 2, 1),
        (KeepsOutputs, 3, 2),
        (ScalesItsRate, 2, 1),
        (GathersAfterABatch, 4, 2),
        (BroadcastsBeforeABatch, 3, 2),
        (StepsItsScheduler, 2, 1),
        (Averaged, 2, 1),
        (Contrasts, 4, 2),
        (ContrastsHookedFeatures, 4, 2),
        (Teacher, 3, 2),
        (Divided, 2, 1),
        (Divided, 3, 2),
        (Everyday, 3, 2),
        (Centres, 2, 1),
        (LogsTwice, 2, 1),
        (ValidatesInsideAStep, 2, 1),
    ],
)
def test_a_recipe_runs_as_on_real_ranks(resumes, program, ranks, devices):
    assert_same(hosted(resumes, program, ranks, devices))


@pytest.mark.parametrize(
    ("program", "ranks", "devices"),
    [(Teacher, 2, 1), (Divided, 2, 1), (Everyday, 4, 3), (Centres, 3, 2)],
)
def test_a_resume_runs_as_on_real_ranks(resumes, program, ranks, devices):
    assert_same(resumes.chain(program, Leg(ranks, BATCH, 2), Leg(devices)))


def fit_twice(rank, size, path, resumes):
    os.environ["WORLD_SIZE"] = str(size)
    model, options = Program(count=16), {"precision": "64-true", "max_epochs": 1}
    (trainer := make_trainer(size, **options)).fit(model, ckpt_path=path if resumes else None)
    trainer.save_checkpoint(path)
    make_trainer(size, **options).fit(model)
    return weights(model)


def test_a_later_fit_of_the_module_keeps_its_logical_ranks(pools, tmp_path):
    want = pools(2).run(fit_twice, 2, tmp_path / "first.ckpt", False)[0]
    got = pools(1).run(fit_twice, 1, tmp_path / "first.ckpt", True)[0]
    torch.testing.assert_close(got, want, rtol=0, atol=ROUNDING)


class Drops(Base):
    count = 16

    def build(self):
        self.b = nn.Dropout(0.2)


class SamplesOnRankZero(Drops):
    @pl.utilities.rank_zero_only
    def on_validation_end(self):
        self.picture = self(torch.randn(3, 4).double())


class SeedsByRank(Drops):
    def on_fit_start(self):
        torch.manual_seed(self.global_rank)


@pytest.mark.parametrize("program", [SamplesOnRankZero, SeedsByRank])
def test_hooks_that_draw_differently_on_each_rank_are_named(resumes, program):
    (warning,) = resumes.run(program, Leg(2, strategy={"logical_ranks": 4}))[0].warnings
    assert "outside the steps draws random numbers" in warning


class ReducesSometimes(Base):
    def training_step(self, batch, batch_idx):
        if batch_idx % 3 == 2:
            dist.all_reduce(torch.ones(()))
        return self.loss(batch)


def test_a_step_that_begins_to_communicate_in_its_turn_is_named(resumes):
    (warning,) = hosted(resumes, ReducesSometimes, 4, 2).warnings
    assert "runs in turns has communicated" in warning


def test_a_collective_that_unequal_turns_break_says_what_to_do(resumes):
    with pytest.raises(AssertionError, match="devices that divides 3, or keep_global_batch=False"):
        hosted(resumes, ReducesSometimes, 3, 2)
