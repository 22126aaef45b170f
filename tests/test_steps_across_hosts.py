"""What a step sends between hosts, and when."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from fusedcomm.comm import trace
from fusedcomm.training.buckets import plan_buckets
from tests.jobs import train
from tests.models import Net, assert_replicas_match, assert_same, weights
from tests.test_shard_gradients import ADAM, NORM, SCATTERED
from tests.transports import on_hosts


@pytest.fixture
def across(pools):
    return pools(3, env=on_hosts("aab")).run


class Normed(Net):
    def __init__(self, habit):
        self.habit, self.history, self.calls = habit, [], []
        super().__init__()

    def build(self):
        self.b = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
        if self.habit == "shift":
            self.register_buffer("shift", torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        if self.habit == "freeze" and batch_idx == 1:
            self.b[0].eval()
        if self.habit == "shift":
            self.shift += self.global_rank + 1

    def training_step(self, batch, batch_idx):
        self.history.append(weights(self))
        return self.loss(batch)


def check_buffers(rank, folder, habit):
    ours, theirs, spans = Normed(habit), Normed(habit), []
    trace.watch(rank, record := spans.append)
    train(ours, folder, 3, count=36)
    trace.unwatch(record)
    train(theirs, folder, 3, DDPStrategy(), count=36)
    assert_same(ours.history, theirs.history, 1e-5)
    return sum("buffers" in span.label and not span.waits for span in spans)


@pytest.mark.parametrize(("habit", "broadcasts"), [(None, 2), ("freeze", 6), ("shift", 7)])
def test_batch_norm_statistics_ride_with_the_flags_unless_forward_reads_buffers(
    across, tmp_path, habit, broadcasts
):
    assert across(check_buffers, tmp_path, habit) == [broadcasts] * 3


def fit_and_count(rank, folder, options):
    spans = []
    trace.watch(rank, record := spans.append)
    result = train(ADAM(), folder, 3, options, **NORM)
    trace.unwatch(record)
    return result, {span.call for span in spans if span.label.startswith("gradient bucket")}


def test_sharded_gradients_cross_hosts_as_a_reduce_scatter(across, tmp_path):
    (default, reduced), *_ = across(fit_and_count, tmp_path, {})
    replicas, scattered = zip(*across(fit_and_count, tmp_path, SCATTERED), strict=True)
    assert_replicas_match(replicas, default, 1e-6)
    assert reduced == {"allreduce"} and scattered[0] == {"reduce_scatter"}


def test_buckets_for_a_network_start_small_and_double():
    parameters = [torch.empty(2**18, device="meta") for _ in range(20)]
    plan = plan_buckets(parameters, range(20), threshold_mb=6, first_mb=1)
    assert [len(bucket) for bucket in plan] == [1, 1, 2, 4, 6, 6]
