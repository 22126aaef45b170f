"""torch's ways of passing options and tensors, checked and put the way a Communicator takes them.

Options are torch's objects, None, or the bare op or root of a method's short form.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm._torch_private import premul_factor
from fusedcomm.comm import Communicator, Op
from fusedcomm.comm.streams import Marks, devices_of, follow, mark

# A ReduceOp and its bare kind both hash to the kind's number, which is the fastest way to get it.
OPS: dict[int, Op] = {
    hash(dist.ReduceOp.SUM): "sum",
    hash(dist.ReduceOp.AVG): "average",
    hash(dist.ReduceOp.PRODUCT): "product",
    hash(dist.ReduceOp.MIN): "min",
    hash(dist.ReduceOp.MAX): "max",
    hash(dist.ReduceOp.BAND): "band",
    hash(dist.ReduceOp.BOR): "bor",
    hash(dist.ReduceOp.BXOR): "bxor",
}


def is_blocking(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)


class Arguments:
    """Those of one call. What is wrong with them is a ValueError that names the call and rank."""

    def __init__(self, comm: Communicator, call: str) -> None:
        self._comm, self._call = comm, call
        self._copies: list[tuple[Tensor, Tensor]] = []

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self._comm.refusal(self._call, problem)

    def one(self, tensors: Tensor | Sequence[Tensor]) -> Tensor:
        if isinstance(tensors, Tensor):
            return tensors
        if len(tensors) != 1:
            self.require(False, f"expected one tensor, got a list of {len(tensors)}")
        return tensors[0]

    def per_rank(self, lists: Sequence[Any], like: Tensor, uneven: bool = False) -> list[Tensor]:
        """The one list of a tensor for each rank, all of the same dtype and shape as `like`."""
        if not lists or not isinstance(lists[0], Tensor):
            self.require(len(lists) == 1, f"expected one list of tensors, got {len(lists)} lists")
            lists = lists[0]
        size = self._comm.size
        self.require(
            len(lists) == size, f"expected a tensor for each of {size} ranks, got {len(lists)}"
        )
        for tensor in lists:
            if tensor.dtype != like.dtype or not (uneven or _extent(tensor) == _extent(like)):
                self.require(False, f"{_describe(tensor)} does not match {_describe(like)}")
        return list(lists)

    def at_root(self, lists: Sequence[Any], like: Tensor, root: int) -> list[list[Tensor]]:
        """Like `per_rank` on the root. The other ranks must pass nothing."""
        if self._comm.rank == root:
            return [[tensor] for tensor in self.per_rank(lists, like)]
        self.require(not any(map(len, lists)), "only the root may pass a list of tensors")
        return [[]] * self._comm.size

    def root(self, opts: Any) -> int:
        root: int = getattr(opts, "rootRank", opts) or 0
        size = self._comm.size
        if not 0 <= root < size:
            self.require(False, f"root {root} is not in a group of {size} ranks")
        self.require(getattr(opts, "rootTensor", 0) == 0, "the root tensor must be number 0")
        return root

    def op(self, opts: Any) -> tuple[Op, Tensor | float | None]:
        """The op, and the factor by which PREMUL_SUM scales the inputs."""
        given = getattr(opts, "reduceOp", opts)
        if given is None:
            return "sum", None
        if plain := OPS.get(hash(given)):
            return plain, None
        scales = hash(given) == hash(dist.ReduceOp.PREMUL_SUM)
        self.require(scales, f"there is no op {getattr(given, 'op', given)}")
        return "sum", premul_factor(given)

    def scaled(self, tensors: Sequence[Tensor], factor: Tensor | float | None) -> list[Tensor]:
        if factor is None:
            return list(tensors)
        for tensor in tensors:
            self.require(tensor.is_floating_point(), f"PREMUL_SUM cannot scale {_describe(tensor)}")
        factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
        return [(tensor.detach() * factor).to(tensor.dtype) for tensor in tensors]

    def parts(
        self, wholes: Sequence[Tensor], likes: Sequence[Tensor], written: bool
    ) -> list[list[Tensor]]:
        """For each rank, its equal part of every whole, in the shape of the matching `like`."""
        size = self._comm.size
        self.require(len(wholes) == len(likes), "there must be as many inputs as outputs")
        rows = []
        for whole, like in zip(wholes, likes, strict=True):
            if whole.numel() != size * like.numel():
                self.require(False, f"{_describe(whole)} is not {size} parts of {_describe(like)}")
            rows.append(self._shaped(whole, (size, *like.shape), written).unbind())
        return [[row[rank] for row in rows] for rank in range(size)]

    def rows(
        self, whole: Tensor, splits: Sequence[int] | None, flat: bool, written: bool
    ) -> list[list[Tensor]]:
        """For each rank, its rows of `whole`, which without `splits` are equally many."""
        size = self._comm.size
        self.require(whole.dim(), "a scalar cannot be split")
        counts = [len(whole) // size] * size
        if splits is not None and len(splits):
            counts = [int(count) for count in splits]
        if len(counts) != size or sum(counts) != len(whole) or min(counts) < 0:
            self.require(False, f"{_describe(whole)} cannot be split as {counts} for {size} ranks")
        if flat:
            counts = [count * whole.shape[1:].numel() for count in counts]
            whole = self._shaped(whole, (whole.numel(),), written)
        return [[part] for part in whole.detach().split_with_sizes(counts)]

    def stand_in(self, tensor: Tensor, copy: Tensor) -> Tensor:
        """Notes that the result which belongs in `tensor` will be in `copy`."""
        self._copies.append((tensor, copy))
        return copy

    def has_stand_ins(self) -> bool:
        return bool(self._copies)

    def write_back(self) -> Marks:
        with torch.inference_mode():
            for tensor, copy in self._copies:
                tensor.copy_(copy.view(tensor.shape))
        done = mark(devices_of(tensor for tensor, _ in self._copies))
        follow(done, [tensor for pair in self._copies for tensor in pair])
        return done

    def _shaped(self, tensor: Tensor, shape: tuple[int, ...], written: bool) -> Tensor:
        self.require(tensor.layout is torch.strided, "only all_reduce takes sparse tensors")
        try:
            return tensor.detach().view(shape)
        except RuntimeError:
            copy = tensor.detach().contiguous().view(shape)
            return self.stand_in(tensor, copy) if written else copy


def _extent(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
