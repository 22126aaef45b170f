"""What a job's account of itself costs a step: python -m benchmarks.explaining

One fit of the tiny model switches it off and on in turns. "Off" is with no board, no clock, no note
of the samples and no trace of the calls, which the closing line needs too.
"""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.launch import on_ranks
from benchmarks.turns import quartiles
from benchmarks.workloads import tiny
from fusedcomm import FusedCommStrategy
from fusedcomm.comm import trace
from fusedcomm.lightning.mixins import overriding

_MOST_STEPS_A_SECOND = 4000


class Ready(Dataset[Tensor]):
    """It costs nothing to load, so that the step is as short as it can be."""

    def __init__(self, batch: Tensor, count: int) -> None:
        self.batch, self.count = batch, count

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, keys: list[int]) -> Tensor:
        return self.batch


@contextmanager
def switched_off(strategy: Any) -> Iterator[None]:
    # A function of C's, since one of Python's would cost a part of what it stands for.
    clock = dict.fromkeys(["batch_starts", "loading_starts", "loading_ends", "batch_ends"], int)
    strategy.during_call.close()
    with (
        overriding(strategy.timing, **clock),
        overriding(strategy.steps.gradients, before_forward=slice),
    ):
        assert not trace.is_on()
        yield
    strategy.start_watch(strategy.comm)


class Tiny(pl.LightningModule):
    def __init__(self, seconds: float, steps: int) -> None:
        super().__init__()
        self.network, self.batch, self.loss = tiny()
        self.steps, self.off, self.began = steps, ExitStack(), 0.0
        self.ends = time.perf_counter() + seconds
        self.turns: list[float] = []  # seconds for a step: on, off, off, on, and so forth

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        if batch_idx % self.steps == 0:
            if batch_idx:
                self.turns.append((time.perf_counter() - self.began) / self.steps)
            if len(self.turns) % 4 == 1:
                self.off.enter_context(switched_off(self.trainer.strategy))
            elif len(self.turns) % 4 == 3:
                self.off.close()
            elif len(self.turns) % 4 == 0 and len(self.turns) > 8:
                self.trainer.should_stop = time.perf_counter() > self.ends
            self.began = time.perf_counter()
        return self.loss(self.network(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def measure(seconds: float, steps: int) -> list[float]:
    size, model = dist.get_world_size(), Tiny(seconds, steps)
    os.environ["WORLD_SIZE"] = str(size)
    count = 16 * steps + int(seconds * _MOST_STEPS_A_SECOND)
    data = Ready(model.batch, count * size * len(model.batch))
    trainer = pl.Trainer(
        strategy=FusedCommStrategy(),
        accelerator="cpu",
        devices=size,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    sampler = DistributedSampler[Tensor](data, shuffle=False)
    trainer.fit(
        model, DataLoader(data, len(model.batch), sampler=sampler, collate_fn=torch.as_tensor)
    )
    return model.turns[4:]  # the first round warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--steps", type=int, default=200, help="in a turn")
    args = parser.parse_args()
    turns = on_ranks(args.ranks, measure, args.seconds, args.steps)
    rounds = [turns[at : at + 4] for at in range(0, len(turns) - 3, 4)]
    cost = quartiles([(a + d) / (b + c) - 1 for a, b, c, d in rounds])
    step = quartiles([(b + c) / 2 for _, b, c, _ in rounds])["median"]
    print(
        f"A step takes {step * 1e6:.0f} µs without it, and it adds {cost['median']:.2%} "
        f"(quartiles {cost['low']:.2%} and {cost['high']:.2%}, over {len(rounds)} rounds)."
    )


if __name__ == "__main__":
    main()
