"""python -m benchmarks [--ranks 2 4 8] [--turns 15]"""

import argparse

from benchmarks import allreduce
from benchmarks.launch import on_ranks
from benchmarks.turns import Timing


def _microseconds(timing: Timing) -> str:
    return "{:,.1f} ({:,.1f} to {:,.1f})".format(
        *(timing[k] * 1e6 for k in ("median", "low", "high"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times fusedcomm in turns with its peers.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    print("| Ranks | Size | fusedcomm, µs | gloo, µs | Speed-up |\n|---|---|---|---|---|")
    for ranks in args.ranks:
        for size, times in on_ranks(ranks, allreduce.measure, args.turns).items():
            ours, gloo = times["fusedcomm"], times["gloo"]
            cells = [ranks, size, _microseconds(ours), _microseconds(gloo)]
            cells.append(f"{gloo['median'] / ours['median']:.1f}x")
            print("|", " | ".join(map(str, cells)), "|", flush=True)


main()
