"""A small convolutional classifier for 8 x 8 images."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR


class OneCycle(OneCycleLR):
    """It stretches if a resumed run is to be longer, where torch's raises at the saved length."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        longer = self.total_steps > state_dict["total_steps"]
        super().load_state_dict({"last_epoch": state_dict["last_epoch"]} if longer else state_dict)


class DigitsCNN(LightningModule):
    def __init__(
        self, width: int = 32, lr: float = 0.01, batch_norm: bool = False, dropout: float = 0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        norm: Any = nn.BatchNorm2d if batch_norm else partial(nn.GroupNorm, 4)
        self.layers = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            norm(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            norm(2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Sequential(nn.Flatten(), nn.Dropout(dropout)) if dropout else nn.Flatten(),
            nn.Linear(2 * width * 16, 10),
        )

    def forward(self, images: Tensor) -> Any:
        return self.layers(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        scores = self(images)
        accuracy = (scores.argmax(dim=1) == labels).float().mean()
        self.log("val_loss", cross_entropy(scores, labels), sync_dist=True)
        self.log("val_acc", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = OneCycle(optimizer, self.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
