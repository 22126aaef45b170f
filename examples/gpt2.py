"""Fine-tunes a causal language model on a text file. Needs the `gpt2` extra.

Batches are padded, so ranks hold different numbers of tokens. With the strategy's
`loss_weight_key="tokens"` each token counts the same, on any number of ranks.
"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

PADDING = -100  # the label that the loss leaves out


class LanguageModel(LightningModule):
    def __init__(self, name: str = "distilbert/distilgpt2", lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.network: Any = AutoModelForCausalLM.from_pretrained(name)
        self.network.train()

    def forward(self, labels: Tensor) -> Any:
        """The mean loss over all tokens but the first. Padding comes last, so it needs no mask."""
        return self.network(labels.clamp(min=0), labels=labels).loss

    def training_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        loss = self(batch["labels"])
        self.log("train_loss", loss, prog_bar=True)
        return {"loss": loss, "tokens": batch["tokens"]}

    def validation_step(self, batch: dict[str, Any]) -> None:
        loss = self(batch["labels"])
        self.log("val_loss", loss, prog_bar=True, sync_dist=True, batch_size=batch["tokens"])

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Text(LightningDataModule):
    """A UTF-8 file's paragraphs, cut to at most `length` tokens. The last tenth is held out."""

    def __init__(self, path: str, tokenizer: str, length: int = 64, batch_size: int = 2) -> None:
        super().__init__()
        self.batch_size = batch_size
        paragraphs = Path(path).read_text(encoding="utf-8-sig").split("\n\n")
        encoded = AutoTokenizer.from_pretrained(tokenizer)(paragraphs, verbose=False)["input_ids"]
        pieces = [p for tokens in encoded for p in torch.tensor(tokens).split(length) if len(p) > 1]
        if len(pieces) < 2:
            raise ValueError(f"{path} needs two paragraphs, or more than {length + 1} tokens.")
        held_out = max(1, len(pieces) // 10)
        self.train_set: Any = pieces[:-held_out]
        self.val_set: Any = pieces[-held_out:]

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, collate_fn=pad)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val_set, self.batch_size, collate_fn=pad)


def pad(pieces: list[Tensor]) -> dict[str, Any]:
    """The count is a plain number, which stays on the host."""
    labels = pad_sequence(pieces, batch_first=True, padding_value=PADDING)
    return {"labels": labels, "tokens": sum(len(piece) - 1 for piece in pieces)}
