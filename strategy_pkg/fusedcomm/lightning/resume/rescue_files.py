"""The files in a rescue folder. Their names say which is the newest, since hosts' clocks differ."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from fusedcomm.lightning.resume.durable import host_tag, write_durably

_NAME = re.compile(r"rescue-([0-9a-f]{8})-(\d+)-step=(\d+)(-torn)?\.ckpt")


class Age(NamedTuple):
    """The greater is the better to go on from."""

    launch: int  # grows with each start of a fit
    whole: bool  # False if an optimizer was interrupted in its update
    step: int


class RescueFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._host = folder, host_tag()
        self._lock = folder / f".rescue-{self._host}.lock"

    def newest(self) -> tuple[Age, str] | None:
        return max(((age, str(path)) for path, _, age in self._files()), default=None)

    def offer(self, age: Age, dump: Callable[[], dict[str, Any]], timeout: float) -> Path | None:
        """Writes this host's file, unless it has one as good. Returns the path if it did.

        Survivors take turns, so that the next one takes over from a writer that dies.
        """
        with FileLock(self._lock, timeout=timeout):
            own = {path: theirs for path, host, theirs in self._files() if host == self._host}
            if any(theirs >= age for theirs in own.values()):
                return None
            ending = f"step={age.step}{'' if age.whole else '-torn'}.ckpt"
            path = self._folder / f"rescue-{self._host}-{age.launch}-{ending}"
            write_durably(dump(), path)
            for older in own:
                older.unlink(missing_ok=True)
            return path

    def clear(self) -> None:
        for path in [*(path for path, _, _ in self._files()), self._lock]:
            path.unlink(missing_ok=True)

    def _files(self) -> list[tuple[Path, str, Age]]:
        names = ((path, _NAME.fullmatch(path.name)) for path in self._folder.glob("rescue-*"))
        return [(path, m[1], Age(int(m[2]), not m[4], int(m[3]))) for path, m in names if m]
