"""A set of ranks, with the two ways in which they communicate."""

import itertools

from fusedcomm.comm import Communicator
from fusedcomm.ops.engine import Engine


class Team:
    """The constructor is a blocking collective on `comm`, which stays the caller's to close."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm  # for calls that all ranks make in one order
        self.engine = Engine(comm.new_channel())
        self.optimizer_numbers = itertools.count(1)
