"""What a rank says and does when a call of the Trainer's fails.

The program may catch the error and go on with the same group. So whatever cannot be taken back,
such as failing the group or killing a rank, waits until this process exits.
"""

import atexit
import multiprocessing
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from fusedcomm.comm import CommError, Communicator, name_ranks
from fusedcomm.comm.communicator import calls
from fusedcomm.lightning.explain.watch import Watch
from fusedcomm.training.step.gate import NotFiniteError
from fusedcomm.watch.words import plain, telling

_KEPT_BYTES = 500  # of each end of a long text; a fault has room for about 2000
_PRINTED_AS = "fusedcomm_printed_as"

_at_exit: Callable[[], Any] | None = None


def forget() -> None:
    """The program has gone on to another call of the Trainer's."""
    _do_at_exit(None)


def describe(error: BaseException) -> str:
    """On one line, with the place that raised it."""
    text = plain("".join(traceback.format_exception_only(error)).strip())
    if len(data := text.encode()) > 2 * _KEPT_BYTES:  # that of a loader's worker ends in the cause
        text = (data[:_KEPT_BYTES] + b" ... " + data[-_KEPT_BYTES:]).decode(errors="ignore")
    places = traceback.extract_tb(error.__traceback__, limit=-1)
    return plain(text + "".join(f" ({each.filename}, line {each.lineno})" for each in places))


def explain(error: Exception, watch: Watch) -> bool:
    """Returns whether the message says it all, so that a traceback would only bury it."""
    if (comm := watch.comm()) is None or comm.size == 1:
        return False
    if isinstance(error, NotFiniteError):
        name, topic, cause = "FloatingPointError", "not finite", "that gradient"
    elif not isinstance(error, CommError):
        # It prints its own traceback, to which the others have nothing to add.
        watch.roster.is_first_to_say(_topic("aborted", [comm.rank]))
        watch.raised = describe(error)
        _do_at_exit(partial(_leave, weakref.ref(comm), f"it raised {watch.raised}", calls[0]))
        _print_as(error, None)
        return False
    elif (fault := error.fault).kind == "mismatch":
        # One that has raised may have gone on to save, in an `on_exception` hook.
        ranks = (r for r in watch.roster.survey() if r.state == "outside the Trainer" and r.call)
        if (raiser := next(ranks, None)) is None:
            return False
        error.args = (f"Rank {raiser.rank} stopped: {raiser.call}. After that, {error}",)
        name, cause = "fusedcomm.CommError", name_ranks([raiser.rank])
        topic = _topic("aborted", [raiser.rank])
    elif not fault.ranks or comm.rank in fault.ranks:
        return False
    else:
        name, cause = "fusedcomm.CommError", name_ranks(fault.ranks)
        topic = _topic(fault.kind, fault.ranks)
        if fault.kind in ("absent", "stalled"):
            _explain_timeout(error, watch, comm.rank)
    if watch.roster.is_first_to_say(topic):
        _print_as(error, f"{name}: {error}")
    else:
        _print_as(error, f"fusedcomm: rank {comm.rank} ends because of {cause}.")
    return True


def _explain_timeout(error: CommError, watch: Watch, rank: int) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    own = telling([f'File "{f.filename}", line {f.lineno} in {f.name}' for f in frames])
    # The call may be one that this rank should not have made.
    caller = [f"  rank {rank} made its call from {frame}" for frame in own[-1:]]
    error.args = ("\n".join([str(error), *watch.describe(error.fault.ranks), *caller]),)
    roster, stuck = watch.roster, set(error.fault.ranks)
    if multiprocessing.parent_process() is None:
        _do_at_exit(partial(roster.act, "SIGKILL", stuck))
    else:  # nothing can catch the error, and the parent reports the child that ends first
        roster.act("SIGSTOP", stuck & roster.neighbours)
        roster.act("SIGKILL", stuck - roster.neighbours)


def _topic(kind: str, ranks: list[int]) -> str:
    return f"{kind} {name_ranks(ranks)}"


def _leave(reference: "weakref.ref[Communicator]", reason: str, calls_then: int) -> None:
    # After further calls, the error is no longer why this rank leaves.
    if (comm := reference()) is not None and calls[0] == calls_then:
        comm.abort(reason)


def _do_at_exit(action: Callable[[], Any] | None) -> None:
    """Ahead of all that has been registered so far, and so before the group is closed."""
    global _at_exit
    if _at_exit is not None:
        atexit.unregister(_at_exit)
    _at_exit = action and atexit.register(action)


def _print_as(error: BaseException, text: str | None) -> None:
    """If nothing catches it. None stands for its traceback."""
    vars(error)[_PRINTED_AS] = text
    if getattr(sys.excepthook, "func", None) is not _print:
        sys.excepthook = partial(_print, sys.excepthook)


def _print(usual: Callable[..., Any], kind: type, error: BaseException, frames: Any) -> None:
    # An `on_exception` hook that communicates fails in turn, which must not bury the cause.
    first = error.__context__ if isinstance(error, CommError) else None
    if first is None or _PRINTED_AS in vars(error) or _PRINTED_AS not in vars(first):
        first = error
    else:
        sys.stderr.write("fusedcomm: a collective failed while an error was being handled.\n")
    if text := vars(first).get(_PRINTED_AS):
        sys.stderr.write(f"{text}\n")
    elif first is error:
        usual(kind, error, frames)
    else:
        usual(type(first), first, first.__traceback__)
