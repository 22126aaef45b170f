"""Short numbers that are equal in all processes for equal values."""

import pickle
import zlib
from typing import Any

import torch
from torch import Tensor

_ROWS = 1024


def digest(value: Any) -> int | None:
    """Of anything that can be pickled, and otherwise None."""
    sink = _Checksum()
    pickler = _Pickler(sink)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    try:
        pickler.dump(value)
    except Exception:
        return None
    return sink.value


def digest_keys(keys: Any) -> int:
    """Of a batch of a sampler's keys."""
    return zlib.crc32(repr(keys).encode())


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        data = value.detach().to_dense().contiguous().view(-1).view(torch.uint8)
        # A large tensor is summed in columns on its own device, so that little has to be copied.
        whole = len(data) - len(data) % (4 * _ROWS) if data.storage_offset() % 4 == 0 else 0
        sums = (
            data[:whole].view(torch.int32).view(-1, _ROWS).sum(0, dtype=torch.int32)
            if whole
            else data[:0]
        )
        content = sums.cpu().numpy().tobytes() + data[whole:].cpu().numpy().tobytes()
        return f"{value.dtype} {tuple(value.shape)} {zlib.crc32(content)}"
