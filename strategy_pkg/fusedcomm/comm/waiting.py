"""The one loop in which Python waits for something that cannot wake it."""

import time
from collections.abc import Callable, Iterator

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


def looks(seconds: float, pause: Callable[[float], object] = time.sleep) -> Iterator[float]:
    """Yields the time waited so far: at once, and then after growing pauses until `seconds`.

    It ends early if `pause` returns something true, as an Event's `wait` does once it is set.
    """
    waited, looked = 0.0, time.monotonic()
    yield waited
    while waited < seconds and not pause(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + waited / 10)):
        # A job that was suspended as a whole has not been waiting for anyone.
        before, looked = looked, time.monotonic()
        waited += min(1, looked - before)
        yield waited
