"""An allgather of small values over a torch store, for use until a channel exists."""

import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.places import Process, this_process
from fusedcomm.comm.waiting import looks

T = TypeVar("T")


class StoreExchange:
    """Rank 0 collects the ranks' values and publishes the list, so traffic is linear in ranks.

    A store may hold the keys of an earlier group of the same name, after a restart or a second
    `init_process_group`. So rank 0 makes up a session name under which the others write, and each
    accepts only a list that holds its own random mark.

    Each rank also lists its process in the session, so that those on its machine notice its death.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        job_ranks: Sequence[int],
        timeout: float,
        dead_ranks: Callable[[], list[int]] = list,
    ) -> None:
        self._store = dist.PrefixStore("fusedcomm", store)
        self._rank = rank
        self._job_ranks, self._job_rank = job_ranks, job_ranks[rank]
        self._timeout = timeout
        self._mark = secrets.token_hex(8)
        self._session = self._mark if rank == 0 else ""
        self._step = 0
        self._dead_ranks = dead_ranks
        self._neighbours: list[tuple[int, Process]] = []
        self._seen_alive: set[Process] = set()

    def __call__(self, value: Any) -> list[Any]:
        self._step += 1
        entry = json.dumps([self._mark, value])
        try:
            entries = self._lead(entry) if self._rank == 0 else self._follow(entry)
            if self._step == 1:
                self._read_processes()
        except dist.DistError as error:
            if dead := self._dead():
                raise CommError(Fault.died("Start-up", self._job_rank, dead)) from None
            raise CommError(
                f"Start-up cannot finish on rank {self._job_rank}: the store is gone "
                f"({str(error).splitlines()[0]}). Rank 0 of the job serves it, unless the launcher "
                "does; look in its output for the cause."
            ) from None
        return [json.loads(entry)[1] for entry in entries]

    def _key(self, owner: int | str) -> str:
        return f"{self._session}/{self._step}/{owner}"

    def _post(self, entry: str) -> None:
        if self._step == 1:
            line = json.dumps([self._rank, *this_process()]) + "\n"
            self._store.append(f"{self._session}/processes", line)  # type: ignore[attr-defined]
        self._store.set(self._key(self._rank), entry)

    def _lead(self, entry: str) -> list[str]:
        self._post(entry)
        if self._step == 1:
            self._store.set("session", self._session)
        keys = [self._key(rank) for rank in range(len(self._job_ranks))]
        self._poll(lambda: self._store.check(keys) or None)
        entries = [raw.decode() for raw in self._store.multi_get(keys)]
        self._store.set(self._key("all"), json.dumps(entries))
        return entries

    def _follow(self, entry: str) -> list[str]:
        posted_in = ""

        def attempt() -> list[str] | None:
            nonlocal posted_in
            if self._step == 1 and self._store.check(["session"]):
                self._session = self._store.get("session").decode()
            if posted_in != self._session:
                self._post(entry)
                posted_in = self._session
            if not self._store.check([self._key("all")]):
                return None
            entries: list[str] = json.loads(self._store.get(self._key("all")))
            return entries if entry in entries else None

        return self._poll(attempt)

    def _poll(self, attempt: Callable[[], T | None]) -> T:
        """A store's own wait neither answers Ctrl-C nor says who is missing."""
        next_roll_call = 0.02
        for waited in looks(self._timeout):
            if (result := attempt()) is not None:
                return result
            if waited > next_roll_call:
                next_roll_call = waited + 0.2
                if self._step == 1:
                    self._read_processes()
                # Try again: a peer may have done its part and only then ended.
                if (dead := self._dead()) and attempt() is None:
                    raise CommError(Fault.died("Start-up", self._job_rank, dead))
        raise CommError(Fault.never_joined(self._job_rank, self._timeout, self._missing()))

    def _read_processes(self) -> None:
        key = f"{self._session}/processes"
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        listed = [(rank, Process(*fields)) for rank, *fields in map(json.loads, lines)]
        self._neighbours = [(rank, process) for rank, process in listed if process.visible()]

    def _dead(self) -> list[int]:
        dead = set(self._dead_ranks()).intersection(self._job_ranks)
        alive = {process for _, process in self._neighbours if process.alive()}
        self._seen_alive |= alive
        # The processes of an earlier group's session have every right to be gone.
        current = self._step > 1 or self._rank == 0
        for rank, process in self._neighbours:
            if process not in alive and (current or process in self._seen_alive):
                dead.add(self._job_ranks[rank])
        return sorted(dead)

    def _missing(self) -> list[int]:
        missing = [r for r in range(len(self._job_ranks)) if not self._store.check([self._key(r)])]
        # Until rank 0 has come, nothing is known of the others.
        return [self._job_ranks[r] for r in ([0] if 0 in missing or not missing else missing)]
