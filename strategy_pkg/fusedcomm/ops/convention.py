"""Where fusedcomm and Horovod 0.28 behave differently."""

from dataclasses import dataclass

from fusedcomm.comm import CommError


@dataclass(frozen=True)
class Convention:
    true_gradients: bool = True  # those of the sum of all ranks' losses
    failure: type[CommError] = CommError
    refusal: type[ValueError] = ValueError  # of an op's arguments
    misuse: type[Exception] = RuntimeError  # of an optimizer
    pedantic: bool = False  # warns of old spellings and needless calls


OURS = Convention()
