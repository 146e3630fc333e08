"""Text as an iterator of blocks, each of which is a string of one or more whole lines.

A Python loop over the lines of a table would take longer than the parsing of their values.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yield each line with its newline. Unlike `str.splitlines`, this splits only at newlines."""
    for block in blocks:
        start = 0
        while start < len(block):
            stop = block.find("\n", start) + 1 or len(block)
            yield block[start:stop]
            start = stop


def peek_lines(blocks: Iterator[str]) -> tuple[Iterator[str], Iterator[str]]:
    """Return an iterator over the lines of `blocks`, and one over all `blocks` from the start.

    The lines must not be read after the iteration over the blocks has started.
    """
    head_blocks: list[str] = []

    def record_block(block: str) -> str:
        head_blocks.append(block)
        return block

    return split_lines(map(record_block, blocks)), chain(head_blocks, blocks)


def skip_lines(blocks: Iterator[str], line_count: int) -> Iterator[str]:
    """Yield `blocks` without their first `line_count` lines."""
    for block in blocks:
        skipped_lines = list(islice(split_lines([block]), line_count))
        line_count -= len(skipped_lines)
        if remainder := block[sum(map(len, skipped_lines)) :]:
            yield remainder
