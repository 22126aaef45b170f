"""A job in which a rank dies or raises somewhere, and which the same program then finishes."""

import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning.pytorch as pl

from fusedcomm.lightning.rescue.folder import files_in
from fusedcomm.lightning.rescue.pace import Pace
from tests.support import resume
from tests.support.ranks import Pool
from tests.support.resume import Chain, Leg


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
