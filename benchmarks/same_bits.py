"""python -m benchmarks.same_bits: what deterministic=True costs a step, on one host and on two.

Whole Lightning steps with AdamW. Both contenders take turns in the same processes, and a turn is a
short `fit`. One host has two devices. Two have two each, and a link of 1 Gbit/s.
"""

import argparse
import math
import statistics
import sys
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from benchmarks.launch import on_ranks
from benchmarks.namespaces import NotPermitted, torchrun
from benchmarks.trainee import TimedByUpdate, hush
from benchmarks.turns import quartiles
from fusedcomm import FusedCommStrategy

# By the number of hosts: each model with its numbers of logical ranks.
ROWS = {
    1: {"mlp": [2, 4, 6], "transformer": [2, 4], "cnn": [2, 8]},
    2: {"mlp": [4, 6], "transformer": [4], "cnn": [4]},
}
_WARM_STEPS = 2
_TIMED_STEPS = {"mlp": 3, "transformer": 3, "cnn": 20}


def _turn(workload: str, ranks: int, hosts: int, deterministic: bool) -> tuple[float, float]:
    """The median step on the slowest device, and how far training moved the weights."""
    starts: list[float] = []
    model = TimedByUpdate(workload, lambda: starts.append(time.perf_counter()))
    batches = [model.batch] * ranks * (_WARM_STEPS + _TIMED_STEPS[workload])
    Trainer(
        accelerator="cpu",
        strategy=FusedCommStrategy(logical_ranks=ranks),
        deterministic=deterministic,
        num_nodes=hosts,
        devices=2,
        max_epochs=1,
        barebones=True,
    ).fit(model, DataLoader(batches, 1, collate_fn=lambda one: one[0]))  # type: ignore[arg-type]
    steps = (b - a for a, b in pairwise(starts[_WARM_STEPS - 1 :]))
    seconds = torch.tensor(statistics.median(steps))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds), model.moved()


def measure(hosts: int, models: list[str], turns: int) -> None:
    hush()
    for model, ranks in ((name, count) for name in models for count in ROWS[hosts][name]):
        pairs = [[_turn(model, ranks, hosts, on) for on in (False, True)] for _ in range(turns)]
        (_, moved), (_, moved_too) = pairs[0]
        if not math.isclose(moved, moved_too, rel_tol=1e-3):
            raise RuntimeError(f"deterministic=True trained {model} to other weights")
        ratio = quartiles([on[0] / off[0] for off, on in pairs])
        times = (f"{1e3 * statistics.median(pair[n][0] for pair in pairs):.1f}" for n in (0, 1))
        spread = f"{ratio['median']:.2f} ± {(ratio['high'] - ratio['low']) / 2:.2f}"
        if dist.get_rank() == 0:
            print(f"| {hosts} | {model} | {ranks} | {' | '.join(times)} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=ROWS[1], default=list(ROWS[1]))
    parser.add_argument("--turns", type=int, default=4)
    args = parser.parse_args()
    if args.turns < 2:
        parser.error("--turns must be at least 2")
    if dist.is_torchelastic_launched():
        dist.init_process_group("fusedcomm")
        measure(2, args.models, args.turns)
        return
    print("| Hosts | Model | Logical ranks | Default, ms | Deterministic, ms | Ratio |")
    print("|---" * 6 + "|", flush=True)
    if 1 in args.hosts:
        on_ranks(2, measure, 1, args.models, args.turns)
    if 2 in args.hosts:
        try:
            torchrun(
                [2, 2], ["-m", "benchmarks.same_bits", *sys.argv[1:]], 300 * args.turns, "1gbit"
            )
        except NotPermitted as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
