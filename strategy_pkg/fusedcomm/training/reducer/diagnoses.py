"""The reducer's errors. A parameter is given by its name."""

from collections.abc import Sequence
from typing import NoReturn

from fusedcomm.comm import CommError, name_ranks
from fusedcomm.comm.gather import allgather_object
from fusedcomm.training.reducer.routes import Route


def ranks_where(route: Route, condition: bool) -> list[int]:
    """A collective."""
    return [rank for rank, holds in enumerate(allgather_object(route.comm, condition)) if holds]


def refuse_uneven_freezing(route: Route, parameter: str, frozen: Sequence[int]) -> NoReturn:
    _fail(
        route,
        f"Parameter {parameter!r} is frozen on {name_ranks(frozen)} and trains on the others. "
        "Set requires_grad alike on every rank.",
    )


def refuse_failed_pass(route: Route, parameter: str, ranks: Sequence[int], fate: str) -> NoReturn:
    _fail(
        route,
        f"Backward failed on {name_ranks(ranks)} after it had reached {parameter!r}, and training "
        f"went on. That batch cannot be left out, since its gradients were {fate}.",
    )


def _fail(route: Route, reason: str) -> NoReturn:
    for channel in *route.channels, route.comm:
        channel.abort(reason)
    raise CommError(reason)
