"""Reductions that are built from other reductions or from a function."""

from collections.abc import Callable, Iterable
from typing import Any

from ..blocks import IndexedBlock
from ..execution.graphs import Reduction


class FusedReduction(Reduction[list[Any], list[Any]]):
    """Runs several reductions in one pass."""

    def __init__(self, *members: Reduction[Any, Any]) -> None:
        self._members = members
        self.state_bytes = sum(member.state_bytes for member in members)
        self.requires_fixed_tree = any(member.requires_fixed_tree for member in members)
        self.has_side_effects = any(member.has_side_effects for member in members)

    def start(self) -> list[Any]:
        return [member.start() for member in self._members]

    def update(self, state: list[Any], indexed_block: IndexedBlock) -> list[Any]:
        return [
            member.update(member_state, indexed_block)
            for member, member_state in zip(self._members, state, strict=True)
        ]

    def merge(self, left: list[Any], right: list[Any]) -> list[Any]:
        return [
            member.merge(left_state, right_state)
            for member, left_state, right_state in zip(self._members, left, right, strict=True)
        ]

    def finish(self, state: list[Any]) -> list[Any]:
        return [
            member.finish(member_state)
            for member, member_state in zip(self._members, state, strict=True)
        ]


class MappedReduction[State, Result](Reduction[State, Result]):
    """Applies the `inner` reduction to the blocks that `prepare` yields for each input block."""

    def __init__(
        self,
        prepare: Callable[[IndexedBlock], Iterable[IndexedBlock]],
        inner: Reduction[State, Result],
    ) -> None:
        self._prepare = prepare
        self._inner = inner
        self.state_bytes = inner.state_bytes
        self.requires_fixed_tree = inner.requires_fixed_tree
        self.has_side_effects = inner.has_side_effects

    def start(self) -> State:
        return self._inner.start()

    def update(self, state: State, indexed_block: IndexedBlock) -> State:
        for prepared in self._prepare(indexed_block):
            state = self._inner.update(state, prepared)
        return state

    def merge(self, left: State, right: State) -> State:
        return self._inner.merge(left, right)

    def finish(self, state: State) -> Result:
        return self._inner.finish(state)


class CollectReduction[Item](Reduction[list[Item], list[Item]]):
    """Collects the result of `function` for each block, in order."""

    def __init__(self, function: Callable[[IndexedBlock], Item], writes: bool = False) -> None:
        self._function = function
        self.has_side_effects = writes

    def start(self) -> list[Item]:
        return []

    def update(self, state: list[Item], indexed_block: IndexedBlock) -> list[Item]:
        return [*state, self._function(indexed_block)]

    def merge(self, left: list[Item], right: list[Item]) -> list[Item]:
        return left + right

    def finish(self, state: list[Item]) -> list[Item]:
        return state
