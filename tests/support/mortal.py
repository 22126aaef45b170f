"""A job in which a rank dies or raises somewhere, and which the same program then finishes."""

import math
import os
import random
import signal
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning.pytorch as pl
import torch

from fusedcomm import FusedCommStrategy
from fusedcomm.lightning.rescue.folder import files_in
from fusedcomm.lightning.rescue.pace import Pace
from fusedcomm.lightning.state.digests import digest
from tests.support import differential, resume
from tests.support.models import weights
from tests.support.ranks import Pool, Raised
from tests.support.resume import Chain, Leg, Rows


@dataclass(frozen=True)
class Death:
    place: str  # a callback's hook, or a name that the program passes to `reach`
    step: int = 3  # at the first chance once so many optimizer steps are done
    ranks: tuple = (1,)
    way: str = "SIGKILL"  # or "raise"
    delay: float = 0  # after which it comes, wherever the rank is by then


_coming, _rank = [], []  # on a rank


def reach(trainer, place):
    """Ranks go by the numbers with which they began."""
    for death in [each for each in _coming if place == each.place and _rank[0] in each.ranks]:
        if trainer.global_step >= death.step and not trainer.sanity_checking:
            _coming.remove(death)
            if death.way == "raise":
                raise ArithmeticError
            kill = partial(os.kill, os.getpid(), getattr(signal, death.way))
            threading.Timer(death.delay, kill).start() if death.delay else kill()


def _listed(deaths):
    return deaths if isinstance(deaths, list) else [deaths] * bool(deaths)


@contextmanager
def doomed(rank, deaths, every):
    """Yields the callbacks to add. Snapshots go by a count and not the clock, if that is given."""
    _coming[:], _rank[:], last = _listed(deaths), [rank], [-99]
    places = [death.place for death in _coming if hasattr(pl.Callback, death.place)]
    hooks = {at: lambda _, trainer, *__, at=at, **___: reach(trainer, at) for at in places}

    def step():
        return trainers[-1].global_step

    def due(self, within=0):
        return within > 1 or step() >= last[0] + every

    def took(self, *_):
        last[0] = step()

    trainers = []
    hooks["setup"] = lambda _, trainer, *__, **___: trainers.append(trainer)
    counted = {"is_due": due, "took": took} if every else {"took": Pace.took}
    with patch.multiple(Pace, **counted):
        yield [type("Killer", (pl.Callback,), hooks)()]


def fit(rank, program, leg, folders, death=None, every=2, start="last"):
    """On a rank. Each folder stands for a host's disk."""
    folder = folders[rank % len(folders)]

    def with_killer(**settings):
        model = program(**settings)
        own = model.callbacks()
        model.callbacks = lambda: [*own, *killer]
        return model

    with doomed(rank, death, every) as killer:
        leg = replace(leg, strategy={"rescue": folder / "rescue"} | leg.strategy)
        return resume.fit(rank, with_killer, leg, folder, start)


def crash(death, size, function, *arguments, **pool_options):
    """The outcomes of the ranks that are left."""
    gone = {rank for each in _listed(death) if each.way == "SIGKILL" for rank in each.ranks}
    with Pool(size, **pool_options) as pool:
        pool.start(function, *arguments)
        if len(gone) == size:
            return pool.outcomes()
        return pool.outcomes(sorted(set(range(size)) - gone))


class Rescues:
    def __init__(self, resumes):
        self.resumes, self.folder = resumes, resumes.folder / "job"
        self.folders = [self.folder]

    def crash(self, program, death, leg=Leg(2), every=2, start="last", **pool_options):  # noqa: B008
        arguments = program, leg, self.folders, death, every, start
        return crash(death, leg.size, fit, *arguments, **pool_options)

    def finish(self, program, leg=Leg(2), start="last"):  # noqa: B008
        return self.resumes.pool(leg).run(fit, program, leg, self.folders, None, None, start)

    def compared(self, program, result, leg=Leg(2)):  # noqa: B008
        """With a run that has neither a death nor `rescue`."""
        return Chain(self.resumes.run(program, leg, name="whole"), [result])

    def files(self, host=0):
        return [file.path for file in files_in(self.folders[host] / "rescue")]


def step_of(path):
    return int(Path(path).stem.rpartition("=")[2])


# The differential suite's programs, each with a death.

PLACES = [name for name in differential.HOOKS if "train" in name or "validation" in name]
PLACES += ["on_before_backward", "on_after_backward", "on_before_optimizer_step"] * 2
PLACES += ["on_before_zero_grad", "on_save_checkpoint"]
STRATEGIES = [{}, {}, {"shard_optimizer": True}, {"shard_gradients": True}, {"op": "adasum"}]


def draw(seed):
    dice, program = random.Random(-seed), differential.draw(seed)
    # Lightning's pruning puts no masks into a checkpoint, so nothing can resume it.
    program.callbacks = [name for name in program.callbacks if name != "prune"]
    program.logs = [log for log in program.logs if log[0] != "on_train_start"]  # as each start is
    program.loader = {"list": "stream"}.get(program.loader, program.loader)  # which ddp refuses
    death = Death(dice.choice(PLACES), dice.randint(1, 8), (dice.randrange(2),))
    death = replace(death, way=dice.choice(["SIGKILL", "SIGKILL", "SIGKILL", "raise", "SIGTERM"]))
    if death.way != "raise" and dice.random() < 0.4:
        death = replace(death, delay=dice.uniform(0.001, 0.05))
    strategy = dice.choice(STRATEGIES)
    if "swa" in program.callbacks or "finder" in program.callbacks or "manual" in program.traits:
        strategy = {}
    every = dice.choice([1, 2, 3, None])
    # One device cannot host two ranks of manual optimization exactly, as the manual says.
    if dice.random() < 0.5 and "manual" not in program.traits:
        strategy, program.options["deterministic"] = strategy | {"min_ranks": 1}, True
        program.traits.add("datamodule")  # or its loaders would hold their process's rank
    return program, strategy, death, every


class Data(differential.Data):
    def __init__(self, program):
        pl.LightningDataModule.__init__(self)
        self.program = program

    @property
    def rank(self):
        return self.trainer.global_rank if self.trainer else int(os.environ["RANK"])


def run_drawn(rank, program, strategy, folder, death=None, every=None):
    """On a rank: the weights, the logged rows and the names of the checkpoints."""
    warnings.simplefilter("ignore")
    pl.seed_everything(program.seed, verbose=False)
    model, data = differential.Model(program), Data(program)
    callbacks = [differential.Watcher(), *(differential.CALLBACKS[n]() for n in program.callbacks)]
    for callback in callbacks:
        if isinstance(callback, pl.callbacks.OnExceptionCheckpoint):
            callback.dirpath = str(folder)
    logger = Rows(folder)
    logger._version = 0
    with doomed(rank, death, every) as killer:
        trainer = pl.Trainer(
            strategy=FusedCommStrategy(timeout=30, **strategy),
            accelerator="cpu",
            devices=differential.SIZE,
            default_root_dir=folder,
            callbacks=callbacks + killer,
            logger=logger,
            **program.options,
        )
        given = [data.train_dataloader(), data.val_dataloader()]
        given = [data] if "datamodule" in program.traits else given
        trainer.fit(model, *given, ckpt_path="last" if "rescue" in strategy else None)
    torch.use_deterministic_algorithms(False)  # the pool goes on to other programs
    time.sleep(2 * death.delay if death else 0)
    trainer.strategy.barrier()
    return weights(model), logger.rows, str(trainer.ckpt_path)


def check(pools, seed, folder):
    """Returns the file from which it went on."""
    program, strategy, death, every = case = draw(seed)
    rescued = program, strategy | {"rescue": folder / "rescue"}, folder / "job"
    plain = {name: value for name, value in strategy.items() if name != "min_ranks"}
    want = pools(differential.SIZE).run(run_drawn, program, plain, folder / "whole")[0]
    with Pool(differential.SIZE) as pool:
        pool.start(run_drawn, *rescued, death, every)
        outcomes = pool.outcomes()
    assert "hung" not in [getattr(each, "kind", "") for each in outcomes], case
    left = [each for each in outcomes if not isinstance(each, Raised)]
    died, in_place = len(left) < len(outcomes), len(left) == 1 and "min_ranks" in strategy
    if "min_ranks" in strategy and death.way == "SIGKILL" and not death.delay:
        assert left, (case, [each.trace[-2000:] for each in outcomes])
    again = died and not in_place
    got, rows, start = (pools(differential.SIZE).run(run_drawn, *rescued) if again else left)[0]
    if in_place:  # the others hold the rank that a hook sees, which is now its device's
        rows, start = {k: v for k, v in rows.items() if "value" not in k[1]}, "in place"
        # The manual promises no bits for a torchmetrics object whose state is not integers.
        for key in [key for key in rows if key[1] == "error_epoch"]:
            assert math.isclose(rows.pop(key), want[1][key], rel_tol=1e-6), (key, case)
    wrong = [(k, v, want[1].get(k)) for k, v in rows.items() if repr(v) != repr(want[1].get(k))]
    wrong += [name for name, value in got.items() if digest(value) != digest(want[0][name])]
    assert not wrong, f"{wrong[:4]} from {Path(start).name}: {case}"
    return start if died else "no death"
