"""A bucket for those who treat its parameters one by one."""

from torch import Tensor

from fusedcomm.training.buckets import Bucket


class OpenBucket(Bucket):
    @property
    def views(self) -> list[Tensor]:
        """Each parameter's place in the buffer, until the next `claim` or `relocate`."""
        return self._views
