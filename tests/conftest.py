"""Ranks are forked from this process, so it loads the slow modules once and starts no threads."""

import functools
import gc
import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # some imports ask whether there is a GPU
if os.environ.get("FUSEDCOMM_TEST_GPU") != "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch cannot fork once autograd has seen a GPU
os.environ["MPI4PY_MPIABI"] = "none"  # or every Trainer spends a second on starting MPI

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each program compiles our sources again
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")])
)

import tests.startup.sitecustomize  # noqa: F401

# isort: split
import lightning.pytorch  # noqa: F401
import pytest
import torch._dynamo
import torch.distributed.algorithms.ddp_comm_hooks  # noqa: F401
from hypothesis import HealthCheck, settings
from lightning.fabric.utilities import registry

import fusedcomm.backend.process_group
from tests.support.ranks import Pool
from tests.support.resume import Resumes

# Or each Trainer reads the metadata of every package, which is a sixth of a small fit.
registry.entry_points = functools.cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files that start whole programs go first, so that both workers end together."""
    slow = ("test_hydra", "test_hosts", "test_ways_in", "test_init", "test_elastic", "test_rescue")
    items.sort(key=lambda item: item.path.stem not in slow)


def pytest_collection_finish():
    gc.freeze()  # or each rank's collections would copy the parent's pages


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports at exit what was never collected


@pytest.fixture(scope="module")
def pools():
    """`pools(n)` is a group of n ranks that lasts for the whole test module."""
    made = {}

    def get(size, **options):
        key = size, repr(options)
        if key not in made or made[key].broken:
            if key in made:
                made[key].close()
            made[key] = Pool(size, **options)
        return made[key]

    yield get
    for pool in made.values():
        pool.close()


@pytest.fixture
def resumes(pools, tmp_path):
    return Resumes(pools, tmp_path)


@pytest.fixture
def run(pools, request):
    """Calls a function on the module's `SIZE` ranks, after `fusedcomm.init()`."""
    pool = pools(request.module.SIZE)
    pool.run(_init)
    return pool.run


def _init(rank):
    fusedcomm.init()
