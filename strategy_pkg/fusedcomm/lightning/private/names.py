"""What we need of Lightning beyond its public API, and the check that it is all there."""

import importlib
import operator
from functools import cache
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from fusedcomm.lightning.mixins import Mixin

if TYPE_CHECKING:
    Base = Any  # a mixin meets its other base class only at run time
else:
    Base = Mixin

OLDEST = Version("2.6")

# Functions and classes, with the modules that have them.
IMPORTED = {
    "CombinedLoader": "utilities.combined_loader",
    "LearningRateFinder": "callbacks",
    "LearningRateMonitor": "callbacks",
    "ModelCheckpoint": "callbacks",
    "SIGTERMException": "utilities.exceptions",
    "_ChildProcessObserver": "fabric.strategies.launchers.subprocess_script",
    "_TunerExitException": "utilities.exceptions",
    "_call_callback_hooks": "trainer.call",
    "_call_lightning_module_hook": "trainer.call",
    "_call_strategy_hook": "trainer.call",
    "_init_dist_connection": "strategies.ddp",
    "_parse_num_batches": "trainer.connectors.data_connector",
    "_request_dataloader": "trainer.connectors.data_connector",
    "_set_sampler_epoch": "loops.fit_loop",
    "_update_dataloader": "utilities.data",
    "is_param_in_hook_signature": "utilities.signature_utils",
}
# Attributes that we read or set, by their owner's path from the Trainer. Overridden methods are
# those that a mixin marks as such.
USED = {
    "": """_checkpoint_connector _data_connector _logger_connector _results _signal_connector
        _teardown _val_check_time_interval""",
    "_checkpoint_connector": "_ckpt_path _loaded_checkpoint",
    "_data_connector": "_requires_distributed_sampler",
    "_logger_connector": "_callback_metrics _first_loop_iter should_update_logs",
    "_signal_connector": "_register_signal",
    "fit_loop": """_can_stop_early _combined_loader _combined_loader_states_to_load _data_fetcher
        _data_source _last_train_dl_reload_epoch _restarting _should_reload_train_dl
        is_resuming""",
    "fit_loop.epoch_loop": """_batches_that_stepped _build_kwargs _is_training_done
        _num_ready_batches_reached _should_accumulate on_iteration_done update_lr_schedulers""",
    "fit_loop.epoch_loop.automatic_optimization": """_make_closure _on_before_zero_grad
        _optimizer_zero_grad""",
    "fit_loop.epoch_loop.val_loop": """_has_run _is_sequential _last_val_dl_reload_epoch
        _max_batches _module_mode _seen_batches_per_dataloader _should_reload_val_dl""",
    "strategy": "_configure_launcher _layer_sync",
    "strategy.lightning_module": """_current_fx_name _on_before_batch_transfer
        _param_requires_grad_state _trainer""",
}
# The same for methods, by their class. An override of one that is gone would never run.
METHODS = {
    "ModelCheckpoint": """_find_last_checkpoints _get_metric_interpolated_filepath_name
        _link_checkpoint _save_checkpoint _save_last_checkpoint _save_topk_checkpoint
        _update_best_and_save""",
    "_ChildProcessObserver": "_run _terminate_all",
}
# Those of objects that exist only later. Each is read, which raises if it is gone.
USED_LATER = """_backward_sync_control _computed _consumed _flattened _forward_cache _idx _iterator
    _mode _sampler _version"""


def lightning(trainer: Any, name: str) -> Any:
    """From whichever of Lightning's two packages the Trainer comes."""
    return for_strategy(trainer.strategy, name)


def for_strategy(strategy: Any, name: str) -> Any:
    return _imported(_package_of(strategy.__class__), name)


def model_checkpoints(trainer: Any) -> list[Any]:
    kind = lightning(trainer, "ModelCheckpoint")
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def follow(trainer: Any, path: str) -> Any:
    return operator.attrgetter(path)(trainer) if path else trainer


def check_version(strategy: type) -> None:
    package = _package_of(strategy)
    version = importlib.import_module(package).__version__
    if Version(version).release < OLDEST.release:
        distribution = package.partition(".")[0].replace("_", "-")
        raise RuntimeError(
            f"fusedcomm needs {package} {OLDEST} or later, and this is {version}. "
            f"Run: pip install '{distribution}>={OLDEST}'"
        )


def check(trainer: Any, mixins: dict[str, type]) -> None:
    """An override whose base method is gone would never run, and nothing would say so."""
    package = _package_of(trainer.strategy.__class__)
    missing = [name for name in IMPORTED if _imported(package, name) is None]
    methods = ((kind, name) for kind, names in METHODS.items() for name in names.split())
    missing += [f"{k}.{name}" for k, name in methods if not hasattr(_imported(package, k), name)]
    wanted = [(path, name) for path, names in USED.items() for name in names.split()]
    wanted += [(path, name) for path, mixin in mixins.items() for name in overrides(mixin)]
    for path, name in wanted:
        try:
            owner = follow(trainer, path)
        except AttributeError:
            owner = object()
        kind = getattr(owner, "extended_from", type(owner))
        if owner is not None and not (
            hasattr(kind, name) or name in getattr(owner, "__dict__", ())
        ):
            missing.append(f"trainer.{path}.{name}".replace("..", "."))
    if missing:
        version = importlib.import_module(package).__version__
        raise RuntimeError(
            f"fusedcomm cannot run on {package} {version}, which lacks {', '.join(missing)}. "
            f"Upgrade fusedcomm, or install version {OLDEST} of Lightning."
        )


def overrides(mixin: type) -> list[str]:
    members = ((name, value) for kind in mixin.__mro__ for name, value in vars(kind).items())
    return [
        name for name, value in members if hasattr(getattr(value, "fget", value), "__override__")
    ]


@cache
def _package_of(strategy: Any) -> str:
    modules = (kind.__module__ for kind in strategy.__mro__ if kind.__name__ == "DDPStrategy")
    return str(list(modules)[-1].partition(".strategies")[0])


@cache
def _imported(package: str, name: str) -> Any:
    module = f"{package}.{IMPORTED[name]}".replace("pytorch.fabric", "fabric")
    try:
        module = module.replace("pytorch_lightning.fabric", "lightning_fabric")
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
