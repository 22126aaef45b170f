"""Sorts a strategy's arguments into ours, Lightning's, and DDP's."""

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
# These only tell DDP how to go faster or what to put up with. The reducer needs no telling.
_ALWAYS_MET = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")

_USE_COMPRESSION = "the reducer takes no hooks; to send halves, pass compression='fp16' or 'bf16'"
# DDP's other arguments, with the value that asks for nothing, and why no other is possible.
_REFUSED: dict[str, tuple[Any, str]] = {
    "ddp_comm_hook": (None, _USE_COMPRESSION),
    "ddp_comm_state": (None, _USE_COMPRESSION),
    "ddp_comm_wrapper": (None, _USE_COMPRESSION),
    "model_averaging_period": (None, "gradients are reduced on every step"),
    "process_group_backend": ("fusedcomm", "the strategy brings its own backend"),
    "process_group": (None, "the strategy trains on all ranks"),
    "device_mesh": (None, "the strategy trains on all ranks"),
    "device_ids": (None, "the Trainer's `devices` places the model"),
    "output_device": (None, "outputs stay on the rank's device"),
    "dim": (0, "each rank has one device, so batches are not scattered"),
    "init_sync": (True, "ranks always start from rank 0's state"),
    "mixed_precision": (None, "use the Trainer's `precision`"),
    "check_reduction": (False, "torch itself no longer uses it"),
    "delay_all_reduce_named_params": (None, "buckets follow the order of the parameters"),
    "param_to_hook_all_reduce": (None, "buckets follow the order of the parameters"),
    "skip_all_reduce_unused_params": (False, "buckets that no rank used are skipped anyway"),
    "bucket_cap_mb_list": (None, "use fusion_threshold_mb"),
}


def sort_arguments(given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns our options, and the arguments for Lightning's DDPStrategy."""
    given = {name: value for name, value in given.items() if value is not None}
    base = {name: given.pop(name) for name in _LIGHTNING if name in given}
    for name in _ALWAYS_MET:
        given.pop(name, None)
    for name, (harmless, reason) in _REFUSED.items():
        if (value := given.pop(name, harmless)) != harmless:
            raise ValueError(f"fusedcomm cannot honour DDP's {name}={value!r}: {reason}.")
    if "bucket_cap_mb" in given:
        if "fusion_threshold_mb" in given:
            raise ValueError("bucket_cap_mb is DDP's name for fusion_threshold_mb. Pass only one.")
        given["fusion_threshold_mb"] = given.pop("bucket_cap_mb")
    options = Options.read(given)
    base |= {"timeout": options.timeout, "start_method": options.start_method}
    return options, base | {"process_group_backend": "fusedcomm"}
