"""The drift test, which compares a new batch with held-out rows.

A model fits its training rows better than any others, so those rows cannot be the reference. The
baseline is therefore a separate fit, recipe included, on one half of a sample of the rows. Without
drift, a new row and a row of the other half have the same distribution under that fit. A two-sample
Kolmogorov-Smirnov test of a few statistics per row then needs no further assumption on the data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...blocks import FLOAT32, FLOAT64, IndexedBlock
from ...errors import NoSamplesError
from ...matrix import ExecutionContext
from ...matrix.inputs import create_matrix
from ...readers.labeled_matrix import LabeledMatrix
from ...reductions import CollectReduction, Scaling
from ...reductions.products import select_operand_rows
from ..fit import fit_model
from ..model import Model
from ..options import DecompositionOptions
from ..planner import create_fit_problem
from ..projection import transform_input
from .drift import compute_fitted_fraction

CONSISTENT = "consistent"
INCONCLUSIVE = "inconclusive"
DRIFTED = "drifted"

_FALSE_ALARM_PROBABILITY = 0.01  # For one batch, over all statistics.
# Large batches make any difference significant, so a smaller distance never counts as drift.
_MIN_DRIFT_DISTANCE = 0.1
_MAX_TESTED_COMPONENT_COUNT = 10
# A residual sum of squares below this fraction of the row's total is treated as rounding error.
_MIN_RESIDUAL_FRACTION = 1e-9
# The test is valid for any model, so the fit need not be accurate.
_FIT_TOLERANCE = 0.01
_MIN_TILE_ROWS = 8  # Small, because a dense tile of a wide matrix is not in the memory plan.
_RESIDUAL_NORM = "residual norm"
_SCORE_NORM = "score norm"
_TOTAL_COUNTS = "total count"


@dataclass(frozen=True, eq=False)
class Baseline:
    """A model of some rows, and the statistics of held-out rows under it.

    Attributes
    ----------
    model
        The fit of the training rows.
    statistics
        For each statistic, its value in each held-out row.
    held_out_ratio
        The explained fraction of the held-out rows, divided by that of the training rows.
    """

    model: Model
    statistics: dict[str, np.ndarray]
    held_out_ratio: float

    @property
    def held_out_count(self) -> int:
        """The number of held-out rows that passed the filters of the recipe."""
        return len(self.statistics[_RESIDUAL_NORM])

    def estimate_held_out_fraction(self, fitted_fraction: float, sample_count: int) -> float:
        """Return the fraction that another model is expected to explain in new rows without drift.

        That model explains `fitted_fraction` in its `sample_count` training rows. The excess of
        that fraction due to overfitting is about inversely proportional to the number of rows.
        """
        ratio = min(self.held_out_ratio, 1)
        size_ratio = self.model.sample_count / sample_count
        return fitted_fraction * ratio / (ratio + (1 - ratio) * size_ratio)

    def compare_rows(self, context: ExecutionContext, rows: LabeledMatrix) -> dict[str, Any]:
        """Return the verdict on `rows`, with the figures of the statistic that differs most."""
        try:
            statistics = _compute_row_statistics(
                context, self.model, rows, _TOTAL_COUNTS in self.statistics
            )
        except NoSamplesError:
            return {"verdict": INCONCLUSIVE}
        comparisons: list[dict[str, Any]] = [
            {
                "statistic": name,
                "distance": _compute_ks_distance(statistics[name], held_out),
                "limit": _compute_distance_limit(
                    len(statistics[name]), len(held_out), len(self.statistics)
                ),
                "median": float(np.median(statistics[name])),
                "held_out_median": float(np.median(held_out)),
            }
            for name, held_out in self.statistics.items()
        ]
        largest = max(comparisons, key=lambda entry: entry["distance"] / entry["limit"])
        verdict = DRIFTED if largest["distance"] > largest["limit"] else CONSISTENT
        # A distance is at most 1, so a batch with a larger limit could never be flagged.
        return {"verdict": verdict if largest["limit"] < 1 else INCONCLUSIVE, **largest}


def fit_baseline(
    context: ExecutionContext,
    training_rows: LabeledMatrix,
    held_out_rows: LabeledMatrix,
    options: DecompositionOptions,
    has_counts: bool,
    adapt_model: Callable[[Model], Model],
) -> Baseline:
    """Fit `options` to `training_rows`, and measure `held_out_rows` under `adapt_model(model)`.

    With `has_counts`, the total count of each row is one of the statistics.
    """
    options = options.model_copy(update={"method": None, "tol": _FIT_TOLERANCE})
    pending = fit_model(context, create_fit_problem(context, training_rows, options))
    model = pending.model.without_samples()
    fitted_fraction = compute_fitted_fraction(model, context.compute_statistics(pending.matrix))
    del pending  # Frees its cache.
    statistics = _compute_row_statistics(context, adapt_model(model), held_out_rows, has_counts)
    explained, residual = (
        np.sum(np.square(statistics[name], dtype=FLOAT64)) for name in (_SCORE_NORM, _RESIDUAL_NORM)
    )
    held_out_fraction = explained / ((explained + residual) or 1)
    return Baseline(model, statistics, float(held_out_fraction / fitted_fraction))


def _compute_row_statistics(
    context: ExecutionContext, model: Model, rows: LabeledMatrix, has_counts: bool
) -> dict[str, np.ndarray]:
    vectors = np.ascontiguousarray(model.components[model.singular_values > 0].T, FLOAT64)
    matrix = transform_input(context, model, rows, "the drift baseline")
    reduction = CollectReduction(partial(_measure_block, vectors, model.scaling))
    table = np.concatenate(context.reduce(matrix, "drift statistics", reduction))
    names = [_RESIDUAL_NORM, _SCORE_NORM]
    names += [f"PC{number} score" for number in range(1, table.shape[1] - len(names) + 1)]
    statistics = dict(zip(names, table.T, strict=True))
    if has_counts:
        raw_matrix = create_matrix(context, rows).with_max_concurrency(matrix.max_concurrency)
        statistics[_TOTAL_COUNTS] = context.compute_sample_totals(raw_matrix).sum
    return statistics


def _measure_block(
    vectors: np.ndarray, scaling: Scaling, indexed_block: IndexedBlock
) -> np.ndarray:
    """Return the residual norm, the score norm and the leading scores of each row."""
    vectors = select_operand_rows(indexed_block, vectors)
    tables = []
    affine = scaling.to_affine(indexed_block)
    for _, tile in indexed_block.block.iter_tiles(affine, FLOAT64, _MIN_TILE_ROWS):
        scores = tile @ vectors
        totals = np.einsum("ij,ij->i", tile, tile)
        explained = np.einsum("ij,ij->i", scores, scores)
        residuals = totals - explained
        residuals[residuals < _MIN_RESIDUAL_FRACTION * totals] = 0
        norms = np.sqrt([residuals, explained])
        tables.append(np.column_stack([*norms, scores[:, :_MAX_TESTED_COMPONENT_COUNT]]))
    return np.concatenate(tables)


def _compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between two empirical distribution functions.

    `scipy.stats.ks_2samp` gives the same value, but importing it takes longer than a small append.
    """
    # Rounding to float32 precision restores the ties between equal rows, whose products can differ
    # in the last bits. Rounding the mantissa alone cannot overflow.
    mantissas, exponents = np.frexp(np.concatenate([first, second]))
    values = np.ldexp(mantissas.astype(FLOAT32).astype(FLOAT64), exponents)
    first_cdf, second_cdf = (
        np.searchsorted(np.sort(sample), values, "right") / len(sample)
        for sample in np.split(values, [len(first)])
    )
    return float(np.abs(first_cdf - second_cdf).max())


def _compute_distance_limit(row_count: int, held_out_count: int, statistic_count: int) -> float:
    """Return Smirnov's critical distance, with a Bonferroni correction for `statistic_count`."""
    log_ratio = math.log(2 * statistic_count / _FALSE_ALARM_PROBABILITY)
    limit = math.sqrt(log_ratio / 2 * (1 / row_count + 1 / held_out_count))
    return max(limit, _MIN_DRIFT_DISTANCE)
