"""The ranks agree on kernels and a link, and try them out before any real data depends on them."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from fusedcomm._core import CommError, name_ranks
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.ipc import IpcLink
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.comm.cuda.link import Link, PinnedLink
from fusedcomm.comm.cuda.nccl import NcclLink
from fusedcomm.comm.cuda.self_test import give_up_kernels, kernel_problem, kernels_for
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.places import this_place
from fusedcomm.comm.streams import OwnStreams
from fusedcomm.comm.waiting import looks
from fusedcomm.comm.worker import Worker

VARIABLE = "FUSEDCOMM_CUDA_LINK"
_WISHES = ("auto", "nccl", "ipc", "host")
_TEST_SECONDS = 600.0  # NCCL can take minutes to connect a large job

_said: set[str] = set()  # every channel chooses anew, and would repeat the first one's warnings


class _Seat(NamedTuple):
    machine: str
    card: str
    wish: str
    kernel_problem: str


def choose_link(host: Communicator, store: dist.Store, device: torch.device) -> Link:
    """A blocking collective."""
    wish = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    mine = _Seat(this_place().machine, system.card(device), wish, kernel_problem(device))
    seats: list[_Seat] = allgather_object(host, mine, "choosing a link between GPUs")
    _require_one_wish(host, [seat.wish for seat in seats])
    if problem := _first_problem(host, [seat.kernel_problem for seat in seats]):
        give_up_kernels(device, mine.kernel_problem or "they failed on another rank")
        _warn(host, "fusedcomm's CUDA kernels", problem, "torch operations")

    kernels = kernels_for(device)
    cards = len({(seat.machine, seat.card) for seat in seats})
    one_machine = len({seat.machine for seat in seats}) == 1
    candidates: list[tuple[str, Callable[[], Link]]] = []
    wants_ipc = wish == "ipc" or (wish == "auto" and cards == 1 < host.size)
    if wants_ipc and one_machine and isinstance(kernels, NativeKernels):
        candidates.append((IpcLink.name, lambda: IpcLink(host.new_channel(), device, kernels)))
    if wish == "nccl" or (wish != "host" and cards == host.size):
        candidates.append((NcclLink.name, lambda: NcclLink(host, store, device)))
    successors = [*(name for name, _ in candidates[1:]), PinnedLink.name]
    for (name, make), successor in zip(candidates, successors, strict=False):
        link, problem = _try_out(host, make)
        if link is not None:
            return link
        if wish == "nccl":
            raise CommError(f"{VARIABLE} is 'nccl', but NCCL cannot be used {problem}.")
        _warn(host, name, problem, successor)
    return PinnedLink(host.new_channel(), device)


def _try_out(host: Communicator, make: Callable[[], Link]) -> tuple[Link | None, str]:
    link, mine = None, ""
    try:
        link = make()
    except RuntimeError as error:
        mine = str(error)
    # Agreed first, because NCCL would wait for a rank that could not even begin.
    problem = _first_problem(host, allgather_object(host, mine, "opening a link between GPUs"))
    if link is not None and not problem:
        problem = _test(host, link)
    if link is not None and problem:
        closer = Worker("fusedcomm-cuda")  # since aborting a stuck NCCL can block
        closer.submit(partial(link.close, idle=False))
        closer.close()
        return None, problem
    return link, problem


def _test(host: Communicator, link: Link) -> str:
    """On a thread and a stream that can be abandoned, as NCCL may hang for a peer that failed."""
    verdicts: list[str] = []

    def run() -> None:
        try:
            system.streams(link.device).set_device(link.device)
            with OwnStreams().current([link.device]), torch.inference_mode():
                verdicts.append(_wrong_results(link))
        except RuntimeError as error:
            verdicts.append(str(error))

    thread = threading.Thread(target=run, name="fusedcomm-cuda-test", daemon=True)
    thread.start()
    seconds = min(host.timeout, _TEST_SECONDS)
    late = f"its self-test took over {seconds:g} s"
    # Only the ranks' common answer may end this, so that all make the same number of calls.
    for waited in looks(math.inf):
        verdict = next(iter(verdicts), late if waited > seconds else None)
        states = allgather_object(host, verdict, "testing a link between GPUs")
        if any(states) or None not in states:
            break
    return _first_problem(host, [state or "" for state in states])


def _wrong_results(link: Link) -> str:
    """Every rank writes, and reads what each of the others wrote, often enough to reuse memory."""
    got, want = [], []
    for turn in range(3):
        rows = torch.arange(link.size * 1000, dtype=torch.int32, device="cpu").view(link.size, -1)
        rows = rows * (turn + 1)
        gathered = system.upload(torch.zeros_like(rows), link.device)
        total = system.upload(rows[link.rank], link.device)
        gathered[link.rank] = total
        link.allgather(gathered.view(-1))
        link.allreduce(total, "sum")
        got += [gathered, total]
        want += [rows, rows.sum(0).int()]
    right = all(torch.equal(a.cpu(), b) for a, b in zip(got, want, strict=True))
    return "" if right else "its self-test gave wrong results"


def _require_one_wish(host: Communicator, wishes: list[str]) -> None:
    for rank, wish in zip(host.job_ranks, wishes, strict=True):
        if wish not in _WISHES or wish != wishes[0]:
            raise ValueError(
                f"{VARIABLE} is {wish!r} on rank {rank}. "
                f"It must be one of {', '.join(_WISHES)}, and the same on every rank."
            )


def _first_problem(host: Communicator, problems: Sequence[str]) -> str:
    first = next(filter(None, problems), "")
    ranks = [rank for rank, its in zip(host.job_ranks, problems, strict=True) if its == first]
    return first and f"on {name_ranks(ranks)} ({first})"


def _warn(host: Communicator, what: str, problem: str, instead: str) -> None:
    if host.rank == 0 and what not in _said:
        warnings.warn(
            f"{what} cannot be used {problem}. All ranks use {instead} instead.",
            RuntimeWarning,
            stacklevel=1,
        )
    _said.add(what)
