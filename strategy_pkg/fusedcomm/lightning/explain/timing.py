"""Where a fit's time goes, and which rank holds the others up."""

import statistics
from time import monotonic_ns
from typing import Any, NamedTuple

from lightning_utilities.core.rank_zero import rank_zero_info

from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.trace import held
from fusedcomm.lightning.explain.watch import log
from fusedcomm.options import Options
from fusedcomm.training.timeline import Timeline

# A rank is slow if it makes steps longer by this share, in so many stretches in a row.
_SLOW_BY, _SLOW_STRETCHES = 0.2, 3
STRETCH_SECONDS = 10.0
_FIRST_BATCHES, _MOST_BATCHES = 16, 1000  # between two comparisons of the ranks


class Times(NamedTuple):
    """One rank's sums over its training batches, in nanoseconds."""

    batches: int = 0
    whole: int = 0
    data: int = 0
    held: int = 0  # up in collectives

    @property
    def compute(self) -> int:
        return self.whole - self.data - self.held


def _since(now: list[Times], before: list[Times]) -> list[Times]:
    return [Times(*map(int.__sub__, *pair)) for pair in zip(now, before, strict=True)]


def _figures(ranks: list[Times]) -> dict[str, float]:
    """The slowest rank never waits for the others, so it is held up only by communicating.

    What the others count beyond that is waiting. The four shares add up to one.
    """
    shares = [rank.held / rank.whole for rank in ranks]
    slowest = ranks[number := shares.index(min(shares))]
    return {
        "data": statistics.fmean(rank.data / rank.whole for rank in ranks),
        "compute": statistics.fmean(rank.compute / rank.whole for rank in ranks),
        "communicating": min(shares),
        "waiting": statistics.fmean(shares) - min(shares),
        "batch_seconds": slowest.whole / slowest.batches / 1e9,
        "slowest_rank": number,
        "slowest_rank_data": slowest.data / slowest.whole,
    }


class Timing:
    """It counts while the trace is `following`."""

    def __init__(self, comm: Communicator, options: Options) -> None:
        self._comm, self.logs = comm, options.log_timing
        self._batches = self._whole = self._data = self._held = 0
        self._began = self._began_to_load = self._data_now = self._held_before = 0  # in this batch
        self._logged = self._compared = [Times()] * comm.size
        self._next_comparison = _FIRST_BATCHES
        self._slow: list[int | None] = []  # in the latest stretches
        self._named: set[int] = set()
        self._timeline = Timeline(comm, options.timeline) if options.timeline else None

    def batch_starts(self) -> None:
        self._began, self._held_before, self._data_now = monotonic_ns(), held.ns, 0

    def loading_starts(self) -> None:
        self._began_to_load = monotonic_ns() - held.ns  # a loader may communicate

    def loading_ends(self) -> None:
        self._data_now += monotonic_ns() - held.ns - self._began_to_load

    def batch_ends(self) -> None:
        """Now and then a collective."""
        if not self._began:
            return
        self._batches += 1
        self._whole += monotonic_ns() - self._began
        self._data += self._data_now
        self._held += held.ns - self._held_before
        self._began = 0
        if self._batches == self._next_comparison and self._comm.size > 1:
            self._compare(self._gather("the ranks' times"))

    def log_interval(self, loggers: list[Any], step: int) -> None:
        """A collective."""
        now = self._gather("the ranks' times")
        self._log(_since(now, self._logged), loggers, step)
        self._logged = now

    def report(self, trainer: Any) -> None:
        """A collective."""
        if self._timeline is not None:
            self._timeline.finish()
        ranks = self._gather("the end of training")
        if len(ranks) > 1 and all(rank.batches for rank in ranks):
            figures = _figures(ranks)
            rank_zero_info(
                f"fusedcomm: steps spent {figures['communicating']:.1%} of their time "
                f"communicating and {figures['waiting']:.1%} waiting for other ranks; the slowest "
                f"is rank {figures['slowest_rank']}"
            )
            self._log(ranks, trainer.loggers if self.logs else [], trainer.global_step)

    def close(self) -> None:
        if self._timeline is not None:
            self._timeline.salvage()

    def _gather(self, label: str) -> list[Times]:
        mine = self._batches, self._whole, self._data, self._held
        return [Times(*each) for each in allgather_object(self._comm, mine, label)]

    def _log(self, ranks: list[Times], loggers: list[Any], step: int) -> None:
        for logger in loggers if all(rank.batches for rank in ranks) else ():
            logger.log_metrics({f"fusedcomm/{k}": v for k, v in _figures(ranks).items()}, step)

    def _compare(self, now: list[Times]) -> None:
        """All ranks have the same figures, and so choose the same batch for the next time."""
        ranks, stretch = _since(now, self._compared), STRETCH_SECONDS * 1e9
        missing = stretch - ranks[0].whole
        batches = (missing if missing > 0 else stretch) * ranks[0].batches / ranks[0].whole
        self._next_comparison += min(_MOST_BATCHES, int(1.1 * batches) + 1)
        if missing > 0:
            return
        self._compared = now
        busy = [rank.data + rank.compute for rank in ranks]
        number = busy.index(max(busy))
        slowest, others = ranks[number], ranks[:number] + ranks[number + 1 :]
        usual = sorted(others, key=lambda rank: rank.data + rank.compute)[len(others) // 2]
        lost = busy[number] - usual.data - usual.compute
        delay = lost / (slowest.whole - lost)
        self._slow = [*self._slow, number if delay >= _SLOW_BY else None][-_SLOW_STRETCHES:]
        if self._slow.count(number) == _SLOW_STRETCHES and number not in self._named:
            self._named.add(number)
            if self._comm.rank == 0:
                log.warning(_slow_notice(number, delay, slowest, usual))


def _slow_notice(number: int, delay: float, slow: Times, usual: Times) -> str:
    def spent(rank: Times) -> str:
        data, compute = (part / rank.batches / 1e6 for part in (rank.data, rank.compute))
        return f"{data:.1f} ms on data and {compute:.1f} ms on compute"

    loads = slow.data - usual.data > slow.compute - usual.compute
    suspects = "its loader and its storage" if loads else "its device, and work that only it does"
    return (
        f"fusedcomm: rank {number} holds the others up, and steps take {delay:.0%} longer for it. "
        f"In each batch it spends {spent(slow)}, and a typical rank {spent(usual)}. "
        f"Look at {suspects}."
    )
