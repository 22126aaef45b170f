"""Puts a rank's shares together again, for the hooks that see a batch once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def join(parts: list[Any], weights: list[float]) -> Any:
    """Rows are appended, and a lone number is averaged. What does not fit is the last part's."""
    last = parts[-1]
    if len(parts) == 1 or any(type(part) is not type(last) for part in parts):
        return last
    if isinstance(last, Tensor):
        if last.ndim == 0 and last.is_floating_point():
            weighted = (part * weight for part, weight in zip(parts, weights, strict=True))
            return sum(weighted) / sum(weights)
        fits = all(part.ndim and part.shape[1:] == last.shape[1:] for part in parts)
        return torch.cat(parts) if fits else last
    if type(last) is dict and all(part.keys() == last.keys() for part in parts):
        return {key: join([part[key] for part in parts], weights) for key in last}
    if type(last) in (list, tuple):
        if all(not isinstance(item, Tensor | Mapping | list | tuple) for item in last):
            return type(last)(item for part in parts for item in part)
        if all(len(part) == len(last) for part in parts):
            return type(last)(join(list(row), weights) for row in zip(*parts, strict=True))
    return last
