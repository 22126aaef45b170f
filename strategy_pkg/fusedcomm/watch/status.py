"""`fusedcomm status`: where the ranks of this user's jobs on this machine are."""

import json
from typing import Any

from fusedcomm.watch import host, words
from fusedcomm.watch.host import Sighting
from fusedcomm.watch.processes import own_processes

_LONG_SECONDS = 10.0  # in one place, as when all ranks hang on the same storage and none waits


def show(as_json: bool) -> int:
    ranks = {rank.pid: rank for rank in sorted(host.look(own_processes()))}
    jobs: dict[str, list[int]] = {}
    for rank in ranks.values():
        jobs.setdefault(rank.job, []).append(rank.pid)
    awaited = {pid for pids in jobs.values() for pid in _awaited([ranks[pid] for pid in pids])}
    still = {r.pid for r in ranks.values() if r.state != "waiting" and r.seconds > _LONG_SECONDS}
    ranks |= {rank.pid: rank for rank in host.look(awaited | still, with_stacks=True)}
    shown = [sorted((ranks[pid] for pid in pids), key=lambda r: r.rank) for pids in jobs.values()]
    if as_json:
        print(json.dumps({"jobs": [_as_json(job, awaited) for job in shown]}, indent=2))
    else:
        print("\n\n".join(map(_as_text, shown)) or "You have no fusedcomm job on this machine.")
    return 0


def _awaited(job: list[Sighting]) -> list[int]:
    """Ranks on other machines cannot be seen from here, and are taken to wait."""
    still = [rank for rank in job if rank.seconds > host.STILL_SECONDS + host.BEAT_SECONDS]
    if len(job) == job[0].size and not any(rank.state == "waiting" for rank in still):
        return []
    return [rank.pid for rank in still if rank.state != "waiting"]


def _as_text(job: list[Sighting]) -> str:
    first = job[0]
    lines = [f"job {first.job}, {len(job)} of {first.size} ranks: {words.plain(first.command)}"]
    lines.append(f"{'rank':>6}{'pid':>9}{'step':>9}{'for':>11}  where")
    for rank in job:
        step = "-" if rank.step is None else rank.step
        lines.append(
            f"{rank.rank:6}{rank.pid:9}{step:>9}{rank.seconds:9.1f} s  {words.doing(rank)}"
        )
        lines += [f"{'':8}{line}" for line in words.stacks_of(rank)]
    return "\n".join(lines)


def _as_json(job: list[Sighting], awaited: set[int]) -> dict[str, Any]:
    common = "job", "command", "size"
    ranks = [
        {name: value for name, value in rank._asdict().items() if name not in common}
        | {"workers": [{"pid": pid, "stack": stack} for pid, stack in rank.workers]}
        | {"awaited": rank.pid in awaited}
        for rank in job
    ]
    return {name: getattr(job[0], name) for name in common} | {"ranks": ranks}
