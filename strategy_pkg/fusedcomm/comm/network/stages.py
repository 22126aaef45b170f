"""The collectives across hosts, once all ranks are known to make the same call.

On every host, each rank of the group has a carrier: the rank itself on its own host, and elsewhere
one of that host's ranks, dealt out in turn. All that a host has for a rank, or needs from it, goes
through the carrier. So it crosses the network once, and a host's ranks share the work.

Each collective ends with a step in shared memory, which the watchdog relies on.
"""

from collections.abc import Sequence

import torch

from fusedcomm.comm.call import Op, Tensors
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.network.flat import (
    Arithmetic,
    Flat,
    count,
    dtypes_of,
    flats,
    of_dtype,
    shaped_like,
)
from fusedcomm.comm.network.wire import Wire

# Each rank's share of one step of an allreduce, which bounds the scratch memory.
_SHARD_BYTES = 2 * 2**20
_KEPT_BYTES = 64 * 2**20


class Stages:
    def __init__(self, host: Communicator, wire: Wire, rank: int, hosts: list[list[int]]) -> None:
        self._host, self._wire, self._rank, self._hosts = host, wire, rank, hosts
        self._host_sizes = [len(members) for members in hosts]
        self._members = next(members for members in hosts if rank in members)
        ranks = [rank for members in hosts for rank in members]
        turn = {rank: position for position, rank in enumerate(ranks)}

        def carrier(of: int, members: list[int]) -> int:
            return of if of in members else members[turn[of] % len(members)]

        self._size = len(ranks)
        self._remote = [other for other in ranks if other not in self._members]
        # This rank's carrier on each host, and whom each rank of this host carries.
        self._carriers = [carrier(rank, members) for members in hosts]
        self._loads = [[r for r in ranks if carrier(r, self._members) == m] for m in self._members]
        self._load = self._loads[host.rank]
        self.release()

    def release(self) -> None:
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def allreduce(self, tensors: Tensors, op: Op) -> None:
        for joint in flats(tensors):
            flat = joint.pack()
            for chunk in flat.split(self._size * _SHARD_BYTES // flat.itemsize):
                shards = [[shard] for shard in chunk.tensor_split(self._size)]
                self._reduce_scatter(shards[self._rank], shards, op, flat.dtype)
                self.allgather(shards, shards[self._rank])
            joint.unpack()

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: Op) -> None:
        for dtype in dtypes_of(tensor for part in inputs for tensor in part):
            by_rank = [of_dtype(part, dtype) for part in inputs]
            self._reduce_scatter(of_dtype(outputs, dtype), by_rank, op, dtype)
        self._host.barrier()

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors) -> None:
        mine = [joint.pack() for joint in flats(inputs)]
        arriving = [(r, p) for r in self._load if r != self._rank for p in flats(outputs[r])]
        self._exchange([(c, t) for c in self._carriers if c != self._rank for t in mine], arriving)
        self._host.allgather(
            [[tensor for rank in load for tensor in outputs[rank]] for load in self._loads],
            [t for rank in self._load for t in (inputs if rank == self._rank else outputs[rank])],
        )

    def broadcast(self, tensors: Tensors, root: int) -> None:
        """Among one rank of each host, those that have the data double in every step."""
        relays = [root, *(members[0] for members in self._hosts if root not in members)]
        if self._rank in relays:
            position, whole = relays.index(self._rank), flats(tensors)
            step = 1 << position.bit_length()
            if position:
                self._exchange([], [(relays[position - step // 2], joint) for joint in whole])
            data = [joint.tensor if position else joint.pack() for joint in whole]
            while position + step < len(relays):
                self._exchange([(relays[position + step], flat) for flat in data], [])
                step *= 2
        relay = next(rank for rank in relays if rank in self._members)
        self._host.broadcast(tensors, self._members.index(relay))

    def alltoall(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors]) -> None:
        """No two ranks need the same data, so each pair deals directly."""
        # An output may be an input too, and must not be overwritten while gloo is sending it.
        written = {t.untyped_storage().data_ptr() for r in self._remote for t in outputs[r]}
        sends = [(rank, joint.pack()) for rank in self._remote for joint in flats(inputs[rank])]
        self._exchange(
            [(r, t.clone() if t.untyped_storage().data_ptr() in written else t) for r, t in sends],
            [(rank, joint) for rank in self._remote for joint in flats(outputs[rank])],
        )
        self._host.alltoall([outputs[r] for r in self._members], [inputs[r] for r in self._members])

    def _reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], op: Op, dtype: torch.dtype
    ) -> None:
        arithmetic = Arithmetic(op, dtype, self._host_sizes)
        wide = arithmetic.partial_dtype
        others = [carrier for carrier in self._carriers if carrier != self._rank]
        rooms = self._rooms(
            [count(inputs[r]) for r in self._load + [self._rank] * len(others)], wide
        )
        leaving = dict(zip(self._load, rooms[: len(self._load)], strict=True))
        arriving = dict(zip(others, rooms[len(self._load) :], strict=True))
        self._host.reduce_scatter(
            [part for rank, flat in leaving.items() for part in shaped_like(flat, inputs[rank])],
            [[t.to(wide) for rank in load for t in inputs[rank]] for load in self._loads],
            arithmetic.host_op,
        )
        own = leaving.pop(self._rank)
        self._wire.exchange(leaving.items(), arriving.items())
        direct = wide == dtype and len(outputs) == 1 and outputs[0].is_contiguous()
        result = Flat(outputs, wide, None if direct else own)
        arithmetic.fold([arriving.get(carrier, own) for carrier in self._carriers], result.tensor)
        result.unpack()

    def _rooms(self, counts: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
        """Scratch tensors. Fresh memory costs more in page faults than the arithmetic on it."""
        size = sum(counts) * dtype.itemsize
        memory = self._scratch
        if size > len(memory):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            if size <= _KEPT_BYTES:
                self._scratch = memory
        return list(memory[:size].view(dtype).split_with_sizes(counts))

    def _exchange(
        self, sends: list[tuple[int, torch.Tensor]], receives: list[tuple[int, Flat]]
    ) -> None:
        self._wire.exchange(sends, [(peer, joint.tensor) for peer, joint in receives])
        for _, joint in receives:
            joint.unpack()
