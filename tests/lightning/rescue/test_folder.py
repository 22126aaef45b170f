"""The folder loses nothing, and gives no fit another's file."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import socket
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from fusedcomm import FusedCommStrategy
from fusedcomm.lightning.rescue.folder import Progress, RescueFolder
from fusedcomm.lightning.rescue.identity import Identity
from tests.support import mortal
from tests.support.models import Net, assert_same, samples, weights
from tests.support.mortal import Death, step_of
from tests.support.programs import ROOT
from tests.support.resume import ROUNDING, Leg, Program

DEATH, LATER = Death("on_after_backward", 4), Death("on_after_backward", 9)


class Base(Program):
    options = {"max_epochs": 2}


@pytest.mark.parametrize(
    ("options", "start"),
    [({}, None), ({"fast_dev_run": True}, "last"), ({"max_epochs": 0}, "last")],
)
def test_a_fit_that_does_not_go_on_from_a_file_leaves_it(rescues, options, start):
    rescues.crash(Base, DEATH)
    (file,) = rescues.files()
    contents, result = file.read_bytes(), rescues.finish(Base, Leg(2, options=options), start)
    assert rescues.files() == [file] and file.read_bytes() == contents
    assert f"does not go on from {file}" in result[0].said or result[0].start == str(file)


def test_a_fit_that_began_afresh_and_died_replaces_nothing(rescues):
    rescues.crash(Base, LATER)
    (further,) = rescues.files()
    for step in 2, 4, 6:
        rescues.crash(Base, Death("on_after_backward", step), start=None)
    assert len(rescues.files()) == 4 and rescues.finish(Base)[0].start == str(further)


def test_the_searched_folder_is_named(rescues):
    assert f"nothing to resume from in {rescues.folder}/rescue" in rescues.finish(Base)[0].said


def folds(rank, folder, wanted, differ, dies=None):
    """For each fold, its weights and where it began."""
    found = []
    for fold in wanted:
        pl.seed_everything(1, verbose=False)
        model, strategy = Net(seed=fold), FusedCommStrategy(rescue=folder / "rescue")
        data = Subset(samples(48), [n for n in range(48) if n % 3 != fold * differ])
        with mortal.doomed(rank, DEATH if fold == dies else None, 2) as killer:
            trainer = pl.Trainer(
                strategy=strategy,
                accelerator="cpu",
                devices=2,
                max_epochs=2,
                default_root_dir=folder,
                callbacks=killer,
            )
            trainer.fit(model, DataLoader(data, 4), ckpt_path="last")
        found.append((weights(model), trainer.ckpt_path is not None))
    return found


@pytest.mark.parametrize(
    ("before", "after", "differ"),
    [((0, 1, 2), (0, 1, 2), False), ((0, 1), (1, 2), True), ((1,), (0, 1), True)],
    ids=["the same data", "finished folds are skipped", "a command for each"],
)
def test_each_fold_takes_only_its_own_file(pools, tmp_path, before, after, differ):
    dies = before[-1]
    mortal.crash(DEATH, 2, folds, tmp_path, before, differ, dies)
    got, want = (
        pools(2).run(folds, folder, after, differ)[0] for folder in (tmp_path, tmp_path / "w")
    )
    assert [resumed for _, resumed in got] == [fold == dies for fold in after]
    assert_same([each for each, _ in got], [each for each, _ in want])


class Data(pl.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.save_hyperparameters()
        self.samples = samples(48)

    def train_dataloader(self):
        return DataLoader(self.samples, self.hparams.batch_size)


class Fed(Base):
    def data(self):
        return Data(self.batch)


def test_a_jobs_only_fit_may_come_back_with_other_settings(rescues):
    rescues.crash(Fed, DEATH)
    (file,) = rescues.files()
    assert rescues.finish(Fed, Leg(2, settings={"batch": 8}))[0].start == str(file)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_weight(path):
    contents, weight = path.read_bytes(), torch.load(path)["state_dict"]["a.weight"]
    path.write_bytes(contents.replace(weight.numpy().tobytes(), (-weight).numpy().tobytes()))


def make_infinite(path):
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["a.weight"][0, 0] = torch.inf
    torch.save(checkpoint, path)


def test_a_spoilt_file_gives_way_to_the_next_best_and_an_older_one_to_none(rescues):
    rescues.crash(Base, DEATH)
    rescues.crash(Base, LATER)
    (newer, older), kept = rescues.files(), rescues.folder.parent / "kept"
    os.utime(newer, (0, 0))
    shutil.copytree(rescues.folder, kept)
    for spoil, file in (
        (cut_short, newer),
        (flip_a_weight, newer),
        (make_infinite, newer),
        (cut_short, older),
    ):
        shutil.copytree(kept, rescues.folder, dirs_exist_ok=True)
        spoil(file)
        (result, _) = ranks = rescues.crash(Base, Death("none", way="raise"))  # in new processes
        assert result.start == str(older if file == newer else newer) and not rescues.files()
        assert result.said.count(f"passing over {file}") == (file == newer)
        rescues.compared(Base, ranks).assert_exact()


class Moves(Base):
    """Each start has a new host name, and a disk without locks."""

    def setup(self, stage):
        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        fcntl.flock, socket.gethostname = refuse, lambda: f"pod-{os.getpgid(0)}"


def test_restarts_on_new_hosts_without_locks_keep_the_newest_two(rescues):
    for step in 2, 4, 8:
        rescues.crash(Moves, Death("on_after_backward", step), every=1)
    assert [step_of(name) for name in sorted(os.listdir(rescues.folder / "rescue"))] == [4, 8]


def test_a_folder_of_format_version_2_resumes_at_its_step(rescues):
    (rescues.folder / "rescue").mkdir(parents=True)
    for file in (ROOT / "tests/data/version-2-rescue").iterdir():
        shutil.copy(file, rescues.folder / "rescue")
    (file,) = rescues.files()
    (result, _) = ranks = rescues.finish(Base)
    assert (result.start, result.seen[0][1]) == (str(file), 5) and not rescues.files()
    # Its first steps have the bits of the torch and the processor that wrote it.
    rescues.compared(Base, ranks).assert_exact(ROUNDING)


def test_a_folder_that_cannot_be_written_is_refused_before_training(rescues):
    rescues.folder.mkdir()
    (rescues.folder / "rescue").touch()
    for outcome in rescues.crash(Base, Death("none", way="raise")):
        assert outcome.message.startswith(f"Rank 0 cannot write to rescue={rescues.folder}/rescue")


class FillsTheDisk(Base):
    def on_before_backward(self, loss):
        if self.global_step == 9:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**13, 2**13))


def test_a_rescue_that_finds_no_room_keeps_the_older_file(rescues):
    rescues.crash(FillsTheDisk, DEATH)
    (file,) = rescues.files()
    rescues.crash(FillsTheDisk, LATER)
    assert list((rescues.folder / "rescue").iterdir()) == [file]


class Slow:
    def __init__(self, begun):
        self.begun = begun

    def __reduce__(self):
        self.begun.set()
        time.sleep(0.3)
        return dict, ()


def test_a_new_start_waits_for_the_writer_of_the_last_one(tmp_path):
    folder, begun = RescueFolder(tmp_path, Identity("abcdef"), 1), threading.Event()
    writer = threading.Thread(target=folder.offer, args=(Progress(7), lambda: {0: Slow(begun)}))
    writer.start()
    assert begun.wait(10)
    found = folder.prepare()
    writer.join(10)
    assert [file.progress for file in found] == [Progress(7)]
