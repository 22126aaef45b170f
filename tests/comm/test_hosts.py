"""The layers above the backend on several hosts, and whole jobs that meet a fault."""

import re
from pathlib import Path

import pytest
import torch

import fusedcomm as fc
from benchmarks.namespaces import NotPermitted, torchrun
from fusedcomm.backend.world import world_communicator
from tests.comm.test_faults import PROMISE
from tests.support import models, ranks
from tests.support.models import Net, assert_replicas_match, fit, fit_alone
from tests.support.programs import ROOT, python
from tests.support.resume import BATCH, Chain, Leg, Program, Resumes, samples_seen
from tests.support.transports import SIZE, on_hosts
from tests.training.step.test_sharding import SHARDED, Large


@pytest.fixture
def spread(monkeypatch):
    """`spread(hosts)` puts the ranks of later Lightning jobs on these hosts."""

    def over(hosts):
        def run_ranks(size, function, **options):
            def checked(rank):
                result = function(rank)
                assert size == 1 or "gloo between" in world_communicator().describe()
                return result

            return ranks.run_ranks(size, checked, env=on_hosts(hosts), **options)

        monkeypatch.setattr(models, "run_ranks", run_ranks)

    return over


@pytest.mark.parametrize(
    ("hosts", "model", "options", "tolerance"),
    [
        ("aabb", Net, None, 1e-5),
        ("abc", Net, {"compression": "fp16"}, 1e-2),
        ("aab", Large, SHARDED, 1e-4),
    ],
)
def test_the_strategy_matches_one_process(spread, hosts, model, options, tolerance):
    spread(hosts)
    size = len(hosts)
    assert_replicas_match(fit(size, model, options), fit_alone(size, model), tolerance)


def test_training_with_adasum_matches_one_host(spread):
    want = fit(3, strategy={"op": "adasum"})[0]
    spread("aab")
    assert_replicas_match(fit(3, strategy={"op": "adasum"}), want)


HOSTS = {hosts: on_hosts(hosts) for hosts in ("aabb", "aab")}


@pytest.mark.slow
def test_a_job_resumes_on_other_hosts(pools, tmp_path):
    def over(hosts):
        return Resumes(pools, tmp_path, env=HOSTS[hosts])

    whole = over("aabb").run(Program, Leg(4), name="whole")
    first = over("aabb").run(Program, Leg(4, BATCH, 4))
    second = over("aab").run(Program, Leg(3, strategy={"split_batches": True}), resumes=True)
    chain = Chain(whole, [first, second])
    chain.assert_exact()
    assert chain.seen() == samples_seen(whole)


def adasum_of_noise(rank):
    generator = torch.Generator().manual_seed(rank)
    tensors = [torch.randn(n, generator=generator) + 0.3 for n in (1, 3, 100_001)]
    tensors.append(torch.randn(40, 30, generator=generator, dtype=torch.float64).t())
    with pytest.raises(ValueError, match=f"on rank {rank}: .*int64"):
        world_communicator().allreduce([torch.tensor([1])], "adasum")
    world_communicator().allreduce(tensors, "adasum", blocking=False).wait()
    return tensors


def test_adasum_equals_the_one_host_result(pools):
    want = pools(SIZE).run(adasum_of_noise)[0]
    got = pools(SIZE, env=on_hosts("abac")).run(adasum_of_noise)
    torch.testing.assert_close(got, [got[0]] * SIZE, rtol=0, atol=0)
    torch.testing.assert_close(got[0], want)


def reduce_many_chunks(rank):
    comm, count = world_communicator(), 7_000_003
    ramp = torch.arange(count) % 1001
    shared = comm.allocate(count, torch.float32, torch.device("cpu"))
    for tensor in shared, torch.empty(count, dtype=torch.int32):
        comm.allreduce([tensor.copy_(ramp + 2 * rank)], "average")
        assert tensor.eq(ramp + 3).all()
    files = re.findall(r"^(\w+)-(\w+) .*memfd", Path("/proc/self/maps").read_text(), re.M)
    return any(int(begin, 16) <= shared.data_ptr() < int(end, 16) for begin, end in files)


def test_a_bucket_is_in_its_hosts_shared_memory_and_is_reduced_chunk_by_chunk(pools):
    shared = pools(SIZE, env=on_hosts("abac")).run(reduce_many_chunks)
    assert shared == [True, False, True, False]


def named_ops_in_any_order(rank):
    fc.init()
    names = [*"abcd"][rank:] + [*"abcd"][:rank]
    handles = {n: fc.allreduce_async(torch.full((3,), ord(n) + rank + 0.0), name=n) for n in names}
    assert all(fc.synchronize(handles[n]).eq(ord(n) + 1.5).all() for n in names)
    assert fc.allgather(torch.full((rank,), rank)).tolist() == [1, 2, 2, 3, 3, 3]
    assert fc.broadcast(torch.tensor(rank), 3) == 3
    assert fc.broadcast_object({"from": rank}, 2) == {"from": 2}


def test_named_ops_are_negotiated_between_hosts(pools):
    pools(SIZE, env=on_hosts("abac")).run(named_ops_in_any_order)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.slow
def test_a_rank_killed_in_a_lightning_run_is_named_and_no_process_stays(victim, tmp_path):
    # This returns only when every process that holds the job's output has ended by itself.
    python(ROOT / "tests/apps/doomed.py", victim, tmp_path, cwd=tmp_path, succeeds=False, limit=90)
    killed = float((tmp_path / "killed").read_text())
    for rank in {0, 1, 2} - {victim}:
        raised, message = (tmp_path / f"rank{rank}").read_text().split(" ", 1)
        assert f"rank {victim} died" in message and float(raised) - killed < PROMISE


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """From five ranks under torchrun: three on one host and two on the other."""
    folder = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        try:
            torchrun([3, 2], ["-m", "tests.apps.two_hosts", str(folder)], limit=110)
        except NotPermitted as error:
            pytest.skip(str(error))
    return [torch.load(folder / f"rank{rank}") for rank in range(5)]


def test_ranks_find_out_which_of_them_share_memory(reports):
    for report in reports:
        assert re.fullmatch("shared memory.*gloo between 2 hosts", report["transport"])


def test_each_hosts_data_crosses_the_link_once(reports):
    crossed = reports[0]["bytes"]  # in tensors, both ways
    want = {"all_reduce": 2, "broadcast": 1, "all_gather": 5, "reduce_scatter": 5}
    assert {name: crossed[name] for name in want} == pytest.approx(want, rel=0.08)
    assert crossed["all_reduce"] < crossed["gloo"]


def test_a_cut_link_ends_in_a_timeout_that_names_the_other_host(reports):
    for report, others in zip(reports, ["3-4"] * 3 + ["0-2"] * 2, strict=True):
        assert f"ranks {others} did not arrive (ranks {others} gave no answer" in report["cut"]
