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


def sort_arguments(given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns our options, and the arguments for Lightning's DDPStrategy."""
    given = {name: value for name, value in given.items() if value is not None}
    base = {name: given.pop(name) for name in _LIGHTNING if name in given}
    options = Options.read(given)
    base |= {"timeout": options.timeout, "start_method": options.start_method}
    return options, base | {"process_group_backend": "fusedcomm"}
