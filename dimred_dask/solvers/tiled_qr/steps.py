"""The task functions of tiled QR, one for each phase. Their kernels release the GIL."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from ...kernels import lapack

ArrayOrPath = np.ndarray | Path  # A Fortran-ordered array, or the scratch file that holds one.


class Reflectors(NamedTuple):
    """Householder vectors and their triangular factors, in compact WY form."""

    vectors: ArrayOrPath
    factors: ArrayOrPath


@dataclass(frozen=True)
class StepResult:
    """The result of a step: its tiles, in the order of `Step.tiles`, and any new reflectors."""

    tiles: tuple[ArrayOrPath, ...]
    reflectors: Reflectors | None = None

    def __sizeof__(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in (*self.tiles, *(self.reflectors or ())))


TileReference = tuple[StepResult, int]  # A step's result and an index into its tiles.


def spill_array(array: np.ndarray, directory: Path | None) -> ArrayOrPath:
    """Save `array` in `directory` and return its path, or return `array` if `directory` is None."""
    if directory is None:
        return array
    path = directory / f"{uuid4().hex}.npy"
    np.save(path, array)
    return path


def load_array(stored: ArrayOrPath) -> np.ndarray:
    """Return the array, memory-mapped for reading if it is in a file."""
    return np.load(stored, mmap_mode="r") if isinstance(stored, Path) else stored


@dataclass(frozen=True)
class PhaseTasks:
    """The task function of each phase, named `run_<phase>_step`.

    Each version of a tile has exactly one consumer, which modifies it in place unless tasks can
    be retried.
    """

    may_retry: bool
    spill_directory: Path | None  # For the tiles of R, if they exceed the memory budget.

    def _take_tile(self, result: StepResult, index: int) -> np.ndarray:
        """Return a writable tile of `result`, and delete its scratch file if it has one."""
        stored = result.tiles[index]
        if isinstance(stored, np.ndarray):
            return stored.copy(order="F") if self.may_retry else stored
        tile = np.load(stored)
        stored.unlink()
        return tile

    def run_diagonal_step(self, _: None, target: TileReference) -> StepResult:
        tile = self._take_tile(*target)
        factors = lapack.factor_tile(tile)
        r_factor = np.asfortranarray(np.triu(tile[: tile.shape[1]]))
        return StepResult((spill_array(r_factor, self.spill_directory),), Reflectors(tile, factors))

    def run_row_step(self, source: StepResult, target: TileReference) -> StepResult:
        tile = self._take_tile(*target)
        lapack.apply_reflectors(*load_reflectors(source.reflectors), tile, transpose=True)
        return StepResult((spill_array(tile, self.spill_directory),))

    def run_column_step(self, _: None, pivot: TileReference, target: TileReference) -> StepResult:
        r_factor = self._take_tile(*pivot)
        tile = self._take_tile(*target)
        factors = lapack.update_r_factor(r_factor, tile)
        return StepResult((spill_array(r_factor, self.spill_directory),), Reflectors(tile, factors))

    def run_tail_step(
        self, source: StepResult, pivot: TileReference, target: TileReference
    ) -> StepResult:
        top = self._take_tile(*pivot)
        bottom = self._take_tile(*target)
        lapack.apply_reflectors_to_pair(
            *load_reflectors(source.reflectors), top, bottom, transpose=True
        )
        return StepResult((spill_array(top, self.spill_directory), bottom))


def load_reflectors(reflectors: Reflectors | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors and factors of `reflectors` in Fortran order."""
    assert reflectors is not None
    # A transfer between workers may not preserve the memory order.
    vectors = np.asfortranarray(load_array(reflectors.vectors))
    factors = np.asfortranarray(load_array(reflectors.factors))
    return vectors, factors
