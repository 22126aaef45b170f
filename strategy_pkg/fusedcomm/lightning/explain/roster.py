"""Where a job's ranks can be found when they no longer answer collectives."""

import fcntl
import os
import secrets
import subprocess
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from fusedcomm._torch_private import default_store
from fusedcomm.comm import Communicator, routed_address
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.places import this_place, this_process
from fusedcomm.watch import lookout
from fusedcomm.watch.host import Sighting
from fusedcomm.watch.lookout import Address, Verb
from fusedcomm.watch.processes import memory_file, new_memory_file

_FLOOR = "fusedcomm-floor"
_MOST_AT_ONCE = 32


class Roster:
    """Making one is a collective. Nothing else needs another rank's help."""

    def __init__(self, comm: Communicator) -> None:
        exchange = partial(allgather_object, comm, label="the roster of the ranks")
        self._rank, self._here = comm.rank, f"{this_place().host} {this_process().table}"
        everyone = exchange((self._here, os.getpid(), secrets.token_hex(4)))
        self.job: str = everyone[0][2]
        self._hosts: dict[str, dict[int, int]] = {}  # each one's ranks, with their processes
        for rank, (host, pid, _) in enumerate(everyone):
            self._hosts.setdefault(host, {})[rank] = pid
        self.neighbours = set(self._hosts[self._here])
        first = next(iter(self._hosts[self._here].values()))
        ip = len(self._hosts) > 1 and (routed_address(exchange, default_store()) or "127.0.0.1")
        self._floor: BinaryIO | None = None
        address = process = None
        with suppress(OSError):  # training does not depend on any of this
            if first == os.getpid():
                self._floor = _appending(new_memory_file(f"{_FLOOR}-{self.job}"))
                process, address = lookout.start(ip, self.job) if ip else (None, None)
        addresses = exchange(address)
        with suppress(OSError):
            if self._floor is None and (path := memory_file(first, f"{_FLOOR}-{self.job}")):
                self._floor = _appending(os.open(path, os.O_RDWR))
        self._lookouts: dict[str, Address | None] = {
            host: addresses[min(ranks)] for host, ranks in self._hosts.items()
        }
        self.close = weakref.finalize(self, _close, os.getpid(), self._floor, process)

    def survey(self) -> Iterator[Sighting]:
        """All ranks that can be seen. The first host is asked alone, since it often settles it."""
        first, *others = self._hosts.values()
        yield from self.act("look", first)
        yield from self.act("look", {rank for ranks in others for rank in ranks})

    def act(self, verb: Verb, ranks: Collection[int]) -> list[Sighting]:
        def on(host: str) -> list[Sighting]:
            pids = [pid for rank, pid in self._hosts[host].items() if rank in ranks]
            if pids and host == self._here:
                return lookout.act(self.job, verb, pids)
            address = self._lookouts[host]
            return lookout.ask(address, verb, pids) if pids and address else []

        if verb == "SIGKILL":  # as Python exits, when it starts no more threads
            return [rank for host in self._hosts for rank in on(host)]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            return [rank for found in pool.map(on, self._hosts) for rank in found]

    def is_first_to_say(self, topic: str) -> bool:
        """On this host. Its ranks append to one file, in which the earliest claim stands."""
        if self._floor is None:
            return True
        subject = f"{topic!a} ".encode()
        self._floor.write(subject + b"%d\n" % self._rank)
        claims = os.pread(self._floor.fileno(), self._floor.tell(), 0).splitlines()
        return (
            next(int(c.removeprefix(subject)) for c in claims if c.startswith(subject))
            == self._rank
        )


def _appending(descriptor: int) -> BinaryIO:
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, "r+b", buffering=0)


def _close(owner: int, floor: BinaryIO | None, process: "subprocess.Popen[bytes] | None") -> None:
    if floor is not None:
        floor.close()
    if process is not None and os.getpid() == owner:  # a forked child must not end its parent's
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
