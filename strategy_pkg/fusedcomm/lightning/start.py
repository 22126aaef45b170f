"""What every strategy does once its process group exists."""

import torch
from lightning_utilities.core.rank_zero import rank_zero_info

from fusedcomm._autoload import joined
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.options import Options


def join_world(options: Options, world_size: int, device: torch.device) -> Communicator:
    comm = world_communicator(options.timeout.total_seconds())
    joined.set()
    if comm.size != world_size:
        raise RuntimeError(
            f"This run asks for {world_size} ranks, but rank {comm.rank} already belongs to a "
            f"process group of {comm.size}. Give each world size a launch of its own."
        )
    comm.allocate(0, torch.float32, device)  # on a GPU this chooses the link, for the line below
    ranks = f"{comm.size} rank{'s' * (comm.size > 1)}"
    compression = f", {options.compression} compression" if options.compression else ""
    rank_zero_info(
        f"fusedcomm: {ranks} on {device.type} over {comm.describe()}; op {options.op}{compression}"
    )
    return comm
