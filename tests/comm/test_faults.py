"""What the other ranks are told when one disagrees, dies, leaves or never comes."""

import os
import pickle
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fusedcomm import CommError, _core
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.network import watchdog
from tests.support.ranks import Pool, Raised, rank_outcomes, run_ranks
from tests.support.transports import SIZE, on_hosts, within_and_across_hosts

BAD = 3
GOOD = [0, 1, 2]
PROMISE = 2  # seconds from a death to the error


def assert_all_raise(outcomes, pattern):
    for outcome in outcomes:
        assert isinstance(outcome, Raised) and outcome.kind == "CommError", outcome
        assert re.search(pattern, outcome.message), outcome.message


def reduce(*shape, dtype=torch.float32, **options):
    return dist.all_reduce(torch.ones(shape or (8,), dtype=dtype), **options)


def after_start(hosts, offender, others, timeout=30, limit=PROMISE, bad=BAD, then=None):
    """What `others()` gives within `limit` seconds, while rank `bad` runs `offender()`."""
    with Pool(
        len(hosts),
        timeout=timeout,
        env=on_hosts(hosts),
        closure=lambda rank: offender() if rank == bad else others(),
    ) as pool:
        pool.run(ready)
        pool.start()
        if then:
            time.sleep(0.2)
            then(pool.pids)
        return pool.outcomes([rank for rank in range(len(hosts)) if rank != bad], limit)


def ready(rank):
    dist.barrier()


def die():
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def die_and_leave_a_child():
    """The child keeps the rank's sockets and memory, as a DataLoader worker does."""
    die() if os.fork() else idle()


def idle():
    time.sleep(60)


def kill(rank, number=signal.SIGKILL):
    return lambda pids: os.kill(pids[rank], number)


MISMATCHES = {
    "shape": (
        lambda odd: reduce(13, 17) if odd else reduce(17, 13),
        r"ranks 0-2 passed float32\[17, 13\], rank 3 passed float32\[13, 17\]",
    ),
    "large size": (lambda odd: reduce(900_000 if odd else 5), r"rank 3 passed float32\[900000\]"),
    "op": (
        lambda odd: reduce(op=dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "ranks 0-2 passed op sum, rank 3 passed op max",
    ),
    "collective": (lambda odd: dist.barrier() if odd else reduce(), "rank 3 called barrier"),
    "root": (lambda odd: dist.reduce(torch.ones(1), int(odd)), r"rank 3 .*\(reduce to rank 1\)"),
    "split": (
        lambda odd: dist.all_to_all_single(
            torch.empty(4 + odd), torch.ones(4), [1 + odd, 1, 1, 1], None
        ),
        r"rank 0 passed float32\[1\] from rank 0 to rank 3, rank 3 passed float32\[2\]",
    ),
}


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "aaab"])
def test_a_mismatch_is_explained_to_every_rank_and_again_by_later_calls(hosts, tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for call, pattern in MISMATCHES.values():
            dist.init_process_group("fusedcomm", store=store, rank=rank, world_size=SIZE)
            with pytest.raises(CommError, match=f"differs between ranks: .*{pattern}") as first:
                call(rank == BAD)
            with pytest.raises(CommError, match=re.escape(str(first.value))):
                reduce()
            dist.destroy_process_group()

    run_ranks(SIZE, body, backend=None, env=on_hosts(hosts))


@pytest.mark.parametrize("hosts", ["aab", "abb"])
def test_nobody_waits_for_word_from_a_host_that_is_gone(hosts, monkeypatch):
    def body(rank):
        dist.barrier()
        die() if hosts[rank] == "b" else reduce()

    monkeypatch.setattr(watchdog, "ANSWER_SECONDS", 1000)
    outcomes = rank_outcomes(3, body, range(hosts.count("a")), env=on_hosts(hosts), timeout=1000)
    assert_all_raise(outcomes, "connection to rank [12]")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_message_of_the_wrong_size_names_both_ends(hosts):
    def send():
        dist.send(torch.ones(5), 0, tag=4)

    outcomes = after_start(hosts, send, lambda: dist.recv(torch.empty(3), tag=4), bad=1)
    assert_all_raise(outcomes, "tag 4 .*rank 1 sent 5 values of float32, rank 0 expected 3 values")


def wait_for_many():
    works = [reduce(async_op=True) for _ in range(20)]
    works[-1].wait()


def poll():
    work = reduce(async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    assert not work.is_success()
    raise work.exception()


def wait_for_future():
    try:
        reduce(async_op=True).get_future().wait()
    except RuntimeError as error:  # torch keeps only the text
        raise CommError(str(error)) from None


WAITS = {
    "blocking": reduce,
    "asynchronous": wait_for_many,
    "polling": poll,
    "future": wait_for_future,
    "recv": lambda: dist.recv(torch.empty(1), BAD),
    "recv from any": lambda: dist.recv(torch.empty(1)),
    "send": lambda: dist.send(torch.empty(2**20), BAD),
}


@within_and_across_hosts
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_death_is_named_to_every_rank_that_waits(hosts, wait):
    assert_all_raise(after_start(hosts, die_and_leave_a_child, wait), "rank 3 died")


FAULTS = {
    "died": die_and_leave_a_child,
    "left": dist.destroy_process_group,
    "mismatch": lambda: reduce(3),
    "aborted": lambda: world_communicator().abort("Enough."),
    "absent": idle,
}


@within_and_across_hosts
@pytest.mark.parametrize("kind", FAULTS)
def test_every_rank_can_tell_what_went_wrong_and_where_without_reading(hosts, kind):
    def fault():
        with pytest.raises(CommError) as caught:
            reduce()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert copy.args == (str(caught.value),) == (str(world_communicator().failure()),)
        return copy.fault.kind, copy.fault.ranks, copy.fault.call

    timeout = 1 if kind == "absent" else 30
    outcomes = after_start(hosts, FAULTS[kind], fault, timeout=timeout, limit=10)
    for found, ranks, call in outcomes:
        assert (found, ranks) == (kind, [BAD]) and (kind == "aborted" or call == "all_reduce #3")


@pytest.mark.parametrize(("hosts", "bad"), [("aaaa", 0), ("aabb", 2), ("aabb", 1), ("aaab", 3)])
def test_a_death_in_the_middle_of_a_collective_is_named(hosts, bad):
    def forever():
        tensor = torch.zeros(2**21)
        while True:
            dist.all_reduce(tensor)

    outcomes = after_start(hosts, forever, forever, bad=bad, then=kill(bad))
    assert_all_raise(outcomes, f"rank {bad} (died|broke)")


def test_a_host_hears_of_its_own_death_while_it_waits_for_a_slow_host():
    def body(rank):
        return reduce() if rank >= 2 else idle()

    with Pool(SIZE, env=on_hosts("aabb"), closure=body) as pool:
        pool.run(ready)
        pool.start()
        time.sleep(0.3)
        os.kill(pool.pids[BAD], signal.SIGKILL)
        assert_all_raise(pool.outcomes([2], PROMISE), "rank 3 died")


@within_and_across_hosts
def test_a_death_fails_only_the_groups_that_it_was_in(hosts):
    def body(rank):
        with_it, without = dist.new_group([1, 2, BAD]), dist.new_group(GOOD)
        dist.barrier()
        if rank == BAD:
            die()
        if rank > 0:
            with pytest.raises(CommError, match=r"rank 3 (died|broke)"):
                reduce(group=with_it)
        dist.all_reduce(total := torch.ones(1), group=without)
        return int(total)

    assert rank_outcomes(SIZE, body, GOOD, env=on_hosts(hosts)) == [3, 3, 3]


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "aaab"])
@pytest.mark.parametrize("wait", ["blocking", "recv"])
def test_a_rank_that_left_early_is_named(hosts, wait):
    outcomes = after_start(hosts, dist.destroy_process_group, WAITS[wait])
    assert_all_raise(outcomes, "rank 3 closed the group or exited without making this call")


@within_and_across_hosts
def test_ranks_that_have_finished_do_not_disturb_the_rest(hosts):
    def body(rank):
        if rank in (1, 3):
            dist.send(torch.tensor([rank]), 0)
            return dist.destroy_process_group()
        time.sleep(0.3 if rank == 0 else 1.2)
        if rank == 2:
            return dist.send(torch.tensor([rank]), 0)
        return sorted(dist.recv(torch.tensor([0])) for _ in range(3))

    assert run_ranks(SIZE, body, env=on_hosts(hosts))[0] == [1, 2, 3]


@within_and_across_hosts
@pytest.mark.parametrize("wait", ["blocking", "recv"])
def test_a_timeout_names_the_absent_rank_and_its_last_call(hosts, wait):
    outcomes = after_start(hosts, idle, WAITS[wait], timeout=1.5, limit=10)
    pattern = r"timed out on rank \d after 1.5 s: rank 3 did not arrive"
    assert_all_raise(outcomes, pattern + r" \(rank 3 last entered barrier #2\)")


def test_a_stopped_rank_on_another_host_is_named():
    stop = kill(BAD, signal.SIGSTOP)
    outcomes = after_start("aaab", idle, reduce, timeout=1.5, limit=10, then=stop)
    assert_all_raise(outcomes, r"rank 3 did not arrive \(rank 3 gave no answer")


def parts(count=2**18):
    return [[torch.ones(count)] for _ in range(SIZE)]


STARTS = {
    "all_reduce": lambda comm: comm.allreduce(parts()[0], blocking=False),
    "all_reduce, which the others can finish": lambda comm: comm.allreduce(
        parts(1)[0], blocking=False
    ),
    "broadcast": lambda comm: comm.broadcast(parts()[0], BAD, blocking=False),
    "all_gather": lambda comm: comm.allgather(parts(), parts()[0], blocking=False),
    "reduce_scatter": lambda comm: comm.reduce_scatter(parts()[0], parts(), blocking=False),
    "all_to_all": lambda comm: comm.alltoall(parts(), parts(), blocking=False),
    "barrier": lambda comm: comm.barrier(blocking=False),
    "send": lambda comm: (
        comm.send(parts()[0][0], 0) if comm.rank == BAD else comm.recv(parts()[0][0], BAD)
    ),
    "recv": lambda comm: (
        comm.recv(parts()[0][0], 0) if comm.rank == BAD else comm.send(torch.ones(2**23), BAD)
    ),
}


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "aaab"])
def test_a_rank_that_is_stopped_inside_a_call_is_said_to_be(hosts, tmp_path):
    # Alone on its host, it has no witness, and has told the others only of its collectives.
    kinds = [kind for kind in STARTS if hosts != "aaab" or kind not in ("send", "recv")]

    def said(kind, comm):
        handle = STARTS[kind](comm)
        with pytest.raises(CommError) as caught:
            if kind == "all_gather" and not handle.wait(1):  # a wait with a limit of its own
                raise CommError(handle.explain_delay(1))
            handle.wait()
            comm.barrier()
        return caught.value

    def body(rank):
        channels = [world_communicator().new_channel() for _ in kinds]
        if rank == BAD:
            _unfinished = [STARTS[kind](comm) for kind, comm in zip(kinds, channels, strict=True)]
            time.sleep(0.4)
            (tmp_path / "stopping").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        while not (tmp_path / "stopping").exists():
            time.sleep(0.02)
        time.sleep(0.1)
        with ThreadPoolExecutor(len(kinds)) as threads:
            mine = [kind for kind in kinds if rank == 0 or kind not in ("send", "recv")]
            return dict(zip(mine, threads.map(said, mine, channels), strict=True))

    for errors in rank_outcomes(SIZE, body, GOOD, timeout=2, env=on_hosts(hosts)):
        for kind, error in errors.items():
            assert f"rank 3 is stopped inside {kind.split(',')[0]}" in str(error), kind
            assert (error.fault.kind, error.fault.ranks) == ("stalled", [BAD])


@within_and_across_hosts
def test_a_rank_that_waits_inside_another_call_is_not_said_to_be_stopped(hosts):
    def receive():
        time.sleep(0.4)  # or its own timeout might be the first to run out
        dist.recv(torch.empty(1), 0)

    outcomes = after_start(hosts, receive, reduce, timeout=1, limit=10)
    assert_all_raise(outcomes, r"rank 3 did not arrive \(rank 3 last entered recv\)")


@within_and_across_hosts
def test_a_slow_rank_is_not_taken_for_a_dead_one(hosts):
    def body(rank):
        work = dist.all_reduce(total := torch.ones(1), async_op=True) if rank != BAD else None
        time.sleep(1)
        absent = world_communicator().absent_ranks()
        if rank == BAD:
            os.kill(os.getpid(), signal.SIGSTOP)
            work = dist.all_reduce(total := torch.ones(1), async_op=True)
        work.wait()
        return int(total), absent

    with Pool(SIZE, env=on_hosts(hosts), closure=body) as pool:
        pool.run(ready)
        pool.start()
        os.waitpid(pool.pids[BAD], os.WUNTRACED)
        time.sleep(PROMISE + 0.2)
        os.kill(pool.pids[BAD], signal.SIGCONT)
        assert pool.outcomes() == [(SIZE, [BAD])] * 3 + [(SIZE, [])]


@within_and_across_hosts
def test_a_barrier_with_a_timeout_of_its_own_names_the_absent(hosts):
    def wait():
        dist.group.WORLD.monitored_barrier(timedelta(seconds=0.5))

    outcomes = after_start(hosts, idle, wait, limit=10)
    assert_all_raise(outcomes, r"after 0.5 s: rank 3 did not arrive \(rank 3 last entered barrier")


@within_and_across_hosts
@pytest.mark.parametrize("wait", ["blocking", "recv"])
def test_ctrl_c_ends_a_wait(hosts, wait):
    outcomes = after_start(
        hosts, idle, WAITS[wait], then=kill(0, signal.SIGINT), timeout=1.5, limit=10
    )
    assert outcomes[0].kind == "KeyboardInterrupt"
    assert_all_raise(outcomes[1:], "interrupted" if wait == "blocking" else "interrupted|timed out")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_forked_child_can_neither_use_nor_close_the_group(hosts):
    def body(rank):
        if (child := os.fork()) == 0:
            try:
                reduce()
            except CommError as error:
                world_communicator().close()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(2)
        status = os.waitpid(child, 0)[1]
        dist.all_reduce(total := torch.ones(1))
        return status, int(total)

    assert run_ranks(2, body, env=on_hosts(hosts)) == [(0, 2)] * 2


def test_too_many_operations_in_flight_are_refused():
    def body(rank):
        if rank == 0:
            with pytest.raises(ValueError, match="at most 65536 operations can be in flight"):
                for _ in range(_core.MAX_IN_FLIGHT + 2):
                    world_communicator().barrier(blocking=False)

    run_ranks(2, body)
