"""Times contenders in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

Timing = dict[str, float]


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    turns: int,
    turn_seconds: float,
    finish: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Each contender's seconds per call: the median over its turns, and their quartiles.

    A turn is a run of calls, and lasts as long as its slowest rank. `finish` waits for a device.
    """
    calls = {}
    for name, call in contenders.items():
        estimate = _turn(call, 1, finish)
        if estimate < turn_seconds:
            estimate = _turn(call, 3, finish)
        calls[name] = max(1, round(turn_seconds / estimate))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, call in contenders.items():
            samples[name].append(_turn(call, calls[name], finish))
    return {name: quartiles(times) for name, times in samples.items()}


def quartiles(times: list[float]) -> Timing:
    cuts = statistics.quantiles(times, method="inclusive")
    return dict(zip(("low", "median", "high"), cuts, strict=True))


def _turn(call: Callable[[], object], count: int, finish: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    finish()
    seconds = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
