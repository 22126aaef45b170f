"""Results as tables and a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]


def size_name(size: int) -> str:
    unit = min(2, (size.bit_length() - 1) // 10)
    return f"{size / 1024**unit:.3g} {('B', 'KiB', 'MiB')[unit]}"


def collectives_table(rows: list[Row]) -> str:
    """Microseconds: the median, and half the distance between the quartiles."""
    who = list(dict.fromkeys(name for row in rows for name in row["seconds"]))
    lines = [
        [row["ranks"], row["dtype"], row["name"], size_name(row["bytes"])]
        + [_spread(row["seconds"].get(name), 1e6) for name in who]
        for row in rows
    ]
    return _table(["Ranks", "Type", "Collective", "Size", *(f"{name}, µs" for name in who)], lines)


def steps_table(rows: list[Row]) -> str:
    lines = [
        [
            row["ranks"],
            row["name"],
            who,
            _spread(timing, 1e3),
            f"{row['peak_bytes'][who] / 2**20:,.0f}",
        ]
        for row in rows
        for who, timing in row["seconds"].items()
    ]
    return _table(["Ranks", "Model", "Contender", "Step, ms", "Peak memory, MiB"], lines)


def plot_collectives(collectives: list[Row], path: Path) -> None:
    """The fewest ranks and the first dtype that were measured."""
    first = [r for r in collectives if r["name"] != "fused"]
    first = [r for r in first if (r["ranks"], r["dtype"]) == (first[0]["ranks"], first[0]["dtype"])]
    names = list(dict.fromkeys(row["name"] for row in first))
    rows = max(1, -(-len(names) // 3))
    figure = Figure(figsize=(14, 3.6 * rows), layout="constrained")
    colours: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        axes, cases = figure.add_subplot(rows, 3, number), [r for r in first if r["name"] == name]
        everyone = dict.fromkeys(who for row in cases for who in row["seconds"])
        for who in (each for each in everyone if "beside" not in each):
            points = [
                (r["bytes"], r["seconds"][who]["median"] * 1e6)
                for r in cases
                if who in r["seconds"]
            ]
            colour = colours.setdefault(who, f"C{len(colours)}")
            axes.loglog(*zip(*points, strict=True), marker=".", color=colour, label=who)
        axes.set(title=f"{name}, {cases[0]['ranks']} ranks", xlabel="bytes", ylabel="µs")
        axes.legend(fontsize="x-small", loc="upper left")
    figure.savefig(path, dpi=80)


def plot_steps(steps: list[Row], path: Path) -> None:
    models = steps[:4]
    figure = Figure(figsize=(1.4 + 2.2 * len(models), 1.5), layout="constrained")
    for number, row in enumerate(models, 1):
        axes = figure.add_subplot(1, len(models), number)
        shown = {"fusedcomm": "C0", "tuned ddp": "0.55", "ddp": "0.8"}
        times = [row["seconds"][who]["median"] * 1e3 for who in shown]
        bars = axes.barh(list(shown), times, color=list(shown.values()))
        axes.bar_label(bars, fmt=" {:,.1f}" if max(times) < 20 else " {:,.0f}")
        axes.set(xticks=[], xlim=(0, 1.3 * max(times)))
        axes.set_title(f"{row['name']}, ms a step", loc="left", fontsize="medium")
        axes.tick_params(left=False, labelleft=number == 1)
        axes.invert_yaxis()
        axes.set_frame_on(False)
    figure.savefig(path, dpi=100)


def _spread(timing: dict[str, float] | None, unit: float) -> str:
    if timing is None:
        return ""
    median, spread = timing["median"] * unit, (timing["high"] - timing["low"]) * unit / 2
    digits = int(median < 200)
    return f"{median:,.{digits}f} ± {spread:,.{digits}f}"


def _table(header: list[str], lines: list[list[Any]]) -> str:
    every = [header, ["---"] * len(header), *lines]
    return "".join("| " + " | ".join(map(str, cells)) + " |\n" for cells in every) if lines else ""
