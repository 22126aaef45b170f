"""Tests distributed code in milliseconds, with ranks as threads."""

from fusedcomm.testing.threads import on_threads, run_threads

__all__ = ["on_threads", "run_threads"]
