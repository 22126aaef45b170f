"""python -m benchmarks.logical_ranks: what hosting costs in each step, and at a resume's start."""

import argparse
import socket
import statistics
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, WeightedRandomSampler

from benchmarks import steps
from benchmarks.trainee import TimedByUpdate
from benchmarks.workloads import WORKLOADS
from fusedcomm import FusedCommStrategy

_DEVICES, _SAVED_RANKS, _SAMPLES = 2, 12, 1_000_000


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
    steps.become_rank(rank, port)
    how, count = who.split()
    hosted, accumulated = (int(count), 1) if how == "hosting" else (1, int(count))
    model = TimedByUpdate(workload, (clock := steps.Clock(gate)).tick)
    batches = ranks * int(count) * ((turns + 1) * steps.TURN_STEPS + 1)
    Trainer(
        accelerator="cpu",
        strategy=FusedCommStrategy(logical_ranks=ranks * hosted),
        devices=ranks,
        accumulate_grad_batches=accumulated,
        max_epochs=1,
        barebones=True,
    ).fit(model, DataLoader([model.batch] * batches, 1, collate_fn=_only))  # type: ignore[arg-type]
    clock.save(model, folder / f"{who} {rank}")


def _only(batches: list[Tensor]) -> Tensor:
    return batches[0]


def time_steps(workload: str, count: int, turns: int) -> str:
    group = [f"hosting {count}", f"accumulating {count}"]
    launches = [
        steps.launch(workload, group, _DEVICES, turns, _rank) for _ in range(steps.LAUNCHES)
    ]
    if abs(launches[0][group[0]].moved / launches[0][group[1]].moved - 1) > 1e-3:
        raise RuntimeError(f"hosting trained {workload} to other weights")
    hosting, accumulating = ([t for each in launches for t in each[who].turns] for who in group)
    ratio = statistics.median(a / b for a, b in zip(hosting, accumulating, strict=True))
    times = (f"{1000 * statistics.median(each):.1f} ms" for each in (hosting, accumulating))
    return f"| {workload} | {count} | {' | '.join(times)} | {ratio:.3f} |"


class Weighted(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def train_dataloader(self) -> Any:
        sampler = WeightedRandomSampler(torch.ones(_SAMPLES), _SAMPLES)  # type: ignore[arg-type]
        return DataLoader(torch.ones(_SAMPLES, 1), 32, sampler=sampler)  # type: ignore[arg-type]

    def training_step(self, batch: Tensor) -> Any:
        return self.layer(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


def _start(rank: int, strategy: Any, path: Path, port: int) -> None:
    steps.become_rank(rank, port)
    resumes, began = path.exists(), time.perf_counter()
    trainer = Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=_DEVICES,
        max_steps=5 + resumes,
        barebones=True,
    )
    trainer.fit(Weighted(), ckpt_path=path if resumes else None)
    if resumes:
        seconds, mib = time.perf_counter() - began, steps.peak_bytes() / 2**20
        print(f"| {strategy} | {rank} | {seconds:.2f} s | {mib:.0f} MiB |", flush=True)
    else:
        trainer.save_checkpoint(path)


def time_starts() -> None:
    """Under ddp each device draws one rank's order, and here those of the six that it hosts."""
    with tempfile.TemporaryDirectory() as folder:
        for strategy in FusedCommStrategy(logical_ranks=_SAVED_RANKS), "ddp", "fusedcomm":
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                arguments = strategy, Path(folder) / "saved.ckpt", probe.getsockname()[1]
            mp.start_processes(_start, arguments, _DEVICES, start_method="fork")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, default=["mlp", "transformer"])
    parser.add_argument("--hosted", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    print("| Model | k | Hosting k | Accumulating k | Ratio |")
    for model in args.models:
        for count in args.hosted:
            print(time_steps(model, count, args.turns), flush=True)
    print("\n| Resume under | Device | To the end of its first step | Peak |", flush=True)
    time_starts()


if __name__ == "__main__":
    main()
