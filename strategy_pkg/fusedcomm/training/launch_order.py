"""Whether buckets may start during backward, given that NCCL needs one order on all ranks.

Ranks whose hooks come in different orders would put their buckets on different sides of another
call in backward, and NCCL could deadlock.
"""

from fusedcomm.comm.cuda.nccl import NcclLink


class LaunchOrder:
    def __init__(self) -> None:
        self._shares_backward = False
        self.pass_over()

    def pass_over(self) -> None:
        """The calls so far cannot come between buckets."""
        self._launches = NcclLink.launches

    def begin_backward(self) -> bool:
        """Whether to hold the buckets. A call in forward may have a twin in backward."""
        hold = self._shares_backward or NcclLink.launches != self._launches
        self.pass_over()
        return hold

    def in_backward(self) -> None:
        """Once another call has been seen in backward, buckets are held for good."""
        self._shares_backward |= NcclLink.launches != self._launches
