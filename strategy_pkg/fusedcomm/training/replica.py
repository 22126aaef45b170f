"""Which of a module's tensors are replicated, and keeping them equal on all ranks."""

from torch import Tensor, nn

from fusedcomm._torch_private import ignored_by_ddp, own_buffers
from fusedcomm.comm import Communicator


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


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those known to get sparse gradients, for which a bucket would be wasted."""
    return {
        layer.weight
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }


class Buffers:
    """A module's replicated buffers. They are looked up on each use, since modules replace them."""

    def __init__(self, module: nn.Module) -> None:
        ignored = ignored_by_ddp(module)
        self._places = [
            (own_buffers(layer), name)
            for prefix, layer in module.named_modules()
            for name in own_buffers(layer)
            if f"{prefix}.{name}".lstrip(".") not in ignored
        ]

    def tensors(self) -> list[Tensor]:
        found = (table.get(name) for table, name in self._places)
        return [buffer for buffer in found if buffer is not None and not buffer.is_sparse]

    def broadcast(self, comm: Communicator) -> None:
        if self._places:
            comm.broadcast(self.tensors(), 0, "the module's buffers")
