"""Programs put together from parts, stopped in some way, and compared with uninterrupted runs."""

import contextlib
import multiprocessing
import os
import random
import re
import shutil
import signal
import warnings
from dataclasses import dataclass, field, replace

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from fusedcomm import FusedCommStrategy
from tests.loaders import COUNT, LOADERS, SELF_SHARDED, WITHOUT_LENGTH, KeepsPosition, Shrinking
from tests.models import Net, samples, weights

PARTS = [
    *("dropout", "norm", "own parameter", "own buffers", "skips", "double", "epoch scale"),
    *("late scale", "swa", "average", "module average", "manual", "metric", "plateau", "finder"),
    *("accumulation", "frequent validation", "step count", "own generator"),
]
# The parts and loaders that draw at random, or depend on what else is in a rank's batch.
NOISY = "dropout", "own generator", "norm", "own buffers", "own parameter"
NOISY += "augmented", "workers", "persistent", "much in place"
# Where the first run ends. Each is a hook, and whether the program saves there or is interrupted.
SAVES = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_batch_start"]
INTERRUPTS = ["on_after_backward", "optimizer_step", "on_validation_batch_end"]
INTERRUPTS += ["on_train_epoch_start"]
WAYS = [*SAVES, *INTERRUPTS, "should_stop", "max_steps", "SIGINT", "SIGTERM"]
# The loaders that may get a warning which no resume can foresee, and its words.
LATER = dict.fromkeys(("parting", "curriculum"), "have come to differ")
LATER["switching"] = "The new training loader"
HIDDEN_STATE = dict.fromkeys(("alternating", "cycling"), "later orders may differ")


@dataclass(frozen=True)
class Case:
    parts: tuple = ()
    loader: str = "shuffled"
    way: str = "on_train_batch_end"
    at: int = 9  # the first run ends at the first chance once so many batches have begun
    sizes: tuple = (2, 2)
    options: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)
    gap: int = 4  # the batches from one stop to the next, with more than two sizes


def draw(seed):
    dice = random.Random(seed)
    parts = set(dice.sample(PARTS, dice.randint(0, 3)))
    loader, way = dice.choice(list(LOADERS)), dice.choice(WAYS)
    if "manual" in parts:
        parts -= {"swa", "plateau", "finder", "accumulation"}
        way = "on_after_backward" if way == "optimizer_step" else way
    if loader in WITHOUT_LENGTH:
        parts -= {"swa"}
    if loader in ("two", "uneven"):  # whose last batch may be one sample
        parts -= {"norm", "own buffers"}
    if loader not in ("shuffled", "uneven", "subset"):  # the finder would move their own state
        parts -= {"finder"}
    before = dice.choice([1, 2, 2, 3])
    sizes = (before, dice.choice([before, before, 1, 2, 3]))
    sizes += sizes[-1:] * (dice.random() < 0.4)
    return Case(
        tuple(sorted(parts)), loader, way, dice.randint(1, 7), sizes, gap=dice.randint(1, 4)
    )


class Data(pl.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def setup(self, stage):
        self.sampler = KeepsPosition(samples(COUNT))

    def train_dataloader(self):
        return LOADERS[self.case.loader](self)

    def val_dataloader(self):
        return DataLoader(samples(12), 4)

    def state_dict(self):
        return self.sampler.state_dict() if self.case.loader == "own position" else {}

    def load_state_dict(self, state):
        self.sampler.load_state_dict(state)


class Model(Net):
    def __init__(self, case):
        self.parts = case.parts
        super().__init__()
        self.lr, self.scale, self.late_scale, self.epochs_begun = 0.1, 1.0, 1.0, 0
        self.automatic_optimization = "manual" not in self.parts
        self.generator = torch.Generator().manual_seed(1)

    def build(self):
        norm = {"norm", "own buffers"} & set(self.parts)
        self.b = nn.Sequential(
            nn.BatchNorm1d(4, eps=0.1) if norm else nn.Identity(),
            nn.Dropout(0.3 * ("dropout" in self.parts)),
            nn.Linear(4, 4),
        )
        self.total = torchmetrics.SumMetric()
        for name in "totals", "average", "epochs_ended":
            self.register_buffer(name, torch.zeros(()))
        if "own parameter" in self.parts:
            self._ddp_params_and_buffers_to_ignore = ["c.bias"]

    def loss(self, batch):
        if isinstance(batch[0], list):
            return sum(map(self.loss, batch))
        return super().loss(batch) * self.scale * self.late_scale

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if "sum" in self.parts:
            loss = loss * len(batch[0]) / 4
        if "contrast" in self.parts:
            loss = loss + self.a(batch[0]).var(0).mean()
        if "own generator" in self.parts:
            loss = loss * (1 + torch.rand((), generator=self.generator))
        if "metric" in self.parts:
            self.total.update((batch[0] if isinstance(batch[0], list) else batch)[2].sum() / 1000)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if batch_idx % 4 == 2:  # so that some gradients also wait from epoch to epoch
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if "skips" in self.parts and batch_idx == 3 else None

    def on_train_batch_end(self, *_):
        if "module average" in self.parts:
            self.average.lerp_(self.a.weight.detach().sum().to(self.average), 0.3)

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        sampler = getattr(self.trainer.train_dataloader, "batch_sampler", None)
        if isinstance(sampler, Shrinking):
            sampler.dropped = 2 * self.current_epoch
        if "epoch scale" in self.parts:
            self.scale = 1 / (1 + self.current_epoch)
        if "late scale" in self.parts and self.current_epoch == 1:
            self.late_scale = 0.5

    def on_train_epoch_end(self):
        self.epochs_ended += 1
        if "metric" in self.parts:
            self.totals += self.total.compute()
            self.total.reset()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_begun"] = self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun = checkpoint["epochs_begun"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        if not self.automatic_optimization:
            return optimizer
        if "plateau" in self.parts:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
            return [optimizer], [{"scheduler": plateau, "monitor": "val", "strict": False}]
        steps = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
        return [optimizer], [{"scheduler": steps, "interval": "step"}]


class Counter(pl.Callback):
    """Keeps a moving average and counts batches, as far as the case has those parts."""

    def __init__(self, parts):
        self.parts, self.average, self.batches = parts, torch.zeros(4, 4), 0

    def on_train_batch_start(self, *_):
        self.batches += "step count" in self.parts

    def on_train_batch_end(self, trainer, module, *_):
        if "average" in self.parts:
            self.average.lerp_(module.a.weight.detach().float(), 0.3)

    def state_dict(self):
        return {"average": self.average, "batches": self.batches}

    def load_state_dict(self, state):
        vars(self).update(state)


class Crash(Exception):
    pass


class Ender(stock.Checkpoint):
    """Ends the first run in the case's way."""

    def __init__(self, case, path):
        self.case, self.path, self.ended = case, path, False

    def is_due(self, trainer, way):
        due = way == self.case.way and not trainer.sanity_checking and not self.ended
        due = due and trainer.fit_loop.total_batch_idx + 1 >= self.case.at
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
            if self.is_due(trainer, name) and trainer.global_rank == trainer.world_size - 1:
                os.kill(os.getpid(), getattr(signal, name))


for _hook in {*SAVES, *INTERRUPTS} - {"optimizer_step"}:
    setattr(Ender, _hook, lambda self, trainer, *_, hook=_hook: self.reach(trainer, hook))


def leg(rank, case, size, folder, resumes, ends, ddp):
    """On a rank: one run. Returns its results, its warnings, and whether it ended early."""
    pl.seed_everything(1, verbose=False)
    parts, path = case.parts, folder / "saved.ckpt"
    model, counter, ender = Model(case), Counter(parts), Ender(case, path)
    callbacks = [counter, stock.ModelCheckpoint(folder / "best"), *[ender] * ends]
    callbacks += [stock.StochasticWeightAveraging(0.05, 1, 3)] * ("swa" in parts)
    callbacks += [stock.LearningRateFinder(1e-3, 0.1, 3)] * ("finder" in parts)
    if ends and case.way in (*INTERRUPTS, "SIGINT", "SIGTERM"):
        callbacks.append(stock.OnExceptionCheckpoint(folder, "saved"))
    options = {"max_epochs": 3, "precision": "64-true" if "double" in parts else "32-true"}
    options |= {"accumulate_grad_batches": 1 + ("accumulation" in parts)}
    options |= {"val_check_interval": 2} if "frequent validation" in parts else {}
    options |= {"limit_train_batches": 4} if case.loader == "reads on" else {}
    options |= {"reload_dataloaders_every_n_epochs": 2} if case.loader == "growing" else {}
    options |= {"reload_dataloaders_every_n_epochs": 1} if case.loader == "switching" else {}
    options |= {"use_distributed_sampler": case.loader not in SELF_SHARDED}
    options |= {"max_steps": case.at // 2 + 1} if ends and case.way == "max_steps" else {}
    settings = {"broadcast_buffers": "own buffers" not in parts, **case.strategy}
    trainer = pl.Trainer(
        strategy=DDPStrategy(**settings) if ddp else FusedCommStrategy(timeout=20, **settings),
        accelerator="cpu",
        devices=size,
        default_root_dir=folder,
        callbacks=callbacks,
        **options | case.options,
    )
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(Crash, SystemExit):
        warnings.simplefilter("always")
        trainer.fit(model, Data(case), ckpt_path=path if resumes else None, weights_only=True)
        if ends and (case.way == "should_stop" or trainer.global_step == trainer.max_steps):
            trainer.save_checkpoint(path)
    for worker in multiprocessing.active_children():  # the collector would wait 5 s for each
        worker.terminate()
        worker.join()
    found = weights(model) | {"average of callback": counter.average}
    counts = [trainer.global_step, counter.batches, model.epochs_begun]
    said = [str(each.message) for each in caught if "not exact" in str(each.message)]
    return found | {"counts": torch.tensor(counts)}, said, path.exists()


@dataclass
class Outcome:
    distance: float
    warnings: list
    worst: str
    of_weights: float


def resume(pools, case, folder, ddp=(False, False), saved=None):
    """None if the run ended before its stop. `ddp` is for the first leg, and for the later ones.

    A file that is already `saved` takes the place of the first leg.
    """

    def run(size, name, resumes, ends, ddp):
        pool = pools(size, backend="gloo" if ddp else "fusedcomm", timeout=20)
        return pool.run(leg, case, size, folder / name, resumes, ends, ddp)

    whole = run(case.sizes[0], "whole", False, False, ddp[0])
    if saved is not None:
        (folder / "legs").mkdir()
        shutil.copy(saved, folder / "legs/saved.ckpt")
    elif not run(case.sizes[0], "legs", False, True, ddp[0])[0][2]:
        return None
    said = []
    for size in case.sizes[1:-1]:
        case = replace(case, at=case.at + case.gap)
        _, warned, has_file = run(size, "legs", True, True, ddp[1])[0]
        if not has_file:  # it ran to its end, where Lightning removes a file saved on an exception
            return None
        said += warned
    last = run(case.sizes[-1], "legs", True, False, ddp[1])
    # Buffers are each rank's own only if it is told to keep them.
    ranks = len(whole) if len(set(case.sizes)) == 1 and "own" in str(case.parts) else 1
    distances = {
        f"{name} on rank {rank}": float(
            (last[rank][0][name].double() - want).abs().max().nan_to_num(9)
        )
        for rank in range(ranks)
        for name, want in whole[rank][0].items()
    }
    worst = max(distances, key=distances.get)
    trained = [d for name, d in distances.items() if ".weight" in name or ".bias" in name]
    return Outcome(distances[worst], said + last[0][1], worst, max(trained))


def resume_again(pools, case, folder):
    """How far a second stop, two batches after the first, moves the end of the resumed run."""
    first, second = (pools(size, backend="fusedcomm", timeout=20) for size in case.sizes)
    first.run(leg, case, case.sizes[0], folder, False, True, False)
    later, size = replace(case, at=case.at + 2), case.sizes[1]
    ends = [
        second.run(leg, later, size, folder, True, each, False) for each in (False, True, False)
    ]
    want, _, got = (ranks[0][0] for ranks in ends)
    return max(float((got[name] - want[name]).abs().max()) for name in want)


def tolerance(case):
    return 0 if len(set(case.sizes)) == 1 else 1e-5


def check_drawn(pools, seed, folder):
    return check(pools, draw(seed), folder)


def check(pools, case, folder):
    """It is exact or says so, and is never further off than under ddp. Returns which it was."""
    if (outcome := resume(pools, case, folder / "ours")) is None:
        return "never stopped"
    later = LATER.get(case.loader)
    at_resumes = [each for each in outcome.warnings if not (later and later in each)]
    assert len(at_resumes) < len(case.sizes), (case, outcome)
    if outcome.distance <= tolerance(case):
        return "exact"
    assert outcome.warnings, (case, outcome)
    # Under ddp a signal to one rank hangs, so the peer saves at the same batch instead.
    peer = replace(case, way="on_train_batch_end") if case.way.startswith("SIG") else case
    try:
        theirs = resume(pools, peer, folder / "ddp", ddp=(True, True))
    except AssertionError:  # it does not resume at all
        theirs = None
    if theirs is None or outcome.of_weights <= theirs.of_weights + 1e-5:
        return "warned"
    # Where both runs get other noise, chance decides which ends nearer. So it must go without.
    quiet = replace(case, parts=tuple(part for part in case.parts if part not in NOISY))
    quiet = replace(quiet, loader="shuffled") if case.loader in NOISY else quiet
    if quiet != case:
        verdict = check(pools, quiet, folder / "quiet")
        return verdict if "further" in verdict else "warned, and nearer without its noise"
    own = (LATER | HIDDEN_STATE).get(case.loader)
    if not (own and any(own in each for each in outcome.warnings)):
        other_batches = "dealt anew|Keeping the global batch"
        assert re.search(other_batches, outcome.warnings[0]), (case, outcome, theirs)
    return "warned, and further off on other batches"
