"""python train.py +strategy=fusedcomm trainer.devices=8"""

from typing import Any

import hydra
import torch
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities import rank_zero_info
from omegaconf import DictConfig, ListConfig, OmegaConf


def choose_accelerator(devices: Any) -> str:
    visible = torch.cuda.device_count()
    if isinstance(devices, ListConfig):
        needed = max(devices) + 1
    else:
        needed = int(devices) if str(devices).isdigit() else 1
    accelerator = "cuda" if visible >= needed else "cpu"
    rank_zero_info(f"Training on {accelerator}: {visible} GPUs are visible and {needed} needed.")
    return accelerator


@hydra.main(config_path="configs", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    OmegaConf.resolve(config)  # a bad option fails here, before any rank is started
    seed_everything(config.seed, workers=True, verbose=False)
    if config.trainer.accelerator == "auto":
        config.trainer.accelerator = choose_accelerator(config.trainer.devices)
    trainer = instantiate(config.trainer, _convert_="all")
    trainer.fit(instantiate(config.model), instantiate(config.data), ckpt_path=config.ckpt_path)
    if (accuracy := trainer.callback_metrics.get("val_acc")) is not None:
        rank_zero_info(f"Validation accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
