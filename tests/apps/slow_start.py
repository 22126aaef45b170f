"""Rank 1 kills the rank that launched it, while it is itself far from joining the group."""

import os
import signal
import time

import torch  # noqa: F401

if os.environ.get("LOCAL_RANK") == "1":
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(200)

from lightning.pytorch import Trainer
from lightning.pytorch.demos import BoringModel

Trainer(strategy="fusedcomm", accelerator="cpu", devices=2).fit(BoringModel())
