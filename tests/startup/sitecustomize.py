"""Runs first in every Python that the tests start. It only spares each some imports.

`.ci/install-check` runs programs without it.
"""

from lightning_utilities.core import imports

# Lightning imports torchmetrics, which imports these if it finds them. Only examples need them.
_UNWANTED = ("transformers", "scipy", "matplotlib")
_is_met, _is_installed = imports.RequirementCache.__bool__, imports.package_available
imports.RequirementCache.__bool__ = lambda self: (
    not (self.requirement or "").startswith(_UNWANTED) and _is_met(self)
)
imports.package_available = lambda name: name not in _UNWANTED and _is_installed(name)
