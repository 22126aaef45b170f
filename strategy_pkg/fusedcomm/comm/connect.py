"""From a torch store to a Communicator."""

from collections.abc import Sequence

import torch.distributed as dist

from fusedcomm import _core
from fusedcomm.comm import cores
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.host import HostCommunicator
from fusedcomm.comm.store_exchange import StoreExchange


def connect(store: dist.Store, rank: int, job_ranks: Sequence[int], timeout: float) -> Communicator:
    """A blocking collective among the ranks that have these numbers in the job."""
    if len(job_ranks) > _core.MAX_RANKS:
        raise ValueError(f"At most {_core.MAX_RANKS} ranks can share a host, not {len(job_ranks)}.")
    exchange = StoreExchange(store, rank, job_ranks, timeout)
    affinities, quotas = zip(*exchange([cores.affinity(), cores.cpu_quota()]), strict=True)
    comm = HostCommunicator(
        exchange, rank, job_ranks, timeout, cores.usable_cores(affinities, quotas)
    )
    # The rank that serves the store must not exit while another is still reading from it.
    comm.barrier("start-up")
    return comm
