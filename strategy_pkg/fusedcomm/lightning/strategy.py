"""The strategy of `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy

from fusedcomm.lightning.wiring import TrainerWiring


class FusedCommStrategy(TrainerWiring, DDPStrategy):
    """Data-parallel training on fusedcomm's collectives. docs/options.md describes the options."""
