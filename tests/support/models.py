"""Small Lightning jobs, and the single process that they are compared with."""

import logging
import math

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fusedcomm import FusedCommStrategy
from tests.support.ranks import rank_outcomes, run_ranks

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def samples(count):
    """Inputs, targets, and each sample's number."""
    generator = torch.Generator().manual_seed(count)
    inputs, targets = torch.randn(2, count, 4, generator=generator)
    return TensorDataset(inputs, targets, torch.arange(count))


class Net(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
            self.build()
        self.seen = []

    def build(self):
        pass

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, self.global_step, batch[2].tolist()))
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def make_trainer(size, strategy=None, **arguments):
    """`strategy` is a name, an object, or a dict of our options."""
    if strategy is None or isinstance(strategy, dict):
        strategy = FusedCommStrategy(**{"timeout": 20, **(strategy or {})})
    return pl.Trainer(strategy=strategy, devices=size, **{**QUIET, "max_epochs": 2, **arguments})


def launch(size, function, **options):
    return run_ranks(size, function, backend=None, **options)


def launch_outcomes(size, function, **options):
    return rank_outcomes(size, function, backend=None, **options)


def weights(model):
    return {name: value.detach().to("cpu", copy=True) for name, value in model.state_dict().items()}


def fit(size, make_model=Net, strategy=None, count=24, batch_size=2, **arguments):
    """Each rank's final weights."""

    def body(rank):
        model = make_model()
        loader = DataLoader(samples(count), batch_size, shuffle=True)
        make_trainer(size, strategy, **arguments).fit(model, loader)
        return weights(model)

    return launch(size, body)


def fit_alone(size, make_model=Net, count=24, batch_size=2, **arguments):
    """The final weights of stock Lightning alone, on the global batches of `size` ranks."""

    def body(rank):
        model, data = make_model(), samples(count)
        loader = DataLoader(data, batch_size * size, sampler=DistributedSampler(data, 1, 0))
        make_trainer(1, "auto", **arguments).fit(model, loader)
        return weights(model)

    return launch(1, body)[0]


def assert_same(got, want, tolerance=0.0):
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


def assert_replicas_match(replicas, want, tolerance=1e-5):
    for replica in replicas:
        assert_same(replica, replicas[0])
    assert_same(replicas[0], want, tolerance)
    assert all(math.isfinite(value.double().sum()) for value in want.values())


class Messages(logging.Handler):
    """Collects what Lightning's loggers say."""

    LOGGERS = "lightning.pytorch", "lightning.fabric", "lightning_utilities", "fusedcomm"

    def __init__(self):
        super().__init__()
        self.lines = []
        for name in self.LOGGERS:
            logging.getLogger(name).addHandler(self)

    def close(self):
        for name in self.LOGGERS:
            logging.getLogger(name).removeHandler(self)
        super().close()

    def emit(self, record):
        self.lines.append(record.getMessage())

    def ours(self):
        return [line for line in dict.fromkeys(self.lines) if line.startswith("fusedcomm:")]
