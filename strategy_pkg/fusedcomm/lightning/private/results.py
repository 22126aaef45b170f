"""Mixins for the collections behind `self.log`."""

from typing import Any

import torch
from typing_extensions import override

from fusedcomm.backend.world import uncounted
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.metrics import EpochValues, ExactSum, Totals, combine, label
from fusedcomm.lightning.private.names import Base
from fusedcomm.lightning.state import bits

Entry = dict[str, Any]  # a metric's epoch so far, in plain values

_SETTINGS = ("name", "prog_bar", "logger", "on_step", "add_dataloader_idx", "metric_attribute")


class LoggerConnector(Base):
    """All ranks pass these: after a batch, and before and after the hooks of an epoch's end."""

    @override
    def on_batch_end(self) -> None:
        if (step := self.trainer._results.step) is not None:
            step.settle()
        super().on_batch_end()

    @override
    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.trainer._results.settle(last=True)

    @override
    def on_epoch_end(self) -> None:
        self.trainer._results.settle(last=True)
        super().on_epoch_end()


class Results(Base):
    own_attributes = ("trainer", "epoch_values", "step")

    trainer: Any
    epoch_values: EpochValues
    step: Any = None  # the present one, if it is a SharedStep

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        sync, metric = self.trainer.strategy.metric_sync, self[key]
        step, totals = self.step, {}
        if step and not (step.shows or is_synced(metric)):
            if not (metric.update_called or metric.has_reset):
                del self[key]
            return
        step = step if metric.is_tensor else None
        # A value that stays on its rank needs some sample, even if that is only padding.
        if step and not step.weight and (metric.update_called or metric.meta.sync.should):
            totals = metric.metric_state
        in_batch = self.trainer._logger_connector._first_loop_iter is not None
        if not in_batch and is_synced(metric):
            batch_size *= _ranks_behind(self.trainer)
        if bits.are_wanted() and is_synced(metric) and metric.meta.on_epoch:
            _add_exactly(metric, value, batch_size, counts=not totals)
        sync.name = metric.meta.name
        try:
            super().update_metrics(key, value, batch_size)
        finally:
            sync.name = None
        vars(metric).update(totals)
        if step and metric.meta.on_step:
            step.note(key, metric._forward_cache.detach())
        if not (in_batch or sync.local) and _needs_other_ranks(metric):
            self.settle(last=False, keys=[key])

    @override
    def _get_cache(self, metric: Any, on_step: bool) -> Any:
        waiting = not on_step and _needs_other_ranks(metric)
        return None if waiting else super()._get_cache(metric, on_step)

    def settle(self, last: bool, keys: list[str] | None = None) -> None:
        """A collective. Works out the epoch's values, so that reading them needs no other rank."""
        with uncounted():
            self.work_out(last, keys)

    def work_out(self, last: bool, keys: list[str] | None) -> None:
        comm, mine = self.trainer.strategy.comm, {}
        for key in keys or sorted(self):
            metric = self[key]
            if not metric.has_reset and _needs_other_ranks(metric):
                if _group_of(metric) is None:
                    mine[key] = _totals(metric)
                else:
                    metric.compute()
        if not (last or mine):
            return
        for key, parts in self.epoch_values.exchange(comm, mine, last):
            metric = self[key]
            if metric.is_tensor:
                metric._computed = metric.value.new_tensor(combine(metric.meta.sync.op, parts))
            else:
                comm.barrier(label(metric.meta.name))
                metric.compute()
        for key in self.epoch_values.close(comm.size) if last else ():
            # This fails, with the words for any other call that only some ranks make.
            if key in self and not self[key].has_reset:
                comm.allreduce([torch.zeros(())], "sum", label(self[key].meta.name))
            else:
                comm.barrier("the end of the epoch")

    def fill_in(self, idle: set[int | None], reason: str) -> None:
        """A collective. Adds what the others logged, for loaders that gave this rank nothing."""
        everyone = allgather_object(self.trainer.strategy.comm, entries(self), reason)
        for key, entry in {
            k: e for theirs in reversed(everyone) for k, e in theirs.items()
        }.items():
            if entry["dataloader_idx"] in idle and (key not in self or self[key].has_reset):
                self.add(key, entry, empty=entry["sync_dist"])

    def add(self, key: str, entry: Entry, empty: bool) -> None:
        """Makes the metric exist, with the entry's values or, if `empty`, with none."""
        strategy, index = self.trainer.strategy, entry["dataloader_idx"]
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
                on_epoch=entry.get("on_epoch", True),
                **{setting: entry[setting] for setting in _SETTINGS},
            )
        self.dataloader_idx = previous
        metric = self[key]
        metric._forward_cache = None
        if not empty and entry["value"] is not None:
            metric.value = entry["value"].to(strategy.root_device)
            if _exact_sum(metric):
                metric.exact_sum = ExactSum(entry.get("exact") or str(float(metric.value)))
            if entry["count"] is not None:
                metric.cumulated_batch_size = entry["count"].to(strategy.root_device)


def entries(results: Any) -> dict[str, Entry]:
    """The metrics that are accumulating."""
    found = ((k, entry_of(m)) for k, m in results.items() if m.meta.on_epoch and not m.has_reset)
    return {key: entry for key, entry in found if not entry["special"]}


def entry_of(metric: Any) -> Entry:
    """A torchmetrics object has no value here, and a special metric cannot be made from one."""
    meta = metric.meta
    counted = metric.is_tensor and meta.is_mean_reduction
    return {setting: getattr(meta, setting) for setting in _SETTINGS} | {
        "fx": meta.fx,
        "on_epoch": meta.on_epoch,
        "dataloader_idx": meta.dataloader_idx,
        "op": meta.sync.op,
        "sync_dist": bool(meta.sync.should),
        "special": meta.sync.rank_zero_only or meta.sync.group is not None or meta.enable_graph,
        "value": metric.value.detach().cpu() if metric.is_tensor else None,
        "exact": str(exact) if (exact := _exact_sum(metric)) else None,
        "count": metric.cumulated_batch_size.cpu() if counted else None,
    }


def is_synced(metric: Any) -> bool:
    """Whether it is a value that is reduced over all ranks."""
    sync = metric.meta.sync
    return bool(metric.is_tensor and sync.should and sync.group is None and not sync.rank_zero_only)


def _add_exactly(metric: Any, value: Any, batch_size: int, counts: bool) -> None:
    """Beside Lightning's own sum, whose rounding depends on what else the device has run."""
    meta = metric.meta
    if meta.is_mean_reduction or meta.is_sum_reduction:
        if metric.has_reset or not _exact_sum(metric):
            metric.exact_sum = ExactSum()
        if counts:
            metric.exact_sum.add(value, int(batch_size) if meta.is_mean_reduction else 1)


def _exact_sum(metric: Any) -> ExactSum | None:
    return vars(metric).get("exact_sum") if bits.are_wanted() else None


def _ranks_behind(trainer: Any) -> int:
    """For how many logical ranks a device speaks when it logs a mean at an epoch's end."""
    loop, run = trainer.fit_loop.epoch_loop, trainer.strategy.run
    if trainer.state.fn != "fit" or not run.ranks.apart:
        return 1
    trained_in_turns = loop.turns is not None and loop.turns.placement.mode == "whole"
    in_turns = trained_in_turns if trainer.training else loop.val_loop.in_turns
    return len(run.ranks.ranks) if in_turns else 1


def _needs_other_ranks(metric: Any) -> bool:
    """Whether Lightning would communicate to work out the epoch's value."""
    if not metric.meta.on_epoch or metric._computed is not None:
        return False
    if metric.is_tensor:
        return bool(metric.meta.sync.should and not metric.meta.sync.rank_zero_only)
    return bool(metric.value.sync_on_compute and not metric.meta.sync.rank_zero_only)


def _group_of(metric: Any) -> Any:
    return metric.meta.sync.group if metric.is_tensor else metric.value.process_group


def _totals(metric: Any) -> Totals | None:
    if not metric.is_tensor:
        return None
    count = metric.cumulated_batch_size if metric.meta.is_mean_reduction else 1
    exact = _exact_sum(metric)
    return exact.total() if exact else float(metric.value.detach()), float(count)
