"""Under torchrun, the launcher decides how many ranks there are."""

from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.distributed as dist

import fusedcomm
from fusedcomm.lightning.private.elastic import follow_torchrun
from tests.jobs import Jobs, train
from tests.models import Net, assert_replicas_match, launch
from tests.programs import ROOT, python


def _unequal_hosts(rank):
    host = rank // 2
    return {
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_RESTART_COUNT": str(host),
        "GROUP_RANK": str(host),
        "GROUP_WORLD_SIZE": "2",
        "LOCAL_RANK": str(rank % 2),
        "LOCAL_WORLD_SIZE": str(2 - host),
        "FUSEDCOMM_HOST": str(host),
    }


def _fit(rank, folder, devices):
    weights = train(model := Net(), folder, devices, num_nodes=5)
    return weights, (model.trainer.num_nodes, model.trainer.num_devices)


@pytest.mark.parametrize("devices", [1, 4])
def test_hosts_of_unequal_size_train_as_one_process_would(pools, tmp_path, devices):
    pool = pools(3, backend=None, env=_unequal_hosts)
    replicas, shapes = zip(*pool.run(_fit, tmp_path, devices), strict=True)
    assert shapes == ((2, 2), (2, 2), (2, 1))
    assert_replicas_match(replicas, Jobs(pools, tmp_path).alone(3, Net))


def _fabric(rank):
    fabric = lightning.Fabric(accelerator="cpu", strategy="fusedcomm")
    fabric.launch()
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(range(6), 2))
    return dist.get_world_size(), next(iter(loader)).tolist()


def test_fabric_follows_torchrun_too():
    assert launch(3, _fabric, env=_unequal_hosts) == [(3, [0, 3]), (3, [1, 4]), (3, [2, 5])]


def _init_twice(rank):
    for _ in range(2):
        fusedcomm.shutdown()
        fusedcomm.init(timeout=5)
    return fusedcomm.allgather_object(rank)


def test_init_joins_hosts_that_have_counted_other_restarts():
    assert launch(3, _init_twice, env=_unequal_hosts) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("chosen", "present", "taken"),
    [([0], 4, [0, 1]), ([3, 1, 2], 4, [3, 1]), ([2], 4, None), ([0], 1, None)],
)
def test_each_rank_gets_a_device_of_its_own_or_an_error(monkeypatch, chosen, present, taken):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("GROUP_WORLD_SIZE", "1")
    strategy = SimpleNamespace(
        parallel_devices=[torch.device("cuda", index) for index in chosen],
        accelerator=SimpleNamespace(auto_device_count=lambda: present),
        cluster_environment=lightning.fabric.plugins.environments.TorchElasticEnvironment(),
        global_rank=1,
    )
    if taken is None:
        with pytest.raises(ValueError, match="started 2 ranks on the host of rank 1"):
            follow_torchrun(strategy)
    else:
        follow_torchrun(strategy)
        assert [device.index for device in strategy.parallel_devices] == taken


def test_a_restarted_group_goes_on_and_reads_nothing_of_the_last_one(pools, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = ["--nproc-per-node=2", "--max-restarts=1", "-m", "tests.apps.elastic", tmp_path]
    python(*torchrun, *job, cwd=ROOT, limit=120)
    replicas, seen = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert [step for _, step, _ in seen[0]] == [3, 4, 5]
    assert_replicas_match(replicas, Jobs(pools, tmp_path).alone(2, Net))
