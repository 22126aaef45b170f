"""The differential suite's programs, each with a death."""

import math
import os
import random
import time
import warnings
from dataclasses import replace
from pathlib import Path

import lightning.pytorch as pl
import torch

from fusedcomm import FusedCommStrategy
from fusedcomm.lightning.state.digests import digest
from tests.support import differential
from tests.support.models import weights
from tests.support.mortal import Death, doomed
from tests.support.ranks import Pool, Raised
from tests.support.resume import Rows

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
