"""Fine-tunes a causal language model on a text file. Needs the `gpt2` extra."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer


class LanguageModel(LightningModule):
    def __init__(self, name: str = "distilbert/distilgpt2", lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.network: Any = AutoModelForCausalLM.from_pretrained(name)
        self.network.train()

    def training_step(self, batch: list[Tensor]) -> Any:
        loss = self.network(batch[0], labels=batch[0]).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        loss = self.network(batch[0], labels=batch[0]).loss
        self.log("val_loss", loss, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Text(LightningDataModule):
    """A UTF-8 file in pieces of `length` tokens, of which the last tenth is for validation."""

    def __init__(self, path: str, tokenizer: str, length: int = 64, batch_size: int = 2) -> None:
        super().__init__()
        self.batch_size = batch_size
        text = Path(path).read_text(encoding="utf-8-sig")
        tokens = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"]
        if len(tokens) < 2 * length:
            raise ValueError(f"{path} has {len(tokens)} tokens, and {2 * length} are needed.")
        pieces = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
        held_out = max(1, len(pieces) // 10)
        self.train_set = TensorDataset(pieces[:-held_out])
        self.val_set = TensorDataset(pieces[-held_out:])

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val_set, self.batch_size)
