"""Ranks that read each other's device memory, which also works when they share a GPU.

Each rank has a window of two slots, and a call is a series of rounds that use them in turn. In a
round a rank writes its slot, waits for its own stream, meets the others on the host, and reads
their slots. So a stream never waits for another process. One that did would be stuck for good if
that process were killed with work in its queue, since nothing ends a wait for an event.

A slot is written again two rounds later, and the peers' reads of it have ended in the round
between. A call ends with an empty round, so a rank that is past it has no readers, and may exit.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedcomm._core import CommError
from fusedcomm.comm.call import Op
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.comm.cuda.link import ChannelLink
from fusedcomm.comm.gather import allgather_bytes

SLOT_BYTES = 8 * 2**20
_ALIGNMENT = 16


class IpcLink(ChannelLink):
    name = "CUDA IPC"

    def __init__(self, channel: Communicator, device: torch.device, kernels: NativeKernels) -> None:
        super().__init__(channel, device)
        self._kernels, self._slot = kernels, 0
        try:
            with system.queue(device) as (index, _):
                own = kernels.module.Window(index, 2 * SLOT_BYTES)
                handles = allgather_bytes(channel, own.handle(), "opening CUDA IPC")
                self._windows = [
                    own if rank == self.rank else kernels.module.Window(index, theirs)
                    for rank, theirs in enumerate(handles)
                ]
        except RuntimeError as error:
            if not isinstance(error, CommError):
                channel.abort(f"Rank {channel.job_ranks[self.rank]}: {error}")
            channel.close()
            raise

    def allreduce(self, flat: Tensor, op: Op) -> None:
        for chunk in flat.split(SLOT_BYTES // flat.itemsize):
            self._kernels.reduce(chunk, self._round([(0, chunk)]), op)
        self._round([])

    def broadcast(self, flat: Tensor, root: int) -> None:
        for chunk in flat.split(SLOT_BYTES // flat.itemsize):
            if self.rank == root:
                self._round([(0, chunk)])
            else:
                self._read([(chunk, self._round([])[root])])
        self._round([])

    def allgather(self, flat: Tensor) -> None:
        for chunks in flat.view(self.size, -1).split(SLOT_BYTES // flat.itemsize, dim=1):
            slots = self._round([(0, chunks[self.rank])])
            self._read([(chunks[r], slots[r]) for r in range(self.size) if r != self.rank])
        self._round([])

    def alltoall(
        self, output: Tensor, received: Sequence[int], source: Tensor, sent: Sequence[int]
    ) -> None:
        """A slot is divided into a cell for each reader."""
        cell = SLOT_BYTES // self.size // _ALIGNMENT * _ALIGNMENT
        step = cell // source.itemsize
        longest = torch.tensor(max(sent), device="cpu")
        self.channel.allreduce([longest], "max")
        targets, parts = output.split(list(received)), source.split(list(sent))
        for at in range(0, int(longest), step):
            chunks = (part[at : at + step] for part in parts)
            slots = self._round(list(zip(itertools.count(0, cell), chunks)))
            pairs = zip(targets, slots, strict=True)
            self._read([(part[at : at + step], slot + self.rank * cell) for part, slot in pairs])
        self._round([])

    def close(self, idle: bool) -> None:
        super().close(idle)
        if idle:  # otherwise a kernel may still be reading them
            with system.queue(self.device):
                for window in self._windows:
                    window.close()

    def _round(self, writes: list[tuple[int, Tensor]]) -> list[int]:
        """Puts tensors at offsets in this rank's slot. Returns the address of every rank's."""
        self._slot = slot = 1 - self._slot
        slots = [window.address + slot * SLOT_BYTES for window in self._windows]
        copies = [(slots[self.rank] + at, chunk.data_ptr(), chunk.nbytes) for at, chunk in writes]
        self._kernels.copy(self.device, copies)
        system.current_stream(self.device).synchronize()
        self.channel.barrier()
        return slots

    def _read(self, reads: list[tuple[Tensor, int]]) -> None:
        copies = [(chunk.data_ptr(), address, chunk.nbytes) for chunk, address in reads]
        self._kernels.copy(self.device, copies)
