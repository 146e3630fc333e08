"""The fraction of each component's variance that a sample annotation explains."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ..decomposition.outliers import OUTLIER_SCORE
from ..matrix.annotations import (
    Annotation,
    CategoricalAnnotation,
    NumericAnnotation,
    read_annotation,
)
from .plot_data import ColumnNames, PlotData, load_scored_data

_MAX_LEVELS = 10_000
# Up to this many levels, single-sample levels are treated as rare groups and not as identifiers.
_MAX_LEVELS_WITH_SINGLETONS = 30
_MIN_SAMPLES = 3
# Scores are constant if their centered sum of squares is below this fraction of the uncentered.
_CONSTANT_SCORES_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Association:
    """The regression of every component's scores on one annotation."""

    annotation: Annotation
    adjusted_r2: np.ndarray  # One value per component.
    sample_count: int  # Samples for which the annotation is not missing.

    def compute_weighted_r2(self, variance_ratios: np.ndarray) -> float:
        """Return the mean adjusted R² of the leading components, weighted by `variance_ratios`."""
        leading_r2 = self.adjusted_r2[: len(variance_ratios)]
        return float(leading_r2 @ variance_ratios / (variance_ratios.sum() or 1))


def association_table(
    result: Any, *, categorical: ColumnNames = (), numeric: ColumnNames = ()
) -> pd.DataFrame:
    """Compute the fraction of each component's variance that each sample annotation explains.

    Each value is the R² of a regression on one annotation: a linear fit for a numeric annotation,
    and the group means for a categorical one. It is adjusted for the number of levels and clipped
    at 0, so an unrelated annotation gives about 0. A component with no variance has 0 throughout.

    Samples with a missing value are skipped. Annotations that are constant or look like
    identifiers are omitted.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result with scores.
    categorical : str or list of str, default=()
        Annotations to treat as categorical instead of inferring their type.
    numeric : str or list of str, default=()
        Annotations to treat as numeric instead of inferring their type.

    Returns
    -------
    table : pandas.DataFrame of shape (n_annotations, n_components)
        The adjusted R², with the strongest annotation first.

    Examples
    --------
    >>> import anndata
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> adata = anndata.AnnData(np.random.default_rng(0).standard_normal((100, 5)))
    >>> adata.obs["batch"] = ["a", "b"] * 50
    >>> adata.X[::2] += 20  # A batch effect.
    >>> table = dr.plot.association_table(dr.PCA(2).fit(adata))
    >>> print(table.loc["batch", "PC1"].round(1))
    1.0
    """
    data = load_scored_data(result, categorical, numeric)
    associations, _ = compute_associations(data)
    return pd.DataFrame(
        [association.adjusted_r2 for association in associations],
        index=[association.annotation.name for association in associations],
        columns=[data.format_name(index + 1) for index in range(data.component_count)],
    )


def compute_associations(data: PlotData) -> tuple[list[Association], dict[str, str]]:
    """Regress the scores on every sample annotation, in one shared pass over the scores.

    Return the associations, strongest first, and the reason for each annotation that was skipped.
    """
    if not data.samples.annotations:
        return [], {}
    score_mask = data.read_score_mask()
    regressions = []
    skip_reasons = {}
    for name, column in data.samples.annotations.items():
        if name == OUTLIER_SCORE:  # It is computed from the scores, so it cannot explain them.
            continue
        annotation = read_annotation(data.samples, name, column, data.annotation_types.get(name))
        if annotation is not None and not score_mask.all():
            annotation = _mask_values(annotation, score_mask)
        skip_reason = _find_skip_reason(annotation)
        if skip_reason:
            skip_reasons[name] = skip_reason
        elif annotation is not None:
            regressions.append(_Regression(annotation, data.component_count))
    if not regressions:
        return [], skip_reasons

    offset = None
    for rows, scores in data.iter_score_chunks():
        has_scores = score_mask[rows]
        if not has_scores.any():
            continue
        if offset is None:  # Without a shift, uncentered scores lose their variance to rounding.
            offset = scores[has_scores].mean(0, dtype=np.float64)
        shifted_scores = scores - offset
        shifted_scores[~has_scores] = 0
        shifted_scores[:, ~data.has_variance] = 0
        sum_squares = np.einsum("ij,ij->j", shifted_scores, shifted_scores)
        for regression in regressions:
            regression.update(rows, shifted_scores, sum_squares)
    associations = [regression.finalize() for regression in regressions]
    associations.sort(key=lambda item: -item.compute_weighted_r2(data.variance_ratios))
    return associations, skip_reasons


def _mask_values(annotation: Annotation, mask: np.ndarray) -> Annotation:
    """Return `annotation` with the values of the samples outside `mask` set to missing."""
    if isinstance(annotation, NumericAnnotation):
        return NumericAnnotation(annotation.name, np.where(mask, annotation.values, np.nan))
    is_kept = mask & annotation.is_present
    used_codes, kept_codes = np.unique(annotation.codes[is_kept], return_inverse=True)
    codes = np.full_like(annotation.codes, -1)
    codes[is_kept] = kept_codes
    return CategoricalAnnotation(
        annotation.name, codes, [annotation.levels[code] for code in used_codes]
    )


def _find_skip_reason(annotation: Annotation | None) -> str | None:
    """Return why `annotation` is not a usable predictor, or None if it is usable.

    `annotation` is None for a column that `read_annotation` classified as identifiers.
    """
    if annotation is None:
        return "identifier"
    if isinstance(annotation, CategoricalAnnotation) and len(annotation.levels) > _MAX_LEVELS:
        return "identifier"
    sample_count = np.count_nonzero(annotation.is_present)
    if sample_count < _MIN_SAMPLES:
        return "too few values"
    if isinstance(annotation, NumericAnnotation):
        values = annotation.values[annotation.is_present]
        return "constant" if values.min() == values.max() else None
    level_count = len(annotation.levels)
    if level_count == 1:
        return "constant"
    singleton_count = np.count_nonzero(annotation.sizes == 1)
    is_identifier = singleton_count > level_count / 2 and (
        level_count > _MAX_LEVELS_WITH_SINGLETONS or singleton_count > sample_count / 2
    )
    return "identifier" if is_identifier else None


class _Regression:
    """Sufficient statistics for a least-squares fit of the scores on one annotation.

    The predictors are orthogonal: one indicator per level, or an intercept and the centered values.
    """

    def __init__(self, annotation: Annotation, component_count: int) -> None:
        self.annotation = annotation
        self.is_present = annotation.is_present
        self.sample_count = int(np.count_nonzero(self.is_present))
        if isinstance(annotation, CategoricalAnnotation):
            self.squared_norms = annotation.sizes
        else:
            values = annotation.values[self.is_present].astype(np.float64)
            # Rescaling prevents underflow when tiny values, such as p-values, are squared.
            self.scale = np.abs(values).max()
            values /= self.scale
            self.mean = values.mean()
            self.squared_norms = np.array([self.sample_count, self.sample_count * values.var()])
        self.cross_products = np.zeros((len(self.squared_norms), component_count))
        self.sum_squares = np.zeros(component_count)

    def update(self, rows: slice, scores: np.ndarray, sum_squares: np.ndarray) -> None:
        """Add the `scores` of `rows`. `sum_squares` includes the rows with a missing value."""
        is_present = self.is_present[rows]
        if isinstance(self.annotation, CategoricalAnnotation):
            coordinates = (self.annotation.codes[rows][is_present], np.flatnonzero(is_present))
            shape = (len(self.squared_norms), len(is_present))
            predictors = csr_array((is_present[is_present], coordinates), shape)
        else:
            centered = self.annotation.values[rows] / self.scale - self.mean
            predictors = csr_array(np.array([is_present, np.where(is_present, centered, 0)]))
        self.cross_products += predictors @ scores
        excluded_scores = scores[~is_present]
        self.sum_squares += sum_squares - np.einsum("ij,ij->j", excluded_scores, excluded_scores)

    def finalize(self) -> Association:
        """Return the adjusted R² of all rows that were added."""
        is_categorical = isinstance(self.annotation, CategoricalAnnotation)
        sums = self.cross_products.sum(0) if is_categorical else self.cross_products[0]
        total_squares = self.sum_squares - sums**2 / self.sample_count
        residual_squares = self.sum_squares - (1 / self.squared_norms) @ self.cross_products**2
        has_variance = total_squares > _CONSTANT_SCORES_TOLERANCE * self.sum_squares
        unexplained = np.divide(
            residual_squares, total_squares, out=np.ones_like(total_squares), where=has_variance
        )
        residual_dof = self.sample_count - len(self.squared_norms)
        adjusted_r2 = 1 - unexplained * (self.sample_count - 1) / residual_dof
        return Association(self.annotation, adjusted_r2.clip(0, 1), self.sample_count)
