"""Under torchrun, the launcher decides how many ranks there are."""

import os
import re
import signal
import subprocess
import time
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.distributed as dist

import fusedcomm
from fusedcomm.lightning.private.elastic import follow_torchrun
from fusedcomm.lightning.rescue.snapshots import Snapshot
from tests.support.jobs import Jobs, train
from tests.support.launchers import run_commands
from tests.support.models import Net, assert_replicas_match, launch
from tests.support.programs import ROOT
from tests.support.ranks import free_port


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
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    run_commands([([*torchrun, str(ROOT / "tests/apps/elastic.py"), str(tmp_path)], {}, tmp_path)])
    replicas, seen = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert [step for _, step, _ in seen[0]] in ([1, 2, 3, 4, 5], [2, 3, 4, 5], [3, 4, 5])
    assert_replicas_match(replicas, Jobs(pools, tmp_path).alone(2, Net))


class LosesARank(Net):
    def on_train_batch_start(self, *_):
        if (self.global_rank, self.global_step) == (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    def setup(self, stage):
        read = Snapshot.open
        Snapshot.open = lambda self: time.sleep(0.3) or read(self)  # for the launcher's SIGTERM


def test_a_rescue_outlasts_the_launcher_of_forked_ranks(tmp_path):
    def main(_):
        del os.environ["LOCAL_RANK"], os.environ["RANK"], os.environ["WORLD_SIZE"]
        with pytest.raises(torch.multiprocessing.ProcessExitedException, match="SIGKILL"):
            train(LosesARank(), tmp_path, 2, {"start_method": "fork", "rescue": tmp_path})

    launch(1, main)
    (file,) = tmp_path.glob("rescue-*")
    assert torch.load(file)["global_step"] in (1, 2, 3)


# These note what they are asked to run. Two nodes are the fewest that the manual's jobs accept.
STAND_INS = r"""
set -eu
note() { echo "${TORCH_DISABLE_SHARE_RDZV_TCP_STORE:-0} ${SLURM_PROCID:--} $*"; }
python() { note python "$@"; }
torchrun() { note torchrun "$@"; }
scontrol() { [ "$*" = "show hostnames node[1-2]" ] && printf 'first-host\nsecond-host\n'; }
srun() {
    while [[ $1 == --no-kill || $1 == --kill-on-bad-exit=0 || $1 == --wait=0 ]]; do shift; done
    SLURM_PROCID=0 "$@"
}
SLURM_JOB_NODELIST='node[1-2]' SLURM_JOB_ID=7
"""


def commands_of_the_manual():
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("rescue", "long-runs"))
    scripts = re.findall(r"```sh\n(.*?)```", pages, re.S) + re.findall(r"\n    (python .*)", pages)
    shell = (subprocess.check_output(["bash", "-c", STAND_INS + s], timeout=10) for s in scripts)
    return [line for output in shell for line in output.decode().splitlines() if "train.py" in line]


def on_two_ranks(line, folder):
    """The line as a command for each host, on loopback, and for one step."""
    hosts = 2 if "--nnodes" in line else 1
    line = line.replace("first-host:29400", f"127.0.0.1:{free_port()}")
    line = re.sub(r"(per-node |devices=)\d+", rf"\g<1>{2 // hosts}", line)
    own_store, task, *words = line.split()
    words[words.index("train.py")] = str(ROOT / "train.py")
    words += ["trainer.max_steps=1", "+trainer.limit_val_batches=0"]
    folder.mkdir()
    if "min_ranks" in line:  # which refuses forks
        place = {"MASTER_PORT": str(free_port())}
        yield from ((words, place | {"LOCAL_RANK": rank}, folder) for rank in "01")
        return
    words += ["strategy.start_method=fork"] * (words[0] == "python")
    for host in range(hosts):
        slurm = {"SLURM_NTASKS": "2", "SLURM_PROCID": str(host), "SLURM_JOB_NAME": "job"}
        environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": own_store}
        yield words, environment | (slurm if task != "-" else {}), folder


@pytest.mark.slow
def test_the_commands_of_the_manual_train(tmp_path):
    import examples.digits  # noqa: F401  once, for all ranks

    jobs = {tmp_path / str(n): line for n, line in enumerate(commands_of_the_manual())}
    assert len(jobs) == 7
    run_commands([each for folder, line in jobs.items() for each in on_two_ranks(line, folder)])
    for folder, line in jobs.items():
        saved = torch.load(folder / "outputs/checkpoints/last.ckpt")
        assert (saved["global_step"], saved["fusedcomm"]["world_size"]) == (1, 2), line
        assert (folder / "outputs/rescue").is_dir() == ("strategy.rescue" in line), line
