"""Running passes as Dask graphs, inside a memory budget."""

from .config import ExecutionConfig
from .executor import Executor
from .graphs import PartitionSet, Reduction

__all__ = ["ExecutionConfig", "Executor", "PartitionSet", "Reduction"]
