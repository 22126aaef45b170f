"""The LightningModule whose steps the benchmarks time."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks.workloads import read_case


class Trainee(LightningModule):
    def __init__(
        self, case: str, tick: Callable[[], None], fused: bool = False, zero: bool = False
    ) -> None:
        """It calls `tick` once in each step. With `zero`, torch shards its AdamW."""
        super().__init__()
        torch.manual_seed(0)
        make, self.settings = read_case(case)
        self.network, self.batch, self.loss_of = make()
        self.tick, self._fused, self._zero = tick, fused, zero
        self._first = self._sample()

    def training_step(self, batch: Tensor) -> Tensor:
        return self.loss_of(self.network(batch))

    def configure_optimizers(self) -> Any:
        settings: dict[str, Any] = {"lr": 1e-4, "fused": self._fused or None}
        if self._zero:
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, **settings)
        return torch.optim.AdamW(self.parameters(), **settings)

    def moved(self) -> float:
        """How far training has moved the weights, which must be the same for all contenders."""
        return float((self._sample() - self._first).norm())

    def _sample(self) -> Tensor:
        return next(self.parameters()).detach().flatten()[:4096].clone()


class TimedByBatch(Trainee):
    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        if index % self.settings.get("accumulate_grad_batches", 1) == 0:
            self.tick()


class TimedByUpdate(Trainee):
    """Its hook runs once on a device, however many logical ranks that hosts."""

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.tick()


def hush() -> None:
    os.environ["MPI4PY_MPIABI"] = "none"  # or Lightning would start MPI
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
