"""A stopped and resumed job against one that was never stopped."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.models import (
    assert_replicas_match,
    assert_same,
    samples,
)
from tests.resumable import (
    Job,
    Noisy,
    Traced,
    assert_continued,
    chain,
    per_epoch,
    shuffled,
    train,
)


@settings(max_examples=16)
@given(st.data())
def test_any_stop_resumes_on_any_world_size(tmp_path_factory, data):
    before, after = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 4))
    count, batch = data.draw(st.integers(5, 40)), data.draw(st.integers(1, 5))
    accumulation = data.draw(st.integers(1, 3))
    stop = data.draw(st.integers(1, 2 * -(-count // (before * batch))))
    job = Job(
        before, count, batch, ("batch", stop), trainer={"accumulate_grad_batches": accumulation}
    )
    whole, joined = chain(tmp_path_factory.mktemp("case"), job, {"size": after})
    assert_continued(whole, joined, 0 if before == after else 1e-5)
    assert joined.largest_batch <= batch


@pytest.mark.parametrize("stop", [("batch", 4), ("batch", 10), ("validation", 1), ("epoch", 1)])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_same_world_size_continues_bit_for_bit(tmp_path, stop, accumulation):
    trainer = {"val_check_interval": 5, "accumulate_grad_batches": accumulation, "max_epochs": 3}
    job = Job(2, stop=stop, model=Noisy, seed=None, trainer=trainer)
    assert_continued(*chain(tmp_path, job, {}), tolerance=0)


@pytest.mark.parametrize("stop", [("batch", 3), ("epoch", 1)])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing(tmp_path, stop, persistent):
    def loader(job):
        return shuffled(job, num_workers=2, persistent_workers=persistent)

    assert_continued(*chain(tmp_path, Job(2, stop=stop, model=Noisy, loader=loader), {}), 0)
    assert_continued(*chain(tmp_path, Job(3, stop=stop, loader=loader), {"size": 2}))


def test_the_first_layout_survives_a_chain_of_resumes(tmp_path):
    job = Job(4, 93, 5, ("batch", 2), trainer={"val_check_interval": 2, "max_epochs": 3})
    legs = [{"size": 3, "stop": ("batch", 2)}, {"size": 1, "stop": ("epoch", 1)}]
    legs += [{"size": 5, "stop": ("validation", 1)}, {"size": 2, "seed": None}]
    whole, joined = chain(tmp_path, job, *legs)
    assert_continued(whole, joined)
    assert joined.line == (
        "fusedcomm: resuming 5 -> 2 ranks at epoch 1, sample 40; "
        "accumulating 2 batches to keep the global batch of 20"
    )


@pytest.mark.parametrize("scaled", [{"batch": 6}, {"trainer": {"accumulate_grad_batches": 2}}])
def test_a_batch_that_the_user_scaled_to_match_is_left_alone(tmp_path, scaled):
    whole, joined = chain(tmp_path, Job(4, 41, 3, ("batch", 2)), {"size": 2, **scaled})
    assert_continued(whole, joined)
    assert joined.line.endswith("the global batch stays 12")


def test_sum_keeps_its_scale(tmp_path):
    job = Job(3, stop=("batch", 3), strategy={"op": "sum"}, trainer={"accumulate_grad_batches": 2})
    assert_continued(*chain(tmp_path, job, {"size": 2}))


def test_adasum_keeps_each_ranks_optimizer_state(tmp_path):
    job = Job(3, stop=("batch", 3), strategy={"op": "adasum"})
    assert_continued(*chain(tmp_path, job, {}), tolerance=0)
    whole, joined = chain(tmp_path, job, {"size": 2})
    assert joined.seen == whole.seen
    assert_same(*joined.weights)


def test_a_run_that_max_steps_stopped_finishes_its_epoch(tmp_path):
    class Constant(Traced):
        def schedule(self, optimizer):
            return lr_scheduler.StepLR(optimizer, 3, 0.8)

    path, job = tmp_path / "saved.ckpt", Job(4, model=Constant, trainer={"max_steps": 8})
    whole = train(job, path, False)
    first = train(replace(job, trainer={"max_steps": 3}), path, False)
    second = train(replace(job, size=3), path, True)
    assert first.seen + second.seen == whole.seen
    assert_replicas_match(second.weights, whole.weights[0])


class Cosine(Traced):
    def schedule(self, optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)


class FixedCycle(Traced):
    def schedule(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, 20, pct_start=0.1)


class Linear(Traced):
    def schedule(self, optimizer):
        total = self.trainer.estimated_stepping_batches
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)


@pytest.mark.parametrize("model", [Cosine, FixedCycle, Linear])
@pytest.mark.parametrize(
    "change", [{"size": 3, "strategy": {"keep_global_batch": False}}, {"batch": 5}]
)
def test_another_global_batch_keeps_the_position_and_the_schedule(tmp_path, model, change):
    job = Job(4, 77, stop=("batch", 3), model=model)
    whole, joined = chain(tmp_path, job, {**change, "stop": ("batch", 1)}, change)
    first_epoch = {key: n for key, n in per_epoch(whole.seen).items() if key[0] == 0}
    assert {key: n for key, n in per_epoch(joined.seen).items() if key[0] == 0} == first_epoch
    assert len(joined.rates) != len(whole.rates) and joined.warnings == []
    falling = joined.rates[3:]
    assert falling == sorted(falling, reverse=True) and 0 <= falling[-1] < 0.02
    assert falling[0] == pytest.approx(whole.rates[3], abs=0.025)


class Manual(Traced):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()


def test_manual_optimization_splits_batches_but_cannot_accumulate(tmp_path):
    job = Job(2, 40, 5, ("batch", 2), Manual)
    whole, joined = chain(tmp_path, job, {"size": 3})
    assert_replicas_match(joined.weights, whole.weights[0])
    assert joined.seen == whole.seen
    whole, joined = chain(tmp_path, job, {"size": 1})
    assert per_epoch(joined.seen) == per_epoch(whole.seen)
    assert len([w for w in joined.warnings if "manual optimization rules out" in w]) == 1


def weighted(job):
    sampler = WeightedRandomSampler(torch.arange(1.0, job.count + 1), 30)
    return DataLoader(samples(job.count), job.batch, sampler=sampler)


def own_generator(job):
    generator = torch.Generator().manual_seed(5)
    sampler = WeightedRandomSampler(torch.ones(job.count), 30, generator=generator)
    return DataLoader(samples(job.count), job.batch, sampler=sampler, num_workers=1)


def stateful(job):
    return StatefulDataLoader(samples(job.count), job.batch, shuffle=True)


def dropping(job):
    return shuffled(job, drop_last=True)


@pytest.mark.parametrize("loader", [weighted, own_generator, stateful, dropping])
@pytest.mark.parametrize("size", [3, 2])
def test_other_samplers_continue_on_any_world_size(tmp_path, loader, size):
    job = Job(3, stop=("batch", 2), loader=loader)
    assert_continued(*chain(tmp_path, job, {"size": size, "stop": ("batch", 1)}, {"size": size}))


class Mixed(BatchSampler):
    def __iter__(self):
        batches = list(super().__iter__())
        return iter(random.sample(batches, len(batches)))


def batched(job):
    data = samples(job.count)
    return DataLoader(data, batch_sampler=Mixed(range(job.count), job.batch, False))


class Stream(IterableDataset):
    def __iter__(self):
        data = samples(40)
        size, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
        return (data[i] for i in range(rank, 40, size))


class Paired(Traced):
    def training_step(self, batch, batch_idx):
        return sum(super(Paired, self).training_step(part, batch_idx) for part in batch)


@pytest.mark.parametrize(
    "changes",
    [
        {"loader": batched},
        {"loader": lambda job: DataLoader(Stream(), 2), "model": FixedCycle},
        {"loader": lambda job: StatefulDataLoader(Stream(), 2), "model": FixedCycle},
        {"loader": lambda job: [shuffled(job), DataLoader(samples(11), 2)], "model": Paired},
        {"trainer": {"use_distributed_sampler": False}, "seed": None},
    ],
)
def test_loaders_that_cannot_be_dealt_continue_on_the_same_world_size(tmp_path, changes):
    assert_continued(*chain(tmp_path, Job(2, stop=("batch", 4), **changes), {}), tolerance=0)


@pytest.mark.parametrize(
    ("loader", "size", "message"),
    [
        (lambda job: DataLoader(Stream(), 2), 3, "starts from its beginning"),
        (batched, 3, "cut into pieces"),
    ],
)
def test_one_warning_says_what_will_differ(tmp_path, loader, size, message):
    class Unscheduled(Traced):
        def schedule(self, optimizer):
            return lr_scheduler.ConstantLR(optimizer)

    job = Job(2, stop=("batch", 4), loader=loader, model=Unscheduled)
    (warning,) = chain(tmp_path, job, {"size": size})[1].warnings
    assert message in warning


def test_a_batch_sampler_on_more_ranks_gives_each_step_the_same_samples(tmp_path):
    job = Job(2, batch=4, stop=("batch", 4), loader=batched)
    whole, joined = chain(tmp_path, job, {"size": 3})
    assert (joined.seen, joined.rates) == (whole.seen, whole.rates)
    assert joined.line.endswith("at epoch 0, batch 4; splitting batches to keep the global batch")


def test_another_world_size_gets_distinct_reproducible_random_streams(tmp_path):
    class Drawing(Traced):
        def on_train_end(self):
            draws = [torch.rand(()).item(), random.random(), np.random.rand()]
            self.rates = self.all_gather(torch.tensor(draws)).tolist()

    path, job = tmp_path / "saved.ckpt", Job(2, stop=("batch", 3), model=Drawing)
    train(job, path, False)
    first, again = (train(replace(job, size=3, stop=None, seed=s), path, True) for s in (1, 2))
    assert first.rates == again.rates
    assert len({draw for rank in first.rates for draw in rank}) == 9


@pytest.mark.parametrize("stop", [("batch", 3), ("batch", 7), ("epoch", 1)])
def test_epoch_metrics_plateaus_and_unfreezing_carry_on(tmp_path, stop):
    class Staged(Traced):
        def build(self):
            self.a.requires_grad_(False)

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.a.requires_grad_(True)

        def training_step(self, batch, batch_idx):
            self.log(
                "mean", batch[0].mean(), on_epoch=True, sync_dist=True, batch_size=len(batch[0])
            )
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.events.append(("mean", round(self.trainer.callback_metrics["mean"].item(), 5)))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val"}

    job = Job(4, 33, stop=stop, model=Staged, trainer={"max_epochs": 3})
    whole, joined = chain(tmp_path, job, {"size": 6})
    assert_continued(whole, joined)
    assert len(set(whole.rates)) == 2


@pytest.mark.parametrize("stop", [("batch", 3), ("batch", 10), ("validation", 1), ("epoch", 1)])
def test_a_stock_checkpoint_resumes(tmp_path, stop):
    whole, joined = chain(tmp_path, Job(2, stop=stop, strategy="ddp"), {"strategy": None})
    assert len(joined.warnings) == (stop == ("batch", 3))
    assert_continued(whole, replace(joined, warnings=[]))
