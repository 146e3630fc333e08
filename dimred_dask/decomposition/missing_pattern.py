"""Detection of components that mean imputation has created or distorted.

Where a value is missing, mean imputation sets the prediction of the true components to zero. If
the missing values form a pattern, such as the variants that one of two merged SNP arrays lacks,
spurious ("false") components represent that change. At the missing values, such a component cancels
the earlier ones, whereas a true component is uncorrelated with them there.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..blocks import IndexedBlock
from ..kernels.triangles import count_triangle_entries, pack_outer_products, unpack_triangles
from ..matrix import ExecutionContext
from ..notices import issue_warning
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.observed_counts import compute_observed_fraction, get_observed_counts
from ..reductions import CollectReduction, Scaling, compute_partial_scores
from ..reductions.observed_products import compute_batch_size, sum_observed_outer_products
from .model import Model
from .scores import PendingScores

_MAX_TESTED_COMPONENTS = 12
# A component is tested only if its eigenvalue is this multiple of the Marchenko–Pastur edge.
_MIN_EDGE_RATIO = 1.1
# A component is false if it cancels this fraction of its sum of squares. For two SNP arrays of
# equal size and no noise, the fraction is 0.5.
_MIN_CANCELED_FRACTION = 0.2
# Safety factors, because samples and features contribute unequally to the true components.
_EXCESS_MARGIN = 2
_RANDOM_EDGE_MARGIN = 5
# The limit on the coefficient of variation of the samples' observed counts.
_MAX_COUNT_VARIATION = 0.2
_REMEDY = (
    "Use --missing em (missing='em'), or exclude the features with many missing values with --geno "
    "and such samples with --mind."
)


def report_missing_values(context: ExecutionContext, pending: PendingScores) -> PendingScores:
    """Return the fit `pending` with `report["missing"]`, and warn about effects of mean imputation.

    The result is unchanged if no value is missing.
    """
    model, matrix = pending.model, pending.matrix
    counts = get_observed_counts(matrix)
    missing_fraction = 1 - compute_observed_fraction(matrix)
    if counts is None or missing_fraction <= 0:
        return pending
    entry: dict[str, Any] = {"method": "mean", "fraction": missing_fraction}
    for transform in model.transforms:
        if isinstance(transform, ImputeLowRank):
            rank = int(np.count_nonzero(transform.shrinkage))
            entry |= {"method": "em", "rank": rank, "iterations": transform.iteration_count}
    if entry["method"] == "mean":
        entry["false_components"] = _find_false_components(context, pending, missing_fraction)
        _warn_about_mean_imputation(pending, entry["false_components"], counts[counts > 0])
    report = {"missing": entry}
    model = replace(model, report=model.report | report)
    return replace(pending, model=model, report=pending.report | report)


def _warn_about_mean_imputation(
    pending: PendingScores, false_components: list[int], counts: np.ndarray
) -> None:
    name = pending.data.name
    value_name = "calls" if pending.model.recipe.is_for_genotypes else "values"
    if false_components:
        listing = ", ".join(f"PC{number}" for number in false_components)
        issue_warning(
            f"{name}: the pattern of missing {value_name} causes {listing}, as it does when "
            f"batches that measured different features are merged. {_REMEDY}"
        )
    elif counts.std() > _MAX_COUNT_VARIATION * counts.mean():
        fractions = 1 - np.array([counts.max(), counts.min()]) / pending.matrix.feature_count
        issue_warning(
            f"{name}: the samples have from {fractions[0]:.0%} to {fractions[1]:.0%} missing "
            f"{value_name}. Mean imputation moves each sample toward the origin by that fraction, "
            f"so the components follow the missingness. {_REMEDY}"
        )


def _find_false_components(
    context: ExecutionContext, pending: PendingScores, missing_fraction: float
) -> list[int]:
    """Return the numbers, from 1, of the components that the missing values cause.

    This takes a pass only if the missing values could account for a component above the noise.
    """
    model = pending.model
    is_candidate = _find_candidates(model, missing_fraction)
    if not is_candidate.any():
        return []
    count = int(np.flatnonzero(is_candidate)[-1]) + 1
    scores = None
    if pending.matrix.feature_major:
        scores = pending.compute_unwhitened(context)[:, :count]
    loadings = np.ascontiguousarray(model.components[:count].T)
    sum_products = partial(_sum_missing_products, loadings, model.scaling, scores)
    triangles = context.reduce(pending.matrix, "missing pattern", CollectReduction(sum_products))
    products = np.tril(unpack_triangles(np.sum(triangles, axis=0)), -1)
    eigenvalues = model.singular_values[:count] ** 2
    # Values that are missing at random add noise, whose largest eigenvalue is about this large.
    random_edge = (
        _estimate_removed_part(eigenvalues, missing_fraction)
        * (model.sample_count**-0.5 + len(model.features) ** -0.5) ** 2
    )
    is_false = -products.sum(1) > np.maximum(
        _MIN_CANCELED_FRACTION * eigenvalues, _RANDOM_EDGE_MARGIN * random_edge
    )
    return (np.flatnonzero(is_false & is_candidate[:count]) + 1).tolist()


def _find_candidates(model: Model, missing_fraction: float) -> np.ndarray:
    """Return a mask of the leading components that are above the noise, but may be false."""
    variances = model.explained_variance[:_MAX_TESTED_COMPONENTS]
    feature_count = len(model.features)
    edge = model.residual_variance * (1 + np.sqrt(feature_count / model.sample_count)) ** 2
    max_excess = _EXCESS_MARGIN * _estimate_removed_part(variances, missing_fraction)
    return (variances > _MIN_EDGE_RATIO * edge) & (variances - edge < max_excess)


def _estimate_removed_part(eigenvalues: np.ndarray, missing_fraction: float) -> np.ndarray:
    """Estimate, for each index i, how much mean imputation has reduced `eigenvalues[:i].sum()`."""
    return missing_fraction / (1 - missing_fraction) * (eigenvalues.cumsum() - eigenvalues)


def _sum_missing_products(
    loadings: np.ndarray, scaling: Scaling, scores: np.ndarray | None, indexed_block: IndexedBlock
) -> np.ndarray:
    """Return the triangle of the inner products of the components' terms at the missing values.

    `scores` are those of all samples for a feature-major block, and None otherwise.
    """
    if scores is None:
        sums = np.zeros(count_triangle_entries(loadings.shape[1]))
        batch_size = compute_batch_size(loadings.shape[1])
        for start in range(0, len(indexed_block.samples), batch_size):
            batch = indexed_block.slice_rows(start, start + batch_size)
            batch_scores = compute_partial_scores(loadings, scaling, batch)
            sums += _sum_missing_products(loadings, scaling, batch_scores, batch)
        return sums
    block_loadings = loadings[indexed_block.features]
    totals = (block_loadings.T @ block_loadings)[np.tril_indices(loadings.shape[1])]
    missing_grams = totals - sum_observed_outer_products(loadings, indexed_block)
    return np.einsum("ij,ij->j", missing_grams, pack_outer_products(scores))
