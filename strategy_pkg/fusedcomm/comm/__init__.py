"""The Communicator, and the transports behind it."""

from fusedcomm._core import CommError, Fault, name_ranks
from fusedcomm.comm.call import Op
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.connect import connect
from fusedcomm.comm.network.address import routed_address
from fusedcomm.comm.transport import DONE, Handle

__all__ = [
    "DONE",
    "CommError",
    "Communicator",
    "Fault",
    "Handle",
    "Op",
    "connect",
    "name_ranks",
    "routed_address",
]
