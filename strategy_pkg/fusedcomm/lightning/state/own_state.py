"""State for which the checkpoint proper holds another value than a rank has to go on with.

Lightning writes rank 0's state, as it is at the moment of saving. A rank's callbacks and DataModule
may have other values, and a run may have to go back to an earlier moment. Such values are saved as
patches: a path into the checkpoint, a digest of what stands there, and the value. The digest lets
an edit of the file win over a patch.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fusedcomm._torch_private import pytree
from fusedcomm.lightning.state.digests import digest, matches

Path = tuple[Any, ...]
Patch = tuple[Path, int | None, Any]

# What is equal on all ranks, or is saved in another way.
LIGHTNINGS = {
    "epoch",
    "global_step",
    "pytorch-lightning_version",
    "state_dict",
    "loops",
    "fusedcomm",
}
LIGHTNINGS |= {"hparams_name", "hparams_type", "hyper_parameters", "datamodule_hyper_parameters"}
LIGHTNINGS |= {"optimizer_states", "lr_schedulers", "datamodule_hparams_type"}
_MOST_KEYS = 1024  # a larger dict is one value


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """Of nested dicts."""

    def is_leaf(part: Any) -> bool:
        is_small = isinstance(part, dict) and 0 < len(part) <= _MOST_KEYS
        return not (is_small and all(type(k) in (str, int) for k in part))

    found, _ = pytree.tree_flatten_with_path(value, is_leaf)
    return [(tuple(step.key for step in path), leaf) for path, leaf in found]  # type: ignore[attr-defined]


def personal(checkpoint: dict[str, Any]) -> dict[Path, Any]:
    """What callbacks, the DataModule and hooks have put in. None is no value of a rank's own."""
    theirs = {key: value for key, value in checkpoint.items() if key not in LIGHTNINGS}
    return {path: leaf for path, leaf in leaves(theirs) if path and leaf is not None}


def not_taken_up(loaded: Any, state: Any) -> dict[str, Any]:
    """What a callback has loaded and does not save yet, as SWA does not until an epoch starts."""
    if not (isinstance(loaded, dict) and isinstance(state, dict)):
        return {}
    blank = [k for k, value in state.items() if value is None or (type(value) is int and not value)]
    return {
        key: loaded[key]
        for key in blank
        if digest(loaded.get(key, state[key])) != digest(state[key])
    }


def written_digests(checkpoint: dict[str, Any], paths: set[Path]) -> dict[Path, int | None]:
    return {path: digest(_look_up(checkpoint, path)) for path in paths}


def patches(mine: dict[Path, Any], written: dict[Path, int | None]) -> list[Patch]:
    absent = digest(None)
    found = ((path, written.get(path, absent), value) for path, value in mine.items())
    return [patch for patch in found if digest(patch[2]) != patch[1]]


def apply_patches(checkpoint: dict[str, Any], wanted: list[Patch]) -> None:
    for path, expected, value in wanted:
        holder = _look_up(checkpoint, path[:-1])
        if isinstance(holder, dict) and matches(expected, digest(holder.get(path[-1]))):
            holder[path[-1]] = copy.deepcopy(value)  # a hook may keep it, and change it


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


@torch.no_grad()
def restore_tensors(module: nn.Module, saved: dict[str, Tensor]) -> None:
    for name, tensor in tensors_of(module).items():
        if name in saved and saved[name].shape == tensor.shape:
            tensor.copy_(saved[name])


def _look_up(value: Any, path: Path) -> Any:
    for key in path:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value
