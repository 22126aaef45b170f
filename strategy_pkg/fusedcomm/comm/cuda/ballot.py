"""Whether the ranks would launch a call at the same turn on a link that several channels share."""

from array import array

import torch

NO_TURN = -1  # another thread is waiting to take the next one


class Ballot:
    """It rides with the comparison of the call, and comes back as the maximum over the ranks."""

    def __init__(self, turn: int = 0, launched: bool = False) -> None:
        self._words = array("q", (turn, -turn, launched))
        self.tensor = torch.frombuffer(self._words, dtype=torch.int64)

    def unanimous(self) -> bool:
        return self._words[0] == -self._words[1] != NO_TURN

    def launched(self) -> bool:
        """Whether some rank has launched the call without waiting for the count."""
        return bool(self._words[2])
