"""The trip over the network on which hosts compare a call. csrc/collectives/agreement.h has why."""

from fusedcomm import _core
from fusedcomm.comm.gather import as_tensor
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.network.wire import Wire


class Frames:
    def __init__(self, host: HostTransport, wire: Wire, rank: int, hosts: list[list[int]]) -> None:
        self._host, self._wire = host, wire
        leaders = [members[0] for members in hosts] if host.rank == 0 else [rank]
        size = _core.Agreement.frame_bytes(len(hosts)) if host.rank == 0 else 1
        self._memory = bytearray(size * len(leaders))
        self._offset = size * leaders.index(rank)
        self._others = dict(zip(leaders, as_tensor(self._memory).split(size), strict=True))
        self._own = self._others.pop(rank)

    def reach(self, agreement: _core.Agreement) -> bool:
        """Returns whether all ranks make the same call."""
        length = agreement.gather(self._host.endpoint, self._memory, self._offset)
        if self._others:
            frame = self._own[:length]
            self._wire.exchange([(leader, frame) for leader in self._others], self._others.items())
        return agreement.conclude(self._host.endpoint, self._memory, 0)
