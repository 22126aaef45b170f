"""The sum or mean of sparse tensors, as a named allgather of their entries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedcomm.comm import Op
from fusedcomm.ops.convention import Convention
from fusedcomm.ops.engine import Engine
from fusedcomm.ops.movements import AllGather
from fusedcomm.ops.pending import NamedOp, PendingOp


class PendingSparse(PendingOp):
    """Calling it is the same as synchronizing it."""

    def __call__(self) -> Any:
        return self.result()


def start_sparse_allreduce(
    engine: Engine, tensor: Tensor, name: str | None, op: Op, convention: Convention
) -> PendingSparse:
    channel = engine.channel
    if not (isinstance(tensor, Tensor) and tensor.is_sparse) or op not in ("sum", "average"):
        raise ValueError(
            f"sparse_allreduce_async on rank {channel.job_ranks[channel.rank]} takes a sparse COO "
            "tensor, and Sum or Average."
        )

    def assemble(outputs: list[Tensor], extents: Sequence[Any]) -> Tensor:
        indices, values = outputs
        values = values / channel.size if op == "average" else values
        total = torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False)
        return total.coalesce()

    shape, tensor = tensor.shape, tensor.coalesce()
    call = NamedOp(engine, AllGather(f"the {op} of sparse {list(shape)}"), name, present=assemble)
    return PendingSparse(call, [tensor.indices().t(), tensor.values()], convention)
