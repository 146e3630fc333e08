"""The scores of a matrix under a model: in memory, as a lazy array, or written to a Zarr array."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..blocks import FLOAT64, IndexedBlock
from ..execution import PartitionSet
from ..execution.cache import CachedPartition
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import select_score_dtype
from ..matrix.rows import ArrayFactory, RowOutput
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import BlockProduct, Scaling, SumBySample, compute_partial_scores
from ..solvers.solver import RangeSketch
from ..storage.labels import Column, Labels
from .model import Model
from .outliers import OUTLIER_SCORE

_RENAMED_ANNOTATION_PREFIX = "input_"

_SampleFunction = Callable[[IndexedBlock], np.ndarray]  # Has a result row for each sample.


@dataclass(frozen=True)
class ScoreCoordinate:
    """A sample coordinate that is computed in the same pass as the scores.

    Both functions run on the workers, so they must be picklable.
    """

    name: str
    # Returns one number for each sample of a block. The numbers are added over feature blocks.
    compute_statistic: _SampleFunction
    # Returns the coordinate from some samples' scores, whitened if the model is, and statistics.
    compute_values: Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PendingScores:
    """A model and the samples to score with it. Each method takes at most one pass."""

    model: Model
    data: LabeledMatrix
    matrix: TransformedMatrix
    known_scores: np.ndarray | None  # The unwhitened scores, if they are already computed.
    report: dict[str, Any]
    range_sketch: RangeSketch | None = None  # If there is one, the scores come from it.
    # The columns that a fit or a projection adds to the samples, with one entry per source sample.
    sample_coordinates: Mapping[str, Column] = field(default_factory=dict)
    # Only `write_array` and `compute_with_coordinates` compute these.
    score_coordinates: tuple[ScoreCoordinate, ...] = ()
    # The matrix of the fit, if `matrix` also has the samples that the fit excluded.
    fitted_matrix: TransformedMatrix | None = None
    is_fit: bool = False  # Whether the samples include those that the model was fitted on.
    # The weight of each source sample in that fit, or None if all are 1.
    sample_weights: np.ndarray | None = None

    def add_sample_coordinates(self, columns: Mapping[str, Column]) -> PendingScores:
        """Return a copy with `columns` added to its `sample_coordinates`."""
        return replace(self, sample_coordinates={**self.sample_coordinates, **columns})

    def annotate_samples(self, samples: Labels) -> Labels:
        """Return the source's `samples` with the coordinates of the steps and of the model.

        A step's coordinate is a measurement of the input, so an annotation with the same name
        replaces it. A coordinate that depends on the model keeps its name, and the annotation
        gets a prefix.
        """
        annotations = dict(samples.annotations)
        for name, column in self.matrix.sample_coordinates.items():
            if name not in self.sample_coordinates:
                annotations.setdefault(name, column)
        for name in (*self.sample_coordinates, *self.score_coordinate_names, OUTLIER_SCORE):
            if name in annotations:
                annotations[_RENAMED_ANNOTATION_PREFIX + name] = annotations.pop(name)
        return replace(samples, annotations={**annotations, **self.sample_coordinates})

    @property
    def score_coordinate_names(self) -> list[str]:
        return [coordinate.name for coordinate in self.score_coordinates]

    def compute_with_coordinates(
        self, context: ExecutionContext
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the scores and the `score_coordinates` of the kept samples, in memory."""
        if self._is_row_wise:
            table = self._create_row_output(self.score_coordinates).compute_array(context)
        else:
            table = self._compute_all(context, self.score_coordinates)
        scores, columns = np.split(table, [len(self.model.components)], axis=1)
        coordinates = dict(zip(self.score_coordinate_names, columns.T.copy(), strict=True))
        return np.ascontiguousarray(scores), coordinates

    def compute_stored(self, context: ExecutionContext, eager: bool = False) -> Any:
        """Return the scores in memory or in scratch files, or None if they are best left lazy.

        With `eager` they are always in memory.
        """
        if not self._is_row_wise:
            return self._compute_all(context)
        rows = self._create_row_output()
        return rows.compute_array(context) if eager else rows.compute_stored(context)

    def create_lazy_array(self, context: ExecutionContext) -> Any:
        """Return the scores as a Dask array, where `compute_stored` returns None."""
        return self._create_row_output().create_lazy_array(context)

    def write_array(self, context: ExecutionContext, create_array: ArrayFactory) -> Any:
        """Return a new array whose columns are the scores and then the `score_coordinates`."""
        if self._is_row_wise:
            rows = self._create_row_output(self.score_coordinates)
            return rows.write_array(context, create_array)
        table = self._compute_all(context, self.score_coordinates)
        array = create_array(table.shape, table.dtype)
        array[:] = table
        return array

    def compute_unwhitened(self, context: ExecutionContext) -> np.ndarray:
        """Return the scores before whitening, in memory."""
        if self.known_scores is not None:
            return self.known_scores
        return self.model.unwhiten(self.compute_stored(context, eager=True))

    @property
    def _is_row_wise(self) -> bool:
        """Whether each block gives complete scores. Feature-major blocks give partial sums."""
        return self.known_scores is None and not self.matrix.feature_major

    def _compute_weights(self) -> np.ndarray:
        model = self.model
        dtype = FLOAT64 if self.range_sketch else max(model.score_precision, self.matrix.dtype)
        weights = np.empty(model.components.shape[::-1], dtype)
        return np.multiply(model.components.T, model.score_factors, out=weights)

    def _create_row_output(self, coordinates: tuple[ScoreCoordinate, ...] = ()) -> RowOutput:
        matrix = self.matrix
        weights = self._compute_weights()
        scaling = self.model.scaling
        if self.range_sketch:
            matrix = _replace_blocks(matrix, self.range_sketch)
            weights = self.range_sketch.coefficients @ weights
            scaling = Scaling(self.range_sketch.center)
        dtype = select_score_dtype(self.data.source)
        function = partial(_score_samples, BlockProduct(weights, scaling, dtype), coordinates)
        return RowOutput("scores", matrix, function, weights.shape[1] + len(coordinates), dtype)

    def _compute_all(
        self, context: ExecutionContext, coordinates: tuple[ScoreCoordinate, ...] = ()
    ) -> np.ndarray:
        """Return the scores, followed by a column for each of `coordinates`."""
        dtype = select_score_dtype(self.data.source)
        component_count = len(self.model.components)
        functions = [coordinate.compute_statistic for coordinate in coordinates]
        if self.known_scores is None:
            weights = self._compute_weights()
            functions.insert(0, partial(compute_partial_scores, weights, self.model.scaling))
            sums = self._sum_by_sample(context, functions, component_count + len(coordinates))
            scores, statistics = np.split(sums, [component_count], axis=1)
        else:
            scores = self.known_scores * self.model.score_factors
            statistics = scores[:, :0]
            if coordinates:
                statistics = self._sum_by_sample(context, functions, len(coordinates))
        return _append_coordinates(scores.astype(dtype, copy=False), coordinates, statistics.T)

    def _sum_by_sample(
        self, context: ExecutionContext, functions: list[_SampleFunction], column_count: int
    ) -> np.ndarray:
        """Return the columns that `functions` compute, summed over blocks, for the kept samples."""
        reduction = SumBySample(
            partial(_stack_results, functions), self.data.shape[0], column_count
        )
        sums = context.reduce(self.matrix, "scores", reduction)
        mask = context.compute_sample_mask(self.matrix)
        return sums if mask is None else sums[mask]


def _stack_results(functions: list[_SampleFunction], indexed_block: IndexedBlock) -> np.ndarray:
    results = [function(indexed_block) for function in functions]
    return np.column_stack(results) if len(results) > 1 else results[0].reshape(len(results[0]), -1)


def _score_samples(
    product: BlockProduct, coordinates: tuple[ScoreCoordinate, ...], indexed_block: IndexedBlock
) -> np.ndarray:
    statistics = [coordinate.compute_statistic(indexed_block) for coordinate in coordinates]
    return _append_coordinates(product(indexed_block), coordinates, statistics)


def _append_coordinates(
    scores: np.ndarray, coordinates: tuple[ScoreCoordinate, ...], statistics: Iterable[np.ndarray]
) -> np.ndarray:
    """Return `scores` with one more column for each of `coordinates`."""
    columns = [
        coordinate.compute_values(scores, statistic).astype(scores.dtype)
        for coordinate, statistic in zip(coordinates, statistics, strict=True)
    ]
    return np.column_stack([scores, *columns]) if columns else scores


def _replace_blocks(matrix: TransformedMatrix, sketch: RangeSketch) -> TransformedMatrix:
    """Return `matrix` with the stored blocks of `sketch`, which have the same samples."""
    partitions = [
        CachedPartition(list(chain.from_iterable(stored.indexed_blocks for stored in partition)))
        for partition in sketch.partitions
    ]
    blocks = replace(
        matrix.blocks,
        partitions=PartitionSet(partitions, reads_input=False),
        applied_transform_count=len(matrix.transforms),
    )
    return replace(matrix, input_blocks=blocks, blocks=blocks)
