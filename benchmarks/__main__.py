"""python -m benchmarks: times fusedcomm in turns with its peers, and checks their results."""

import argparse
import importlib.util
import json
from pathlib import Path

from benchmarks import collectives, report, steps
from benchmarks.workloads import SETTINGS, WORKLOADS, read_case


def main() -> None:
    models = [
        name for name in WORKLOADS if name != "gpt2" or importlib.util.find_spec("transformers")
    ]
    models += [f"{name}+{setting}" for setting in SETTINGS for name in ("mlp", "transformer")]
    dtypes = ["float32", "bfloat16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument(
        "--collectives", nargs="*", choices=collectives.NAMES, default=collectives.NAMES
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=collectives.SIZES, help="in bytes")
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument(
        "--models", nargs="*", default=models, help="such as mlp+bf16, on the first --ranks"
    )
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--launches", type=int, default=steps.LAUNCHES, help="of each model")
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    args = parser.parse_args()
    if args.turns < 2 or args.launches < 1 or min(args.sizes) < 4:
        parser.error("--turns must be at least 2, --launches 1, and --sizes 4")
    for model in args.models:
        read_case(model)

    choices = {"names": args.collectives, "sizes": args.sizes, "dtypes": args.dtypes}
    timed = [
        row
        for ranks in (args.ranks if args.collectives else [])
        for row in collectives.run(ranks, turns=args.turns, **choices)
    ]
    trained = [steps.run(model, args.ranks[0], args.turns, args.launches) for model in args.models]
    tables = report.collectives_table(timed) + "\n" + report.steps_table(trained)
    print(tables)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps({"collectives": timed, "steps": trained}))
    (args.out / "results.md").write_text(tables, encoding="utf-8")
    report.plot_collectives(timed, args.out / "results.png")
    report.plot_steps(trained, args.out / "steps.png")


main()
