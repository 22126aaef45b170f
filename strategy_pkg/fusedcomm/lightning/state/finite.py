"""Which of a module's parameters have to stay finite."""

from torch import nn

from fusedcomm.training.finite import not_finite


def finite_parameters(module: nn.Module) -> set[str]:
    """A model may begin with some that are not, such as forbidden transitions."""
    parameters = dict(module.named_parameters())
    return parameters.keys() - not_finite(parameters)
