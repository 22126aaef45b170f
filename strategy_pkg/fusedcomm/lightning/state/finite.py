"""Which of a module's parameters have to stay finite."""

from torch import nn

from fusedcomm.training.finite import not_finite


def finite_parameters(module: nn.Module) -> set[str]:
    """A model may begin with some that are not, such as a mask or forbidden transitions.

    That excuses none if all trained ones are so, as after a resume from weights that are spoilt.
    """
    parameters = dict(module.named_parameters())
    finite = parameters.keys() - not_finite(parameters)
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    return finite | trained if finite.isdisjoint(trained) else finite
