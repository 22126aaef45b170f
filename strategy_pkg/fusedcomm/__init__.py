"""A Lightning strategy and a torch.distributed backend with their own fast collectives.

`import torch` imports this package, so it loads nothing heavy until a name is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fusedcomm import _autoload

if TYPE_CHECKING:
    from fusedcomm._core import CommError as CommError
    from fusedcomm.api.state import broadcast_object as broadcast_object
    from fusedcomm.api.state import broadcast_optimizer_state as broadcast_optimizer_state
    from fusedcomm.api.state import broadcast_parameters as broadcast_parameters
    from fusedcomm.lightning.strategy import FusedCommStrategy as FusedCommStrategy

# The public names, by the module that defines them.
_PUBLIC = {
    "_core": ["CommError"],
    "api.state": ["broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"],
    "lightning.strategy": ["FusedCommStrategy"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusedcomm' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"fusedcomm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


# Also serves those who switch torch's autoloading off.
_autoload.install()
