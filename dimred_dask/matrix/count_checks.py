"""Checks that distinguish raw counts from log-transformed or scaled values.

The outcome depends only on the matrix, and not on its block boundaries.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..blocks import COLUMNS, FLOAT64, IndexedBlock
from ..errors import InputError, NotCountsError
from ..execution import Reduction
from ..readers.inputs import open_matrix
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import ReadRequest
from ..storage.labels import find_sorted

# An upper bound on the logarithm of a count. Non-integer data with a larger maximum is not
# log-transformed.
MAX_LOG_COUNT = 30

_MIN_NONZERO_COUNT = 20
_MIN_FRACTIONAL_RATIO = 0.05
# With fewer samples, low-depth fractional counts can be as small as logarithms.
_MIN_SAMPLE_COUNT = 20
_CHUNK_VALUES = 1 << 16  # The temporary arrays of one chunk stay in the CPU cache.

# A subsample of this many evenly spaced samples is tested one sample at a time, on the smallest
# distinct values of each.
_SUBSAMPLE_SIZE = 64
# Extra samples from each concatenated input, because even spacing can miss a small input.
_MEMBER_SUBSAMPLE_SIZE = 4
_SMALLEST_VALUE_COUNT = 10
_MIN_SMALLEST_VALUE_COUNT = 3
_LOG_BASES = math.e, 2, 10
_INTEGER_TOLERANCE = 1e-3
_MAX_MULTIPLE = 1e6  # Beyond this, the integer test is unreliable: large floats are all integers.

# The limits of the one block that `find_count_layers` reads from each layer.
_LAYER_READ_BYTES = 1 << 24
_LAYER_READ_ROWS = 1000


def check_non_negative(step: str, indexed_block: IndexedBlock) -> None:
    """Raise `NotCountsError` if `indexed_block` has a negative value."""
    min_value = indexed_block.block.compute_min()
    if min_value < 0:
        sample, _ = indexed_block.locate_value(int(indexed_block.block.values.argmin()))
        raise NotCountsError(
            f"{step} needs raw counts, but sample {sample} (counting from 0) has negative values, "
            f"such as {min_value:.3g}, as scaled data does."
        )


@dataclass(frozen=True)
class _CountProfile:
    """The state of `LogarithmCheck`. Its scalars are final once `max_value` ≥ `MAX_LOG_COUNT`."""

    max_value: float
    nonzero_count: int
    fractional_count: int
    # For each sample of the subsample, its smallest distinct positive values, padded with inf.
    smallest_values: np.ndarray


@dataclass(frozen=True, eq=False)
class LogarithmCheck(Reduction[_CountProfile, None]):
    """Raises `NotCountsError` at the end of its pass if the values are logarithms."""

    step: str
    member_boundaries: np.ndarray  # See `Source.member_boundaries`.
    # Whether every sample has some large counts, as in bulk RNA-seq.
    is_deeply_sequenced: bool = False

    @property
    def sample_count(self) -> int:
        return int(self.member_boundaries[-1])

    @cached_property
    def _subsample_indices(self) -> np.ndarray:
        """The ascending sample indices of the subsample."""
        spaced = np.arange(
            0, self.sample_count, math.ceil(self.sample_count / _SUBSAMPLE_SIZE) or 1
        )
        offsets = np.outer(np.arange(_MEMBER_SUBSAMPLE_SIZE), np.diff(self.member_boundaries))
        return np.union1d(spaced, self.member_boundaries[:-1] + offsets // _MEMBER_SUBSAMPLE_SIZE)

    def start(self) -> _CountProfile:
        shape = len(self._subsample_indices), _SMALLEST_VALUE_COUNT
        return _CountProfile(0, 0, 0, np.full(shape, np.inf))

    def update(self, state: _CountProfile, indexed_block: IndexedBlock) -> _CountProfile:
        self._update_smallest_values(state.smallest_values, indexed_block)
        if state.max_value >= MAX_LOG_COUNT:
            return state
        max_value = max(state.max_value, indexed_block.block.compute_max())
        if max_value >= MAX_LOG_COUNT:
            return replace(state, max_value=max_value)
        nonzero_count = state.nonzero_count
        fractional_count = state.fractional_count
        values = indexed_block.block.values.ravel()
        for start in range(0, len(values), _CHUNK_VALUES):
            chunk = values[start : start + _CHUNK_VALUES]
            nonzero_count += int(np.count_nonzero(chunk != 0))
            fractional_count += int(np.count_nonzero(chunk != np.rint(chunk)))
        if fractional_count:
            # Negative values indicate scaled data. Raise that error before the one for logarithms.
            check_non_negative(self.step, indexed_block)
        return _CountProfile(max_value, nonzero_count, fractional_count, state.smallest_values)

    def _update_smallest_values(
        self, smallest_values: np.ndarray, indexed_block: IndexedBlock
    ) -> None:
        positions = find_sorted(self._subsample_indices, indexed_block.samples)
        in_subsample = positions >= 0
        positions = positions[in_subsample]
        if indexed_block.feature_major:
            if len(positions):
                values = indexed_block.block.take(COLUMNS, in_subsample).to_dense().T
                smallest_values[positions] = _merge_smallest(smallest_values[positions], values)
            return
        for position, row in zip(positions, np.flatnonzero(in_subsample).tolist(), strict=True):
            values = indexed_block.block.slice_rows(row, row + 1).values.reshape(1, -1)
            smallest_values[[position]] = _merge_smallest(smallest_values[[position]], values)

    def merge(self, left: _CountProfile, right: _CountProfile) -> _CountProfile:
        return _CountProfile(
            max(left.max_value, right.max_value),
            left.nonzero_count + right.nonzero_count,
            left.fractional_count + right.fractional_count,
            _merge_smallest(left.smallest_values, right.smallest_values),
        )

    def finish(self, state: _CountProfile) -> None:
        is_low_and_fractional = (
            1 < state.max_value < MAX_LOG_COUNT
            and state.nonzero_count >= _MIN_NONZERO_COUNT
            and state.fractional_count >= _MIN_FRACTIONAL_RATIO * state.nonzero_count
        )
        if is_low_and_fractional and (
            self.is_deeply_sequenced or self.sample_count >= _MIN_SAMPLE_COUNT
        ):
            raise self._create_error(
                f"the values are non-integers no larger than {state.max_value:.3g}, like logarithms"
            )
        # Without evidence from the rest of the matrix, require one more value to match.
        min_value_count = _MIN_SMALLEST_VALUE_COUNT + (0 if is_low_and_fractional else 1)
        for sample, padded_values in zip(
            self._subsample_indices, state.smallest_values, strict=True
        ):
            values = padded_values[np.isfinite(padded_values)]
            if len(values) >= min_value_count and _are_logarithms_of_counts(values):
                raise self._create_error(
                    f"sample {sample} (counting from 0) holds logarithms of "
                    f"counts, such as {values[0]:.3g} and {values[1]:.3g}"
                )

    def _create_error(self, cause: str) -> NotCountsError:
        message = f"{self.step} needs raw counts, but {cause}."
        if self.step == "normalize_total":
            message += " (If they are counts, set its check_counts to false.)"
        return NotCountsError(message)


def _merge_smallest(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the smallest distinct positive values per row of both arrays, padded with inf."""
    values = np.hstack([left, right])
    values[values <= 0] = np.inf
    values.sort()
    values[:, 1:][values[:, 1:] == values[:, :-1]] = np.inf
    values.sort()
    return values[:, :_SMALLEST_VALUE_COUNT].copy()


def _are_logarithms_of_counts(values: np.ndarray) -> bool:
    """Return whether inverting log1p in some base makes `values` multiples of the smallest."""
    if values[-1] >= MAX_LOG_COUNT or _are_multiples_of_first(values):
        return False
    return any(_are_multiples_of_first(np.expm1(math.log(base) * values)) for base in _LOG_BASES)


def _are_multiples_of_first(values: np.ndarray) -> bool:
    if values[-1] >= _MAX_MULTIPLE * values[0]:
        return False
    multiples = values / values[0]
    return bool((np.abs(multiples - np.rint(multiples)) < _INTEGER_TOLERANCE).all())


def find_count_layers(data: LabeledMatrix) -> list[str]:
    """Return the other layers whose first block may hold counts, for an error message."""
    layers = []
    for layer in data.other_layers:
        with suppress(InputError):
            if len(data.paths) == 1:  # An object in memory cannot be opened again.
                source = open_matrix(data.paths[0], layer=layer).source
                request = ReadRequest(FLOAT64, 1, _LAYER_READ_BYTES, _LAYER_READ_ROWS)
                partition = source.create_layout(request).partitions[0]
                indexed_block = next(iter(partition))
                check_non_negative(layer, indexed_block)
                check = LogarithmCheck(layer, source.member_boundaries)
                check.finish(check.update(check.start(), indexed_block))
            layers.append(layer)
    return layers
