"""Every way of starting a job ends with DDP's weights, with no import of ours."""

import os
import runpy
import sys

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.models import Net, assert_replicas_match, assert_same, launch, samples, weights
from tests.support.programs import ROOT, python
from tests.support.ranks import free_port

JOB = ROOT / "tests/apps/job.py"
pytestmark = pytest.mark.timeout(300)


def results(folder, backend="fusedcomm"):
    backends, states, options = zip(
        *(torch.load(folder / f"rank{r}.pt") for r in (0, 1)), strict=True
    )
    assert backends == (backend,) * 2
    return states, options


def run_in_ranks(way, strategy, folder, **options):
    """As a launcher would, but without starting Python again."""

    def body(rank):
        sys.argv = [str(JOB), way, strategy, str(folder)]
        if "SLURM_PROCID" in os.environ or strategy.endswith("notebook"):
            for name in "RANK", "LOCAL_RANK", "WORLD_SIZE":
                del os.environ[name]
        runpy.run_path(str(JOB), run_name="__main__")

    launch(1 if strategy.endswith("notebook") else 2, body, **options)


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    run_in_ranks("plain", "ddp", folder)
    return results(folder, "gloo")[0][0]


@pytest.mark.parametrize(
    ("way", "name"), [("standalone", "fusedcomm"), ("plain", "fusedcomm_spawn")]
)
def test_a_script_starts_its_own_ranks(ddp, tmp_path, way, name):
    python(JOB, way, name, tmp_path)
    assert_replicas_match(results(tmp_path)[0], ddp)


def test_a_notebook_forks_its_ranks(ddp, tmp_path):
    run_in_ranks("plain", "fusedcomm_notebook", tmp_path)
    assert_replicas_match(results(tmp_path)[0], ddp)


def test_lightning_cli_passes_options(ddp, tmp_path):
    run_in_ranks("cli", "fusedcomm.FusedCommStrategy", tmp_path)
    states, options = results(tmp_path)
    assert_replicas_match(states, ddp)
    assert "fusion_threshold_mb=7" in options[1] and "seconds=60" in options[1]


def test_slurm_gives_the_ranks(ddp, tmp_path):
    def slurm(rank):
        job = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "JOB_NAME": "job", "JOB_ID": 1, "NODEID": 0}
        return {f"SLURM_{k}": str(v) for k, v in (job | {"PROCID": rank, "LOCALID": rank}).items()}

    run_in_ranks("plain", "fusedcomm", tmp_path, env=slurm)
    assert_replicas_match(results(tmp_path)[0], ddp)


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank_and_loses_nothing(ddp, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    output = python(
        *torchrun, f"--master-port={free_port()}", JOB, "elastic", "fusedcomm", tmp_path
    )
    assert "resuming on 2 ranks at epoch 1, sample 8" in output
    assert_replicas_match(results(tmp_path)[0], ddp)


def test_fabric_trains_accumulates_and_saves_as_under_ddp(tmp_path):
    def run(strategy):
        def body(rank):
            fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2)
            fabric.launch()
            net = Net(seed=rank)
            model, optimizer = fabric.setup(net, net.configure_optimizers())
            for step, batch in enumerate(fabric.setup_dataloaders(DataLoader(samples(24), 2))):
                with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                    fabric.backward((model(batch[0]) - batch[1]).square().mean())
                if step % 2:
                    fabric.clip_gradients(model, optimizer, max_norm=0.3)
                    optimizer.step()
                    optimizer.zero_grad()
            fabric.save(tmp_path / strategy, {"model": model})
            fabric.load(tmp_path / strategy, {"model": model})
            assert_same(torch.load(tmp_path / strategy)["model"], weights(net))
            return weights(net)

        return launch(2, body)

    assert_replicas_match(run("fusedcomm"), run("ddp")[0])


def test_importing_torch_loads_only_the_registration():
    listing = "import sys, torch; print([m for m in sys.modules if m.startswith('fusedcomm')])"
    assert python("-c", listing).strip() == "['fusedcomm._autoload', 'fusedcomm']"
