"""The strategy of `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy

from fusedcomm.lightning.strategy import Strategy


class FusedCommStrategy(Strategy, DDPStrategy):
    """Data-parallel training on fusedcomm's collectives. docs/options.md describes the options."""


# Saved configurations name the class by this path.
FusedCommStrategy.__module__ = Strategy.__module__
