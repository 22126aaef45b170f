"""Whole Lightning steps with AdamW. Tuned DDP has bucket views and a fused optimizer.

Each contender is a `fit` on ranks of its own. They take turns of a few steps and sleep in between,
so that a noisy machine slows them all alike. The allocator's luck lasts as long as a process, so
all of this is launched several times.
"""

import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.multiprocessing as mp
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.trainee import TimedByBatch, Trainee, hush
from benchmarks.turns import quartiles
from benchmarks.workloads import batches_for
from fusedcomm import FusedCommStrategy

ALONE, TUNED = "no communication", "tuned ddp"
_BUCKET_VIEWS = {"gradient_as_bucket_view": True}
# The strategy's class and arguments, whether AdamW is fused, and whether torch shards it.
CONTENDERS: dict[str, tuple[Any, dict[str, Any], bool, bool]] = {
    "fusedcomm": (FusedCommStrategy, {}, False, False),
    "fusedcomm, shard_optimizer": (FusedCommStrategy, {"shard_optimizer": True}, False, False),
    "fusedcomm, shard_gradients": (FusedCommStrategy, {"shard_gradients": True}, False, False),
    TUNED: (DDPStrategy, _BUCKET_VIEWS, True, False),
    "tuned ddp and ZeRO": (DDPStrategy, _BUCKET_VIEWS, True, True),
    "ddp": (DDPStrategy, {}, False, False),
    ALONE: (None, {}, True, False),
}
LAUNCHES = 3
TURN_STEPS = 4  # the first finds the caches cold, and is not timed
_PATIENCE_SECONDS = 600


class Result(NamedTuple):
    turns: list[float]  # the median step of each, on the slowest rank
    peak: int  # bytes, of all ranks
    moved: float  # how far training moved the weights


class Clock:
    def __init__(self, gate: Barrier) -> None:
        """The ranks meet the referee at `gate` before and after each turn."""
        self._gate, self._steps, self._peak = gate, 0, 0
        self._starts: list[float] = []
        self._turns: list[float] = []

    def tick(self) -> None:
        self._starts.append(time.perf_counter())
        if self._steps and self._steps % TURN_STEPS == 0:
            self._turns.append(statistics.median(b - a for a, b in pairwise(self._starts)))
            self._peak = peak_bytes()
            self._gate.wait()
            self._gate.wait()
            self._starts.clear()
        self._steps += 1

    def save(self, model: Trainee, path: Path) -> None:
        """Without the turn that warms up."""
        torch.save((self._turns[1:], self._peak, model.moved()), path)


def run(workload: str, ranks: int, turns: int, launches: int) -> dict[str, Any]:
    groups = [[*CONTENDERS]] * launches
    if workload.startswith("gpt2"):  # its steps are long, and each contender takes over 4 GB
        main = ["fusedcomm", "fusedcomm, shard_gradients", TUNED, ALONE]
        groups = [main, [who for who in CONTENDERS if who not in main]]
    results: dict[str, list[Result]] = {who: [] for who in CONTENDERS}
    for group in groups:
        for who, result in launch(workload, group, ranks, turns, _rank).items():
            results[who].append(result)
    # Every rank has the same batch, so every contender must end with the same weights.
    for who, (first, *_) in results.items():
        if abs(first.moved / results[ALONE][0].moved - 1) > 1e-3:
            raise RuntimeError(f"{who} trained {workload} to other weights")
    return {
        "ranks": ranks,
        "name": workload,
        "seconds": {
            who: quartiles([turn for each in its for turn in each.turns])
            for who, its in results.items()
        },
        "peak_bytes": {
            who: statistics.median(each.peak for each in its) for who, its in results.items()
        },
    }


def launch(
    workload: str, group: list[str], ranks: int, turns: int, on_rank: Callable[..., None]
) -> dict[str, Result]:
    context = mp.get_context("fork")
    gates = {who: context.Barrier(ranks + 1, timeout=_PATIENCE_SECONDS) for who in group}
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), []
        for who, gate in gates.items():
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                arguments = workload, who, ranks, turns, probe.getsockname()[1], gate, folder
            jobs.append(mp.start_processes(on_rank, arguments, ranks, False, True, "fork"))
            gate.wait()  # it has warmed up
        for gate in [*gates.values()] * turns:
            gate.wait()
            gate.wait()
        for gate, job in zip(gates.values(), jobs, strict=True):
            gate.wait()
            while job is not None and not job.join():
                pass
        return {who: _combine(map(torch.load, folder.glob(f"{who} [0-9]*"))) for who in group}


def _combine(of_ranks: Iterable[Result]) -> Result:
    turns, peaks, moved = zip(*of_ranks, strict=True)
    return Result([*map(max, zip(*turns, strict=True))], sum(peaks), moved[0])


def become_rank(rank: int, port: int) -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_PORT=str(port))
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    hush()


def _rank(
    rank: int,
    workload: str,
    who: str,
    ranks: int,
    turns: int,
    port: int,
    gate: Barrier,
    folder: Path,
) -> None:
    kind, arguments, fused, zero = CONTENDERS[who]
    become_rank(rank if kind else 0, port)
    model = TimedByBatch(workload, (clock := Clock(gate)).tick, fused, zero)
    Trainer(
        accelerator="cpu",
        strategy=kind(**arguments) if kind else "auto",
        devices=ranks if kind else 1,
        max_epochs=1,
        barebones=True,
        **model.settings,
    ).fit(model, batches_for((turns + 1) * TURN_STEPS, model.batch, model.settings))
    clock.save(model, folder / f"{who} {rank}")


def peak_bytes() -> int:
    """This process's peak, with each shared page divided among those who map it."""
    text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    kib = {
        words[0]: int(words[1]) for words in map(str.split, text.splitlines()) if words[-1] == "kB"
    }
    return 1024 * (kib["VmHWM:"] - kib["Rss:"] + kib["Pss:"])
