"""`fusedcomm status`, and what others can learn of a job."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fusedcomm.watch import board, host, lookout, stacks
from fusedcomm.watch.processes import memory_file
from tests.support.programs import python
from tests.support.ranks import Pool, run_ranks
from tests.support.troubles import STEP, job, wait_for


def status(*arguments):
    program = (
        "import sys; from fusedcomm.__main__ import main; main(); "
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    return python("-c", program, "status", *arguments)


def ranks_of(pids):
    jobs = json.loads(status("--json"))["jobs"]
    return next((job["ranks"] for job in jobs if [r["pid"] for r in job["ranks"]] == pids), [])


def test_it_shows_each_rank_and_the_stack_of_the_one_that_holds_the_gil(tmp_path):
    with job("gil", 1, "aa", tmp_path) as running:
        states = ["waiting", "holding the GIL"]
        wait_for(lambda: [rank.state for rank in host.look(running.pids)] == states)
        (waiting, stuck), text = ranks_of(running.pids), status()
    assert [(r["step"], r["awaited"]) for r in (waiting, stuck)] == [(STEP, False), (STEP, True)]
    assert waiting["call"].startswith("all_reduce (the end of backward") and not waiting["stack"]
    assert stuck["stack"][-1].endswith(" in training_step") and stuck["seconds"] >= 2
    assert re.search(
        rf" 0 +{running.pids[0]} +{STEP} +[\d.]+ s  waiting in all_reduce.*\n"
        rf" +1 +{running.pids[1]} +{STEP} +[\d.]+ s  holding the GIL.*\n(.*\n)* .* training_step\n",
        text,
    )
    assert not ranks_of(running.pids)


def pose_as_a_rank(_):
    global kept
    threads = {"thread": threading.get_ident(), "writer": threading.get_native_id()}
    kept = board.Board(board.Entry("job", "\x1b[2Jtrain.py\n", 0, 1, **threads))
    stacks.offer(as_rank=True)


@pytest.fixture(scope="module")
def rank():
    with Pool(1, backend=None) as pool:
        pool.run(pose_as_a_rank)
        yield pool.pids[0]


def test_a_command_stays_text(rank):
    assert "job job, 1 of 1 ranks: \\x1b[2Jtrain.py\\n\n" in status()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_can_read_nothing(rank):
    def as_nobody(_):
        before = len(host.look([rank]))
        os.setuid(65534)
        return before, host.look([rank], with_stacks=True), stacks.are_offered(rank)

    assert run_ranks(1, as_nobody, backend=None) == [(1, [], False)]


@pytest.mark.parametrize(("name", "knows_secret"), [("job", True), ("job", False), ("other", True)])
def test_a_lookout_tells_only_of_its_job_and_only_with_the_secret(rank, name, knows_secret):
    process, address = lookout.start("127.0.0.1", name)
    try:
        asked = address if knows_secret else address._replace(secret="0" * 32)
        seen = [each.pid for each in lookout.ask(asked, "look", [rank])]
    finally:
        process.kill()
        process.wait(5)
    assert seen == [rank] * (name == "job" and knows_secret)


def test_a_worker_reads_no_frames_of_its_other_threads_which_could_crash_it():
    def as_a_worker(_):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        stack = stacks.read(os.getpid(), os.getpid())
        return stack, Path(memory_file(os.getpid(), "fusedcomm-stacks")).read_text()

    def as_a_rank(_):
        pose_as_a_rank(_)
        return run_ranks(1, as_a_worker, backend=None)[0]

    ((stack, written),) = run_ranks(1, as_a_rank, backend=None)
    assert any(frame.endswith(" in as_a_worker") for frame in stack)
    assert "threading.py" not in written


def test_ranks_that_are_all_stuck_show_their_stacks(rank):
    assert ranks_of([rank])[0]["stack"]


def test_a_worker_that_is_spawned_offers_its_stack_too():
    # torch loads fusedcomm, and this is what of torch that needs.
    program = "import sys; sys.modules['torch'] = sys; import fusedcomm; print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"FUSEDCOMM_WATCHED": "1"}
    with subprocess.Popen([sys.executable, "-uc", program], env=environment, **pipes) as worker:
        worker.stdout.readline()
        stack = stacks.read(worker.pid, worker.pid)
        worker.send_signal(signal.SIGKILL)
    assert stack == ['File "<string>", line 1 in <module>']
