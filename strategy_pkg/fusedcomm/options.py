"""The strategy's options, read as people type them. Loads neither torch nor Lightning."""

import difflib
import math
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

# These arguments only tell DDP how to go faster or what to put up with. The reducer needs none.
_HINTS = (
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
    "batched_grad_copy",
    "skip_all_reduce_unused_params",
)

# DDP's other arguments, with the value that asks for nothing, and why no other is possible.
_REFUSED: dict[str, tuple[Any, str]] = {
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
    "bucket_cap_mb_list": (None, "use fusion_threshold_mb"),
}
_MOST_RANKS = 2**14
_NOT_AVERAGE = "op='sum'", "op='adasum'"
_CONFLICTS = (
    (
        "shard_gradients",
        ["ddp_comm_hook", "op='adasum'"],
        "which needs whole gradients on each rank",
    ),
    ("shard_optimizer", ["op='adasum'"], "for which every rank needs a whole optimizer of its own"),
    ("shard_optimizer", ["model_averaging_period"], "for which every rank takes steps of its own"),
    ("ddp_comm_hook", [*_NOT_AVERAGE, "compression"], "since the hook does all of the reduction"),
    ("loss_weight_key", [*_NOT_AVERAGE, "model_averaging_period"], "since it asks for one mean"),
    ("min_ranks", ["another start_method"], "whose launcher ends all ranks when one dies"),
    ("min_ranks", ["another process_group_backend"], "which may hang when a rank dies"),
)


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _one_of(*choices: str | None) -> Callable[[Any], str | None]:
    by_word = {_word(choice): choice for choice in choices}

    def read(value: Any) -> str | None:
        word = "none" if _word(value) in ("null", "") else _word(value)
        if word not in by_word:
            raise ValueError("one of " + ", ".join(map(repr, choices)))
        return by_word[word]

    return read


def _flag(value: Any) -> bool:
    if _word(value) in ("true", "yes", "on", "1"):
        return True
    if _word(value) in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _megabytes(value: Any) -> float:
    if not 0 <= _number(value) < math.inf:
        raise ValueError("a number of MiB, 0 or more")
    return _number(value)


def _duration(value: Any) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if isinstance(value, str) and ":" in value:  # as str(timedelta) writes it
        seconds = sum(_number(part) * 60**i for i, part in enumerate(reversed(value.split(":"))))
    if not 0 < seconds <= 1e9:
        raise ValueError("a timedelta or a number of seconds, above 0 and at most 1e9")
    return timedelta(seconds=seconds)


def _path(value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("the path of a file")
    return None if _word(value) in ("none", "null", "") else str(value)


def _folder(value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        raise ValueError("the path of a folder on a mounted file system")
    return _path(value)


def _name(value: Any) -> str | None:
    if not isinstance(value, str):
        raise ValueError("a string")
    return None if _word(value) in ("none", "null", "") else value


def _count(value: Any) -> int:
    if not (_number(value) >= 1 and _number(value).is_integer()):
        raise ValueError("a whole number, 1 or more")
    return int(_number(value))


def _ranks(value: Any) -> int:
    if _count(value) > _MOST_RANKS:
        raise ValueError(f"at most {_MOST_RANKS}")
    return _count(value)


def _function(value: Any) -> Any:
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError):
        function = None
    if not callable(function):
        raise ValueError("a function, or its dotted name")
    return function


def _option(default: Any, read: Callable[[Any], Any]) -> Any:
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Options:
    """docs/options.md describes each."""

    op: str = _option("average", _one_of("average", "sum", "adasum"))
    fusion_threshold_mb: float = _option(25.0, _megabytes)
    compression: str | None = _option(None, _one_of(None, "fp16", "bf16"))
    timeout: timedelta = _option(timedelta(minutes=30), _duration)  # noqa: RUF009
    shard_optimizer: bool = _option(False, _flag)
    shard_gradients: bool = _option(False, _flag)
    fuse_optimizer: bool = _option(True, _flag)
    loss_weight_key: str | None = _option(None, _name)
    keep_global_batch: bool = _option(True, _flag)
    logical_ranks: int | None = _option(None, _ranks)
    split_batches: bool | None = _option(None, _flag)
    async_checkpoint: bool = _option(False, _flag)
    exact_eval: bool = _option(False, _flag)
    broadcast_buffers: bool = _option(True, _flag)
    forward_sync_buffers: bool | None = _option(None, _flag)
    rescue: str | None = _option(None, _folder)
    min_ranks: int | None = _option(None, _count)
    nonfinite: str = _option("warn", _one_of("warn", "skip", "raise"))
    timeline: str | None = _option(None, _path)
    log_timing: bool = _option(False, _flag)
    start_method: str = _option("popen", _one_of("popen", "spawn", "fork", "forkserver"))
    process_group_backend: str = _option("fusedcomm", _word)
    ddp_comm_hook: Any = _option(None, _function)  # noqa: RUF009
    ddp_comm_state: Any = _option(None, lambda value: value)  # noqa: RUF009
    ddp_comm_wrapper: Any = _option(None, _function)  # noqa: RUF009
    model_averaging_period: int | None = _option(None, _count)

    def __post_init__(self) -> None:
        if self.shard_gradients:
            object.__setattr__(self, "shard_optimizer", True)
        if self.forward_sync_buffers is not None:
            object.__setattr__(self, "broadcast_buffers", self.forward_sync_buffers)
        asked = {name for name, value in vars(self).items() if value} | {f"op={self.op!r}"}
        asked |= {"another start_method"} if self.start_method != "popen" else set()
        asked |= (
            {"another process_group_backend"}
            if self.process_group_backend != "fusedcomm"
            else set()
        )
        for name, rivals, reason in _CONFLICTS:
            for rival in rivals:
                if name in asked and rival in asked:
                    raise ValueError(f"{name} cannot be combined with {rival}, {reason}.")

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        """Takes our options and DistributedDataParallel's arguments. None stands for a default."""
        readers = {option.name: option.metadata["read"] for option in fields(cls)}
        values: dict[str, Any] = {}
        for name, value in given.items():
            option = "fusion_threshold_mb" if name == "bucket_cap_mb" else name
            if name in _REFUSED:
                harmless, reason = _REFUSED[name]
                if value is not None and _word(value) != _word(harmless):
                    raise ValueError(f"fusedcomm cannot honour DDP's {name}={value!r}: {reason}.")
            elif option not in readers and name not in _HINTS:
                close = difflib.get_close_matches(name.lower(), readers, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(
                    f"fusedcomm has no option {name!r}.{hint} "
                    f"The options are: {', '.join(readers)}."
                )
            elif value is not None:
                try:
                    values[name] = readers.get(option, _flag)(value)
                except ValueError as error:
                    raise ValueError(
                        f"fusedcomm's option {name!r} must be {error}, not {value!r}."
                    ) from None
        if (cap := values.get("bucket_cap_mb")) is not None:
            # A config lists every option, so ours at its default is no contradiction.
            if values.get("fusion_threshold_mb", cap) not in (cap, cls.fusion_threshold_mb):
                raise ValueError(
                    "bucket_cap_mb is DDP's name for fusion_threshold_mb. Pass only one."
                )
            values["fusion_threshold_mb"] = cap
        return cls(**{name: value for name, value in values.items() if name in readers})
