"""Rank 1 is killed, and rank 0's save lasts until the launcher has tried to end it."""

import os
import signal
import threading
import time

import lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel

import fusedcomm


class Model(BoringModel):
    def on_train_batch_start(self, batch, batch_idx):
        if (self.global_rank, batch_idx) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save_checkpoint(self, checkpoint):
        (observer,) = (t for t in threading.enumerate() if "observer" in t.name)
        time.sleep(observer._sleep_period + 0.5)


strategy = fusedcomm.FusedCommStrategy(rescue="rescue")
pl.Trainer(strategy=strategy, accelerator="cpu", devices=2).fit(Model())
