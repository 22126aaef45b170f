"""python -m benchmarks.resume_memory: each rank's peak memory in a resume, over a plain load's."""

import os
import resource
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp
from lightning.pytorch import LightningModule, Trainer


class Large(LightningModule):
    """With Adam's two moments, its checkpoint takes 2 GB."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(40)))

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.layers(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


def _fit(rank: int, size: int, strategy: str, path: Path, port: int) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    trainer = Trainer(
        accelerator="cpu", strategy=strategy, devices=size, max_steps=1, barebones=True
    )
    resumes = path.exists()
    # A resumed run has reached max_steps, so it ends as soon as everything is loaded.
    trainer.fit(Large(), torch.ones(2, 1, 2048), ckpt_path=path if resumes else None)
    if resumes:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        path.with_name(f"{strategy}-{rank}").write_text(str(peak))
    else:
        trainer.save_checkpoint(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        path, port = Path(folder) / "large.ckpt", probe.getsockname()[1]
        probe.close()
        for size, strategy in (1, "fusedcomm"), (1, "auto"), (2, "fusedcomm"):
            mp.start_processes(_fit, (size, strategy, path, port), size, start_method="fork")
        plain = int(path.with_name("auto-0").read_text())
        print(f"Checkpoint {path.stat().st_size / 1e9:.2f} GB; plain load {plain / 1e9:.2f} GB")
        for rank in 0, 1:
            print(
                f"Rank {rank}: {int(path.with_name(f'fusedcomm-{rank}').read_text()) / plain:.2f}x"
            )


if __name__ == "__main__":
    main()
