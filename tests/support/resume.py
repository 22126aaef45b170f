"""The one harness for resumes: a program is run in legs, and as a whole, on real processes."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from fusedcomm import FusedCommStrategy
from tests.support.hardware import hardware
from tests.support.models import Messages, Net, samples, weights

# Where a leg ends. Each is a hook, and whether the program saves there or is interrupted.
SAVES = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_batch_start"]
INTERRUPTS = ["on_after_backward", "optimizer_step", "on_validation_batch_end"]
INTERRUPTS += ["on_train_epoch_start"]
WAYS = [*SAVES, *INTERRUPTS, "should_stop", "max_steps", "SIGINT", "SIGTERM"]
BATCH, VALIDATION, EPOCH = SAVES[:3]
ROUNDING = 1e-9


class Program(Net):
    """It trains in float64, so that anything but rounding shows. Its loaders are its own."""

    options, strategy, keeping = {}, {}, {}  # for the Trainer, for ours, and for ModelCheckpoint
    count, batch = 48, 4

    def __init__(self, **settings):
        vars(self).update(settings)
        super().__init__()
        self.trace, self.rates, self.events = [], [], []

    def train_dataloader(self):
        return DataLoader(samples(self.count), self.batch, shuffle=True)

    def val_dataloader(self):
        return DataLoader(samples(12), 2)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def on_before_backward(self, loss):
        self.trace.append(self.observe())

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.events.append((self.current_epoch, self.global_step))

    def observe(self):
        return None

    def data(self):
        """What `fit` gets besides the module."""
        return

    def callbacks(self):
        return []

    def state(self):
        """All that must end as in the uninterrupted run."""
        return weights(self)


@dataclass(frozen=True)
class Leg:
    size: int
    way: str | None = None  # in which it ends, at the first chance once `at` batches have begun
    at: int = 0
    options: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # for the program
    seed: int | None = 1  # None gives each rank and leg another
    ddp: bool = False


@dataclass
class Result:
    weights: dict
    seen: list  # for each training_step: the epoch, the step, and its samples
    trace: list
    rates: list
    events: list
    rows: dict  # what was logged, by step and name
    warnings: list  # those that say that it is not exact
    line: str
    saved: bool
    start: str  # the file that it came from
    said: str  # all lines and warnings


class Crash(Exception):
    pass


class Ender(stock.Checkpoint):
    def __init__(self, leg, path):
        self.leg, self.path, self.ended = leg, path, False

    def is_due(self, trainer, way):
        due = way == self.leg.way and not trainer.sanity_checking and not self.ended
        due = due and trainer.fit_loop.total_batch_idx + 1 >= self.leg.at
        self.ended |= due
        return due

    def reach(self, trainer, hook):
        if self.is_due(trainer, hook):
            if hook in INTERRUPTS:
                raise KeyboardInterrupt
            trainer.save_checkpoint(self.path)
            raise Crash

    def on_fit_start(self, trainer, module):
        def stepped(*_):
            if self in trainer.callbacks:  # and not the finder's
                self.reach(trainer, "optimizer_step")

        trainer.optimizers[0].register_step_post_hook(stepped)

    def on_before_backward(self, trainer, *_):
        trainer.should_stop |= self.is_due(trainer, "should_stop")
        for name in "SIGINT", "SIGTERM":
            if self.is_due(trainer, name) and trainer.local_rank == self.leg.size - 1:
                os.kill(os.getpid(), getattr(signal, name))


def _ender(leg, path):
    """With only the hook that it needs, since a program's hooks decide how it is run."""
    hooks = {leg.way: lambda self, trainer, *_: self.reach(trainer, leg.way)}
    is_hook = leg.way in {*SAVES, *INTERRUPTS} - {"optimizer_step"}
    return type("Ender", (Ender,), hooks if is_hook else {})(leg, path)


class Rows(pl.loggers.CSVLogger):
    def __init__(self, folder):
        super().__init__(folder)
        self.rows = {}

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics, step):
        self.rows |= {(step, name): value for name, value in metrics.items() if name != "epoch"}
        super().log_metrics(metrics, step)


def fit(rank, program, leg, folder, resumes):
    """On a rank. `resumes` may also be the `ckpt_path`."""
    os.environ["WORLD_SIZE"] = str(leg.size)  # which Lightning removes when a fit ends
    if leg.seed is None:
        os.environ.pop("PL_GLOBAL_SEED", None)
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(rank + 100 * bool(resumes))
    else:
        pl.seed_everything(leg.seed, verbose=False)
    model, path, messages = program(**leg.settings), folder / "saved.ckpt", Messages()
    callbacks = [*model.callbacks(), stock.ModelCheckpoint(folder / "best", **model.keeping)]
    callbacks += [_ender(leg, path)] if leg.way else []
    if leg.way in (*INTERRUPTS, "SIGINT", "SIGTERM"):
        callbacks.append(stock.OnExceptionCheckpoint(folder, "saved"))
    options = {"max_epochs": 3, "precision": "64-true", "log_every_n_steps": 1, **model.options}
    options |= {"max_steps": leg.at} if leg.way == "max_steps" else {}
    where, devices = hardware(leg.size)
    settings = devices | model.strategy | leg.strategy
    trainer = pl.Trainer(
        strategy=DDPStrategy(process_group_backend="gloo", **settings)
        if leg.ddp
        else FusedCommStrategy(**{"timeout": 30} | settings),
        default_root_dir=folder,
        callbacks=callbacks,
        **{"logger": (logger := Rows(folder))} | where | options | leg.options,
    )
    start = {True: path, False: None}.get(resumes, resumes)
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(Crash, SystemExit):
        warnings.simplefilter("always")
        trainer.fit(model, model.data(), ckpt_path=start, weights_only=True)
        if not leg.way:
            trainer.save_checkpoint(folder / "finished.ckpt")
        elif leg.way == "should_stop" or trainer.global_step == trainer.max_steps:
            trainer.save_checkpoint(path)
    for worker in multiprocessing.active_children():  # the collector would wait 5 s for each
        worker.terminate()
        worker.join()
    messages.close()
    said = [str(each.message) for each in caught if "not exact" in str(each.message)]
    notes = model.seen, model.trace, model.rates, model.events, logger.rows
    line, everything = (
        "".join(messages.ours()[1:2]),
        [*messages.lines, *(w.message for w in caught)],
    )
    ending = path.exists(), str(trainer.ckpt_path), "\n".join(map(str, everything))
    return Result(model.state(), *notes, said, line, *ending)


@dataclass
class Chain:
    whole: list[Result]  # by rank
    legs: list[list[Result]]

    @property
    def last(self):
        return self.legs[-1]

    @property
    def warnings(self):
        return [warning for leg in self.legs for warning in leg[0].warnings]

    def distance(self, ranks=1):
        """Between the ends of so many ranks, with the name of what is furthest off."""
        return max(
            (float((got.weights[name].double() - want).abs().max().nan_to_num(9)), name)
            for got, whole in zip(self.last[:ranks], self.whole, strict=False)
            for name, want in whole.weights.items()
        )

    def logged_distance(self, names=None):
        """Between what the last leg has logged and what the whole run did at those steps."""
        want, rows = self.whole[0].rows, self.last[0].rows.items()
        apart = [(abs(v - want.get(k, 9e9)), k) for k, v in rows if names is None or k[1] in names]
        return max(apart, default=(0, None))

    def joined(self, name, rank=0):
        return [item for leg in self.legs for item in getattr(leg[rank], name)]

    def seen(self):
        return samples_seen(result for leg in self.legs for result in leg)

    def assert_exact(self, tolerance=None):
        """To the bit on the same devices, and otherwise to rounding."""
        same = all(len(leg) == len(self.whole) for leg in self.legs)
        tolerance = (0 if same else ROUNDING) if tolerance is None else tolerance
        assert self.distance()[0] <= tolerance, (self.distance(), self.warnings)
        assert self.warnings == []


def samples_seen(results):
    steps = (each for result in results for each in result.seen)
    return Counter((epoch, step, sample) for epoch, step, batch in steps for sample in batch)


def per_epoch(seen):
    return Counter((epoch, sample) for epoch, _, sample in seen.elements())


class Resumes:
    """Programs must be picklable."""

    def __init__(self, pools, folder, **pool_options):
        self._pools, self.folder, self._pool_options = pools, folder, pool_options
        self.path = folder / "legs/saved.ckpt"

    def pool(self, leg):
        return self._pools(leg.size, **{"backend": "gloo"} if leg.ddp else {}, **self._pool_options)

    def run(self, program, leg, resumes=False, name="legs"):
        return self.pool(leg).run(fit, program, leg, self.folder / name, resumes)

    def chain(self, program, first, *later, saved=None):
        """None if a leg ended before its stop. A `saved` file takes the place of the first leg."""
        whole, legs = self.run(program, replace(first, way=None), name="whole"), []
        if saved is not None:
            self.path.parent.mkdir(exist_ok=True)
            shutil.copy(saved, self.path)
        for leg in later if saved else (first, *later):
            legs.append(self.run(program, leg, resumes=bool(legs or saved)))
            if leg.way and not legs[-1][0].saved:  # Lightning removes one saved on an exception
                return None
        return Chain(whole, legs)
