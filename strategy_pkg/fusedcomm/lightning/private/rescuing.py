"""Surrounds a fit with its rescue."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.resume.rescue import Rescue


@contextmanager
def rescuing(trainer: Any, rescue: Rescue) -> Iterator[None]:
    """It saves before the `on_exception` hooks, which may fail or change what there is to save."""
    over = threading.Event()
    # Lightning's launcher kills all ranks within 5 s of a death, however far a save has got.
    for thread in threading.enumerate():
        if thread.name == "child-process-observer":
            seconds = trainer.strategy.options.timeout.total_seconds()
            vars(thread)["_terminate_all"] = partial(_terminate_later, thread, over, seconds)
    try:
        yield
    except lightning(trainer, "_TunerExitException"):
        raise
    except BaseException as error:
        terminated = isinstance(error, lightning(trainer, "SIGTERMException"))
        together = terminated or trainer._signal_connector.interrupted
        rescue.save(partial(trainer._checkpoint_connector.dump_checkpoint, False), error, together)
        raise
    else:
        rescue.clear()
    finally:
        over.set()


def _terminate_later(observer: Any, over: threading.Event, seconds: float) -> None:
    over.wait(seconds)
    type(observer)._terminate_all(observer)
