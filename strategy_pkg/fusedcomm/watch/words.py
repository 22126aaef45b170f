"""Sightings as text."""

import re
from collections.abc import Sequence

from fusedcomm._core import name_ranks
from fusedcomm.watch.host import Sighting

_MOST_FRAMES = 12
# The frames that every stack has, which say nothing of this one.
_MACHINERY = re.compile(
    r'File "(<frozen |.*/python[\d.]+/(contextlib|multiprocessing/)|.*/(\w+-packages|strategy_pkg)/'
    r"(lightning|pytorch_lightning|hydra|fusedcomm|torch(?!/.*dataloader.* in __next__))/)"
)


def plain(text: str) -> str:
    """Nothing in it can steer a terminal or begin a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def doing(rank: Sighting) -> str:
    if rank.state == "waiting":
        return f"waiting in {plain(rank.call)}"
    return f"{rank.state}, after {plain(rank.call)}" if rank.call else rank.state


def describe(rank: Sighting) -> list[str]:
    step = "" if rank.step is None else f" in step {rank.step}"
    who = f"rank {rank.rank} (pid {rank.pid} on {plain(rank.host)})"
    head = f"{who}{step}, for {rank.seconds:.0f} s: {doing(rank)}"
    return [head, *indented(stacks_of(rank))]


def stacks_of(rank: Sighting) -> list[str]:
    lines = _frames(rank.stack)
    alike: dict[tuple[str, ...], list[int]] = {}
    for pid, stack in rank.workers:
        alike.setdefault(tuple(stack), []).append(pid)
    for frames, pids in alike.items():
        which = "worker, pid" if len(pids) == 1 else "workers, pids"
        lines += [f"its {which} {', '.join(map(str, pids))}:"]
        lines += indented(_frames(frames) or ["no stack could be read"])
    return lines


def waiters(ranks: Sequence[Sighting]) -> str:
    by_call: dict[str, list[int]] = {}
    for rank in ranks:
        by_call.setdefault(rank.call, []).append(rank.rank)
    return "; ".join(f"{name_ranks(those)} in {plain(call)}" for call, those in by_call.items())


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def telling(stack: Sequence[str]) -> list[str]:
    return [plain(frame) for frame in stack if not _MACHINERY.match(frame)]


def _frames(stack: Sequence[str]) -> list[str]:
    # Below its loop, a forked worker still has the frames of its rank.
    start = next((at for at, frame in enumerate(stack) if frame.endswith(" _worker_loop")), 0)
    return [*telling(stack[start:-1]), *map(plain, stack[-1:])][-_MOST_FRAMES:]
