"""Checks that the ranks of all hosts make the same call, before its data moves.

Each host compares its ranks' hashes in shared memory. Its first rank, the leader, sends the outcome
to the other leaders in a frame, and hands their verdict back. A small allreduce rides in the
frames, and so costs one trip over the network in all. A tiny one, such as a metric, also rides
beside the hashes, which saves a step in shared memory.
"""

import struct

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm.comm.call import Call
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.gather import as_tensor
from fusedcomm.comm.network.flat import Arithmetic, Flat, count, dtypes_of, fold
from fusedcomm.comm.network.wire import Wire

_HASHES = struct.Struct("<QQ")  # a signature's fingerprint and balance
_CELL = struct.Struct("<QQ240x")  # the same, and room for a tiny rider
_HEAD = struct.Struct("<QQ?15x")  # the same for a host, and whether its ranks agree
_RIDER_BYTES = 256 * 1024


class Agreement:
    def __init__(self, host: Communicator, wire: Wire, rank: int, hosts: list[list[int]]) -> None:
        self._host, self._wire, self._rank = host, wire, rank
        self._host_sizes = [len(members) for members in hosts]
        self._hashes = bytearray(_CELL.size * host.size)
        self._rows = [[row] for row in as_tensor(self._hashes).split(_CELL.size)]
        # A rider goes whole to every host, which pays only for less and less as hosts multiply.
        self._room = _RIDER_BYTES // (len(hosts) - 1) ** 2
        leaders = [members[0] for members in hosts] if host.rank == 0 else [rank]
        self._heads = {leader: bytearray(_HEAD.size + self._room) for leader in leaders}
        self._frames = {leader: as_tensor(memory) for leader, memory in self._heads.items()}
        self._others = [item for item in self._frames.items() if item[0] != rank]

    def can_carry(self, call: Call) -> bool:
        tensors = call.tensors()
        if call.kind != "all_reduce" or call.op == "adasum" or len(dtypes_of(tensors)) != 1:
            return False
        dtype = Arithmetic(call.op or "sum", tensors[0].dtype, self._host_sizes).partial_dtype
        return count(tensors) * dtype.itemsize <= self._room

    def reach(self, signature: _core.Signature, carried: Call | None) -> bool:
        """Returns whether all ranks agree. If so, a carried call has been made as well."""
        rider, op = (carried.outputs[0], carried.op or "sum") if carried else ((), "sum")
        host, head = self._host, self._heads[self._rank]
        hashes = signature.hashes()
        _HASHES.pack_into(self._hashes, _CELL.size * host.rank, *hashes)
        cells, size = [], 0
        if rider:
            arithmetic = Arithmetic(op, rider[0].dtype, self._host_sizes)
            dtype = arithmetic.partial_dtype
            size = count(rider) * dtype.itemsize
            if (end := _HASHES.size + size) <= _CELL.size:
                cells = [row[_HASHES.size : end].view(dtype) for (row,) in self._rows]
                Flat(rider, dtype, cells[host.rank]).pack()
        host.allgather(self._rows, self._rows[host.rank])
        fingerprints, balances = zip(*_CELL.iter_unpack(self._hashes), strict=True)
        united = len(set(fingerprints)) == 1
        _HEAD.pack_into(head, 0, hashes[0], sum(balances) % 2**64, united)

        rider, length = (rider, _HEAD.size + size) if united else ((), _HEAD.size)
        if rider:
            joint = Flat(rider, dtype, self._payload(self._rank, length, dtype))
            if not cells:
                host.allreduce([joint.pack()], arithmetic.host_op)
            elif host.rank == 0:
                fold(cells, joint.tensor, arithmetic.host_op)
        frame = self._frames[self._rank][:length]
        if host.rank == 0 and self._compare_hosts(frame) and rider:
            partials = [self._payload(leader, length, dtype) for leader in self._frames]
            arithmetic.fold(partials, joint.tensor)
        host.broadcast([frame])
        agreed: bool = _HEAD.unpack_from(head)[2]
        if agreed and rider:
            joint.unpack()
        return agreed

    def _compare_hosts(self, frame: Tensor) -> bool:
        self._wire.exchange([(leader, frame) for leader, _ in self._others], self._others)
        fingerprints, balances, united = zip(
            *map(_HEAD.unpack_from, self._heads.values()), strict=True
        )
        agreed = all(united) and len(set(fingerprints)) == 1 and sum(balances) % 2**64 == 0
        _HEAD.pack_into(self._heads[self._rank], 0, 0, 0, agreed)
        return agreed

    def _payload(self, leader: int, length: int, dtype: torch.dtype) -> Tensor:
        return self._frames[leader][_HEAD.size : length].view(dtype)
