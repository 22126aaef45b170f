"""The benchmark command works. What it measures is not judged here."""

import json

import pytest

from benchmarks import collectives, steps
from tests.support.programs import forked


@pytest.mark.slow
def test_every_contender_is_checked_timed_and_reported(tmp_path):
    choices = ["--ranks", 2, "--sizes", 2**17, "--dtypes", "float32", "--models", "cnn+accumulated"]
    names = [name for name in collectives.NAMES if name != "fused"]
    choices += ["--collectives", *names, "--turns", 2, "--launches", 1, "--out", tmp_path]
    table = forked("-m", "benchmarks", *choices)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["name"] for row in results["collectives"]] == names
    assert {"fusedcomm", "gloo", "bare loop"} <= set(results["collectives"][0]["seconds"])
    assert list(results["steps"][0]["seconds"]) == list(steps.CONTENDERS)
    assert (tmp_path / "results.md").read_text(encoding="utf-8") in table
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_cost_of_explaining_is_timed():
    output = forked("-m", "benchmarks.explaining", "--seconds", 0, "--steps", 4)
    assert "without it, and it adds" in output
