"""The handwritten digits that scikit-learn packages.

They are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI
Machine Learning Repository: 1,797 images of 8 x 8 pixels.
"""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(LightningDataModule):
    def __init__(self, batch_size: int = 16, num_workers: int = 0) -> None:
        super().__init__()
        self.batch_size, self.num_workers = batch_size, num_workers
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        everything = TensorDataset(images, torch.tensor(digits.target))
        split = torch.Generator().manual_seed(0)
        self.train_set, self.val_set = random_split(everything, [0.8, 0.2], split)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(
            self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers
        )

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)
