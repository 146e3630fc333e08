"""Implementation of `partial_fit`.

Unlike a stream, `partial_fit` stores no rows and cannot refit. It therefore rejects options that
need a second pass. In every function, `estimator_name` is the prefix of the messages.
"""

from dataclasses import replace

from .. import api
from ..decomposition.incremental import IncrementalModel
from ..decomposition.incremental.exact import ExactState
from ..decomposition.incremental.model import limit_warnings
from ..decomposition.incremental.state_selection import EXACT_SOLVERS
from ..errors import AccuracyError, InputError
from ..notices import get_recorded_warnings, issue_warning
from ..results.incremental_state import create_incremental_result
from ..solvers.single_pass import SinglePassSolver

_STREAM_HINT = "Use a stream, which stores the rows and can therefore reproduce the result of `fit`"


def update_model(
    incremental_model: IncrementalModel | None,
    data: api.LabeledMatrix,
    options: api.DecompositionOptions,
    freeze: bool,
    estimator_name: str,
) -> IncrementalModel:
    """Return `incremental_model` updated with the rows of `data`, or a new model if it is None."""
    if data.source.encoding:
        raise InputError(
            f"{estimator_name}: partial_fit does not support genotype files. {_STREAM_HINT}."
        )
    _check_options(incremental_model, options, freeze, estimator_name)
    with api.create_context(data, options.compute) as context:
        if incremental_model is None:
            updated = IncrementalModel.from_first_batch(context, data, options, ExactState.kind)
        else:
            reconfigured = replace(
                incremental_model.with_feature_names(data),
                options=options.without_execution_config(),
            )
            alignment = incremental_model.align_features(data, estimator_name)
            updated = reconfigured.add_batch(context, data, alignment)
        messages = limit_warnings([*updated.warnings, *get_recorded_warnings()])
    return replace(updated, warnings=tuple(messages))


def resume_from_fit(
    model: api.Model,
    training_data: api.LabeledMatrix | None,
    options: api.DecompositionOptions,
    freeze: bool,
    estimator_name: str,
) -> IncrementalModel:
    """Return a running model equivalent to `model`, by reading `training_data` again."""
    if training_data is None:
        raise InputError(
            f"{estimator_name}: partial_fit cannot continue this fit, because its training data "
            "is no longer available. Use partial_fit for every batch, or use a stream."
        )
    incremental_model = update_model(None, training_data, options, freeze, estimator_name)
    if not incremental_model.matches_moments(model):
        raise InputError(
            f"{estimator_name}: {training_data.name} or the recipe has changed since `fit`, so "
            "partial_fit cannot continue that fit. Call `fit` again."
        )
    return incremental_model


def solve_model(incremental_model: IncrementalModel, estimator_name: str) -> api.Result:
    """Compute the components of `incremental_model`, and check their accuracy and their number."""
    model = incremental_model.solve()
    options = incremental_model.options
    exceeds_tolerance = model.max_error > options.tol
    if exceeds_tolerance and options.method is None:
        raise AccuracyError(
            f"{estimator_name}: after partial_fit, the rounding error of the last component may "
            f"be {model.max_error:.1e}, above tol={options.tol:g}. {_STREAM_HINT}; or reduce "
            "n_components, or set method='tsqr'."
        )
    if not model.is_complete:
        raise InputError(
            f"{estimator_name}: the sketch holds {len(model.components)} components, which "
            f"explain {model.explained_variance_ratio.sum():.1%} of the variance, less than "
            f"n_components={options.n_components}. Fit a new estimator with an integer "
            "n_components, which sets the size of the sketch."
        )
    if exceeds_tolerance:
        error_measure = incremental_model.state.solver_type.error_measure
        message = (
            f"{estimator_name}: after partial_fit with method {model.solver_name}, the "
            f"{error_measure} is {model.max_error:.1e}, above tol={options.tol:g}. "
            f"{_STREAM_HINT}."
        )
        issue_warning(message)
        messages = [*incremental_model.warnings, message]
        model = replace(model, report=model.report | {"warnings": messages})
    return create_incremental_result(incremental_model, model)


def _check_options(
    incremental_model: IncrementalModel | None,
    options: api.DecompositionOptions,
    freeze: bool,
    estimator_name: str,
) -> None:
    method = options.method
    if method is not None and type(method) not in (*EXACT_SOLVERS, SinglePassSolver):
        raise InputError(
            f"{estimator_name}: partial_fit reads each row once, so it does not support method "
            f"{method.name}. {_STREAM_HINT}; or set method to 'auto', 'gram', 'tsqr' or "
            "'single_pass'."
        )
    if incremental_model is None:
        learned_parameters = options.recipe.learned_quantities
        if learned_parameters and not freeze:
            raise InputError(
                f"{estimator_name}: partial_fit would estimate the recipe's "
                f"{' and '.join(learned_parameters)} from the first batch only, with any method, "
                f"including single_pass. {_STREAM_HINT}; or accept this with "
                "partial_fit(X, freeze=True)."
            )
        return
    for name in "recipe", "method":
        if getattr(options, name) != getattr(incremental_model.options, name):
            raise InputError(
                f"{estimator_name}: the parameter {name} has changed since the first call of "
                "partial_fit. Restore it, or use a new estimator."
            )
