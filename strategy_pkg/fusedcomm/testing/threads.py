"""Runs a function once per rank, each on a thread, over the real native core."""

import functools
import sys
import threading
import time
import traceback
import unittest
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Generic, ParamSpec, TypeVar

import torch.distributed as dist

from fusedcomm._core import MAX_RANKS
from fusedcomm.api.session import find_session
from fusedcomm.backend.process_group import ProcessGroup
from fusedcomm.comm import CommError
from fusedcomm.testing.worlds import own_world

T = TypeVar("T")
P = ParamSpec("P")

_GRACE_SECONDS = 2  # for released ranks to unwind
_FOREVER = 1e9


def run_threads(fn: Callable[[], T], world_size: int = 4, timeout: float | None = 60) -> list[T]:
    """Returns each rank's result. Pass `timeout=None` to sit in a debugger."""
    if not 1 <= world_size <= MAX_RANKS:
        raise ValueError(f"world_size must be from 1 to {MAX_RANKS}, not {world_size}.")
    return _Ranks(fn, world_size).run(_FOREVER if timeout is None else timeout)


def on_threads(
    world_size: int = 4, timeout: float | None = 60
) -> Callable[[Callable[P, Any]], Callable[P, None]]:
    """Makes a pytest or unittest test run once per rank."""
    if callable(world_size):
        raise TypeError("Write @on_threads(), with the parentheses.")

    def decorate(test: Callable[P, Any]) -> Callable[P, None]:
        @functools.wraps(test)
        def on_all_ranks(*args: P.args, **kwargs: P.kwargs) -> None:
            run_threads(functools.partial(test, *args, **kwargs), world_size, timeout)

        return on_all_ranks

    return decorate


class _Ranks(Generic[T]):
    def __init__(self, fn: Callable[[], T], size: int) -> None:
        self._fn, self._size = fn, size
        self._store = _ReleasingStore()
        self._groups: list[dict[Any, Any]] = [{} for _ in range(size)]
        self._results: dict[int, T] = {}
        self._failures: list[tuple[int, BaseException]] = []
        self._changed = threading.Condition()
        self._ended = 0

    def run(self, timeout: float) -> list[T]:
        threads = [
            threading.Thread(target=self._rank, args=(rank,), name=f"rank {rank}", daemon=True)
            for rank in range(self._size)
        ]
        for thread in threads:
            thread.start()
        try:
            with self._changed:
                settled = self._changed.wait_for(
                    lambda: self._failures or self._ended == self._size, timeout
                )
            if not settled:
                raise TimeoutError(f"The ranks did not end within {timeout:g} s.{_stacks(threads)}")
        finally:
            if self._ended < self._size:
                self._release("run_threads has stopped this run.")
            end = time.monotonic() + _GRACE_SECONDS
            for thread in threads:
                thread.join(max(0, end - time.monotonic()))
        if self._failures:
            rank, error = self._failures[0]
            if isinstance(error, unittest.SkipTest) or type(error).__name__ in (
                "Skipped",
                "XFailed",
            ):
                raise error
            trace = "".join(traceback.format_exception(error))
            raise RuntimeError(f"Rank {rank} raised {type(error).__name__}: {error}\n\n{trace}")
        return [self._results[rank] for rank in range(self._size)]

    def _rank(self, rank: int) -> None:
        with own_world(self._groups[rank]):
            try:
                # The run's own timeout ends any wait, and can show the stacks.
                limit = timedelta(seconds=_FOREVER)
                dist.init_process_group("fusedcomm", None, limit, self._size, rank, self._store)
                self._results[rank] = self._fn()
            except BaseException as error:
                with self._changed:
                    self._failures.append((rank, error))
                    self._changed.notify()
                self._release(f"Rank {rank} raised {type(error).__name__}.")
            finally:
                if (session := find_session()) is not None:
                    session.close()
                if dist.is_initialized():
                    dist.destroy_process_group()
        with self._changed:
            self._ended += 1
            self._changed.notify()

    def _release(self, reason: str) -> None:
        self._store.reason = reason
        for group in [group for groups in self._groups for group in groups.copy()]:
            if isinstance(group, ProcessGroup):
                group.comm.abort(reason)


class _ReleasingStore(dist.Store):
    """torch's HashStore, which can also release ranks that are polling it to make a group."""

    def __init__(self) -> None:
        super().__init__()
        self.reason = ""
        self._inner: Any = dist.HashStore()

    def check(self, keys: list[str]) -> bool:
        if self.reason:
            raise CommError(self.reason)
        return bool(self._inner.check(keys))


def _delegate(name: str) -> None:
    setattr(_ReleasingStore, name, lambda self, *args: getattr(self._inner, name)(*args))


for _name in "set", "get", "add", "wait", "compare_set", "delete_key", "num_keys", "clone":
    _delegate(_name)


def _stacks(threads: Iterable[threading.Thread]) -> str:
    frames = sys._current_frames()
    running = (thread for thread in threads if thread.ident in frames and thread.is_alive())
    return "".join(
        f"\n\n{thread.name} is at:\n{''.join(traceback.format_stack(frames[thread.ident or 0]))}"
        for thread in running
    )
