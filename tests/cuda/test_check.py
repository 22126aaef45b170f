"""`make gpu-check` answers in time, loses no failure, and goes on past what cannot run."""

import sys

import pytest

from tests.cuda import check, machine
from tests.cuda.check import BUILD, FAILED, NOT_RUN, PARTS, PASSED, Step
from tests.cuda.machine import ROOT

FAILS_AND_HANGS = """
import signal, sys, time
import pytest

def test_fails():
    print("what the rank said", file=sys.stderr)
    assert 6 * 7 == 41

def test_skips():
    pytest.skip("needs 9 GPUs")

def test_hangs():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(100)
"""


@pytest.fixture(autouse=True)
def _in_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check.lack.cache_clear()


def python(code, *needs):
    return Step(code, 60, [sys.executable, "-c", code], needs)


def test_each_part_ends_within_eight_minutes_with_the_build():
    for steps in PARTS.values():
        assert sum(step.seconds + check.GRACE_SECONDS for step in [BUILD, *steps]) < 8 * 60 - 20


def test_each_file_of_gpu_tests_is_in_one_part():
    named = [word for steps in PARTS.values() for step in steps for word in step.command]
    for path in {*ROOT.glob("tests/cuda/test_*.py")} - {ROOT / "tests/cuda/test_check.py"}:
        assert named.count(str(path.relative_to(ROOT))) == 1
    assert all((ROOT / word).exists() for word in named if word.endswith(".py"))


@pytest.mark.slow
def test_a_failure_is_printed_although_a_later_test_outlasts_the_part(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(check, "GRACE_SECONDS", 0.1)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (file := tmp_path / "test_it.py").write_text(FAILS_AND_HANGS)
    command = [*PARTS["interfaces"][1].command[:-1], file]
    verdicts = check.check({"one": [Step("hangs", 10, command)], "two": [python("pass")]})
    said = capfd.readouterr().out
    assert verdicts == [FAILED, PASSED] and "interrupted after 10 s" in said
    for words in "assert (6 * 7) == 41", "what the rank said", "needs 9 GPUs", "::test_hangs":
        assert words in said


def test_a_step_that_cannot_run_says_why_and_the_rest_go_on(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    steps = [python("print(6 * 7)", "sanitizer"), python("exit(3)"), python("pass")]
    assert check.check({"part": steps}) == [NOT_RUN, FAILED, PASSED]
    said = capfd.readouterr().out
    assert "could not run: compute-sanitizer was not found" in said and "42" not in said


@pytest.mark.parametrize(
    ("names", "code"), [(["good", "unmet"], 0), (["unmet"], 1), (["bad", "good"], 1), ([], 1)]
)
def test_it_succeeds_if_something_passed_and_nothing_failed(names, code, monkeypatch):
    parts = {"good": [python("pass")], "bad": [python("exit(1)")], "unmet": [python("", "nccl")]}
    monkeypatch.setattr(check, "PARTS", parts)
    monkeypatch.setattr(check, "BUILD", python("pass"))
    monkeypatch.setattr(check, "lack", lambda need: "no NCCL" * (need == "nccl"))
    assert check.main(names) == code


def test_a_wrong_name_or_the_want_of_a_gpu_is_said_before_anything_is_built():
    assert "The parts are links, training" in check.main(["link"])
    assert check.main([]) == "No part can run: torch sees no GPU."


def test_tests_over_nccl_are_skipped_where_torchs_own_backend_fails(monkeypatch):
    monkeypatch.setattr(machine, "ON_GPU", True)
    with pytest.raises(pytest.skip.Exception, match=r"own NCCL backend fails .* GPUs \[0, 0\]: \w"):
        machine.cards_for("NCCL", 2)
