"""Watches the calls that a device is working on, and frees it from those that cannot finish.

The host runs ahead of the device, so a caller's stream is put behind a call long before its result
exists. Aborting the link ends the call without one, and whatever was queued behind it then runs on
garbage. A peer's abort can likewise end this rank's kernel as if all were well. So a rank announces
a fault on the host, and aborts the link only after a grace. A call counts as confirmed if it was
seen to have ended before any peer can have aborted.
"""

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence

from fusedcomm._core import CommError, Fault
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.link import Link
from fusedcomm.comm.streams import Marks, follow
from fusedcomm.comm.transport import Handle, Joined, Transport
from fusedcomm.comm.waiting import looks
from fusedcomm.comm.worker import Task

_INTERVAL = 0.05
_GRACE_SECONDS = 1.0


class Launch(Joined):
    """Ends when its parts on the host have. The device may still be working then."""

    released = False  # whether a caller's stream has been put behind it
    confirmed = False

    def __init__(self, name: str, monitor: "Monitor", check: Handle, handover: Task) -> None:
        """`check` compares the call. `handover` gives it to the link, or fails the monitor."""
        self.name, self._monitor, self.check, self.handover = name, monitor, check, handover
        self.parts, self.made_at = [check, handover], time.monotonic()
        self.done: Marks = {}  # events behind the call, once the link has it

    def wait(self, timeout: float | None = None) -> bool:
        if not self.check.wait(timeout):
            return False
        if not self.await_handover(math.inf if timeout is None else timeout):
            return False
        if self._monitor.fault and not self.confirmed:
            raise CommError(self._monitor.fault)
        self.released = True
        follow(self.done)
        return True

    def await_handover(self, seconds: float = math.inf) -> bool:
        """Whether the link has the call, or has failed. The check or the monitor keeps the time."""
        if self.handover.finished():
            return True
        with contextlib.suppress(CommError):
            for _ in looks(seconds, self.handover.wait):
                if self._monitor.fault:
                    break
        return self.handover.finished() or self._monitor.fault is not None


class Monitor:
    def __init__(self, link: Link, channels: list[Transport]) -> None:
        """It owns the link, and fails all `channels` with it. The list may change."""
        self._link, self._channels = link, channels
        self._job_rank, self._first_timeout = channels[0].job_ranks[link.rank], channels[0].timeout
        self.fault: Fault | None = None
        self._failed_at = 0.0
        self._lock = threading.RLock()
        self.launching = threading.RLock()  # held while a call is handed to the link
        self._unconfirmed: deque[tuple[Transport, Launch]] = deque()
        self._given_up = self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fusedcomm-monitor", daemon=True)
        self._thread.start()

    def watch(self, channel: Transport, launch: Launch) -> None:
        self._unconfirmed.append((channel, launch))

    def fail(self, fault: Fault) -> Fault:
        """Returns the first one."""
        with self._lock:
            if self.fault is None:
                self.fault, self._failed_at = fault, time.monotonic()
        for channel in self._channels.copy():
            channel.abort(self.fault)
        if self._link.waits_for_peers:
            self._link.abort(self.fault)
        return self.fault

    def confirm(self) -> None:
        """Waits for the calls that callers' streams follow, and raises if one has no result."""
        if not self._await([launch for _, launch in self._unconfirmed.copy() if launch.released]):
            raise CommError(self.fault)

    def settle(self, channel: Transport) -> None:
        """Lets the device finish what all ranks have launched, but waits for no peer's host."""
        its = [launch for owner, launch in self._unconfirmed.copy() if owner is channel]
        if not all(map(self._is_past_the_hosts, its)):
            reason = f"Rank {self._job_rank} closed the group during a call."
            self.fail(Fault.aborted([self._job_rank], reason))
        if threading.current_thread() is not self._thread:
            self._await(its)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        # A thread that came back from NCCL while Python was ending would abort the process.
        if threading.current_thread() is not self._thread:
            self._thread.join(min(self._timeout + 2 * _GRACE_SECONDS, threading.TIMEOUT_MAX))

    def _await(self, launches: list[Launch]) -> bool:
        for _ in looks(math.inf):  # the thread keeps the time
            if self._given_up or all(launch.confirmed for launch in launches):
                break
            self._wake.set()
        return all(launch.confirmed for launch in launches)

    def _run(self) -> None:
        device = self._link.device
        try:
            system.prepare_watcher(device)
            self._watch()
        except RuntimeError as error:
            reason = f"Rank {self._job_rank} cannot use {device}: {error}"
            self.fail(Fault.aborted([self._job_rank], reason))
        finally:
            self._given_up = True
        if self._unconfirmed:
            time.sleep(max(0, self._failed_at + _GRACE_SECONDS - time.monotonic()))
        # NCCL is aborted in the middle of a launch only if that launch is stuck.
        if self.launching.acquire(timeout=_GRACE_SECONDS):
            self.launching.release()
        with contextlib.suppress(RuntimeError):
            self._link.close(idle=self.fault is None)

    def _watch(self) -> None:
        """Returns when the link is closed and idle, or when nothing more can be confirmed."""
        healthy, looked, stuck_for = time.monotonic(), time.monotonic(), 0.0
        while self._unconfirmed or not (self._closing or self.fault):
            self._wake.wait(_INTERVAL)
            self._wake.clear()
            before, looked, pending = looked, time.monotonic(), self._unconfirmed.copy()
            ended = list(itertools.takewhile(self._has_ended, (launch for _, launch in pending)))
            stuck = pending and not ended and self._is_past_the_hosts(pending[0][1])
            stuck_for = stuck_for + min(1, looked - before) if stuck else 0
            if pending and not self.fault and (fault := self._find_fault(pending, stuck_for)):
                self.fail(fault)
            if not self.fault:
                healthy = looked
            elif time.monotonic() - healthy > _GRACE_SECONDS / 2:
                return
            for launch in ended:
                launch.confirmed = True
                self._unconfirmed.popleft()

    def _is_past_the_hosts(self, launch: Launch) -> bool:
        """Until then the call waits on a host channel, which keeps the time."""
        return (launch if self._link.waits_for_peers else launch.check).finished()

    @property
    def _timeout(self) -> float:
        """A channel's may be changed at any time."""
        return max((each.timeout for each in self._channels), default=self._first_timeout)

    def _has_ended(self, launch: Launch) -> bool:
        # Not by torch's Work, which also calls itself completed when NCCL has failed.
        return bool(launch.done) and all(event.query() for event in launch.done.values())

    def _find_fault(
        self, pending: Sequence[tuple[Transport, Launch]], stuck_for: float
    ) -> Fault | None:
        for channel in {channel for channel, _ in pending}:
            if fault := (health := channel.health()).fault or health.departure:
                return fault
        who, name = f"Rank {self._job_rank}", pending[0][1].name
        if problem := self._link.problem():
            reason = f"{who} failed in {name} over {self._link.name}: {problem}."
        elif stuck_for > self._timeout:
            reason = f"{who} waited {self._timeout:g} s for its GPU to finish {name}."
        else:
            return None
        return Fault.aborted([self._job_rank], reason)
