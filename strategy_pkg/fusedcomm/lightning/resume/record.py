"""The one key that we add to a checkpoint. docs/resume.md describes its format."""

from dataclasses import dataclass, field
from typing import Any, Literal

KEY = "fusedcomm"
VERSION = 1

# What had just happened in the epoch. A "training" batch is saved as "ready" or as "trained".
Stage = Literal["epoch_start", "ready", "training", "trained", "validated", "epoch_end"]


@dataclass
class Record:
    epoch: int
    stage: Stage
    batches: int  # done in this epoch
    last_batch: bool
    validation_due: bool = False
    # The rest is unknown for a checkpoint from another strategy.
    world_size: int | None = None
    batches_per_epoch: float | None = None
    accumulation: int | None = None  # in force, which a callback may have changed
    accumulation_setting: int | None = None
    requires_grad: dict[str, bool] = field(default_factory=dict)  # where changed during training
    schedules: list[dict[str, Any]] = field(default_factory=list)
    deal: dict[str, Any] | None = None
    gradients: list[dict[str, Any]] = field(default_factory=list)
    optimizer_states: list[list[dict[str, Any]]] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)

    def write(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {"version": VERSION, **vars(self)}

    @classmethod
    def read(cls, checkpoint: dict[str, Any]) -> "Record | None":
        if KEY not in checkpoint:
            return None
        values = dict(checkpoint[KEY])
        version = values.pop("version", None)
        if version != VERSION:
            raise ValueError(
                f"its format version is {version}, and this release of fusedcomm reads up to "
                f"{VERSION}. Upgrade fusedcomm"
            )
        return cls(**values)
