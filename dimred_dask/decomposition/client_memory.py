"""Estimates of the client memory that a fit or a projection needs per sample and per feature.

The constants are measured peaks, with NumPy's temporaries.
"""

from ..blocks import FLOAT64
from ..errors import BudgetError
from ..matrix import ExecutionContext
from ..matrix.memory import estimate_name_bytes, measure_bytes, reserve_input_memory
from ..preprocessing import Recipe
from ..preprocessing.filters import FilterSamples
from ..preprocessing.normalization import NormalizeTotal
from ..preprocessing.selection import SelectSamples
from ..readers.labeled_matrix import LabeledMatrix
from .model import Model
from .options import DecompositionOptions

# The bytes per feature for the moments, totals, center, scale and transform parameters.
_FIT_FEATURE_BYTES = 120
_GENOTYPE_FEATURE_BYTES = 40  # Per variant, to sort the variants by position.
_SAMPLE_CHECK_BYTES = 24  # Per sample, to count its non-zero features.
_SAMPLE_LIST_BYTES = 24  # The hashes of all names, to match a list.
_SAMPLE_CONDITION_BYTES = 48  # Per sample, to hold an annotation as text for a condition.
_SAMPLE_MEDIAN_BYTES = 64  # The totals of each sample, for their median.
_WEIGHT_BYTES = 40  # Per sample, for its weight and the copies that read, normalize and bin it.
_MATCH_FEATURE_BYTES = 80  # For each feature of the model and of the data.
_MIN_PROJECTION_BYTES = 100_000_000  # Enough for the blocks of a typical input.


def reserve_fit_memory(context: ExecutionContext, data: LabeledMatrix, recipe: Recipe) -> None:
    """Deduct from the budget the vectors that fitting `recipe` on `data` holds."""
    feature_bytes = _FIT_FEATURE_BYTES + (_GENOTYPE_FEATURE_BYTES if recipe.is_for_genotypes else 0)
    byte_count = feature_bytes * data.shape[1] + estimate_name_bytes(data)
    context.reserve_memory("fit", byte_count + _estimate_sample_bytes(data, recipe))


def reserve_option_memory(
    context: ExecutionContext, data: LabeledMatrix, options: DecompositionOptions
) -> None:
    """Deduct from the budget the sample weights and the loadings of all features."""
    if options.is_weighted:
        context.reserve_memory("sample weights", _WEIGHT_BYTES * data.shape[0])
    if options.all_loadings:
        component_count = min(options.initial_component_count, *data.shape)
        context.reserve_memory("all loadings", FLOAT64.itemsize * component_count * data.shape[1])


def _estimate_sample_bytes(data: LabeledMatrix, recipe: Recipe) -> int:
    """Return the peak bytes of per-sample statistics, for the samples that earlier filters keep."""
    max_sample_count = data.shape[0]
    byte_count = 0
    for step in recipe.steps:
        if isinstance(step, SelectSamples):
            sample_bytes = _SAMPLE_CONDITION_BYTES if step.where else _SAMPLE_LIST_BYTES
            byte_count = max(byte_count, sample_bytes * data.shape[0])
        elif isinstance(step, FilterSamples):
            min_value_count = step.min_features or int((step.min_counts or 0) > 0)
            if min_value_count:
                max_sample_count = min(max_sample_count, data.source.nnz // min_value_count)
        elif isinstance(step, NormalizeTotal) and step.target_sum is None:
            byte_count = max(byte_count, _SAMPLE_MEDIAN_BYTES * max_sample_count)
        elif step.uses_sample_totals and step.changes_values:
            byte_count = max(byte_count, _SAMPLE_CHECK_BYTES * max_sample_count)
    return byte_count


def reserve_projection_memory(context: ExecutionContext, model: Model, data: LabeledMatrix) -> None:
    """Reserve memory for `model` and for matching its features, or raise `BudgetError`."""
    reserve_input_memory(context, data)
    match_bytes = _MATCH_FEATURE_BYTES * (model.input_feature_count + data.shape[1])
    # The key "fit" is reused, so this replaces the reservation of a fit in the same job.
    context.reserve_memory("fit", measure_bytes(model) + match_bytes)
    budget = context.budget
    if not budget.fits(0):
        required_bytes = budget.compute_required_total(
            _MIN_PROJECTION_BYTES + 3 * model.components.nbytes
        )
        raise BudgetError(
            f"{data.name}: projecting needs {budget.describe_shortfall(required_bytes)}."
        )
