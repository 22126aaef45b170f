"""Sorts a strategy's arguments into ours and Lightning's."""

from typing import Any

from fusedcomm.options import Options

_LIGHTNING = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "precision_plugin",
    "precision",
)
_SHARED = "timeout", "start_method", "process_group_backend"
# From these, Lightning's own strategy averages the models under post-local SGD.
_OF_HOOKS = "ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period"


def sort_arguments(given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns our options, and the arguments for Lightning's DDPStrategy."""
    given = {name: value for name, value in given.items() if value is not None}
    base = {name: given.pop(name) for name in _LIGHTNING if name in given}
    options = Options.read(given)
    base |= {name: getattr(options, name) for name in _SHARED}
    if options.ddp_comm_hook is not None or options.model_averaging_period is not None:
        base |= {name: getattr(options, name) for name in _OF_HOOKS}
    return options, base
