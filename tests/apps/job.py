"""A user's script, which never imports fusedcomm: job.py WAY STRATEGY FOLDER."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

way, strategy, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
if way == "standalone":
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(96.0).view(24, 4).sin()), 2, shuffle=True)

    def training_step(self, batch):
        doomed = (way, self.global_step, self.global_rank) == ("elastic", 8, 1)
        if doomed and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return (self.layer(batch[0]) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def on_train_end(self):
        options = getattr(self.trainer.strategy, "options", None)
        result = torch.distributed.get_backend(), self.state_dict(), str(options)
        torch.save((str(result[0]), *result[1:]), folder / f"rank{self.global_rank}.pt")


def main():
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": False}
    options |= {"default_root_dir": folder, "enable_progress_bar": False}
    if way == "cli":
        from lightning.pytorch.cli import LightningCLI

        arguments = ["fit", f"--trainer.strategy={strategy}", "--seed_everything=0"]
        arguments += ["--trainer.strategy.fusion_threshold_mb=7", "--trainer.strategy.timeout=60"]
        LightningCLI(Model, trainer_defaults=options, save_config_callback=None, args=arguments)
        return
    keeper = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    trainer = pl.Trainer(strategy=strategy, callbacks=keeper, **options)
    trainer.fit(Model(), ckpt_path="last" if way == "elastic" else None)


if __name__ == "__main__":
    main()
