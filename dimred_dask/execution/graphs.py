"""Construction of the Dask graph of a pass, which is the same on threads and on a cluster."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from uuid import uuid4

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from ..blocks import IndexedBlock
from .workers import enter_worker_task

Graph = dict[Any, Any]


class Reduction[State, Result](ABC):
    """The computation of one pass.

    Blocks are passed to `update` in order, and adjacent states are merged in order.
    """

    state_bytes = 0  # The estimated size of one state.
    # Whether the result depends on the shape of the merge tree, which must then be independent of
    # the worker count.
    requires_fixed_tree = False
    has_side_effects = False  # If true, its pass is never replaced by a checkpoint.

    @abstractmethod
    def start(self) -> State:
        """Return an empty state."""

    @abstractmethod
    def update(self, state: State, indexed_block: IndexedBlock) -> State:
        """Add a block to `state`, possibly in place, and return the state.

        Must not retain `indexed_block`, whose memory is reused.
        """

    @abstractmethod
    def merge(self, left: State, right: State) -> State:
        """Return the combined state. Must not modify its arguments: a task may be retried."""

    @abstractmethod
    def finish(self, state: State) -> Result:
        """Return the result for the final `state`."""


@dataclass(frozen=True)
class PartitionSet:
    """The partitions that a pass reads.

    A partition is an iterable of blocks, or a task or future that returns one.
    """

    partitions: list[Any]
    reads_input: bool
    graph: Mapping[Any, Any] = field(default_factory=dict)  # The partitions' dependencies.
    # Whether the tasks in `graph` produce data before their consumers are ready.
    has_eager_dependencies: bool = False


def create_unique_name(name: str) -> str:
    """Return a unique prefix for task keys."""
    return f"{name.replace(' ', '_')}-{uuid4().hex}"


def add_shared_value(graph: Graph, name: str, value: Any) -> TaskRef:
    """Add `value` to `graph` under its own key, so that it is sent to each worker once."""
    key = create_unique_name(name)
    graph[key] = DataNode(key, value)
    return TaskRef(key)


def mark_complete(*_: Any) -> None:
    """Do nothing. As a task, it marks its dependencies as complete without retaining them."""


def build_reduction_graph(
    name: str,
    partition_set: PartitionSet,
    reduction: Reduction[Any, Any],
    chain_count: int,
    is_remote: bool,
) -> tuple[Graph, Any, list[list[Any]]]:
    """Return the graph, the key of its final state, and the read tasks' keys for each chain.

    Each chain passes one state from partition to partition, so `chain_count` bounds the number of
    states in memory. The chains' states are then merged pairwise.
    """
    name = create_unique_name(name)
    graph = dict(partition_set.graph)
    shared_ref = add_shared_value(graph, "reduction", reduction)
    tree_level = []
    chains = []
    bounds = np.linspace(0, len(partition_set.partitions), chain_count + 1).round().astype(int)
    for start_index, stop_index in pairwise(bounds):
        previous = None
        for index in range(start_index, stop_index):
            graph[name, index] = Task(
                (name, index),
                _reduce_partition,
                shared_ref,
                previous,
                partition_set.partitions[index],
                is_remote,
            )
            previous = TaskRef((name, index))
        chains.append([(name, index) for index in range(start_index, stop_index)])
        tree_level.append(TaskRef((name, int(stop_index) - 1)))
    while len(tree_level) > 1:
        merged = []
        for left, right in zip(tree_level[::2], tree_level[1::2], strict=False):
            key = f"merge-{name}", len(graph)
            graph[key] = Task(key, _merge_states, shared_ref, left, right)
            merged.append(TaskRef(key))
        tree_level = merged + tree_level[2 * len(merged) :]
    return graph, tree_level[0].key, chains


def build_partition_graph(
    name: str,
    partition_set: PartitionSet,
    function: Callable[[Iterable[IndexedBlock]], Any],
    is_remote: bool = False,
    key_suffix: tuple[int, ...] = (),
) -> tuple[Graph, list[Any]]:
    """Return a graph that applies `function` to each partition, and the keys of the results.

    `key_suffix` is appended to each key, as the chunk keys of a Dask array require.
    """
    graph = dict(partition_set.graph)
    shared_ref = add_shared_value(graph, "function", function)
    keys = [(name, index, *key_suffix) for index in range(len(partition_set.partitions))]
    for key, partition in zip(keys, partition_set.partitions, strict=True):
        graph[key] = Task(key, _map_partition, shared_ref, partition, is_remote)
    return graph, keys


@dataclass(frozen=True)
class SizedState:
    """A state with its size, which the scheduler uses to estimate transfer costs."""

    state: Any
    nbytes: int

    def __sizeof__(self) -> int:
        return self.nbytes


def _reduce_partition(
    reduction: Reduction[Any, Any],
    previous: SizedState | None,
    partition: Iterable[IndexedBlock],
    is_remote: bool,
) -> SizedState:
    """Update the `previous` state with each block of `partition`."""
    if previous is None:
        state = reduction.start()
    else:
        # On a cluster, this task may be retried, so it must not modify its input.
        state = copy.deepcopy(previous.state) if is_remote else previous.state
    with enter_worker_task() if is_remote else nullcontext():
        for indexed_block in partition:
            state = reduction.update(state, indexed_block)
    return SizedState(state, reduction.state_bytes)


def _merge_states(
    reduction: Reduction[Any, Any], left: SizedState, right: SizedState
) -> SizedState:
    return SizedState(reduction.merge(left.state, right.state), reduction.state_bytes)


def _map_partition(
    function: Callable[[Iterable[IndexedBlock]], Any],
    partition: Iterable[IndexedBlock],
    is_remote: bool,
) -> Any:
    with enter_worker_task() if is_remote else nullcontext():
        return function(partition)
