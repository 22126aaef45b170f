"""The same run on any devices, against real processes, on 96 samples in batches of 4."""

import os
from collections import UserDict
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed import get_rank as imported_rank
from torch.utils.data import DataLoader, IterableDataset

from tests.support import drawn
from tests.support.drawn import Case
from tests.support.loaders import Augmented
from tests.support.models import samples
from tests.support.resume import BATCH, ROUNDING, Chain, Leg, Program, samples_seen

MIXED = [
    (("dropout",), "shuffled", (4, 2)),
    (("dropout", "norm"), "shuffled", (4, 3)),
    (("dropout", "norm", "accumulation", "seeds by rank"), "shuffled", (4, 3, 1)),
    (("dropout", "noisy validation", "plateau"), "shuffled", (3, 2)),
    (("own buffers",), "shuffled", (3, 2, 3)),
    ((), "workers", (2, 1)),
    (("sum",), "shuffled", (3, 2)),
    (("sum",), "shuffled", (2, 4)),
    (("tokens",), "shuffled", (2, 3)),
    (("contrast",), "shuffled", (3, 2)),
    (("contrast", "accumulation"), "shuffled", (2, 4)),
    (("gathered",), "shuffled", (4, 2)),
    (("gathered",), "shuffled", (3, 2)),
    (("gathered",), "shuffled", (2, 4)),
    (("teacher", "counter"), "shuffled", (4, 2)),
    (("teacher", "sum"), "shuffled", (2, 3)),
    (("teacher", "accumulation"), "shuffled", (2, 4)),
    (("counter", "accumulation"), "shuffled", (1, 2)),
    (("some without loss", "accumulation"), "shuffled", (3, 2)),
    (("adasum", "dropout"), "shuffled", (4, 2)),
    (("adasum", "norm"), "shuffled", (3, 2)),
]


@pytest.mark.parametrize(("parts", "loader", "sizes"), MIXED, ids=str)
def test_a_resume_on_other_devices_is_the_same_run(resumes, parts, loader, sizes):
    case = Case(parts, loader, at=4, sizes=sizes, gap=3)
    chain = drawn.resume(resumes, case)
    drawn.assert_exact(case, chain)
    assert chain.warnings == []


@pytest.mark.parametrize(("parts", "loader", "sizes"), MIXED, ids=str)
def test_a_recipe_for_other_devices_is_the_same_run(resumes, parts, loader, sizes):
    case = Case(tuple(set(parts) - {"seeds by rank"}), loader, sizes=sizes[:2])
    program, hosted = partial(drawn.Model, case), {"logical_ranks": sizes[0]}
    real, ranks = (
        resumes.run(program, Leg(sizes[0])),
        resumes.run(program, Leg(sizes[1], strategy=hosted)),
    )
    drawn.assert_exact(case, Chain(real, [ranks]))
    assert ranks[0].warnings == [] and ranks[0].rows.keys() == real[0].rows.keys()


class Base(Program):
    count = 96


class Gathers(Base):
    def loss(self, batch):
        others = self.all_gather(mine := self.a(batch[0]), sync_grads=True).view(-1, 4)
        labels = torch.arange(len(mine)) + self.global_rank * len(mine)
        return nn.functional.cross_entropy(mine @ others.T, labels)

    def validation_step(self, batch):
        self.log("val", self.all_gather(Program.loss(self, batch)).mean())


@pytest.mark.parametrize("batch", [4, 8])
def test_gathered_negatives_are_the_same_whoever_joins_the_batches(resumes, batch):
    chain = resumes.chain(Gathers, Leg(4, BATCH, 4), Leg(2, settings={"batch": batch}))
    chain.assert_exact()
    assert {len(numbers) for _, _, numbers in chain.last[0].seen} == {8}


class Normed(Base):
    options = {"sync_batchnorm": True}

    def build(self):
        self.b = nn.BatchNorm1d(4)


def test_sync_batchnorm_sees_the_global_batch(resumes):
    resumes.chain(Normed, Leg(3, BATCH, 4), Leg(2)).assert_exact()


class Stream(IterableDataset):
    def __init__(self, place):
        self.place = place

    def __iter__(self):
        (rank, size), data = self.place(), samples(96)
        return (data[n] for n in range(96 * rank // size, 96 * (rank + 1) // size))


PLACES = {
    "torch": lambda: (dist.get_rank(), dist.get_world_size()),
    "imported": lambda: (imported_rank(), dist.get_world_size(dist.group.WORLD)),
    "variables": lambda: (int(os.getenv("RANK")), int(os.environ["WORLD_SIZE"])),
}


class InSetup(pl.LightningDataModule):
    def __init__(self, place):
        super().__init__()
        self.place, self.streams = place, {}

    def setup(self, stage):
        if not self.streams:
            place = (
                PLACES[self.place]()
                if self.place
                else (self.trainer.global_rank, self.trainer.world_size)
            )
            self.streams["train"] = Stream(lambda: place)
            self.validation = list(Stream(lambda: place))[:8]

    def train_dataloader(self):
        return DataLoader(self.streams["train"], 4)

    def val_dataloader(self):
        return DataLoader(self.validation, 4)


class Streams(Base):
    options = {"use_distributed_sampler": False}

    def data(self):
        if self.where == "setup":
            return InSetup(self.place)
        return DataLoader(Stream(PLACES[self.place]), 4, num_workers=self.where == "worker")


@pytest.mark.parametrize(
    ("where", "place", "sizes"),
    [
        ("setup", None, (4, 3)),
        ("setup", "variables", (3, 2)),
        ("loader", "torch", (3, 2)),
        ("loader", "imported", (2, 3)),
        ("worker", "variables", (3, 2)),
    ],
)
def test_a_stream_is_each_logical_ranks_however_it_learns_its_place(resumes, where, place, sizes):
    program = partial(Streams, where=where, place=place)
    chain = resumes.chain(program, Leg(sizes[0], BATCH, 4), Leg(sizes[1]))
    chain.assert_exact()
    assert chain.seen() == samples_seen(chain.whole)
    assert where != "setup" or chain.logged_distance()[0] < 1e-6


class Encoding(UserDict):
    pass


class Counts(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch is not None:
            module.tokens += int(batch["mask"].sum())
            module.average.lerp_(module.a.weight.detach().sum(), 0.3)


class Tokens(Base):
    tokens = 0

    def build(self):
        self.register_buffer("average", torch.zeros(()))

    def collate(self, items):
        lengths = torch.tensor([1 + int(number) % 7 for _, _, number in items])
        mask = torch.arange(int(lengths.max()) if self.pads else 8) < lengths[:, None]
        return self.form(x=torch.stack([item[0] for item in items]), mask=mask)

    def train_dataloader(self):
        return DataLoader(samples(96), 4, shuffle=True, collate_fn=self.collate)

    def training_step(self, batch):
        return self(batch["x"].double()).square().mean()

    def callbacks(self):
        return [Counts()]

    def on_train_end(self):
        self.trace = self.tokens


@pytest.mark.parametrize(("form", "pads"), [(Encoding, False), (dict, True)])
def test_the_hook_after_a_batch_sees_every_token_and_averages_once(resumes, form, pads):
    program = partial(Tokens, form=form, pads=pads)
    real, (hosted,) = (
        resumes.run(program, Leg(2)),
        resumes.run(program, Leg(1, strategy={"logical_ranks": 2})),
    )
    assert hosted.trace == real[0].trace + real[1].trace
    assert Chain(real, [[hosted]]).distance()[0] < ROUNDING


class Carries(Base):
    """A hidden state goes from batch to batch, and a large teacher moves through `.data`."""

    hidden = None

    def build(self):
        self.teacher = nn.Linear(4, 2**18, bias=False).requires_grad_(False)
        self.accuracy = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data = self.teacher.weight.data * 0.9 + 0.1 * self.a.weight.data.mean()
        x = batch[0] if self.hidden is None else batch[0] + self.hidden
        self.hidden = self.a(x).detach().tanh()
        self.accuracy(batch[2].float())
        self.log("accuracy", self.accuracy, on_epoch=True)
        return self.loss([x, batch[1] + self.teacher.weight[0]])

    def on_train_epoch_start(self):
        self.hidden = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hidden"] = self.hidden

    def on_load_checkpoint(self, checkpoint):
        self.hidden = checkpoint["hidden"]


def test_what_a_step_keeps_in_the_module_is_each_logical_ranks_own(resumes):
    leg = partial(Leg, options={"max_epochs": 2})
    chain = resumes.chain(Carries, leg(3, BATCH, 3), leg(1, BATCH, 10), leg(3, BATCH, 12), leg(2))
    chain.assert_exact()
    assert chain.logged_distance()[0] < 1e-5


class Asks(Base):
    def observe(self):
        return self.place

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        self.place = trainer.global_rank, trainer.world_size, trainer.local_rank, dist.get_rank()
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        self.events = [self.trainer.world_size, dist.get_world_size(), os.environ["WORLD_SIZE"]]


def test_only_a_logical_ranks_own_code_is_given_its_place(resumes):
    (only,) = resumes.run(Asks, Leg(1, strategy={"logical_ranks": 6}))
    assert set(only.trace) == {(rank, 6, 0, rank) for rank in range(6)}
    assert only.events == [1, 1, "1"]
    assert "6 logical ranks run whole batches, 6 in turn" in only.line


class Sums(Base):
    def loss(self, batch):
        return super().loss(batch) * len(batch[0])


@pytest.mark.parametrize(
    ("program", "split", "sizes", "rows", "line"),
    [
        (Base, None, (4, 3), [8, 4, 4], "idle for 33% of the time; split_batches=True evens"),
        (Base, True, (4, 3), [6, 5, 5], "cut to load the devices evenly"),
        (Base, None, (2, 4), [2, 2, 2, 2], "split_batches=False keeps them whole"),
        (Base, False, (2, 4), [4, 4, 0, 0], "idle for 50% of the time; split_batches=True"),
        (Sums, None, (2, 4), [4, 4, 0, 0], "since cutting a batch would change its loss"),
    ],
)
def test_split_batches_chooses_between_whole_batches_and_an_even_load(
    resumes, program, split, sizes, rows, line
):
    chain = resumes.chain(
        program, Leg(sizes[0], BATCH, 4), Leg(sizes[1], strategy={"split_batches": split})
    )
    chain.assert_exact()
    assert [sum(len(b) for _, step, b in rank.seen if step == 4) for rank in chain.last] == rows
    assert chain.seen() == samples_seen(chain.whole) and line in chain.last[0].line


def test_accumulated_batches_move_to_new_devices_whole(resumes):
    leg = partial(Leg, options={"accumulate_grad_batches": 2})
    chain = resumes.chain(Sums, leg(2, BATCH, 4), leg(4, BATCH, 7), leg(4))
    chain.assert_exact()
    assert [[len(b) for _, step, b in rank.seen if step == 7] for rank in chain.last] == [[4]] * 4


def test_a_piece_without_a_loss_gets_the_warning(resumes):
    case = Case(
        ("some without loss",), "shuffled", at=4, sizes=(2, 3), strategy={"split_batches": True}
    )
    (warning,) = drawn.resume(resumes, case).warnings
    assert "returned no loss for a batch that was cut" in warning


class SeedsByRank(Base):
    def train_dataloader(self):
        return DataLoader(Augmented(), 4)

    def on_train_epoch_start(self):
        torch.manual_seed(self.current_epoch + 100 * self.global_rank)


class DrawsBetweenSteps(SeedsByRank):
    def on_train_epoch_start(self):
        np.random.rand(3)


@pytest.mark.parametrize(
    ("program", "part"),
    [(SeedsByRank, "asks for its rank"), (DrawsBetweenSteps, "outside the steps")],
)
def test_what_a_hook_does_once_for_all_of_a_devices_ranks_is_named(resumes, program, part):
    chain = resumes.chain(program, Leg(2, BATCH, 4, seed=None), Leg(1))
    assert any(part in warning for warning in chain.warnings), chain.warnings


def test_ranks_with_one_seed_all_follow_a_draw_between_the_steps(resumes):
    resumes.chain(DrawsBetweenSteps, Leg(2, BATCH, 4), Leg(1)).assert_exact()
