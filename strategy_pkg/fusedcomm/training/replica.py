"""Which of a module's tensors are replicated, and keeping them equal on all ranks."""

import zlib

import torch
from torch import Tensor, nn

from fusedcomm._torch_private import ignored_by_ddp, own_buffers
from fusedcomm.comm import CommError, Communicator, name_ranks
from fusedcomm.comm.gather import allgather_rows
from fusedcomm.comm.memory import HOST
from fusedcomm.training.state import broadcast_object

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def replicated_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = ignored_by_ddp(module)
    named = {name: p for name, p in module.named_parameters() if name not in ignored}
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"Parameter {name!r} has no shape yet. Run one forward pass before training, in "
                "setup() or configure_model() for example."
            )
    return dict(named)


def in_rank_zeros_order(comm: Communicator, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """A collective. Deleting a parameter and registering it again moves it to its layer's end."""
    names = broadcast_object(comm, list(named), 0, "the parameters' names")
    if len(names) != len(named):
        odd = sorted(named.keys() ^ set(names))[0]
        reason = (
            f"Rank {comm.rank} has {len(named)} parameters and rank 0 has {len(names)}: only one "
            f"of them has {odd!r}. Build the same model on every rank."
        )
        comm.abort(reason)
        raise CommError(reason)
    if named.keys() == set(names):
        return {name: named[name] for name in names}
    return dict(zip(names, named.values(), strict=True))  # by position, as in DDP


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those known to get sparse gradients, for which a bucket would be wasted."""
    return {
        layer.weight
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }


def check_replicas(comm: Communicator, named: dict[str, Tensor]) -> None:
    """A collective. Raises on every rank if a parameter's checksum differs between ranks."""
    if comm.size == 1 or not named:
        return
    mine = torch.stack([_checksum(parameter) for parameter in named.values()])
    (sums,) = allgather_rows(comm, [mine[None]], "the parameters' checksums")
    differs = sums != sums[0]
    wrong = differs.any(dim=0).nonzero().flatten().tolist()
    if wrong:
        ranks = name_ranks(differs[:, wrong[0]].nonzero().flatten().tolist())
        others = f" So do {len(wrong) - 1} more." if len(wrong) > 1 else ""
        raise RuntimeError(
            f"The replicas have diverged: parameter {list(named)[wrong[0]]!r} differs between "
            f"rank 0 and {ranks}.{others} Look for code that changes weights, gradients or "
            "learning rates on some ranks only. A parameter that is meant to differ belongs in "
            "the module's `_ddp_params_and_buffers_to_ignore`."
        )


def _checksum(tensor: Tensor) -> Tensor:
    """The bits summed as wrapping integers, which is exact in any order and minds no NaN."""
    words = _INTEGERS[min(tensor.element_size(), 4)]
    return tensor.detach().reshape(-1).view(words).sum(dtype=words).to(HOST, torch.int32)


class Buffers:
    """A module's replicated buffers. They are looked up on each use, since modules replace them."""

    def __init__(self, module: nn.Module) -> None:
        ignored = ignored_by_ddp(module)
        places = {
            f"{prefix}.{name}".lstrip("."): (own_buffers(layer), name)
            for prefix, layer in module.named_modules()
            for name in own_buffers(layer)
        }
        # By name, since a rank may have registered one again, and so have them in another order.
        names = sorted(places.keys() - ignored)
        self._places = [places[name] for name in names]
        self._label = f"the module's buffers, with names {zlib.crc32(repr(names).encode()):08x}"

    def tensors(self) -> list[Tensor]:
        found = (table.get(name) for table, name in self._places)
        return [buffer for buffer in found if buffer is not None and not buffer.is_sparse]

    def broadcast(self, comm: Communicator) -> None:
        if self._places:
            comm.broadcast(self.tensors(), 0, self._label)
