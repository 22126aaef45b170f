"""Under `min_ranks`: makes a new group of the survivors, and hands it the latest snapshot."""

import logging
import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fusedcomm._torch_private import default_store
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import CommError, Communicator, Fault, name_ranks
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.mailbox import Mailbox, listen
from fusedcomm.comm.places import this_process
from fusedcomm.lightning.checkpoint import files
from fusedcomm.lightning.ranks.placement import ceil_div
from fusedcomm.lightning.rescue.meeting import Meetings, Verdict
from fusedcomm.lightning.rescue.rescue import Rescue
from fusedcomm.lightning.resume.record import Record

_log = logging.getLogger(__name__)
_LOSSES = "died", "disconnected", "absent", "stalled"
_CONNECTING = timedelta(seconds=2)
_FORMING_SECONDS = 30.0  # all members are known to be ready, so this need not be `timeout`

# Default groups of survivors, each with the world size with which the job began.
regrouped: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def loss_behind(error: Exception, comm: Communicator) -> Fault | None:
    """The failure, if it is the loss of a rank. Any other would come again."""
    fault = comm.failure() or (error.fault if isinstance(error, CommError) else None)
    return fault if fault is not None and fault.kind in _LOSSES else None


class Survival:
    def __init__(self, comm: Communicator, least: int, timeout: float, children: list[int]) -> None:
        """A collective. `children` are the processes that this rank has launched."""
        process = this_process()
        everyone = allgather_object(comm, (process.table, process.pid, children), "min_ranks")
        self.pids = [pid for _, pid, _ in everyone]
        self._first_size = regrouped.get(dist.group.WORLD, comm.size)
        parents = {(table, pid): r for r, (table, _, pids) in enumerate(everyone) for pid in pids}
        launchers = {r: parents[each[:2]] for r, each in enumerate(everyone) if each[:2] in parents}
        self._mailbox, self._timeout = Mailbox(comm, default_store()), timeout
        self.meetings = Meetings(self._mailbox, least, launchers)
        self._store: dist.Store | None = None
        self._rescue: Rescue | None = None  # the latest that has a snapshot
        self._snapshot: list[int] = []
        self.verdict: Verdict | None = None  # until training goes on
        self._before, self._dead, self._step = self.meetings.members, set[int](), 0

    def keep(self, rescue: Rescue | None, step: int) -> None:
        """After a failure at this step."""
        if rescue is not None and rescue.latest is not None:
            self.let_go()
            self._rescue, self._snapshot = rescue, [*rescue.latest.progress, rescue.latest.number]
        elif rescue is not None:
            rescue.release()
        self._step = max(step, self._step * (self.verdict is not None))

    def regroup(self, fault: Fault) -> str:
        """Returns why the job cannot go on, or nothing once there is a new default group."""
        meetings = self.meetings
        for _ in range(len(meetings.members)):  # each further round has lost one more
            blamed = [
                meetings.members[rank] for rank in fault.ranks if rank < len(meetings.members)
            ]
            verdict = meetings.hold(
                self._snapshot, blamed, self._timeout + _FORMING_SECONDS, self._serve
            )
            if verdict.refusal:
                return verdict.refusal
            if meetings.rank not in verdict.members:
                # Hooks and handlers might write over what the others have saved since.
                _log.error(
                    "fusedcomm: rank %d ends, as the others went on without it", meetings.rank
                )
                os._exit(1)
            self.verdict, self._dead = verdict, self._dead | {*verdict.dead}
            try:
                self._form(verdict)
            except (CommError, dist.DistError, OSError) as error:
                fault = error.fault if isinstance(error, CommError) else Fault.aborted([], "")
            else:
                return ""
        return "the survivors could not form a group"

    def checkpoint(self) -> files.Checkpoint:
        """A collective."""
        assert self.verdict is not None

        def read() -> files.Checkpoint:
            assert self._rescue is not None and self._rescue.latest is not None
            return self._rescue.latest.open(copy=True)

        if (source := self.verdict.source) is None:
            return read()
        loaded: files.Checkpoint = files.on_one_rank(
            world_communicator(), read, "load a snapshot", source
        )
        return loaded

    def news(self, record: Record) -> str:
        """Once training goes on. Ranks have the numbers with which the fit began."""
        members, ranks = self.meetings.members, record.logical_ranks or 1
        lost = [rank for rank in self._before if rank not in members]
        fates = {
            "died": [rank for rank in lost if rank in self._dead],
            "did not answer": [rank for rank in lost if rank not in self._dead],
        }
        what = " and ".join(f"{name_ranks(some)} {fate}" for fate, some in fates.items() if some)
        step = record.point.global_step or 0
        turns, earlier = (ceil_div(ranks, len(each)) for each in (members, self._before))
        self._before, self.verdict = members, None
        return (
            f"{what or 'a connection was lost'}, and training goes on from step {step} on "
            f"{name_ranks(members)}; steps repeated: {max(0, self._step - step)}; a step now takes "
            f"{turns / earlier:.2g} times as long"
        )

    def write(self) -> None:
        if self._rescue is not None:
            self._rescue.write()

    def let_go(self) -> None:
        """Of the snapshot that was kept."""
        if self._rescue is not None:
            self._rescue.release()
        self._rescue, self._snapshot = None, []

    def close(self) -> None:
        self.let_go()
        self._mailbox.close()

    def _serve(self) -> int:
        """torch's own socket would listen on all interfaces."""
        address, port = (server := listen(self._mailbox.address)).getsockname()[:2]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return int(port)

    def _form(self, verdict: Verdict) -> None:
        (address, _), store, self._store = self._mailbox.places[verdict.leader], self._store, None
        # It is there already, so a long wait could only be for a leader that has died.
        store = store or dist.TCPStore(address, verdict.port, timeout=_CONNECTING)
        store.set_timeout(limit := timedelta(seconds=min(self._timeout, _FORMING_SECONDS)))
        if dist.is_initialized():
            dist.destroy_process_group()
        rank, size = verdict.members.index(self.meetings.rank), len(verdict.members)
        dist.init_process_group("fusedcomm", timeout=limit, store=store, rank=rank, world_size=size)
        world_communicator().set_timeout(self._timeout)
        assert dist.group.WORLD is not None
        regrouped[dist.group.WORLD] = self._first_size
        os.environ.update(
            {k: str(v) for k, v in [("RANK", rank), ("WORLD_SIZE", size)] if k in os.environ}
        )
