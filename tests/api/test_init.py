"""Starting under each launcher, and the examples as their users run them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.support.programs import ROOT, forked
from tests.support.ranks import free_port, run_ranks

BIN = Path(sys.executable).parent
TORCHRUN = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
# The variables for the rank, the size, and the number of ranks on this host or of hosts.
LAUNCHERS = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"),
}


def pretend(launcher, rank, hosts=1):
    for name in TORCHRUN:
        del os.environ[name]
    if launcher is not None:
        values = rank, 2, hosts if launcher == "srun" else 2 // hosts
        os.environ.update(zip(LAUNCHERS[launcher], map(str, values), strict=True))


@pytest.mark.parametrize("launcher", ["torchrun", *LAUNCHERS])
def test_init_works_again_after_shutdown(launcher, tmp_path):
    def restart(rank):
        if launcher != "torchrun":
            pretend(launcher, rank)
        for _ in range(3):
            assert not fc.is_initialized() and not dist.is_initialized()
            pair = fc.ProcessSet([1])
            with mock.patch("tempfile.tempdir", str(tmp_path)):
                fc.init(process_sets=[pair])
            fc.init()
            assert (fc.rank(), fc.size(), fc.local_rank(), fc.local_size()) == (rank, 2, rank, 2)
            assert (fc.cross_rank(), fc.cross_size(), pair.included()) == (0, 1, rank == 1)
            assert fc.allgather_object(rank) == [0, 1]
            fc.shutdown()

    run_ranks(2, restart, backend=None)


def test_a_world_size_that_a_batch_script_exported_does_not_pass_for_torchrun(tmp_path):
    def body(rank):
        pretend("srun", rank)
        os.environ["WORLD_SIZE"] = "2"
        with mock.patch("tempfile.tempdir", str(tmp_path)):
            fc.init()
        return fc.allgather_object(rank)

    assert run_ranks(2, body, backend=None) == [[0, 1]] * 2


def test_without_a_launcher_a_process_is_alone():
    def alone(rank):
        pretend(None, rank)
        os.environ["SLURM_PROCID"] = "0"  # as in a batch script
        with pytest.raises(ValueError, match=r"call init\(\)"):
            fc.rank()
        fc.init()
        return fc.size(), fc.allreduce(torch.tensor(5.0), op=fc.Adasum).item(), fc.join()

    assert run_ranks(1, alone, backend=None) == [(1, 5, 0)]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_on_several_hosts_the_error_names_what_is_missing(launcher):
    def lost(rank):
        pretend(launcher, rank, hosts=2)
        os.environ["MASTER_PORT"] = "1"
        with pytest.raises(RuntimeError, match=f"started by {launcher}.* Set MASTER_ADDR on"):
            fc.init()

    run_ranks(1, lost, backend=None)


@pytest.mark.parametrize("backend", ["fusedcomm", "gloo"])
def test_init_joins_an_existing_group_and_leaves_it_running(backend):
    def guest(rank):
        with mock.patch("socket.gethostname", return_value="ab"[rank == 2]):
            fc.init()
        places = fc.local_rank(), fc.local_size(), fc.cross_rank(), fc.cross_size()
        total = fc.allreduce(torch.tensor(rank), op=fc.Sum)
        fc.shutdown()
        dist.all_reduce(total)
        return places, total.item()

    expected = [((0, 2, 0, 2), 9), ((1, 2, 0, 1), 9), ((0, 1, 1, 2), 9)]
    assert run_ranks(3, guest, backend=backend) == expected


def test_init_joins_a_running_trainer(tmp_path):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            fc.init()
            self.ranks = fc.allgather_object(self.global_rank)
            return fc.allgather(self.layer(batch)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(rank):
        module = Module()
        options = {"accelerator": "cpu", "devices": 2, "barebones": True, "max_steps": 2}
        trainer = pl.Trainer(strategy="fusedcomm", default_root_dir=tmp_path, **options)
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(8, 1)))
        return module.ranks

    assert run_ranks(2, fit, backend=None) == [[0, 1], [0, 1]]


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
@pytest.mark.slow
def test_the_horovod_style_example_learns(launcher, tmp_path):
    script = [ROOT / "examples" / "horovod_style.py", "--epochs=2"]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [BIN / "torchrun", *address, "--nproc-per-node=2", *script]
    else:
        options = ["--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "-np", "2"]
        command = [BIN / "mpirun", *options, sys.executable, *script, "--adasum"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=env)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"on 2 ranks: test accuracy (\S+)", done.stdout)[1]) > 0.85


@pytest.mark.slow
def test_the_scaling_example_prints_a_table_and_draws_a_plot(tmp_path):
    options = f"--ranks 2 --rates 0.02 --seeds 1 --epochs 1 --plot {tmp_path / 'plot.png'}"
    table = forked(ROOT / "examples/adasum_scaling.py", *options.split())
    accuracies = re.findall(r"\| 0.02 \| \w+ \| (\S+) \|", table)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 60
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
