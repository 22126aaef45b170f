"""Under `min_ranks` the survivors of a death finish the fit in the same processes."""

import atexit
import csv
import os
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import lightning.pytorch as pl
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from benchmarks.namespaces import ADDRESSES, LINK, NotPermitted, make_hosts, python_on
from fusedcomm.lightning.rescue import meeting, survival
from tests.lightning.rescue.test_rescue import (
    Averages,
    Base,
    Gan,
    Large,
    Stacks,
    Streams,
    SwapsByHand,
    names,
)
from tests.support import mortal
from tests.support.models import samples
from tests.support.mortal import Death, step_of
from tests.support.programs import ROOT, python
from tests.support.ranks import Pool, Raised
from tests.support.resume import ROUNDING, Leg
from tests.support.transports import on_hosts

BACKWARD = Death("on_after_backward", 5)


def leg_of(size, least=1, **strategy):
    return Leg(size, strategy={"min_ranks": least} | strategy)


def survive(rescues, program, deaths, leg, every=2, **pool_options):
    """The results of the ranks that are left, which must be the undisturbed run's."""
    left = rescues.crash(program, deaths, leg, every, **pool_options)
    assert not [each.trace for each in left if isinstance(each, Raised)]
    plain = {name: value for name, value in leg.strategy.items() if name != "min_ranks"}
    chain = rescues.compared(program, left, replace(leg, strategy=plain))
    chain.assert_exact()
    assert chain.logged_distance()[0] < 1e-6 and not rescues.files()
    return left


class Initialises(Base):
    def on_fit_start(self):
        if self.trainer.ckpt_path is None:
            self.a.weight.data.fill_(0.1)


class Accumulates(Base):
    def callbacks(self):
        return [*super().callbacks(), pl.callbacks.GradientAccumulationScheduler({1: 2})]


CASES = {
    "a scheduled accumulation": (Accumulates, Death("on_after_backward", 7), leg_of(2)),
    "weights that a hook initialises": (Initialises, BACKWARD, leg_of(2)),
    "in backward": (Base, BACKWARD, leg_of(3)),
    "rank 0": (Base, Death("on_before_optimizer_step", 5, (0,)), leg_of(3)),
    "in the first step": (Base, Death("on_after_backward", 0), leg_of(2)),
    "inside a snapshot": (Base, Death("on_save_checkpoint", 3, (0,)), leg_of(2)),
    "an average in validation": (Averages, Death("on_validation_batch_end", 6), leg_of(2)),
    "weights swapped by hand": (SwapsByHand, Death("on_validation_batch_end", 6), leg_of(2)),
    "at an epoch's end": (Stacks, Death("on_train_epoch_end", 6), leg_of(2)),
    "a stream": (Streams, BACKWARD, leg_of(3)),
    "shards": (Large, BACKWARD, leg_of(3, shard_gradients=True)),
    "Adasum": (Base, BACKWARD, leg_of(3, op="adasum")),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_survivors_finish_the_undisturbed_run(rescues, case):
    program, death, leg = case
    left = survive(rescues, program, death, leg)
    assert f"fusedcomm: rank {death.ranks[0]} died, and training goes on from step" in left[0].said
    assert names(rescues.folder) == names(rescues.folder.parent / "whole")


def test_a_toggled_optimizer_is_let_go(rescues):
    left = rescues.crash(Gan, Death("toggled", 8), leg_of(2))
    assert rescues.compared(Gan, left).distance()[0] < ROUNDING  # its batches are joined


def test_the_host_of_rank_0_is_lost(rescues):
    death = Death("on_after_backward", 4, (0, 2))
    left = survive(rescues, Large, death, leg_of(4, shard_optimizer=True), env=on_hosts("abab"))
    assert "on ranks 1, 3; steps repeated: " in left[0].said and "2 times as long" in left[0].said


def test_several_deaths_and_one_during_the_recovery(rescues):
    deaths = [
        Death("on_after_backward", 2, (1,)),
        Death("on_fit_start", 1, (0,)),
        Death("on_train_batch_end", 5, (3,)),
    ]
    (last,) = survive(rescues, Base, deaths, leg_of(4))
    assert "ranks 0-1 died" in last.said and "rank 3 died" in last.said


def test_a_death_in_the_first_step_after_a_restart(rescues):
    rescues.crash(Base, Death("on_after_backward", 2), Leg(3), every=1)
    survive(rescues, Base, Death("on_after_backward", 2), leg_of(3))


class DiesLeading(Base):
    def setup(self, stage):
        if os.environ["LOCAL_RANK"] == "0":
            survival.Survival._form = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_the_leader_of_the_meeting_dies(rescues):
    survive(rescues, DiesLeading, [BACKWARD, Death("never", ranks=(0,))], leg_of(4))


def test_too_few_survivors_write_the_file_and_raise(rescues):
    left = rescues.crash(Base, BACKWARD, leg_of(3, least=3))
    assert [each.kind for each in left] == ["CommError"] * 2
    assert list(map(step_of, rescues.files())) in ([4], [5])


def test_an_exception_ends_the_job(rescues):
    left = rescues.crash(Base, replace(BACKWARD, way="raise"), leg_of(3))
    assert [each.kind for each in left] == ["CommError", "ArithmeticError", "CommError"]
    assert len(rescues.files()) == 1


@pytest.mark.parametrize(("hosts", "rank"), [("aa", 0), ("aab", 2)])
def test_a_stuck_rank_is_left_behind_and_ends_without_writing(rescues, monkeypatch, hosts, rank):
    monkeypatch.setattr(meeting, "GRACE_SECONDS", 0.3)
    leg, death = leg_of(len(hosts), timeout=3), Death("on_after_backward", 4, (rank,), "SIGSTOP")
    with Pool(leg.size, timeout=3, env=on_hosts(hosts)) as pool:
        pool.start(mortal.fit, Base, leg, rescues.folders, death)
        left = pool.outcomes(set(range(leg.size)) - {rank})
        os.kill(pool.pids[rank], signal.SIGCONT)
        assert pool.outcomes([rank], limit=20)[0].kind == "died"
    rescues.compared(Base, left, Leg(leg.size)).assert_exact()
    assert f"rank {rank} did not answer" in left[0].said and not rescues.files()


def fits_and_exits(rank, *arguments):
    atexit._clear()  # pytest's
    mortal.fit(rank, *arguments)
    atexit._run_exitfuncs()


def test_a_stuck_rank_that_never_wakes_ends_with_the_survivors(rescues, monkeypatch):
    monkeypatch.setattr(meeting, "GRACE_SECONDS", 0.3)
    death = Death("on_after_backward", 4, (0,), "SIGSTOP")
    with Pool(2, timeout=2) as pool:
        pool.start(fits_and_exits, Base, leg_of(2, timeout=2), rescues.folders, death)
        assert pool.outcomes([1]) == [None] and pool.outcomes([0], limit=10)[0].kind == "died"


@pytest.mark.parametrize("leg", [Leg(2), leg_of(2)], ids=["rescue", "min_ranks"])
def test_the_others_get_an_exceptions_place(rescues, leg):
    other, _ = rescues.crash(Base, replace(BACKWARD, way="raise"), leg)
    assert "it raised ArithmeticError (" in other.message and "mortal.py, line" in other.message


class WithTestSet(Base):
    def test_step(self, batch):
        self.log("count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    def state(self):
        loader = DataLoader(samples(10), 2)
        again = pl.Trainer(strategy="fusedcomm", accelerator="cpu", devices=3, logger=False)
        self.trace[:] = [each.test(self, loader)[0]["count"] for each in (self.trainer, again)]
        return super().state()


def test_the_log_goes_on_without_rank_0_and_any_trainer_can_test_afterwards(rescues):
    program = partial(
        WithTestSet,
        options=WithTestSet.options
        | {"logger": CSVLogger(rescues.folder, flush_logs_every_n_steps=1)},
    )
    left = rescues.crash(program, Death("on_after_backward", 6, (0,)), leg_of(3))
    assert [each.trace for each in left] == [[10, 10]] * 2
    (log,) = rescues.folder.glob("lightning_logs/*/metrics.csv")
    with log.open() as file:
        assert {int(row["step"]) for row in csv.DictReader(file)} >= set(range(8))


@pytest.mark.slow
def test_lightnings_launcher_lets_its_ranks_go_on(tmp_path):
    said = python(ROOT / "tests/apps/survivor.py", "launched", cwd=tmp_path)
    assert "rank 1 died, and training goes on" in said and said.count("ends at step 12") == 2
    assert "Forcefully" not in said


@pytest.mark.slow
def test_only_one_side_of_a_cut_network_goes_on(tmp_path):
    ranks = 1, 2
    with ExitStack() as running:
        try:
            hosts = make_hosts(running)
        except NotPermitted as error:
            pytest.skip(str(error))
        variables = os.environ | {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": LINK}
        commands = [
            [
                *python_on(host),
                ROOT / "tests/apps/survivor.py",
                "cut",
                tmp_path,
                *map(str, (n, *ranks)),
            ]
            for n, host in enumerate(hosts)
        ]
        how = {
            "env": variables,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }
        sides = [subprocess.Popen(command, **how) for command in commands]
        said = [side.communicate(timeout=100)[0] for side in sides]
    winner = ranks.index(max(ranks))
    assert said[winner].count("ends at step 12") == ranks[winner], said
    assert "cannot be reached, and may be going on" in said[1 - winner], said
    assert "ends at step" not in said[1 - winner]
