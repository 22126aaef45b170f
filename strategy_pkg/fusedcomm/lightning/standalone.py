"""The strategy of the separate `pytorch_lightning` package."""

from typing import TYPE_CHECKING

from fusedcomm.lightning.strategy import Strategy

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    from pytorch_lightning.strategies import DDPStrategy


class FusedCommStrategy(Strategy, DDPStrategy):
    """Data-parallel training on fusedcomm's collectives. docs/options.md describes the options."""
