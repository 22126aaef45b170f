"""The collectives across hosts, once all ranks are known to make the same call.

On every host, each rank of the group has a carrier: the rank itself on its own host, and elsewhere
one of that host's ranks, dealt out in turn. All that a host has for a rank, or needs from it, goes
through the carrier. So it crosses the network once, and a host's ranks share the work.

An allreduce is cut into chunks, with a shard for each rank. A chunk takes three steps: each host
reduces it and sends the shards to their ranks; these finish them and send them back; each host
shares them. Several chunks are under way at once, so the wire stays busy while the hosts compute.

Each collective ends with a step in shared memory, which the watchdog relies on.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusedcomm.comm.adasum import adasum_allreduce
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
from fusedcomm.comm.network.wire import Posts, Wire
from fusedcomm.comm.ordered_sum import add, bring_together
from fusedcomm.comm.tree import Joins, Order

Steps = Iterator[None]  # work that pauses, at most twice, while its data is on the wire

_SHARD_BYTES = 2**20
_LAG = 2
_KEPT_BYTES = 64 * 2**20


class Stages:
    def __init__(self, host: Communicator, wire: Wire, rank: int, hosts: list[list[int]]) -> None:
        self._host, self._wire, self.rank, self._hosts = host, wire, rank, hosts
        self._host_sizes = [len(members) for members in hosts]
        self._members = next(members for members in hosts if rank in members)
        ranks = [rank for members in hosts for rank in members]
        turn = {rank: position for position, rank in enumerate(ranks)}

        def carrier(of: int, members: list[int]) -> int:
            return of if of in members else members[turn[of] % len(members)]

        self.size = len(ranks)
        self._remote = [other for other in ranks if other not in self._members]
        # This rank's carrier on each host, and whom each rank of this host carries.
        self._carriers = [carrier(rank, members) for members in hosts]
        self._loads = [[r for r in ranks if carrier(r, self._members) == m] for m in self._members]
        self._load = self._loads[host.rank]
        self.release()

    def release(self) -> None:
        self._scratch = [torch.empty(0, dtype=torch.uint8, device="cpu")] * (_LAG + 1)

    def allreduce(self, tensors: Tensors, op: Op) -> None:
        if op == "adasum":
            adasum_allreduce(self, tensors)
            return
        for joint in flats(tensors):
            flat = joint.pack()
            chunks = flat.split(self.size * _SHARD_BYTES // flat.itemsize)
            _overlap([self._allreduce_chunk(chunk, op, n) for n, chunk in enumerate(chunks)])
            joint.unpack()

    def sum_in_order(self, rows: Tensor, order: Order) -> None:
        """As an allreduce, but a host sends a term for each node that its ranks come down to."""
        by_host = [order.among(members) for members in self._hosts]
        chunks = rows.split(self.size * _SHARD_BYTES // rows.itemsize, dim=1)
        _overlap([self._sum_chunk(chunk, order, by_host, n) for n, chunk in enumerate(chunks)])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: Op) -> None:
        for dtype in dtypes_of(tensor for part in inputs for tensor in part):
            by_rank = [of_dtype(part, dtype) for part in inputs]
            _overlap([self._reduce_scatter(of_dtype(outputs, dtype), by_rank, op, dtype)])
        self._host.barrier()

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors) -> None:
        _overlap([self._allgather(outputs, inputs)])

    def broadcast(self, tensors: Tensors, root: int) -> None:
        """Among one rank of each host, those that have the data double in every step."""
        relays = [root, *(members[0] for members in self._hosts if root not in members)]
        if self.rank in relays:
            position, whole = relays.index(self.rank), flats(tensors)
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

    def _allreduce_chunk(self, chunk: Tensor, op: Op, number: int) -> Steps:
        shards = [[shard] for shard in chunk.tensor_split(self.size)]
        turn = number % len(self._scratch)
        yield from self._reduce_scatter(shards[self.rank], shards, op, chunk.dtype, turn)
        yield from self._allgather(shards, shards[self.rank])

    def _sum_chunk(self, chunk: Tensor, order: Order, by_host: list[Joins], number: int) -> Steps:
        shards, counts = chunk.tensor_split(self.size, 1), [order.counts[m] for m in self._members]
        at_home, result = by_host[self._hosts.index(self._members)], shards[self.rank][0]
        most = len(self._load) * sum(counts) + sum(len(joins.left) for joins in by_host)
        turn = number % len(self._scratch)
        rooms = iter(self._rooms([shards[0].shape[1]] * most, chunk.dtype, turn))
        loads = [[shards[rank] for rank in load] for load in self._loads]
        leaving = {}
        brought = bring_together(self._host, counts, loads, rooms)
        for rank, terms in zip(self._load, brought, strict=True):
            add(terms, at_home)
            leaving[rank] = [terms[position] for position in at_home.left.values()]
        own = leaving.pop(self.rank)
        arriving = [
            (carrier, own[n] if carrier == self.rank else next(rooms)[: len(result)])
            for carrier, joins in zip(self._carriers, by_host, strict=True)
            for n in range(len(joins.left))
        ]
        yield from self._trade(
            [(rank, term) for rank, terms in leaving.items() for term in terms],
            [(carrier, term) for carrier, term in arriving if carrier != self.rank],
        )
        add([term for _, term in arriving], order.after(by_host), result, order.scale)
        yield from self._allgather([[shard[0]] for shard in shards], [result])

    def _reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op,
        dtype: torch.dtype,
        turn: int | None = None,
    ) -> Steps:
        """A chunk has a `turn` at the scratch memory, and its inputs may be overwritten."""
        arithmetic = Arithmetic(op, dtype, self._host_sizes)
        wide = arithmetic.partial_dtype
        others = [carrier for carrier in self._carriers if carrier != self.rank]
        in_place = turn is not None and wide == dtype
        owners = [self.rank] * len(others) + ([] if in_place else self._load)
        rooms = self._rooms([count(inputs[rank]) for rank in owners], wide, turn or 0)
        arriving = dict(zip(others, rooms, strict=False))
        partials = [inputs[rank][0] for rank in self._load] if in_place else rooms[len(others) :]
        leaving = dict(zip(self._load, partials, strict=True))
        self._host.reduce_scatter(
            [part for rank, flat in leaving.items() for part in shaped_like(flat, inputs[rank])],
            [[t.to(wide) for rank in load for t in inputs[rank]] for load in self._loads],
            arithmetic.host_op,
        )
        own = leaving.pop(self.rank)
        yield from self._trade(leaving.items(), arriving.items())
        direct = wide == dtype and len(outputs) == 1 and outputs[0].is_contiguous()
        result = Flat(outputs, wide, None if direct else own)
        arithmetic.fold([arriving.get(carrier, own) for carrier in self._carriers], result.tensor)
        result.unpack()

    def _allgather(self, outputs: Sequence[Tensors], inputs: Tensors) -> Steps:
        mine = [joint.pack() for joint in flats(inputs)]
        arriving = [(r, j) for r in self._load if r != self.rank for j in flats(outputs[r])]
        yield from self._trade(
            [(carrier, t) for carrier in self._carriers if carrier != self.rank for t in mine],
            [(rank, joint.tensor) for rank, joint in arriving],
        )
        for _, joint in arriving:
            joint.unpack()
        self._host.allgather(
            [[tensor for rank in load for tensor in outputs[rank]] for load in self._loads],
            [t for rank in self._load for t in (inputs if rank == self.rank else outputs[rank])],
        )

    def _trade(self, sends: Posts, receives: Posts) -> Steps:
        step = self._wire.post(sends, receives)
        yield
        self._wire.finish(step)

    def _rooms(self, counts: list[int], dtype: torch.dtype, turn: int) -> list[Tensor]:
        """Scratch tensors. Fresh memory costs more in page faults than the arithmetic on it."""
        size = sum(counts) * dtype.itemsize
        memory = self._scratch[turn]
        if size > len(memory):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            if size <= _KEPT_BYTES:
                self._scratch[turn] = memory
        return list(memory[:size].view(dtype).split_with_sizes(counts))

    def _exchange(self, sends: Posts, receives: list[tuple[int, Flat]]) -> None:
        self._wire.exchange(sends, [(peer, joint.tensor) for peer, joint in receives])
        for _, joint in receives:
            joint.unpack()


def _overlap(chunks: list[Steps]) -> None:
    """Runs each chunk's steps `_LAG` chunks apart, in an order that is the same on every rank."""
    for newest in range(len(chunks) + 2 * _LAG):
        for number in newest, newest - _LAG, newest - 2 * _LAG:
            if 0 <= number < len(chunks):
                next(chunks[number], None)
