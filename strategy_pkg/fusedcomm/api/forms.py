"""Derives a collective's public functions from its definition.

A function's name says which form it is. `grouped_` takes a list, whose tensors travel together and
are matched by position. `_async` returns a handle. A trailing `_` works in place.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedcomm.api import definitions
from fusedcomm.ops.compression import Compression
from fusedcomm.ops.convention import OURS, Convention
from fusedcomm.ops.pending import PendingOp


def derive(name: str, convention: Convention = OURS) -> Callable[..., Any]:
    grouped, in_place = name.startswith("grouped_"), name.endswith("_")
    asynchronous = "_async" in name
    define = getattr(definitions, name.removeprefix("grouped_").split("_")[0])
    first = "tensors" if grouped else "tensor"
    parameters = dict(inspect.signature(define).parameters)
    del parameters["convention"]
    # Only the plainest forms take `compression` by position. The others take it by keyword.
    gap = None
    if "compression" in parameters and (in_place or asynchronous):
        gap = list(parameters).index("compression")
        moved = parameters.pop("compression")
        parameters["compression"] = moved.replace(kind=inspect.Parameter.KEYWORD_ONLY)

    def form(*args: Any, **kwargs: Any) -> Any:
        if not args and first not in kwargs:
            raise TypeError(f"{name}() needs the argument {first!r}.")
        given, rest = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        if gap is not None and len(rest) > gap:
            rest = (*rest[:gap], kwargs.pop("compression", Compression.none), *rest[gap:])
        if grouped and (isinstance(given, Tensor) or not (given := list(given))):
            raise ValueError(f"{name} takes a list of at least one tensor.")
        handle = PendingOp(
            define(convention, *rest, **kwargs),
            given if grouped else [given],
            convention,
            in_place=in_place,
            grouped=grouped,
            attended=not asynchronous,
        )
        return handle if asynchronous else handle.result()

    notes = [
        "Takes a list of tensors, as one op." * grouped,
        "Works in place." * in_place,
        "Returns a handle for `poll` and `synchronize`." * asynchronous,
    ]
    form.__name__ = form.__qualname__ = name
    form.__doc__ = f"{inspect.getdoc(define)}\n\n{' '.join(filter(None, notes))}".strip()
    leading = inspect.Parameter(first, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(form)["__signature__"] = inspect.Signature([leading, *parameters.values()])
    return form
