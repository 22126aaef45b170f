"""A mixin for the collection behind `self.log`."""

from typing import Any

import torch

from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.metrics import label, reduce_epoch_value

Base: Any = object
Entry = dict[str, Any]  # a metric's epoch so far, in plain values

_SETTINGS = ("name", "prog_bar", "logger", "on_step", "add_dataloader_idx", "metric_attribute")


class Results(Base):
    strategy: Any

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        sync = self.strategy.metric_sync
        sync.name = self[key].meta.name
        try:
            super().update_metrics(key, value, batch_size)
        finally:
            sync.name = None

    def metrics(self, on_step: bool) -> Any:
        if not on_step:
            # Sorted, because ranks may have logged their keys in different orders.
            for _, metric in sorted(self.valid_items()):
                if metric.meta.on_epoch and metric._computed is None:
                    self._compute(metric)
        return super().metrics(on_step)

    def _compute(self, metric: Any) -> None:
        comm, name = self.strategy.comm, metric.meta.name
        if metric.is_tensor and _is_synced(metric):
            count = metric.cumulated_batch_size if metric.meta.is_mean_reduction else None
            op = metric.meta.sync.op
            metric._computed = reduce_epoch_value(comm, name, op, metric.value, count)
        elif not metric.is_tensor and _syncs_itself(metric.value):
            comm.barrier(label(name))
            metric.compute()

    def fill_in(self, idle: set[int | None], reason: str) -> None:
        """A collective. Adds what the others logged, for loaders that gave this rank nothing."""
        everyone = allgather_object(self.strategy.comm, entries(self), reason)
        for key, entry in {
            k: e for theirs in reversed(everyone) for k, e in theirs.items()
        }.items():
            if entry["dataloader_idx"] in idle and (key not in self or self[key].has_reset):
                self.add(key, entry, empty=entry["sync_dist"])

    def add(self, key: str, entry: Entry, empty: bool) -> None:
        """Makes the metric exist, with the entry's values or, if `empty`, with none."""
        strategy, index = self.strategy, entry["dataloader_idx"]
        if entry["value"] is None:
            value = strategy.lightning_module.get_submodule(entry["metric_attribute"])
        else:
            neutral = {"min": torch.inf, "max": -torch.inf}.get(entry["op"], 0)
            value = torch.full_like(entry["value"], neutral, device=strategy.root_device)
        previous, self.dataloader_idx = self.dataloader_idx, index
        with strategy.metric_sync.kept_local():
            self.log(
                entry["fx"].removesuffix(f".{index}"),
                value=value,
                reduce_fx=entry["op"],
                sync_dist=entry["sync_dist"],
                sync_dist_fn=strategy.reduce,
                batch_size=0,
                **{setting: entry[setting] for setting in _SETTINGS},
            )
        self.dataloader_idx = previous
        metric = self[key]
        metric._forward_cache = None
        if not empty and entry["value"] is not None:
            metric.value = entry["value"].to(strategy.root_device)
            if entry["count"] is not None:
                metric.cumulated_batch_size = entry["count"].to(strategy.root_device)


def entries(results: Any) -> dict[str, Entry]:
    """The metrics that are accumulating. A torchmetrics object has no value here."""
    found = {}
    for key, metric in results.items():
        meta = metric.meta
        special = meta.sync.rank_zero_only or meta.sync.group is not None or meta.enable_graph
        if meta.on_epoch and not (metric.has_reset or special):
            counted = metric.is_tensor and meta.is_mean_reduction
            found[key] = {setting: getattr(meta, setting) for setting in _SETTINGS} | {
                "fx": meta.fx,
                "dataloader_idx": meta.dataloader_idx,
                "op": meta.sync.op,
                "sync_dist": bool(meta.sync.should),
                "value": metric.value.cpu() if metric.is_tensor else None,
                "count": metric.cumulated_batch_size.cpu() if counted else None,
            }
    return found


def _is_synced(metric: Any) -> bool:
    sync = metric.meta.sync
    return bool(sync.should and not sync.rank_zero_only and sync.group is None)


def _syncs_itself(metric: Any) -> bool:
    return bool(metric._to_sync and metric._computed is None and metric.process_group is None)
