"""The strategy's options, read as people type them. Loads neither torch nor Lightning."""

import difflib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any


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
    keep_global_batch: bool = _option(True, _flag)
    exact_eval: bool = _option(False, _flag)
    broadcast_buffers: bool = _option(True, _flag)
    timeline: str | None = _option(None, _path)
    log_timing: bool = _option(False, _flag)
    start_method: str = _option("popen", _one_of("popen", "spawn", "fork", "forkserver"))

    def __post_init__(self) -> None:
        if self.shard_optimizer and self.op == "adasum":
            raise ValueError(
                "shard_optimizer cannot be combined with op='adasum', for which every rank needs "
                "a whole optimizer of its own."
            )

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        """None stands for an option's default."""
        readers = {option.name: option.metadata["read"] for option in fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in readers:
                close = difflib.get_close_matches(name.lower(), readers, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(
                    f"fusedcomm has no option {name!r}.{hint} "
                    f"The options are: {', '.join(readers)}."
                )
            try:
                if value is not None:
                    values[name] = readers[name](value)
            except ValueError as error:
                raise ValueError(
                    f"fusedcomm's option {name!r} must be {error}, not {value!r}."
                ) from None
        return cls(**values)
