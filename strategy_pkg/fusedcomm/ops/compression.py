"""Narrower dtypes for the way between ranks."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]:
        """What to send, and a context for `decompress`."""

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Cast:
    """Sends float32 and float64 as `dtype`."""

    option: str | None  # the strategy's word for it
    dtype: torch.dtype | None

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        narrows = self.dtype is not None and tensor.dtype in (torch.float32, torch.float64)
        return tensor.to(self.dtype) if narrows else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Compression:
    """Any other object with `compress` and `decompress` can stand in for these."""

    none = Cast(None, None)
    fp16 = Cast("fp16", torch.float16)
    bf16 = Cast("bf16", torch.bfloat16)
