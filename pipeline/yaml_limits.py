"""Limits on a YAML document, checked on the parser's events before any value is built."""

from collections.abc import Iterable
from typing import Any

from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

from dimred_dask.errors import InputError

MAX_CONFIG_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_NODE_COUNT = 100_000  # An inline list of all human genes has 63,000 entries.


class _Subtree:
    """The size of a node with its aliases expanded."""

    def __init__(self, character_count: int = 0) -> None:
        self.node_count = 1
        self.character_count = character_count
        self.height = 0

    def add_child(self, child: _Subtree) -> None:
        self.node_count += child.node_count
        self.character_count += child.character_count
        self.height = max(self.height, child.height + 1)


def check_yaml_limits(events: Iterable[Any], source_name: str) -> None:
    """Raise `InputError` at the first event that makes the expanded document exceed a limit."""
    subtrees_by_anchor: dict[str, _Subtree] = {}
    open_collections: list[_Subtree] = []
    node_count = character_count = 0
    for event in events:
        if isinstance(event, CollectionEndEvent):
            _attach_child(open_collections.pop(), open_collections)
            continue
        location = f"{source_name}, line {event.start_mark.line + 1}"
        if isinstance(event, AliasEvent):
            # An undefined alias is reported later, by the loader.
            subtree = subtrees_by_anchor.get(event.anchor, _Subtree())
            if subtree in open_collections:
                raise InputError(f"{location}: an alias refers to a value that contains it.")
        elif isinstance(event, ScalarEvent | CollectionStartEvent):
            subtree = _Subtree(len(getattr(event, "value", "")))
            if event.anchor:
                subtrees_by_anchor[event.anchor] = subtree
        else:
            continue
        node_count += subtree.node_count
        character_count += subtree.character_count
        if len(open_collections) + subtree.height > MAX_DEPTH:
            raise InputError(f"{location}: nesting is limited to {MAX_DEPTH} levels.")
        if node_count > MAX_NODE_COUNT or character_count > MAX_CONFIG_BYTES:
            raise InputError(
                f"{location}: with its aliases expanded, a config is limited to "
                f"{MAX_NODE_COUNT:,} values and {MAX_CONFIG_BYTES:,} characters. Put a long list "
                "of names in a file, and pass its path."
            )
        if isinstance(event, CollectionStartEvent):
            open_collections.append(subtree)
        else:
            _attach_child(subtree, open_collections)


def _attach_child(child: _Subtree, open_collections: list[_Subtree]) -> None:
    if open_collections:
        open_collections[-1].add_child(child)
