"""A rank that is stuck, dies or raises, as the person who reads the job's output sees it."""

import json
import re
import socket
import threading

import pytest
from torch.utils.data import DataLoader

from fusedcomm.backend.world import world_communicator
from fusedcomm.lightning.explain.failures import describe
from fusedcomm.watch.processes import children_by_parent, is_stopped
from tests.support.models import Net, make_trainer, samples
from tests.support.ranks import rank_outcomes
from tests.support.troubles import STEP, has_ended, job, wait_for

HOST = re.escape(socket.gethostname())


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_one_notice_shows_a_stuck_loader_and_another_line_its_end(tmp_path, hosts):
    with job("loader", 1, hosts, tmp_path, notice=1.5) as running:
        notice = wait_for(lambda: "fusedcomm: waiting" in (said := running.output()) and said)
        (tmp_path / "go").touch()
        running.wait()
    worker = (tmp_path / "worker").read_text()
    assert re.search(
        r"waiting for rank 1 for \d+ s: ranks 0, 2 in all_reduce \(the end of backward.*\n"
        rf"  rank 1 \(pid {running.pids[1]} on {HOST}\) in step {STEP}, for \d+ s: running.*\n"
        r"(    File .*\n)*    File .*dataloader.py.* in __next__\n(    File .*\n)*"
        rf"    its worker, pid {worker}:\n +File .*troubles.py.* in __getitem__\n",
        notice,
    ), notice
    said = running.output()
    assert said.count("fusedcomm: waiting") == said.count("the wait for rank 1 ended after") == 1
    assert not list(tmp_path.glob("error*"))


@pytest.mark.parametrize(
    ("trouble", "victim", "hosts", "seen"),
    [
        ("gil", 0, "abb", r"holding the GIL.*\n(    File .*\n)*    File .* in training_step\n"),
        ("loader", 1, "aaa", r"running.*\n(    .*\n)* +File .* in __getitem__\n"),
        ("SIGSTOP", 2, "aab", "stopped"),
    ],
    ids=["the GIL on its own host", "a loader", "stopped on its own host"],
)
def test_a_timeout_tells_the_stack_once_ends_all_and_keeps_the_trace(
    tmp_path, trouble, victim, hosts, seen
):
    trace = tmp_path / "trace.json"
    trace.write_text('{"traceEvents": [{"pid": "of an earlier run"}]}')
    with job(trouble, victim, hosts, tmp_path, timeout=3, timeline=trace) as running:
        wait_for(lambda: trouble != "loader" or (tmp_path / "worker").exists())
        wait_for(lambda: list(tmp_path.glob("error*")))
        children = [child for pid in running.pids for child in children_by_parent().get(pid, ())]
        running.wait()
        if trouble == "loader":
            children.append(int((tmp_path / "worker").read_text()))
        wait_for(lambda: all(map(has_ended, children)), 5)
    said, survivors = running.output(), {0, 1, 2} - {victim}
    stack = rf"rank {victim} \(pid {running.pids[victim]} on {HOST}\) in step {STEP}, .* s: {seen}"
    assert len(re.findall(stack, said)) == said.count("timed out") == 1, said
    assert "Traceback" not in said and said.count(f"ends because of rank {victim}.") == 1
    assert any(re.search(stack, running.error(rank) + "\n") for rank in survivors)
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event["pid"] for event in events} == survivors
    for rank in survivors:
        assert max(event.get("dur", 0) for event in events if event["pid"] == rank) > 2e6


def test_under_spawn_the_stuck_rank_is_left_for_the_parent_but_its_worker_is_not(tmp_path):
    with job("loader", 1, "aa", tmp_path, spawned=True, timeout=2) as running:
        wait_for(lambda: has_ended(running.pids[0]))
        wait_for(lambda: has_ended(int((tmp_path / "worker").read_text())), 5)
        assert is_stopped(running.pids[1]) and "in __getitem__" in running.error(0)


@pytest.mark.parametrize(("hosts", "saves"), [("aab", False), ("aaa", True)])
def test_an_exception_is_printed_once_on_each_host_and_reaches_all_as_text(tmp_path, hosts, saves):
    with job("raises", 1, hosts, tmp_path, saves=saves) as running:
        running.wait()
    cause = r"it raised ValueError: label 17 is \\x1b\[2J out of range \(.*troubles.py, line \d+\)"
    assert all(re.search(cause, running.error(rank)) for rank in (0, 2))
    said = running.output()
    assert said.count("Traceback") == 1 and said.count("ValueError: label") == len(set(hosts))
    assert "fusedcomm: rank 0 ends because of rank 1.\n" in said


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        # As a DataLoader passes on its worker's, with the cause last.
        (ValueError("Caught in a worker.\n" + "  标签\n" * 500 + "no photo"), "Caught.*no photo$"),
        (SyntaxError("no colon", ("config.py", 1, 1, "if a")), "SyntaxError: no colon"),
    ],
)
def test_the_cause_reaches_the_others_from_any_text(error, cause):
    def program(rank):
        comm = world_communicator()
        comm.barrier()
        return comm.abort(describe(error)) if rank else comm.barrier()

    assert re.search(cause, rank_outcomes(2, program)[0].message)


def test_a_death_is_told_once_and_without_a_traceback(tmp_path):
    with job("SIGKILL", 0, "aaa", tmp_path) as running:
        running.wait()
    said = running.output()
    assert said.count("rank 0 died") == said.count("ends because of rank 0") == 1
    assert "Traceback" not in said


class Fails(Net):
    def on_train_epoch_end(self):
        raise ValueError("on all ranks")


def fail_and_go_on(rank):
    threads = threading.active_count()
    with pytest.raises(ValueError, match="on all ranks"):
        make_trainer(2).fit(Fails(), DataLoader(samples(8), 2))
    trainer = make_trainer(2)
    trainer.fit(Net(), DataLoader(samples(8), 2))
    return trainer.global_step, threading.active_count() - threads


def test_a_program_that_catches_its_error_goes_on_and_no_thread_stays(pools):
    assert pools(2).run(fail_and_go_on) == [(4, 0)] * 2
