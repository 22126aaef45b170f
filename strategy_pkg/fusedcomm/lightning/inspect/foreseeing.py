"""What a resume of the same program would do on some number of devices, with default options."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fusedcomm.lightning.ranks import placement as placing
from fusedcomm.lightning.ranks.placement import Placement
from fusedcomm.lightning.resume.plan import World, plan, wanted_ranks
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.run import RANDOM, STATISTICS
from fusedcomm.options import Options

_TRIAL = ". They stay whole if a trial shows that cutting a batch changes its loss"


@dataclass
class Resume:
    does: str
    inexact: list[str]
    is_exact: bool


def foresee(record: Record, checkpoint: dict[str, Any], devices: int) -> Resume:
    setting = record.accumulation_setting or 1
    ranks = wanted_ranks(record, Options(), devices, setting)
    loop = checkpoint["loops"]["fit_loop"]
    manual = loop["epoch_loop.manual_optimization.optim_step_progress"]["total"]["ready"] > 0
    communicates = bool(record.communicates.get("training_step"))
    adasum = bool(record.optimizer_states)
    if ranks != devices and not _can_be_hosted(record, ranks, devices, communicates, manual):
        accumulates = ranks % devices == 0 and not manual
        fate = placing.unhosted(ranks, ranks // devices if accumulates else None)
        # What made the saved run accumulate in their place may have been mended since.
        unless = ", unless the program has changed" * (record.stretch > 1)
        return Resume(f"on {devices} devices, with new logical ranks", [f"{fate}{unless}."], False)

    saved = (record.for_rank(rank) for rank in range(ranks))
    shapes = [state.shapes if state else () for state in saved]
    length = math.inf if record.batches_per_epoch is None else record.batches_per_epoch
    planned = plan(record, World(devices, shapes, setting, record.stretch, length))
    does, inexact = planned.summary, list(planned.inexact)
    if ranks != devices:
        groups = (g for state in checkpoint["optimizer_states"] for g in state["param_groups"])
        searches = any("line_search_fn" in group for group in groups)
        placement = Placement(ranks, devices)
        if communicates or manual or searches:
            placement = replace(placement, mode="joined")
        elif not (adasum or record.conditions):  # a deterministic run keeps batches whole
            placement = placing.spread(placement, planned.accumulation, None, lambda: True)
        does += f"; {placing.describe(placement)}" + _TRIAL * (placement.mode == "cut")
        traits = *record.needs_own_state, *record.needs_same_size
        noise = [trait for trait in (RANDOM, STATISTICS) if trait in traits]
        inexact += placing.what_differs(placement, noise, manual)
    return Resume(does, inexact, not inexact)


def _can_be_hosted(record: Record, ranks: int, devices: int, meets: bool, manual: bool) -> bool:
    """Of the obstacles in private/hosting.py, those that leave a trace in a checkpoint."""
    divides = all(ranks * (shape.batch_size or 1) % devices == 0 for shape in record.shapes)
    return not (
        record.stretch > 1
        or record.communicates.get("loaders")
        or (record.optimizer_states and (meets or manual))
        or (meets and not divides)
    )
