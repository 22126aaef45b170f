"""Data parallelism inside one process, over any list of devices."""

from fusedcomm.parallel.apply import data_parallel, parallel_apply
from fusedcomm.parallel.batches import gather, scatter
from fusedcomm.parallel.replicas import replicate

__all__ = ["data_parallel", "gather", "parallel_apply", "replicate", "scatter"]
