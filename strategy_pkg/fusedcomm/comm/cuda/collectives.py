"""The collectives on lists of device tensors, over any link. All work on the current stream."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusedcomm.comm.call import Call, Op, Tensors
from fusedcomm.comm.cuda.fusion_buffer import FusionBuffer, is_one_block, padded_bytes, pieces
from fusedcomm.comm.cuda.kernels import FLOATS
from fusedcomm.comm.cuda.link import Link
from fusedcomm.comm.cuda.self_test import kernels_for
from fusedcomm.comm.cuda.shard import Shard
from fusedcomm.comm.native import DTYPE_CODES

_COMPLEX = (torch.complex64, torch.complex128)
_INTEGERS = (torch.int32, torch.int64)
# What every link can reduce. Adasum of float64 needs the host's guard against overflow.
_REDUCIBLE: dict[str, tuple[torch.dtype, ...]] = {
    "sum": (*FLOATS, *_INTEGERS, *_COMPLEX),
    "average": (*FLOATS, *_COMPLEX),
    "product": (*FLOATS, *_INTEGERS),
    "min": (*FLOATS, *_INTEGERS),
    "max": (*FLOATS, *_INTEGERS),
    "adasum": (torch.float16, torch.bfloat16, torch.float32),
}


def can_run(call: Call, tensors: Tensors) -> bool:
    dtypes = {tensor.dtype for tensor in tensors}
    return (
        all(tensor.layout is torch.strided for tensor in tensors)
        and dtypes.issubset(_REDUCIBLE.get(call.op, ()) if call.op else DTYPE_CODES)
        and (call.kind != "reduce_scatter" or len(dtypes) == 1)
    )


def _is_flat(tensor: Tensor, device: torch.device) -> bool:
    """Whether a link can take it as it is."""
    is_real = tensor.dtype not in _COMPLEX and not tensor.requires_grad
    return is_real and tensor.ndim == 1 and tensor.numel() > 0 and is_one_block(tensor, device)


class Collectives:
    def __init__(self, link: Link) -> None:
        self._link, self._device = link, link.device
        self._shard = lru_cache(maxsize=64)(
            partial(Shard, rank=link.rank, size=link.size, device=link.device)
        )

    def allreduce(self, tensors: Tensors, op: Op) -> None:
        if len(tensors) == 1 and op != "adasum" and _is_flat(tensors[0], self._device):
            self._link.allreduce(tensors[0], op)  # every gradient bucket
            return
        tensors = [tensor for tensor in tensors if tensor.numel()]
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            if op == "adasum":
                self._adasum(alike)
            elif len(alike) == 1 and is_one_block(alike[0], self._device):
                self._link.allreduce(alike[0].detach().view(-1).view(dtype.to_real()), op)
            else:
                for buffer in pieces(alike, self._device):
                    self._link.allreduce(buffer.pack().view(dtype.to_real()), op)
                    buffer.unpack()

    def broadcast(self, tensors: Tensors, root: int) -> None:
        sends = self._link.rank == root
        for buffer in pieces(tensors, self._device):
            self._link.broadcast(buffer.pack() if sends else buffer.flat, root)
            if not sends:
                buffer.unpack()

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors) -> None:
        buffer = FusionBuffer(outputs, self._device, equal=True)
        if len(buffer.flat):
            kernels_for(self._device).convert(buffer.places(self._link.rank, inputs), inputs)
            self._link.allgather(buffer.flat)
            buffer.unpack()

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: Op) -> None:
        """All tensors have one dtype."""
        sizes = {padded_bytes(part) for part in inputs}
        if sizes == {0}:
            return
        dtype = next(tensor.dtype for part in inputs for tensor in part).to_real()
        even = len(sizes) == 1
        source = FusionBuffer(inputs, self._device, borrowed=even)
        whole = source.pack()
        if even:
            result = FusionBuffer([outputs], self._device)
            self._link.reduce_scatter(result.flat.view(dtype), whole.view(dtype), op)
            result.unpack()
        else:
            self._link.allreduce(whole.view(dtype), op)
            kernels_for(self._device).convert(outputs, source.places(self._link.rank, outputs))

    def alltoall(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors]) -> None:
        result, source = FusionBuffer(outputs, self._device), FusionBuffer(inputs, self._device)
        self._link.alltoall(result.flat, result.sizes, source.pack(), source.sizes)
        result.unpack()

    def _adasum(self, tensors: list[Tensor]) -> None:
        """Each rank climbs the tree for one shard. Levels between leaves and root are float64."""
        link, kernels, size = self._link, kernels_for(self._device), self._link.size
        shard = self._shard(tuple(tensor.numel() for tensor in tensors))
        flat = torch.zeros(size * shard.columns, dtype=tensors[0].dtype, device=self._device)
        places = [
            flat[at : at + tensor.numel()].view(tensor.shape)
            for at, tensor in zip(shard.offsets, tensors, strict=True)
        ]
        kernels.convert(places, tensors)
        rows, lengths = flat.new_empty(size, shard.columns), [shard.columns] * size
        link.alltoall(rows.view(-1), lengths, flat, lengths)
        width = 1
        while width < size:
            mine = kernels.measure(shard, rows, size, width)
            sums = mine.new_empty(size, *mine.shape)
            sums[link.rank] = mine
            link.allgather(sums.view(-1))
            if 2 * width < size:
                joined = sums.new_empty((len(rows) + 1) // 2, shard.columns)
            else:
                joined = link.own_part(flat)[None]
            kernels.combine(shard, rows, size, width, sums, joined)
            rows, width = joined, 2 * width
        link.allgather(flat)
        kernels.convert(tensors, places)
