"""Gradients that are not finite: what is said, what is skipped, and which files stay."""

import logging
import math
import re
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from fusedcomm import FusedCommStrategy
from tests.support.models import Net, assert_replicas_match, assert_same, samples, weights
from tests.support.ranks import Pool
from tests.support.transports import on_hosts

# Two ranks take four samples in each step, and rank 1 the odd ones.
BAD = {9: "In step 2 the gradient of 'a.", 16: "In step 4 the gradient of 'a."}


class Normed(Net):
    def build(self):
        self.a = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, eps=1.0))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Manual(Normed):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Mends(Net):
    def on_after_backward(self):
        for parameter in self.parameters():
            parameter.grad.nan_to_num_()


class Reads(Normed):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", torch.stack([p.grad.norm() for p in self.a.parameters()]).norm())


class TwoOptimizers(Net):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (self.a, self.b)]


class Spoilt(Net):
    def build(self):
        for parameter in self.parameters():
            parameter.data.fill_(math.nan)


class Masked(Net):
    def build(self):
        self.mask = nn.Parameter(torch.tensor([0, -math.inf]))


class Fails(Net):
    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/last.ckpt")
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/to examine.ckpt")
        raise FloatingPointError


def fit(rank, folder, model, options, bad=(), without=(), arguments=None, keeper=None):
    """The weights, the warnings, the log's lines, and the error. `without` are whole steps."""
    data = samples(24)
    data.tensors[0][list(bad)] = math.nan
    data = [data[at] for at in range(24) if at // 4 not in without]
    model, lines, error = model(), [], None
    model.train_dataloader = lambda: DataLoader(
        data, 2, sampler=DistributedSampler(data, shuffle=False)
    )
    logging.getLogger("fusedcomm").filters = [lambda record: lines.append(record.getMessage())]
    trainer = pl.Trainer(
        strategy=FusedCommStrategy(timeout=20, **options),
        accelerator="cpu",
        devices=torch.distributed.get_world_size(),
        max_epochs=1,
        default_root_dir=folder,
        callbacks=keeper and ModelCheckpoint(folder, every_n_train_steps=1, **keeper),
        **arguments or {},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model)
        except FloatingPointError as raised:
            error = str(raised)
    said = [str(each.message) for each in caught if "NaN or infinite" in str(each.message)]
    state = {name: value for name, value in weights(model).items() if "tracked" not in name}
    return state, said, lines, error


def test_each_event_names_its_step_rank_parameter_and_samples(pools, tmp_path):
    (_, (first, second), lines, _), (_, *silent) = pools(2).run(fit, tmp_path, Mends, {}, BAD)
    assert first.startswith(BAD[9]) and "on rank 1. Rank 1 had the samples 9, 11." in first
    assert second.startswith(BAD[16]) and "on rank 0. Rank 0 had the samples 16, 18." in second
    assert "That makes 2 such steps." in second and silent == [[], [], None]
    assert lines == [
        "fusedcomm: gradients have been NaN or infinite in 2 steps, from step 2 to step 4."
    ]


@pytest.mark.parametrize(
    ("size", "options", "arguments", "told"),
    [
        (2, {}, {"accumulate_grad_batches": 2}, "step 1 .* Rank 1 had the samples 9, 11, 13, 15."),
        (1, {"logical_ranks": 2}, {}, "step 2 .* Rank 0 had the samples 9, 11, 8, 10."),
    ],
)
def test_the_samples_are_all_that_went_into_the_step(
    pools, tmp_path, size, options, arguments, told
):
    _, said, _, _ = pools(size).run(fit, tmp_path, Net, options, [9], (), arguments)[0]
    assert re.search(told, said[0]), said


@pytest.mark.parametrize(
    "keeper", [{"save_last": True}, {"save_last": "link", "save_on_exception": True}]
)
@pytest.mark.parametrize("options", [{}, {"async_checkpoint": True}])
def test_training_goes_on_but_spoilt_weights_replace_no_checkpoint(
    pools, tmp_path, options, keeper
):
    state, said, _, _ = pools(2).run(fit, tmp_path, Fails, options, [9], (), {}, keeper)[0]
    assert state["a.bias"].isnan().all()
    assert len([each for each in said if "the gradient of" in each]) == 1  # the rest follow from it
    assert any("ModelCheckpoint saves nothing" in each for each in said)
    assert any("last.ckpt' is not overwritten" in each for each in said)
    for name in "last.ckpt", "epoch=0-step=2.ckpt":
        saved = torch.load(tmp_path / name)
        assert saved["global_step"] == 2 and saved["state_dict"]["a.bias"].isfinite().all()
    assert torch.load(tmp_path / "to examine.ckpt")["global_step"] == 6


def test_a_parameter_that_is_meant_to_be_infinite_is_saved(pools, tmp_path):
    _, said, _, _ = pools(2).run(fit, tmp_path, Masked, {}, (), (), {}, {"save_last": True})[0]
    assert not said and torch.load(tmp_path / "last.ckpt")["global_step"] == 6


def test_a_fit_that_begins_with_spoilt_weights_replaces_no_checkpoint(pools, tmp_path):
    torch.save({"good": True}, tmp_path / "last.ckpt")
    keeper = {"save_last": True, "enable_version_counter": False}
    pools(2).run(fit, tmp_path, Spoilt, {}, (), (), {}, keeper)
    assert "good" in torch.load(tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    ("model", "options"), [(Reads, {}), (Normed, {}), (Normed, {"shard_gradients": True})]
)
def test_a_skipped_step_passes_hooks_that_read_gradients_and_clipping_by_value(
    pools, tmp_path, model, options
):
    clips = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    want = pools(2).run(fit, tmp_path, model, options, (), (2, 4), clips)[0][0]
    got = pools(2).run(fit, tmp_path, model, options | {"nonfinite": "skip"}, BAD, (), clips)[0][0]
    assert_replicas_match([got], want, 0)


def test_a_second_optimizer_does_not_blame_a_rank_with_good_samples(pools, tmp_path):
    _, said, _, _ = pools(2).run(fit, tmp_path, TwoOptimizers, {"nonfinite": "skip"}, [9])[0]
    assert said and all("on rank 1. Rank 1 had the samples 9, 11." in each for each in said)


@pytest.mark.parametrize(
    ("model", "options", "hosts"),
    [
        (Normed, {}, "aa"),
        (Normed, {}, "ab"),
        (Manual, {}, "aa"),
        (Normed, {"shard_optimizer": True}, "aa"),
        (Normed, {"shard_gradients": True}, "aa"),
        (Normed, {"op": "adasum"}, "aa"),
        (Normed, {"logical_ranks": 2}, "a"),
    ],
)
def test_skipping_gives_the_run_without_those_steps(pools, tmp_path, model, options, hosts):
    pool = pools(len(hosts), **{"env": on_hosts(hosts)} if "b" in hosts else {})
    clips = {} if model is Manual else {"gradient_clip_val": 0.1}
    want = pool.run(fit, tmp_path, model, options, (), (2, 4), clips)[0][0]
    got, said, _, _ = pool.run(
        fit, tmp_path, model, options | {"nonfinite": "skip"}, BAD, (), clips
    )[0]
    assert_replicas_match([got], want, 0)
    assert [each[: len(BAD[9])] for each in said] == list(BAD.values())
    assert all(each.endswith("All ranks have left that step out.") for each in said)
    assert len(hosts) == 1 or "on rank 1. Rank 1 had the samples 9, 11." in said[0]


def test_raising_stops_all_ranks_before_the_weights_change(pools, tmp_path):
    want = pools(2).run(fit, tmp_path, Normed, {}, (), (2, 3, 4, 5))[0][0]
    outcomes = pools(2).run(fit, tmp_path, Normed, {"nonfinite": "raise"}, [8])
    assert_same(outcomes[0][0], want)
    for _, said, _, error in outcomes:
        assert error.startswith(BAD[9]) and "Rank 0 had the samples 8, 10." in error and not said


def test_adasum_in_turns_refuses_to_skip(pools, tmp_path):
    options = {"op": "adasum", "logical_ranks": 2, "nonfinite": "skip"}
    pools(1).start(fit, tmp_path, Net, options)
    assert "needs one verdict on a step" in pools(1).outcomes(limit=30)[0].message


def test_a_deterministic_run_skips_the_same_steps_on_one_device_as_on_two(tmp_path):
    arguments = Net, {"logical_ranks": 2, "nonfinite": "skip"}, BAD, (), {"deterministic": True}
    with Pool(1) as one, Pool(2) as two:  # the setting stays with a process
        (got, said, _, _), want = (
            one.run(fit, tmp_path, *arguments)[0],
            two.run(fit, tmp_path, *arguments)[0][0],
        )
    assert_replicas_match([got], want, 0)
    assert [each[: len(BAD[9])] for each in said] == list(BAD.values())
