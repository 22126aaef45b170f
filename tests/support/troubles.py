"""Jobs in which one rank has trouble, on forks that end as a program does."""

import atexit
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from fusedcomm import FusedCommStrategy
from fusedcomm.lightning.explain import watch
from tests.support.ranks import Pool
from tests.support.transports import on_hosts

STEP = 3


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)
    return result


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Photos(Dataset):
    def __init__(self, stuck_at, folder):
        self.stuck_at, self.folder = stuck_at, folder

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == self.stuck_at:
            assert get_worker_info()
            (self.folder / "worker").write_text(str(os.getpid()))
            wait_for((self.folder / "go").exists, 100)
        return torch.ones(4)


class Troubled(pl.LightningModule):
    def __init__(self, trouble, victim, folder):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.trouble, self.victim, self.folder = trouble, victim, folder

    def train_dataloader(self):
        loads = self.trouble == "loader"
        data = Photos(STEP * self.trainer.world_size + self.victim if loads else None, self.folder)
        return DataLoader(data, sampler=DistributedSampler(data, shuffle=False), num_workers=+loads)

    def training_step(self, batch):
        if (self.global_rank, self.global_step) == (self.victim, STEP):
            if self.trouble == "gil":
                ctypes.PyDLL(None).sleep(100)
            elif self.trouble == "raises":
                raise ValueError("label 17 is \x1b[2J out of range")
            elif self.trouble in ("SIGKILL", "SIGSTOP"):
                os.kill(os.getpid(), getattr(signal, self.trouble))
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(trouble, victim, size, folder, notice=60, saves=False, **options):
    watch.NOTICE_SECONDS = notice
    strategy = FusedCommStrategy(**{"timeout": 60, **options})
    settings = {"accelerator": "cpu", "max_steps": 2 * STEP, "default_root_dir": folder}
    settings["callbacks"] = [pl.callbacks.OnExceptionCheckpoint(folder)] * saves
    pl.Trainer(strategy=strategy, devices=size, **settings).fit(Troubled(trouble, victim, folder))


class Job:
    def __init__(self, pids, folder):
        self.pids, self._folder = pids, folder

    def output(self):
        return (self._folder / "output").read_text()

    def error(self, rank):
        """As a program that catches it would see it."""
        return (self._folder / f"error{rank}").read_text()

    def wait(self):
        wait_for(lambda: all(map(has_ended, self.pids)))


@contextmanager
def job(trouble, victim, hosts, folder, spawned=False, **arguments):
    """Each rank prints an error that nothing catches, runs its exit handlers, and ends."""

    def program(rank):
        atexit._clear()  # pytest's
        multiprocessing.parent_process = lambda: spawned or None
        logging.root.handlers.clear()
        sys.excepthook = sys.__excepthook__
        sys.stderr = (folder / "output").open("a", buffering=1)
        try:
            fit(trouble, victim, len(hosts), folder, **arguments)
        except Exception as error:
            (folder / f"error{rank}").write_text(f"{error.__context__ or ''}{error}")
            sys.excepthook(*sys.exc_info())
        atexit._run_exitfuncs()
        os._exit(0)

    (folder / "output").touch()
    with Pool(len(hosts), backend=None, closure=program, env=on_hosts(hosts)) as pool:
        pool.start()
        yield Job(pool.pids.copy(), folder)
