"""Puts NumPy's values into a form that `torch.load(weights_only=True)` accepts, and back."""

import hashlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAY = "fusedcomm.array"
_SCALARS = (type(None), bool, int, float, str, bytes)
_SEQUENCES = (list, tuple, set)
_MAPPINGS = (dict, OrderedDict)


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def can_pack(value: Any) -> bool:
    if type(value) in _MAPPINGS:
        return all(map(is_scalar, value)) and all(map(can_pack, value.values()))
    if type(value) in _SEQUENCES:
        return all(map(can_pack, value))
    return is_scalar(value) or isinstance(value, Tensor) or _is_array(value)


def pack(value: Any, seen: dict[bytes, Tensor] | None = None) -> Any:
    """Equal arrays share one tensor, so that a file holds them once. Other objects stay."""
    seen = {} if seen is None else seen
    if _is_array(value):
        content = bytearray(value.tobytes() + b"\0")  # torch refuses an empty buffer
        data = torch.frombuffer(content, dtype=torch.uint8)
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return (
            _ARRAY,
            value.dtype.str,
            shape,
            seen.setdefault(hashlib.sha256(content).digest(), data),
        )
    return _each(value, lambda part: pack(part, seen))


def unpack(value: Any) -> Any:
    if type(value) is tuple and len(value) == 4 and type(value[0]) is str and value[0] == _ARRAY:
        _, dtype, shape, data = value
        array = data.numpy()[:-1].copy().view(dtype)
        return array[0] if shape is None else array.reshape(shape)
    return _each(value, unpack)


def copy_containers(value: Any) -> Any:
    """A copy that shares tensors and other objects with the original."""
    return _each(value, copy_containers)


def _each(value: Any, change: Any) -> Any:
    if type(value) in _MAPPINGS:
        return type(value)((key, change(part)) for key, part in value.items())
    return type(value)(map(change, value)) if type(value) in _SEQUENCES else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM"
