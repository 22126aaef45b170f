"""The ranks of several hosts: shared memory within each, and gloo between them.

A call is checked on the caller's thread. One worker then runs its agreement and its stages,
even for a blocking call, because a thread inside gloo does not answer Ctrl-C.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm import _core
from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import MESSAGES, Call
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.gather import as_tensor
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.native import Borrowed, kernels
from fusedcomm.comm.network.address import choose_address
from fusedcomm.comm.network.frames import Frames
from fusedcomm.comm.network.messages import Messages
from fusedcomm.comm.network.stages import Stages
from fusedcomm.comm.network.watchdog import Watchdog
from fusedcomm.comm.network.wire import Wire
from fusedcomm.comm.transport import DONE, Exchange, Handle, Health, Transport
from fusedcomm.comm.waiting import looks
from fusedcomm.comm.worker import Task, Unfinished, Worker

# The host's own timeout is only a backstop for the watchdog's, which can name ranks of any host.
_BACKSTOP_SECONDS = 10
_CONNECT_SECONDS = 300


class NetworkTransport(Transport):
    spans_hosts = True

    def __init__(
        self,
        exchange: Exchange,
        store: dist.Store,
        rank: int,
        job_ranks: Sequence[int],
        hosts: list[list[int]],
        timeout: float,
        cores: int,
    ) -> None:
        self.rank, self.job_ranks, self.timeout = rank, job_ranks, timeout
        self._store: dist.Store | None = store
        self._hosts, self._cores = hosts, cores
        members = next(members for members in hosts if rank in members)
        self._host = host = HostTransport(
            exchange, rank, job_ranks, timeout + _BACKSTOP_SECONDS, cores, members
        )
        address = choose_address(exchange, store)
        wire = self._connect(dist.PrefixStore(exchange(secrets.token_hex(8))[0], store), address)
        self._frames = Frames(host, wire, rank, hosts)
        self._stages = Stages(Communicator(host, traced=False), wire, rank, hosts)
        self._watchdog = Watchdog(host, wire, rank, job_ranks, hosts, timeout)
        self._messages = Messages(host, wire, self._watchdog, rank, job_ranks, timeout)
        self._worker = Worker("fusedcomm-hosts")
        self._worker.submit(_never_preempt)
        self._tasks = Unfinished()
        parts = host, self._watchdog, self._messages, self._worker, self._tasks
        self._close = weakref.finalize(self, _close, os.getpid(), *parts)

    def start(self, call: Call, blocking: bool) -> Handle:
        self._host.endpoint.throw_if_failed()
        if call.kind in MESSAGES:
            return self._messages.start(call, self._submit)
        held = Borrowed()
        call = held.borrow(call)
        agreement = _core.Agreement(
            call, self.rank, len(self.job_ranks), len(self._hosts), kernels()
        )
        task = self._submit(self._worker, partial(self._run, call, agreement, held))
        self._tasks.add(task)
        return DONE if blocking and task.wait() else task

    def new_channel(self, exchange: Exchange) -> Transport:
        self._host.endpoint.throw_if_failed()
        assert self._store is not None
        layout = self.rank, self.job_ranks, self._hosts, self.timeout, self._cores
        channel = NetworkTransport(exchange, self._store, *layout)
        channel.start(Call("barrier", label="start-up"), True)
        return channel

    def allocate(
        self, numel: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> Tensor:
        return self._host.allocate(numel, dtype, device, exchange)

    def health(self) -> Health:
        return self._host.health()._replace(absent=self._watchdog.absent_ranks())

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self._watchdog.timeout = self._messages.timeout = seconds
        self._host.set_timeout(seconds + _BACKSTOP_SECONDS)

    def drain(self) -> None:
        for task in self._tasks:
            task.wait()

    def abort(self, fault: Fault) -> None:
        self._host.abort(fault)

    def close(self) -> None:
        self._close()
        self._store = None
        self._stages.release()

    def describe(self) -> str:
        if len(self._hosts) == len(self.job_ranks):
            return f"gloo between {len(self._hosts)} ranks that share no memory"
        return f"{self._host.describe()}, and gloo between {len(self._hosts)} hosts"

    def _connect(self, store: dist.Store, address: str) -> Wire:
        """On a thread, because gloo notices neither Ctrl-C nor a death while it connects."""
        made: Future[Wire] = Future()
        arguments = store, self.rank, len(self.job_ranks), min(self.timeout, _CONNECT_SECONDS)

        def make() -> None:
            _never_preempt()  # which gloo's thread inherits
            try:
                made.set_result(Wire(*arguments, address))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=make, name="fusedcomm-connect", daemon=True).start()
        for _ in looks(float("inf")):  # gloo keeps the time
            ended = made.done()
            if ended and not made.exception():
                return made.result()
            if (fault := self._host.endpoint.find_departures("start-up", True)) or ended:
                break
        fault = fault or Fault.aborted(
            [self.job_ranks[self.rank]],
            f"Rank {self.job_ranks[self.rank]} cannot connect to the other hosts: "
            f"{made.exception()}. Set GLOO_SOCKET_IFNAME to a network interface that reaches them.",
        )
        self._host.abort(fault)
        self._host.close()
        raise CommError(fault)

    def _submit(self, worker: Worker, job: Callable[[], None]) -> Task:
        if worker.backlog() >= _core.MAX_IN_FLIGHT:
            limit = f"at most {_core.MAX_IN_FLIGHT} operations can be in flight"
            raise ValueError(f"{limit}; wait for some first")
        watchdog = self._watchdog
        task = Task(job, partial(watchdog.explain_delay, "A wait"), watchdog.interrupt)
        worker.submit(task.run)
        return task

    def _run(self, call: Call, agreement: _core.Agreement, held: Borrowed) -> None:
        running = self._watchdog.enter(call)
        try:
            agreed = self._frames.reach(agreement)
            running.assembled = True
            if not agreed:
                raise CommError(self._explain_mismatch(running.call, agreement))
            if call.order is not None:
                self._stages.sum_in_order(call.outputs[0][0], call.order)
            elif not agreement.carries_data:
                call.mapped(lambda tensor, _: tensor.detach()).dispatch(self._stages)
            held.write_back()
        except Exception as error:
            raise self._watchdog.blame(running.call, error) from None
        finally:
            self._watchdog.leave()

    def _explain_mismatch(self, call: str, agreement: _core.Agreement) -> Fault:
        mine = bytearray(agreement.claims(self.job_ranks))
        sizes = torch.full((len(self.job_ranks), 1), len(mine), device="cpu")
        self._stages.allgather([[size] for size in sizes], [sizes[self.rank]])
        claims = [bytearray(int(size)) for size in sizes]
        self._stages.allgather([[as_tensor(one)] for one in claims], [as_tensor(mine)])
        return _core.compare_claims(call, list(map(bytes, claims)), self.job_ranks)


def _never_preempt() -> None:
    """Has this thread wait for its turn on a busy core, and then do more at once.

    gloo's thread also spins while a sender holds a connection's lock, and would waste a whole time
    slice whenever it woke up in that sender's place.
    """
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _close(
    owner: int,
    host: HostTransport,
    watchdog: Watchdog,
    messages: Messages,
    worker: Worker,
    tasks: Unfinished,
) -> None:
    if os.getpid() != owner:  # a forked child must not speak for its parent
        return
    if tasks or messages.sends:
        rank = host.job_ranks[host.rank]
        reason = f"Rank {rank} closed the group or exited while a call was unfinished."
        host.abort(Fault.aborted([rank], reason))
    watchdog.close()
    worker.close()
    host.close()
    messages.close()
