"""Losses weighted by tokens, against one process that takes the mean over all of a step's."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from fusedcomm.comm import trace
from fusedcomm.comm.cuda import system
from fusedcomm.training.reducer import loss_weights
from tests.support.jobs import Jobs, train
from tests.support.models import Net, assert_replicas_match, assert_same

WEIGHTED = {"loss_weight_key": "tokens"}
CLIPPED = {"gradient_clip_val": 0.3}


@pytest.fixture
def jobs(pools, tmp_path):
    return Jobs(pools, tmp_path)


class Padded(Net):
    """A sample has up to four tokens, and many have none. A step has several thousand, in name."""

    def training_step(self, batch, batch_idx):
        inputs, targets, numbers = batch
        real = torch.arange(4) < (numbers[:, None] * 5 % 7 - 2)
        loss = ((self(inputs) - targets).square() * real).sum() / real.sum()
        return {"loss": loss, "tokens": 1000 * real.sum()}


def scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4096))


@pytest.mark.parametrize(
    ("options", "arguments", "tolerance"),
    [
        ({}, CLIPPED, 1e-5),
        ({"bucket_cap_mb": 0}, {}, 1e-5),
        ({"compression": "fp16"}, {"plugins": scaler(), **CLIPPED}, 2e-3),
    ],
)
def test_ranks_and_micro_batches_equal_one_batch(jobs, options, arguments, tolerance):
    arguments = {"count": 48, **arguments}
    ours = jobs.fit(3, Padded, WEIGHTED | options, accumulate_grad_batches=2, **arguments)
    assert_replicas_match(ours, jobs.alone(6, Padded, **arguments), tolerance)


class Saving(Padded):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2 and self.trainer.ckpt_path is None:
            self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/midway.ckpt")


@pytest.mark.parametrize("options", [{}, {"shard_gradients": True, "compression": "fp16"}])
def test_a_resume_in_an_accumulation_weighs_the_same_on_any_world_size(jobs, options):
    arguments = {"count": 48, "accumulate_grad_batches": 2, **CLIPPED}
    whole = jobs.fit(4, Saving, WEIGHTED | options, **arguments)[0]
    arguments["ckpt_path"] = jobs.folder / "midway.ckpt"
    for size, tolerance in (4, 0), (3, 1e-3 if options else 1e-5):
        resumed = jobs.fit(size, Saving, WEIGHTED | options, **arguments)
        assert_replicas_match(resumed, whole, tolerance)


class EndsEarly(Padded):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


@pytest.mark.parametrize(("size", "deterministic"), [(2, False), (1, False), (1, True)])
def test_the_weight_of_an_accumulation_that_a_hook_cuts_short_is_dropped(jobs, size, deterministic):
    options, arguments = WEIGHTED | {"logical_ranks": 2}, {"count": 48, "max_epochs": 2}
    ours = jobs.fit(
        size,
        EndsEarly,
        options,
        accumulate_grad_batches=2,
        deterministic=deterministic,
        **arguments,
    )
    assert_replicas_match(ours, jobs.alone(4, Padded, limit_train_batches=1, **arguments))


class Searching(Padded):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2, line_search_fn="strong_wolfe")


def test_a_line_search_sees_the_weighted_loss(jobs):
    ours = jobs.fit(3, Searching, WEIGHTED, precision="64-true")
    assert_replicas_match(ours, jobs.alone(3, Searching, precision="64-true"), 1e-9)


class PartlyLocal(Net):
    _ddp_params_and_buffers_to_ignore = ("c.bias",)

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "tokens": 7}


def test_equal_weights_change_nothing_even_for_a_ranks_own_parameters(jobs):
    ours, plain = (jobs.fit(3, PartlyLocal, o, accumulate_grad_batches=2) for o in (WEIGHTED, {}))
    assert_same(ours, plain, 1e-6)


def count_calls(rank, folder, options):
    class Counted(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "tokens": 1 + batch_idx}

    spans = []
    trace.watch(rank, record := spans.append)
    train(Counted(), folder, 3, options, accumulate_grad_batches=2)
    trace.unwatch(record)
    return sum(not span.waits for span in spans)


def test_weights_add_no_call(pools, tmp_path):
    plain, weighted = (pools(3).run(count_calls, tmp_path, each) for each in ({}, WEIGHTED))
    assert weighted == plain and min(plain) > 4


class Reporting(Net):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def training_step(self, batch, batch_idx):
        extra = self.extra if (self.global_rank, batch_idx) == (1, 1) else {"tokens": 2}
        return {"loss": self.loss(batch), **extra}


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ({"token": 2}, "a dict that has 'tokens', and returned the keys ['loss', 'token']"),
        ({"tokens": -1}, "0 or more, under 'tokens', and returned -1"),
        ({"tokens": torch.tensor(math.inf)}, "and returned tensor(inf)"),
    ],
)
def test_a_bad_weight_is_an_error_that_names_the_rank(jobs, extra, problem):
    for message in jobs.errors(2, partial(Reporting, extra), WEIGHTED):
        assert "training_step on rank 1 must return" in message and problem in message


class Clamped(Net):
    def training_step(self, batch, batch_idx):
        inputs, targets, numbers = batch
        real = torch.arange(4) < (numbers[:, None] * 5 % 7 - 2)
        errors = nn.functional.mse_loss(self(inputs), targets, reduction="none")
        return {"loss": (errors * real).sum() / real.sum().clamp(min=1), "tokens": real.sum()}


def with_weights_as_on_a_device(rank, folder, model):
    loss_weights.on_device = lambda tensor: True
    system.current_stream = lambda device: torch.cpu.Stream()
    return train(model(), folder, 2, WEIGHTED, accumulate_grad_batches=2)


def test_weights_that_the_host_may_not_read_give_the_same_and_are_checked_later(pools, jobs):
    pool = pools(2, timeout=10)  # of its own, since its ranks are changed
    ours = pool.run(with_weights_as_on_a_device, jobs.folder, Clamped)
    assert_replicas_match(ours, jobs.alone(4, Clamped))
    bad = partial(Reporting, {"tokens": torch.tensor(-1)})
    pool.start(with_weights_as_on_a_device, jobs.folder, bad)
    assert all("training_step on rank 1 must return" in e.message for e in pool.outcomes())
    pool.close()
