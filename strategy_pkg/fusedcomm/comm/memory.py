"""Where tensors live, for the layers that name no kind of device."""

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system

HOST = torch.device("cpu")  # to be passed explicitly, since a program may change torch's default


def on_device(tensor: Tensor) -> bool:
    """Whether work on it is only enqueued, so that reading a value would stall the host."""
    return system.holds(tensor)
