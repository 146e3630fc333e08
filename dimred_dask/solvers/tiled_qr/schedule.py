"""The steps of a block QR and their dependencies.

Stage k has four phases:

- diagonal: factor the tile in column k of the pivot row;
- row: apply its reflectors to each tile on its right;
- column: eliminate each tile below it against its R factor;
- tail: apply those reflectors to each pair of tiles on the right.

Steps are ordered by tile row, so that only R and a few tile rows are in memory. A tall matrix is
split into domains, which are factored in parallel and whose R factors are merged pairwise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from ...errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PHASES = DIAGONAL, ROW, COLUMN, TAIL = "diagonal", "row", "column", "tail"
# Based on the colorblind-safe palette of Okabe and Ito.
_COLORS = "#D55E00", "#E69F00", "#0072B2", "#A6D5F2"

Tile = tuple[int, int]


class Step(NamedTuple):
    """One task of the factorization, on the tile at (`row`, `column`)."""

    phase: str
    stage: int
    pivot: int  # The tile row that holds this stage's row of R.
    row: int
    column: int

    @property
    def tiles(self) -> tuple[Tile, ...]:
        """The tiles that the step modifies, with the pivot row's tile first."""
        tile = self.row, self.column
        return (tile,) if self.row == self.pivot else ((self.pivot, self.column), tile)

    @property
    def source(self) -> Step:
        """The step that computes the reflectors that this step applies."""
        phase = DIAGONAL if self.row == self.pivot else COLUMN
        return self._replace(phase=phase, column=self.stage)

    def __str__(self) -> str:
        return f"{self.phase}({self.stage}: {self.row},{self.column})"


class Segment(NamedTuple):
    """The steps of one domain or one merge. The resulting R starts at tile row `top_row`."""

    top_row: int
    merged_top_row: int | None  # For a merge, the first tile row of the R that is eliminated.
    steps: list[Step]


@dataclass(frozen=True)
class BlockQRSchedule:
    """The steps of a block QR factorization on a grid of tiles, and their dependencies.

    Iterating yields the steps in a valid execution order. Each is a named tuple with the fields
    ``phase``, ``stage``, ``pivot``, ``row`` and ``column``. Printing lists each step with its
    earliest time and its dependencies.

    Parameters
    ----------
    rows : int
        The number of tile rows, at least 1.
    columns : int
        The number of tile columns, at least 1.
    domains : int, default=1
        The number of row ranges that are factored in parallel and then merged pairwise. It must
        be from 1 to ``max(rows // (columns + 1), 1)``.

    Raises
    ------
    InputError
        If an argument is outside its range.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> schedule = dr.BlockQRSchedule(rows=2, columns=2)
    >>> [step.phase for step in schedule]
    ['diagonal', 'row', 'column', 'tail', 'diagonal']

    Several domains shorten the critical path of a tall matrix:

    >>> max(dr.BlockQRSchedule(64, 1).times().values())
    64
    >>> max(dr.BlockQRSchedule(64, 1, domains=16).times().values())
    8
    """

    rows: int
    columns: int
    domains: int = 1

    def __post_init__(self) -> None:
        max_domains = max(self.rows // (self.columns + 1), 1)
        if min(self.rows, self.columns) < 1 or not 1 <= self.domains <= max_domains:
            raise InputError(
                f"BlockQRSchedule requires rows ≥ 1, columns ≥ 1 and 1 ≤ domains ≤ {max_domains}. "
                f"Got rows={self.rows}, columns={self.columns}, domains={self.domains}."
            )

    @cached_property
    def segments(self) -> list[Segment]:
        """The segments of all domains, followed by those of the merges."""
        edges = [self.rows * domain // self.domains for domain in range(self.domains + 1)]
        segments = [
            Segment(
                top,
                None,
                [step for row in range(top, end) for step in self._iter_row_steps(top, row, 0)],
            )
            for top, end in pairwise(edges)
        ]
        top_rows = edges[:-1]
        while len(top_rows) > 1:
            for top, merged_top in zip(top_rows[::2], top_rows[1::2], strict=False):
                row_steps = (
                    self._iter_row_steps(top, merged_top + k, k) for k in range(self.columns)
                )
                segments.append(
                    Segment(top, merged_top, [step for steps in row_steps for step in steps])
                )
            top_rows = top_rows[::2]
        return segments

    def _iter_row_steps(self, top: int, row: int, first_stage: int) -> Iterator[Step]:
        """Yield the steps that reduce tile row `row` against the R that starts at `top`."""
        for stage in range(first_stage, min(row - top + 1, self.columns)):
            factor_phase, update_phase = (DIAGONAL, ROW) if top + stage == row else (COLUMN, TAIL)
            for column in range(stage, self.columns):
                yield Step(
                    factor_phase if column == stage else update_phase,
                    stage,
                    top + stage,
                    row,
                    column,
                )

    def __iter__(self) -> Iterator[Step]:
        return (step for segment in self.segments for step in segment.steps)

    def iter_with_last_writers(self) -> Iterator[tuple[Step, list[Step | None]]]:
        """Yield each step with the last step that modified each of its tiles, or None."""
        last_writers: dict[Tile, Step] = {}
        for step in self:
            yield step, [last_writers.get(tile) for tile in step.tiles]
            last_writers.update(dict.fromkeys(step.tiles, step))

    def needs(self) -> dict[Step, list[Step]]:
        """Return the dependencies of each step.

        There are no barriers between phases or stages.

        Returns
        -------
        dict of Step to list of Step
            For each step, the steps that must complete before it.

        Examples
        --------
        >>> import dimred_dask as dr
        >>> for step, dependencies in dr.BlockQRSchedule(2, 1).needs().items():
        ...     print(step.phase, [dependency.phase for dependency in dependencies])
        diagonal []
        column ['diagonal']
        """
        return {
            step: [
                dependency
                for dependency in dict.fromkeys([step.source, *writers])
                if dependency and dependency != step
            ]
            for step, writers in self.iter_with_last_writers()
        }

    def times(self) -> dict[Step, int]:
        """Return the earliest time of each step, if every step takes one unit of time.

        Returns
        -------
        dict of Step to int
            The times, from 1. Their maximum is the length of the critical path.

        Examples
        --------
        >>> import dimred_dask as dr
        >>> list(dr.BlockQRSchedule(2, 2).times().values())
        [1, 2, 2, 3, 4]
        """
        times: dict[Step, int] = {}
        for step, dependencies in self.needs().items():
            times[step] = 1 + max((times[dependency] for dependency in dependencies), default=0)
        return times

    def __str__(self) -> str:
        dependencies = self.needs()
        times = self.times()
        lines = []
        for step in sorted(times, key=times.__getitem__):
            line = f"{times[step]:>4}  {step!s:<20}"
            if dependencies[step]:
                line += f" after {', '.join(map(str, dependencies[step]))}"
            lines.append(line)
        return "\n".join(lines)

    def draw(self) -> Figure:
        """Draw one grid per stage, with the phase and the earliest time of each tile.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with one axes for each stage.

        Examples
        --------
        >>> import dimred_dask as dr
        >>> figure = dr.BlockQRSchedule(4, 3).draw()
        >>> len(figure.axes)
        3
        """
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch, Rectangle

        stage_count = min(self.rows, self.columns)
        colors = dict(zip(PHASES, _COLORS, strict=True))
        size = max(5, 0.45 * stage_count * (self.columns + 1)), 0.45 * self.rows + 1.5
        figure = Figure(figsize=size, layout="constrained")
        stage_axes = figure.subplots(1, stage_count, squeeze=False)[0]
        for stage, axes in enumerate(stage_axes):
            axes.set(title=f"stage {stage}", xlim=(0, self.columns), ylim=(self.rows, 0))
            axes.set(xticks=[], yticks=[], aspect="equal")
        first_steps: dict[tuple[int, int, int], tuple[Step, int]] = {}
        # A pivot tile that a merge later eliminates is drawn as a pivot.
        for step, time in self.times().items():
            first_steps.setdefault((step.stage, step.row, step.column), (step, time))
        for (stage, row, column), (step, time) in first_steps.items():
            stage_axes[stage].add_patch(
                Rectangle((column, row), 1, 1, fc=colors[step.phase], ec="white")
            )
            text_color = "white" if step.phase in (DIAGONAL, COLUMN) else "black"
            stage_axes[stage].text(
                column + 0.5, row + 0.5, time, ha="center", va="center", color=text_color
            )
        legend_handles = [Patch(color=color, label=phase) for phase, color in colors.items()]
        figure.legend(
            handles=legend_handles,
            loc="outside lower center",
            ncols=len(legend_handles),
            frameon=False,
        )
        return figure
