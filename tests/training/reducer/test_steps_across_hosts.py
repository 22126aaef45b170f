"""What a step sends between hosts, and when."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import trace
from fusedcomm.options import Options
from fusedcomm.training.reducer.buckets import plan_buckets
from fusedcomm.training.reducer.routes import Route, new_channels
from tests.support.jobs import train
from tests.support.models import Net, assert_replicas_match, assert_same, samples, weights
from tests.support.transports import on_hosts
from tests.training.step.test_shard_gradients import ADAM, NORM, SCATTERED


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


def meet_inside_two_buckets(rank):
    """Rank 0 starts the second bucket first, which would be a mismatch on one channel."""
    comm, parameters = world_communicator(), [torch.zeros(5), torch.zeros(7)]
    route = Route(comm, new_channels(comm, parameters), Options())
    buckets = [route.new_bucket([parameter]) for parameter in parameters]
    for number, bucket in enumerate(buckets):
        bucket.number = number
        bucket.flat.fill_(rank + number)
    for handle in [route.start(bucket) for bucket in buckets[:: 1 if rank else -1]]:
        handle.wait()
    for channel in route.channels:
        channel.close()
    return [bucket.flat.unique().tolist() for bucket in buckets]


def test_a_bucket_does_not_wait_for_the_one_before_it(across):
    assert across(meet_inside_two_buckets) == [[[1], [2]]] * 3


@pytest.mark.parametrize("options", [{}, SCATTERED])
def test_many_buckets_give_the_result_of_one(across, tmp_path, options):
    (want, _), *_ = across(fit_and_count, tmp_path, {})
    many = across(fit_and_count, tmp_path, options | {"fusion_threshold_mb": 1e-5})
    assert_replicas_match([replica for replica, _ in many], want, 1e-6)


class EndsEarly(SequentialSampler):
    def __iter__(self):
        return iter(range(len(self) - 2 * dist.get_rank()))


class Shrinks(Net):
    def on_train_epoch_end(self):
        del self.trainer.train_dataloader.dataset[: 2 * self.global_rank]


def count_trips(rank, folder, make_model, sampler):
    spans, data = [], list(samples(12))
    trainer = pl.Trainer(
        strategy="fusedcomm",
        accelerator="cpu",
        devices=3,
        max_epochs=2,
        default_root_dir=folder,
        use_distributed_sampler=False,
    )
    trace.watch(rank, record := spans.append)
    trainer.fit(make_model(), DataLoader(data, 2, sampler=sampler(data)))
    trace.unwatch(record)
    return trainer.global_step, any(span.label == "the next batch" for span in spans)


@pytest.mark.parametrize(
    ("model", "sampler", "want"),
    [
        (Net, SequentialSampler, (12, False)),
        (Net, EndsEarly, (12, True)),
        (Shrinks, SequentialSampler, (12, True)),
    ],
)
def test_ranks_ask_one_another_for_each_batch_only_if_their_data_may_end_apart(
    across, tmp_path, model, sampler, want
):
    assert across(count_trips, tmp_path, model, sampler) == [want] * 3


@pytest.mark.parametrize(
    ("mib", "want"), [(62, [1, 1, 2, 4, *[6] * 9]), (15, [1, 1, 2, 3, 3, 3, 2]), (4, [1] * 4)]
)
def test_buckets_for_a_network_double_up_to_the_threshold_or_a_fifth(mib, want):
    parameters = [torch.empty(2**18, device="meta") for _ in range(mib)]
    plan = plan_buckets(parameters, range(mib), threshold_mb=6, first_mb=1)
    assert [len(bucket) for bucket in plan] == want
