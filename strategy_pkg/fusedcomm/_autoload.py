"""Registers our names with torch and Lightning as each is imported.

This runs inside `import torch`, so it imports only the standard library and never raises.
Lightning has no entry point for strategies, and importing it from here would be circular; hence
the import hook. What is registered are factories, which load fusedcomm when first used.
"""

import importlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_STRATEGY_MODULES = {
    "lightning.pytorch.strategies": "fusedcomm.lightning.unified",
    "pytorch_lightning.strategies": "fusedcomm.lightning.standalone",
    "lightning.fabric.strategies": "fusedcomm.lightning.fabric",
}

# Each strategy name, with the arguments that it stands for.
_strategies: dict[str, dict[str, Any]] = {
    "fusedcomm_adasum": {"op": "adasum"},
    "fusedcomm.fusedcommstrategy": {},  # LightningCLI makes a name of a class without options
    **{
        f"fusedcomm{variant}{hint}": arguments
        for variant, arguments in {
            "": {},
            "_spawn": {"start_method": "spawn"},
            "_fork": {"start_method": "fork"},
            "_notebook": {"start_method": "fork"},
        }.items()
        for hint in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
    },
}
# Some libraries look for "ddp" in the name, to learn whether to shard their data.
_strategies |= {f"ddp_{name}": arguments for name, arguments in _strategies.items()}

# The id of the rank that has started this one, if Lightning's own launcher did.
LAUNCHER_VARIABLE = "FUSEDCOMM_LAUNCHER_PID"
# Set while a rank is inside the Trainer, for the workers that it spawns.
WATCHED_VARIABLE = "FUSEDCOMM_WATCHED"
joined = threading.Event()


def _load_and_call(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module(module), name)(*args, **kwargs)


def _register_backend(distributed: ModuleType) -> None:
    if distributed.is_available():
        create = partial(_load_and_call, "fusedcomm.backend.process_group", "create")
        distributed.Backend.register_backend(
            "fusedcomm", create, extended_api=True, devices=["cpu", "cuda"]
        )


def _make_strategy(module: str, name: str, /, **arguments: Any) -> Any:
    strategy = _load_and_call(module, "FusedCommStrategy", **arguments)
    strategy.chosen_by_name = name
    return strategy


def _register_strategies(strategies: ModuleType) -> None:
    registry = getattr(strategies, "StrategyRegistry", None) or strategies.STRATEGY_REGISTRY
    for name, arguments in _strategies.items():
        create = partial(_make_strategy, _STRATEGY_MODULES[strategies.__name__], name)
        registry.register(
            name, create, description="Data parallelism on fusedcomm", override=True, **arguments
        )


_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "torch.distributed": _register_backend,
    **dict.fromkeys(_STRATEGY_MODULES, _register_strategies),
}


def _run_hook(module: ModuleType) -> None:
    try:
        _HOOKS[module.__name__](module)
    except Exception as error:
        warnings.warn(f"fusedcomm cannot register with {module.__name__}: {error!r}", stacklevel=1)


class _Finder:
    """Lets the other finders find a hooked module, and runs its hook once it has loaded."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _run_hook(module)


def _hook_loaded_modules() -> None:
    for name in _HOOKS:
        if name in sys.modules:
            _run_hook(sys.modules[name])


def _end_with_launcher(launcher: int) -> None:
    """Until there is a group, nothing else would tell a rank that it is waiting for a dead one."""
    while os.getppid() == launcher:
        if joined.wait(0.2):
            return
    rank = os.environ.get("LOCAL_RANK")
    os.write(2, f"fusedcomm: local rank {rank} ends, as the rank that started it died.\n".encode())
    os._exit(1)


def install() -> None:
    if (launcher := os.environ.pop(LAUNCHER_VARIABLE, "")).isdecimal():
        threading.Thread(target=_end_with_launcher, args=[int(launcher)], daemon=True).start()
    if WATCHED_VARIABLE in os.environ and "torch" in sys.modules:
        _load_and_call("fusedcomm.watch.stacks", "offer")
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        _hook_loaded_modules()


def name_strategy(name: str, arguments: dict[str, Any]) -> None:
    """Makes `Trainer(strategy=name)` mean our strategy with these arguments."""
    _strategies[name] = _strategies[f"ddp_{name}"] = arguments
    _hook_loaded_modules()
