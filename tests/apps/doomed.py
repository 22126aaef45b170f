"""A Lightning run of three ranks in which one is killed: doomed.py RANK FOLDER."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

victim, folder = int(sys.argv[1]), Path(sys.argv[2])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if (self.global_rank, self.global_step) == (victim, 3):
            (folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = pl.Trainer(strategy="fusedcomm", accelerator="cpu", devices=3, max_epochs=1, **quiet)
try:
    trainer.fit(Model(), DataLoader(TensorDataset(torch.ones(99, 4)), num_workers=1))
except Exception as error:
    (folder / f"rank{trainer.global_rank}").write_text(f"{time.monotonic()} {error}")
    raise
