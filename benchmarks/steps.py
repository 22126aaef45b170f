"""Whole Lightning steps with AdamW. A turn is one `fit` on newly started ranks."""

import logging
import os
import socket
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks.turns import quartiles
from benchmarks.workloads import WORKLOADS
from fusedcomm import FusedCommStrategy

ALONE = "no communication"
_BUCKET_VIEWS = {"gradient_as_bucket_view": True}
# The strategy's class and arguments, whether AdamW is fused, and whether torch shards it.
CONTENDERS: dict[str, tuple[Any, dict[str, Any], bool, bool]] = {
    "fusedcomm": (FusedCommStrategy, {}, False, False),
    "fusedcomm, sharded": (FusedCommStrategy, {"shard_optimizer": True}, False, False),
    "fusedcomm, sharded and fused": (FusedCommStrategy, {"shard_optimizer": True}, True, False),
    "ddp": (DDPStrategy, {}, False, False),
    "ddp, views and fused": (DDPStrategy, _BUCKET_VIEWS, True, False),
    "ddp, views, fused and ZeRO": (DDPStrategy, _BUCKET_VIEWS, True, True),
    ALONE: (None, {}, False, False),
}
_WARM_UP = 4


class Timed(LightningModule):
    def __init__(self, workload: str, fused: bool, zero: bool, together: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network, self.batch, self.loss_of = WORKLOADS[workload]()
        self._fused, self._zero, self._together = fused, zero, together
        self.times: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        return self.loss_of(self.network(batch))

    def on_train_start(self) -> None:
        self._together.wait(timeout=600)  # unconnected copies must still share the machine

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.perf_counter())

    def on_train_end(self) -> None:
        self._together.wait(timeout=600)
        self.peak = _peak_bytes()
        self._together.wait(timeout=600)

    def configure_optimizers(self) -> Any:
        if self._zero:
            return ZeroRedundancyOptimizer(
                self.parameters(), torch.optim.AdamW, lr=1e-4, fused=True
            )
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=self._fused or None)


def run(workload: str, ranks: int, turns: int) -> dict[str, Any]:
    steps = 4 if workload == "gpt2" else 16
    taken = [{who: _turn(workload, who, ranks, steps) for who in CONTENDERS} for _ in range(turns)]
    # Every rank has the same batch, so every contender must end with the same weights.
    for who, (_, _, norm) in taken[0].items():
        if abs(norm / taken[0][ALONE][2] - 1) > 1e-4:
            raise RuntimeError(f"{who} trained {workload} to other weights")
    return {
        "ranks": ranks,
        "name": workload,
        "seconds": {who: quartiles([turn[who][0] for turn in taken]) for who in CONTENDERS},
        "peak_bytes": {
            who: statistics.median(turn[who][1] for turn in taken) for who in CONTENDERS
        },
    }


def _turn(workload: str, who: str, ranks: int, steps: int) -> tuple[float, int, float]:
    """The slowest rank's median step, all ranks' peak memory, and how far the weights moved."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        together = mp.get_context("fork").Barrier(ranks)
        arguments = workload, who, ranks, steps, port, together, Path(folder)
        mp.start_processes(_rank, arguments, ranks, start_method="fork")
        seconds, peaks, moved = zip(*map(torch.load, Path(folder).iterdir()), strict=True)
    return max(seconds), sum(peaks), moved[0]


def _rank(
    rank: int,
    workload: str,
    who: str,
    ranks: int,
    steps: int,
    port: int,
    together: Any,
    folder: Path,
) -> None:
    kind, arguments, fused, zero = CONTENDERS[who]
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_PORT=str(port))
    os.environ["LOCAL_RANK"] = str(rank if kind else 0)
    os.environ["MPI4PY_MPIABI"] = "none"  # or Lightning would start MPI
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    model = Timed(workload, fused, zero, together)
    before = _sample(model)
    Trainer(
        accelerator="cpu",
        strategy=kind(**arguments) if kind else "auto",
        devices=ranks if kind else 1,
        max_epochs=1,
        barebones=True,
    ).fit(model, model.batch.expand(_WARM_UP + steps + 1, *model.batch.shape))
    seconds = statistics.median(b - a for a, b in pairwise(model.times[_WARM_UP:]))
    torch.save((seconds, model.peak, float((_sample(model) - before).norm())), folder / str(rank))


def _sample(model: Timed) -> Tensor:
    return next(model.parameters()).detach().flatten()[:4096].clone()


def _peak_bytes() -> int:
    """This process's peak, with each shared page divided among those who map it."""
    text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    kib = {
        words[0]: int(words[1]) for words in map(str.split, text.splitlines()) if words[-1] == "kB"
    }
    return 1024 * (kib["VmHWM:"] - kib["Rss:"] + kib["Pss:"])
