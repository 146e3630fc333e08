"""Runs the writes of long columns of labels as Dask tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dask.task_spec import Task

from ..execution import Executor
from ..matrix.rows import check_chunks_written
from ..storage.labels import is_file_backed

if TYPE_CHECKING:
    from ..storage.column_writes import ColumnWrite


@dataclass(frozen=True)
class ColumnTaskRunner:
    """A `ColumnRunner` that runs at most `max_concurrency` tasks at once on `executor`."""

    executor: Executor
    max_concurrency: int

    def run_writes(self, writes: Sequence[ColumnWrite]) -> None:
        """Run `writes` as tasks. On a cluster, the client writes its in-memory columns itself."""
        scheduler = self.executor.scheduler
        tasks = []
        arrays = {}
        for write in writes:
            if scheduler.is_remote and not is_file_backed(write.column):
                write()  # Sending the column would take longer.
            else:
                tasks.append(Task(None, write))
                arrays[write.array.path.key] = write.array
        if tasks:
            scheduler.gather(self.executor.run_tasks("labels", tasks, self.max_concurrency))
        if scheduler.is_remote:
            for key, array in arrays.items():
                check_chunks_written(self.executor, f"array {key}", array.open())
