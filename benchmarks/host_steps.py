"""Whole Lightning steps with AdamW, on the ranks of a job that spans two hosts.

The contenders take turns in the same processes. A turn is a short `fit` on a group of its own.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.trainee import TimedByBatch, hush
from benchmarks.turns import quartiles
from benchmarks.workloads import batches_for
from fusedcomm import FusedCommStrategy

# The backend, the strategy, and whether the user asks for a fused AdamW.
CONTENDERS: dict[str, tuple[str, Callable[[], Any], bool]] = {
    "fusedcomm": ("fusedcomm", FusedCommStrategy, False),
    "fusedcomm, shard_gradients": (
        "fusedcomm",
        lambda: FusedCommStrategy(shard_gradients=True),
        False,
    ),
    "tuned ddp": ("gloo", lambda: DDPStrategy(gradient_as_bucket_view=True), True),
    "ddp": ("gloo", DDPStrategy, False),
}
_WARM_STEPS = 3  # both kinds of reducer rearrange their buckets after the first
_TIMED_STEPS = 4
_TIMED_TINY_STEPS = 60


def steps_table(
    models: list[str], turns: int, store: dist.Store, rank: int, size: int
) -> Iterator[str]:
    hush()
    yield f"| Step, ms | {' | '.join(CONTENDERS)} |"
    yield "|---" * (len(CONTENDERS) + 1) + "|"
    for model in models:
        times: dict[str, list[float]] = {who: [] for who in CONTENDERS}
        moved: dict[str, float] = {}
        for turn in range(turns):
            for who, (backend, *_) in CONTENDERS.items():
                keys = dist.PrefixStore(f"{model} {turn} {who}", store)
                dist.init_process_group(backend, store=keys, rank=rank, world_size=size)
                seconds, moved[who] = _turn(model, who)
                times[who].append(seconds)
                dist.destroy_process_group()
        if not all(math.isclose(its, moved["ddp"], rel_tol=1e-3) for its in moved.values()):
            raise RuntimeError(f"The contenders trained {model} to different weights: {moved}")
        cells = (
            f"{q['median'] * 1e3:.1f} ± {(q['high'] - q['low']) * 500:.1f}"
            for q in map(quartiles, times.values())
        )
        yield f"| {model} | {' | '.join(cells)} |"


def _turn(workload: str, who: str) -> tuple[float, float]:
    """The mean step on the slowest rank, and how far training moved the weights."""
    _, strategy, fused = CONTENDERS[who]
    starts: list[float] = []
    model = TimedByBatch(workload, lambda: starts.append(time.perf_counter()), fused)
    steps = _WARM_STEPS + (_TIMED_TINY_STEPS if workload.startswith("tiny") else _TIMED_STEPS)
    Trainer(
        accelerator="cpu",
        strategy=strategy(),
        num_nodes=2,
        devices=dist.get_world_size() // 2,
        max_epochs=1,
        barebones=True,
        **model.settings,
    ).fit(model, batches_for(steps, model.batch, model.settings))
    seconds = torch.tensor(statistics.mean(b - a for a, b in pairwise(starts[_WARM_STEPS:])))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.barrier()
    return float(seconds), model.moved()
