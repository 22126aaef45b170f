"""Under torchrun the launcher decides how many ranks there are, anew at every restart."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override

from fusedcomm.api.launchers import fresh_store
from fusedcomm.lightning.mixins import extend
from fusedcomm.lightning.private.names import Base


def under_torchrun(strategy: Any) -> bool:
    kinds = [kind.__name__ for kind in type(strategy.cluster_environment).__mro__]
    described = {"LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"} <= os.environ.keys()
    return "TorchElasticEnvironment" in kinds and described


def follow_torchrun(strategy: Any) -> None:
    """Replaces the user's `devices` and `num_nodes` with this host's ranks and the job's hosts."""
    strategy.parallel_devices = _devices_for(int(os.environ["LOCAL_WORLD_SIZE"]), strategy)
    strategy.num_nodes = int(os.environ["GROUP_WORLD_SIZE"])
    extend(strategy.cluster_environment, _AnyWorldSize)


def torchruns_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A collective. It holds nothing of earlier attempts, or gloo would call the dead ranks."""
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    return fresh_store(store, rank, size, timeout)


def _devices_for(ranks: int, strategy: Any) -> list[torch.device]:
    chosen: list[torch.device] = strategy.parallel_devices
    if ranks <= len(chosen):
        return chosen[:ranks]
    if chosen[0].type == "cpu":
        return chosen[:1] * ranks
    present = strategy.accelerator.auto_device_count()
    first = [torch.device(chosen[0].type, index) for index in range(present)][:ranks]
    if len(first) < ranks or first[: len(chosen)] != chosen:
        raise ValueError(
            f"torchrun started {ranks} ranks on the host of rank {strategy.global_rank}, but "
            f"`devices` names {len(chosen)} of its {present} devices. Lower --nproc-per-node, or "
            "pass devices='auto'."
        )
    return first


class _AnyWorldSize(Base):
    @override
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass  # on hosts of unequal size, the world size is not their product
