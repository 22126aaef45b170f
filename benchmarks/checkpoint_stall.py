"""python -m benchmarks.checkpoint_stall [FOLDER]: how long a save of 300 MB holds up training."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from fusedcomm.lightning.unified import FusedCommStrategy

TURNS = 7


class Saver(LightningModule):
    """With Adam's two moments, its checkpoint takes 300 MB. Steps save in the two ways by turns."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))
        self.path = path
        self.stalls: dict[bool, list[float]] = {False: [], True: []}

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.layers(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        strategy, in_background = self.trainer.strategy, batch_idx % 2 == 1
        assert isinstance(strategy, FusedCommStrategy)
        strategy.writer.wait()  # as in a run whose saves are further apart than a write is long
        with strategy.writer.mode(in_background):
            start = time.perf_counter()
            self.trainer.save_checkpoint(self.path)
            self.stalls[in_background].append(time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        model = Saver(Path(folder) / "stall.ckpt")
        strategy = FusedCommStrategy(async_checkpoint=True)
        trainer = Trainer(
            accelerator="cpu", strategy=strategy, devices=1, max_epochs=1, barebones=True
        )
        trainer.fit(model, torch.ones(2 * (TURNS + 1), 1, 1024))
        megabytes = model.path.stat().st_size / 1e6
    (_, *blocking), (first, *background) = model.stalls[False], model.stalls[True]
    ratios = sorted(ours / theirs for ours, theirs in zip(background, blocking, strict=True))
    print(
        f"{megabytes:.0f} MB: blocking {statistics.median(blocking) * 1e3:.0f} ms, "
        f"in the background {statistics.median(background) * 1e3:.0f} ms; "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f} in {TURNS} "
        f"turns). The first save, which allocates, took {first * 1e3:.0f} ms."
    )


if __name__ == "__main__":
    main()
