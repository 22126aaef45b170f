"""A job that records all that it sees, and can be stopped and resumed."""

import random
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.models import (
    Messages,
    Net,
    assert_replicas_match,
    launch,
    make_trainer,
    samples,
    weights,
)


class Traced(Net):
    """Notes what it was trained on, and every hook that must run once."""

    def __init__(self):
        super().__init__()
        self.events, self.rates = [], []
        self.register_buffer("epochs_started", torch.zeros(()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]

    def schedule(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.2, self.trainer.estimated_stepping_batches + 3)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def on_train_epoch_start(self):
        self.epochs_started += 1

    def on_validation_start(self):
        self.events.append(("validation", self.current_epoch, self.global_step))

    def on_train_epoch_end(self):
        self.events.append(("epoch end", self.current_epoch, self.global_step))


class Noisy(Traced):
    def build(self):
        self.b = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))

    def loss(self, batch):
        return super().loss(batch) * (1 + random.random() + np.random.rand())


class Crash(Exception):
    pass


class SaveAndCrash(pl.callbacks.Checkpoint):
    def __init__(self, path, hook, count):
        self.path, self.hook, self.left = path, hook, count

    def reached(self, trainer, hook):
        self.left -= hook == self.hook
        if hook == self.hook and self.left == 0:
            trainer.save_checkpoint(self.path)
            raise Crash

    def on_train_batch_end(self, trainer, *_):
        self.reached(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.reached(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.reached(trainer, "epoch")


class Steps(pl.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.steps = []

    def log_metrics(self, metrics, step):
        if "val" in metrics:
            self.steps.append(step)


def shuffled(job, **options):
    return DataLoader(samples(job.count), job.batch, shuffle=True, **options)


@dataclass
class Job:
    size: int
    count: int = 40
    batch: int = 2
    stop: tuple | None = None
    model: type = Traced
    loader: object = shuffled
    seed: int | None = 1
    strategy: object = None
    trainer: dict = field(default_factory=dict)


@dataclass
class Result:
    weights: list
    seen: Counter
    largest_batch: int
    events: list
    rates: list
    warnings: list
    line: str
    metrics: dict


def train(job, path, resume):
    def body(rank):
        if job.seed is None:
            for seed in torch.manual_seed, random.seed, np.random.seed:
                seed(rank + 100 * resume)
        else:
            pl.seed_everything(job.seed)
        model, messages, logger = job.model(), Messages(), Steps()
        callbacks = [SaveAndCrash(path, *job.stop)] if job.stop else []
        arguments = {"callbacks": callbacks, "logger": logger, **job.trainer}
        arguments["enable_checkpointing"] = bool(callbacks)
        trainer = make_trainer(job.size, job.strategy, **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                validation = DataLoader(samples(12), 2)
                trainer.fit(model, job.loader(job), validation, ckpt_path=path if resume else None)
                assert job.stop is None, "the job ended before its stop"
                if trainer.max_steps > 0 and not resume:
                    trainer.save_checkpoint(path)
            except Crash:
                pass
        noise = ("many workers", "logging interval", "LeafSpec", "worker processes", "set_vital")
        noise += ("use of fork()",)  # Python 3.12 and later, about a loader's workers
        said = [str(w.message) for w in caught if not any(n in str(w.message) for n in noise)]
        events = model.events + [("logged", step) for step in logger.steps]
        rest = events, model.rates, said, messages.ours()[1:2], trainer.callback_metrics
        return weights(model), model.seen, rest

    ranks = launch(job.size, body)
    batches = [entry for _, seen, _ in ranks for entry in seen]
    events, rates, said, line, metrics = ranks[0][2]
    return Result(
        [state for state, _, _ in ranks],
        Counter((epoch, step, sample) for epoch, step, batch in batches for sample in batch),
        max((len(batch) for _, _, batch in batches), default=0),
        events,
        rates,
        said,
        "".join(line),
        metrics,
    )


def chain(tmp_path, first, *later):
    """The uninterrupted job, and the legs of the interrupted one taken together."""
    path = tmp_path / "saved.ckpt"
    whole = train(replace(first, stop=None), path, False)
    joined = train(first, path, False)
    for changes in later:
        leg = train(replace(first, **{"stop": None, **changes}), path, True)
        leg.seen += joined.seen
        leg.events, leg.rates = joined.events + leg.events, joined.rates + leg.rates
        joined = leg
    return whole, joined


def assert_continued(whole, joined, tolerance=1e-5):
    assert joined.seen == whole.seen
    assert sorted(joined.events) == sorted(whole.events)
    assert joined.rates == whole.rates
    assert_replicas_match(joined.weights, whole.weights[0], tolerance)
    assert joined.warnings == [], joined.warnings


def per_epoch(seen):
    return Counter((epoch, sample) for epoch, _, sample in seen.elements())
