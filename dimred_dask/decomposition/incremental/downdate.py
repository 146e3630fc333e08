"""Subtraction of rows from a running model, without reading the rows that remain."""

from dataclasses import replace

import numpy as np

from ...blocks import FLOAT64, Moments
from ...matrix import ExecutionContext
from ...readers.labeled_matrix import LabeledMatrix
from ...solvers.gram import GramSolver
from .exact import ExactState
from .model import FACTORED_STAGE, IncrementalModel

# If a smaller fraction of a feature's sum of squared deviations remains, the difference has lost
# too many digits, and its rounding error could reveal which features the subtracted rows had.
_MIN_REMAINING_FRACTION = 1e-4
# A feature whose standard deviation is below this fraction of its mean is constant.
_MIN_RELATIVE_DEVIATION = 4 * np.finfo(FLOAT64).eps


def subtract_rows(
    context: ExecutionContext, model: IncrementalModel, rows: LabeledMatrix
) -> IncrementalModel | None:
    """Return `model` without `rows`, which it includes, or None if the result would be inaccurate.

    Only a Gram matrix supports subtraction. A sketch has discarded the directions that would
    replace those of `rows`, and a factored state (SᵀS = AᵀA) is used only where a Gram matrix is
    too inaccurate.
    """
    state = model.state
    if not isinstance(state, ExactState) or state.is_factored:
        return None
    subtracted = replace(
        model,
        options=model.options.model_copy(update={"method": GramSolver()}),
        state=ExactState.create_empty(len(model.features)),
        moments={},
    ).add_batch(context, rows)
    if not subtracted.moments:  # The filters of the recipe had dropped all of these rows.
        return model

    remaining_moments = {}
    for stage, moments in model.moments.items():
        difference = _subtract_moments(moments, subtracted.moments[stage])
        if difference is None:
            return None
        remaining_moments[stage] = difference
    remaining = replace(model, moments=remaining_moments)
    assert isinstance(subtracted.state, ExactState)
    remaining_state = state.subtract(
        subtracted.state,
        subtracted.moments[FACTORED_STAGE],
        remaining.compute_statistics(),
        model.create_solver_options(FLOAT64),
        rows.source.is_sparse,
    )
    return None if remaining_state is None else replace(remaining, state=remaining_state)


def _subtract_moments(total: Moments, part: Moments) -> Moments | None:
    """Invert `Moments.__add__`, or return None if cancellation makes the result inaccurate."""
    count = total.count - part.count
    if count < part.count:  # The rounding error of the mean grows by `total.count / count`.
        return None
    mean = total.mean + (total.mean - part.mean) * (part.count / count)
    mean_shift = replace(total, count=count, mean=mean).compute_mean_shift(part)
    deviations = total.sum_squared_deviations - part.sum_squared_deviations - mean_shift**2
    is_constant = np.sqrt(total.variance) <= _MIN_RELATIVE_DEVIATION * np.abs(total.mean)
    is_accurate = deviations > _MIN_REMAINING_FRACTION * total.sum_squared_deviations
    if not (is_constant | is_accurate).all():
        return None
    return Moments(
        count, np.where(is_constant, total.mean, mean), np.where(is_constant, 0, deviations)
    )
