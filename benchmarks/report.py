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


def plot(collectives: list[Row], steps: list[Row], path: Path) -> None:
    """The fewest ranks and the first dtype that were measured."""
    first = [r for r in collectives if r["name"] != "fused"]
    first = [r for r in first if (r["ranks"], r["dtype"]) == (first[0]["ranks"], first[0]["dtype"])]
    names, models = list(dict.fromkeys(row["name"] for row in first)), steps[:3]
    rows = max(1, -(-(len(names) + len(models)) // 3))
    figure = Figure(figsize=(14, 3.6 * rows), layout="constrained")
    colours: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        axes, cases = figure.add_subplot(rows, 3, number), [r for r in first if r["name"] == name]
        for who in dict.fromkeys(who for row in cases for who in row["seconds"]):
            points = [
                (r["bytes"], r["seconds"][who]["median"] * 1e6)
                for r in cases
                if who in r["seconds"]
            ]
            colour = colours.setdefault(who, f"C{len(colours)}")
            axes.loglog(*zip(*points, strict=True), marker=".", color=colour, label=who)
        axes.set(title=f"{name}, {cases[0]['ranks']} ranks", xlabel="bytes", ylabel="µs")
        axes.legend(fontsize="x-small", loc="upper left")
    for number, row in enumerate(models, len(names) + 1):
        axes = figure.add_subplot(rows, 3, number)
        bars = {who: timing["median"] * 1e3 for who, timing in reversed(row["seconds"].items())}
        shades = ["C0" if who.startswith("fusedcomm") else "C7" for who in bars]
        axes.barh(list(bars), list(bars.values()), color=shades)
        axes.set(title=f"{row['name']} step, {row['ranks']} ranks", xlabel="ms")
    figure.savefig(path, dpi=80)


def _spread(timing: dict[str, float] | None, unit: float) -> str:
    if timing is None:
        return ""
    median, spread = timing["median"] * unit, (timing["high"] - timing["low"]) * unit / 2
    digits = int(median < 200)
    return f"{median:,.{digits}f} ± {spread:,.{digits}f}"


def _table(header: list[str], lines: list[list[Any]]) -> str:
    every = [header, ["---"] * len(header), *lines]
    return "".join("| " + " | ".join(map(str, cells)) + " |\n" for cells in every) if lines else ""
