"""A rank dies or raises somewhere, and the same program goes on from what a survivor wrote."""

import copy
import os
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from torch import nn

from fusedcomm.lightning.rescue import pace, watch
from fusedcomm.lightning.rescue.snapshots import Snapshot
from tests.support import drawn_deaths, mortal
from tests.support.loaders import LOADERS
from tests.support.mortal import Death, reach, step_of
from tests.support.ranks import Pool
from tests.support.resume import Leg, Program
from tests.support.transports import on_hosts


class Base(Program):
    """Six steps in an epoch on two ranks, with all that only a rank itself knows."""

    options = {"max_epochs": 2}

    def build(self):
        self.b = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[2].float())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log(
            "loss", loss := super().training_step(batch, batch_idx), on_epoch=True, sync_dist=True
        )
        return loss


class Gan(Program):
    options, keeping = {"max_epochs": 2}, {"every_n_train_steps": 10, "save_top_k": -1}
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            reach(self.trainer, "toggled")
            self.manual_backward(self.loss(batch))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            reach(self.trainer, "between")

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters(), 0.01) for layer in (self.a, self.c)]


class Averages(Base):
    def callbacks(self):
        return [pl.callbacks.EMAWeightAveraging(decay=0.7)]


class SwapsByHand(Base):
    def build(self):
        super().build()
        self.teacher = copy.deepcopy(self.a).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.a.weight.data, 0.3)
        return super().training_step(batch, batch_idx)

    def on_validation_start(self):
        self.a.weight.data, self.teacher.weight.data = self.teacher.weight.data, self.a.weight.data

    on_validation_end = on_validation_start


class Stacks(Base):
    def build(self):
        super().build()
        self.outputs = []

    def on_before_backward(self, loss):
        self.outputs.append(loss.detach())

    def on_train_epoch_end(self):
        torch.stack(self.outputs)
        self.outputs.clear()


class Overflows(Base):
    keeping, overflows = {"every_n_train_steps": 1, "save_last": True}, False

    def on_after_backward(self):
        if self.overflows and self.global_step == 4:
            self.a.weight.grad.fill_(torch.inf)

    def on_before_backward(self, loss):
        assert self.global_step < 8 or loss.isfinite()


class HasABadBatch(Base):
    def training_step(self, batch, batch_idx):
        bad = self.training and (self.global_step, self.global_rank) == (4, 1)
        return super().training_step(batch, batch_idx) * (torch.nan if bad else 1)


class Streams(Base):
    def train_dataloader(self):
        return LOADERS["stream"](self)


class Large(Base):
    """One of its parameters is large enough to be cut into shards."""

    def build(self):
        super().build()
        self.c = nn.Sequential(nn.Linear(4, 4200), nn.Linear(4200, 4))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


BACKWARD, VALIDATING = Death("on_after_backward", 4), Death("on_validation_batch_end", 6)
ACCUMULATES = Leg(2, options={"accumulate_grad_batches": 2})
CASES = {
    "rank 0": (Base, Death("on_before_optimizer_step", 8, (0,))),
    "an error": (Base, Death("on_train_batch_end", 8, way="raise")),
    "at an epoch's end": (Base, Death("on_train_epoch_end", 6)),
    "at an epoch's start": (Base, Death("on_train_epoch_start", 6)),
    "inside a snapshot": (Base, Death("on_save_checkpoint", 3, (0,))),
    "inside an accumulation": (Base, Death("on_after_backward", 2), ACCUMULATES),
    "a toggled optimizer": (Gan, Death("toggled", 8)),
    "between a GAN's steps": (Gan, Death("between", 7)),
    "an average in validation": (Averages, VALIDATING),
    "weights swapped by hand": (SwapsByHand, VALIDATING),
    "a teacher": (SwapsByHand, BACKWARD),
    "outputs for the epoch's end": (Stacks, VALIDATING),
    "a stream": (Streams, BACKWARD),
    "shards": (Large, BACKWARD, Leg(3, strategy={"shard_optimizer": True})),
    "Adasum": (Base, BACKWARD, Leg(2, strategy={"op": "adasum"})),
    "logical ranks": (Base, BACKWARD, Leg(2, strategy={"logical_ranks": 3})),
}


def names(folder):
    return sorted(os.listdir(folder / "best"))


def goes_on(rescues, program, leg=Leg(2), after=None):  # noqa: B008
    chain = rescues.compared(program, rescues.finish(program, after or leg), leg)
    chain.assert_exact()
    assert chain.logged_distance()[0] <= (1e-6 if after else 0)
    return chain.last[0]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_rescued_run_is_the_undisturbed_one(rescues, case):
    program, death, *leg = case
    rescues.crash(program, death, *leg)
    (file,) = rescues.files()
    assert death.step - 4 <= step_of(file) <= death.step + 1
    (rescues.folder / "rescue/notes.ckpt").touch()
    assert goes_on(rescues, program, *leg).start == str(file)
    assert os.listdir(rescues.folder / "rescue") == ["notes.ckpt"]
    assert names(rescues.folder) == names(rescues.folder.parent / "whole")


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_program_outlives_a_drawn_death(pools, tmp_path, seed):
    drawn_deaths.check(pools, seed, tmp_path)


def test_a_host_that_is_left_alone_has_the_lost_hosts_shards(rescues):
    leg, death = Leg(4, strategy={"shard_gradients": True}), Death("on_after_backward", 4, (0, 2))
    rescues.folders = [rescues.folder / host for host in "ab"]
    rescues.crash(Large, death, leg, env=on_hosts("abab"))
    assert not rescues.files(0)
    rescues.folders.pop(0)
    assert step_of(goes_on(rescues, Large, leg, Leg(2, strategy=leg.strategy)).start) >= 3


def test_a_file_on_another_ranks_disk_is_found(rescues):
    rescues.crash(Base, BACKWARD)
    rescues.folders = [rescues.folder.parent / "empty", rescues.folder.parent / "c [*]? é%20"]
    rescues.folder.rename(rescues.folders[1])
    assert goes_on(rescues, Base).start.startswith(f"{rescues.folders[1]}/rescue/")


def test_weights_that_are_not_finite_replace_no_good_ones(rescues):
    rescues.crash(partial(Overflows, overflows=True), Death("none"), every=1)
    assert list(map(step_of, rescues.files())) == [4]
    (last,) = rescues.folder.rglob("last.ckpt")
    checkpoint = torch.load(last)
    assert checkpoint["global_step"] == 4
    checkpoint["state_dict"]["a.weight"].fill_(torch.nan)  # as another strategy would have saved
    torch.save(checkpoint | {"global_step": 8}, last)
    result = goes_on(rescues, Overflows)
    assert step_of(result.start) == 4 and "last.ckpt, since its weight 'a." in result.said


def test_a_gradient_that_is_not_finite_raises_on_all_ranks_and_leaves_a_good_file(rescues):
    leg = Leg(2, strategy={"nonfinite": "raise"})
    outcomes = rescues.crash(HasABadBatch, None, leg, every=1)
    assert [each.kind for each in outcomes] == ["NotFiniteError"] * 2
    assert step_of(goes_on(rescues, Base, leg).start) == 4


def test_the_users_own_checkpoint_wins_if_it_is_further(rescues):
    program = partial(Base, keeping={"save_last": True})
    rescues.crash(program, Death("on_after_backward", 7), every=20, start=None)
    (file,) = rescues.files()
    file.rename(file.with_name(file.name.replace("step=6", "step=1")))
    os.utime(rescues.folder / "best/last.ckpt", (0, 0))
    assert goes_on(rescues, program).start.endswith("last.ckpt") and not rescues.files()


@pytest.mark.parametrize("way", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize(
    ("program", "place", "step", "saved"),
    [(Base, "on_after_backward", 3, 4), (Stacks, "on_after_backward", 5, 6)],
)
def test_no_step_is_repeated_if_all_ranks_answer_a_signal(
    rescues, way, program, place, step, saved
):
    rescues.crash(program, Death(place, step, way=way), every=20)
    assert step_of(goes_on(rescues, program).start) == saved


class ValidatesLong(SwapsByHand):
    pause = 0

    def validation_step(self, batch):
        time.sleep(0 if self.trainer.sanity_checking else self.pause)
        super().validation_step(batch)


def test_sigterm_ends_a_long_validation_and_repeats_no_step(rescues):
    death = Death("on_validation_batch_start", 6, way="SIGTERM")
    left = rescues.crash(partial(ValidatesLong, pause=0.1), death, every=20)
    assert left[0].events == []
    assert step_of(goes_on(rescues, ValidatesLong).start) == 6


class Sticks(Base):
    """Every rank waits where Python's signal handlers cannot run."""

    def on_after_backward(self):
        if self.global_step == 4:
            watch.ANSWER_SECONDS = 0.3
            Path(self.trainer.default_root_dir, f"stuck {self.global_rank}").touch()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Event().wait(60)


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


@pytest.mark.parametrize("cause", [signal.SIGTERM, signal.SIGKILL])
def test_a_file_is_written_while_the_main_thread_is_stuck(rescues, cause):
    with Pool(2) as pool:
        pool.start(mortal.fit, Sticks, Leg(2), rescues.folders)
        wait_for(lambda: len(list(rescues.folder.glob("stuck *"))) == 2)
        assert not rescues.files()
        os.kill(pool.pids[1], cause)
        wait_for(rescues.files)
    assert step_of(goes_on(rescues, Base).start) == 3


class WaitsForTheDisk(Base):
    def setup(self, stage):
        watch.DISK_SECONDS = 0

    def on_train_batch_start(self, batch, batch_idx):
        folder = Path(self.trainer.default_root_dir, "rescue")
        if batch_idx:
            wait_for(lambda: list(folder.glob(f"*step={self.global_step}.ckpt")))


def test_a_snapshot_also_goes_to_disk_while_nothing_fails(rescues):
    rescues.crash(WaitsForTheDisk, Death("on_after_backward", 4, (0,)), Leg(1), every=1)
    assert list(map(step_of, rescues.files())) == [4, 3]
    goes_on(rescues, Base, Leg(1))


class WriterDies(Base):
    def setup(self, stage):
        first, read = Path(self.trainer.default_root_dir, "first"), Snapshot.open

        def open_or_die(snapshot):
            if not first.exists():
                first.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return read(snapshot)

        Snapshot.open = open_or_die


def test_another_rank_takes_over_from_a_writer_that_dies(rescues):
    rescues.crash(WriterDies, BACKWARD, Leg(3))
    assert (rescues.folder / "first").exists()
    assert step_of(goes_on(rescues, Base, Leg(3)).start) >= 3


class Observed(Base):
    """Lightning's own observer sees a child fail in the middle of rank 0's write."""

    def setup(self, stage):
        child, read = subprocess.Popen(["sleep", "60"]), Snapshot.open
        _ChildProcessObserver(os.getpid(), [child], sleep_period=0.02).start()
        Snapshot.open = lambda self: child.kill() or time.sleep(0.3) or read(self)


def test_lightnings_launcher_waits_for_a_slow_write(rescues):
    rescues.crash(Observed, BACKWARD)
    assert list(map(step_of, rescues.files())) == [3]


class Measures(Large):
    def on_train_end(self):
        lines = Path("/proc/self/maps").read_text().splitlines()
        self.trace = sorted(line.split()[4] for line in lines if "fusedcomm-snapshot" in line)

    def on_save_checkpoint(self, checkpoint):
        torch.rand(1)


def test_a_hosts_ranks_share_two_snapshots_which_leave_the_run_alone(rescues):
    program, leg = partial(Measures, options={"max_epochs": 1}), Leg(3)
    ranks = rescues.resumes.pool(leg).run(mortal.fit, program, leg, rescues.folders, None, 1)
    assert len(ranks[0].trace) == 2 and all(each.trace == ranks[0].trace for each in ranks)
    rescues.compared(program, ranks, leg).assert_exact()


class Unsaveable(Base):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["lock"] = threading.Lock()


def test_a_checkpoint_that_cannot_be_saved_is_refused_early(rescues):
    _, outcome = rescues.crash(Unsaveable, Death("none", way="raise"))
    assert "Rank 1 cannot take a snapshot for `rescue`: cannot pickle" in outcome.message


def test_snapshots_keep_to_their_share_of_the_time(monkeypatch):
    now, spent, schedule = 0.0, 0.0, pace.Pace()
    monkeypatch.setattr(pace.time, "monotonic", lambda: now)
    for step in range(10_000):
        validation = 4.0 * (step % 7 == 0)
        if schedule.is_due(validation):
            now, spent = now + 0.05, spent + 0.05
            schedule.took(0.05, in_new_memory=spent < 0.11)
        now += 0.01 + validation
    assert 0.01 < spent / now < 0.02
