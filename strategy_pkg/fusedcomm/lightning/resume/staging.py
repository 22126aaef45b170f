"""Copies a checkpoint into host memory, so that training may go on changing the original."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class Staging:
    """torch's stager copies the tensors, each into the buffer that it had in the last copy.

    That stager knows only dense tensors. So the checkpoint goes through pickle, as it does in
    `torch.save`, which takes parameters, sparse tensors and users' objects apart into dense ones.
    """

    def __init__(self, pinned: bool) -> None:
        # Importing this takes long, and most runs never need it.
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        options = StagingOptions(
            use_pinned_memory=pinned,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
        self._stager: Any = DefaultStager(options)

    def copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The result is valid until the next call."""
        skeleton = io.BytesIO()
        pickler = _Pickler(skeleton)
        pickler.dump(checkpoint)
        staged = self._stager.stage(pickler.tensors)
        for key, tensor in pickler.tensors.items():
            staged[key].requires_grad_(tensor.requires_grad)
        skeleton.seek(0)
        copy: dict[str, Any] = _Unpickler(skeleton, staged).load()
        return copy

    def close(self) -> None:
        self._stager.close()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return None
        if value.is_quantized or value.is_meta or value.is_conj() or value.is_neg():
            return None
        self.tensors[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: dict[int, Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]
