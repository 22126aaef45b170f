"""The Communicator interface, and the transports behind it."""

from fusedcomm._core import CommError, name_ranks
from fusedcomm.comm.communicator import DONE, Communicator, Handle, Op
from fusedcomm.comm.connect import connect

__all__ = ["DONE", "CommError", "Communicator", "Handle", "Op", "connect", "name_ranks"]
