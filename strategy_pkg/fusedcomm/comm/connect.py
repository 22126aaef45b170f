"""From a torch store to a Communicator."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from fusedcomm import _core
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.transport import CudaTransport, Group
from fusedcomm.comm.handshake import CannotShare
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.network.transport import NetworkTransport
from fusedcomm.comm.places import Place, cores_per_rank, group_by_host, this_place
from fusedcomm.comm.store_exchange import StoreExchange
from fusedcomm.comm.transport import Transport


def connect(
    store: dist.Store,
    rank: int,
    job_ranks: Sequence[int],
    timeout: float,
    dead_ranks: Callable[[], list[int]] = list,
) -> Communicator:
    """A blocking collective among the ranks that have these numbers in the job.

    `dead_ranks` tells of deaths that an existing group has seen.
    """
    exchange = StoreExchange(store, rank, job_ranks, timeout, dead_ranks)
    places = [Place(*fields) for fields in exchange(this_place())]
    # A subgroup does not see the job's other ranks. The launcher's thread count does.
    cores = min(cores_per_rank(places, rank), torch.get_num_threads())

    def over(hosts: list[list[int]]) -> Transport:
        if (most := max(map(len, hosts))) > _core.MAX_RANKS:
            raise ValueError(
                f"At most {_core.MAX_RANKS} ranks can share a host, not {most}. "
                "Divide them with FUSEDCOMM_HOST."
            )
        if len(hosts) == 1:
            return HostTransport(exchange, rank, job_ranks, timeout, cores)
        return NetworkTransport(exchange, store, rank, job_ranks, hosts, timeout, cores)

    try:
        transport = over(group_by_host(places))
    except CannotShare as error:
        if rank == 0:
            warnings.warn(f"{error} All ranks use gloo instead, which is slower.", stacklevel=1)
        transport = over([[alone] for alone in range(len(places))])
    # The rank that serves the store must not exit while another is still reading from it.
    Communicator(transport).barrier("start-up")
    return Communicator(
        CudaTransport(transport, Group(store)) if system.has_devices() else transport
    )
