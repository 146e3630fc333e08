"""The design matrix of a regression on covariates, held as codes and never as dense indicators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.annotations import (
    MAX_ARBITRARY_CODES,
    Annotation,
    AnnotationType,
    CategoricalAnnotation,
    NumericAnnotation,
    normalize_level,
)
from .covariates import read_covariates

_CHUNK_ROWS = 1 << 16
_MAX_LISTED_LEVELS = 5  # In an error message.
# A boolean column with missing values is read as 0 and 1.
_BOOLEAN_CODES = {"false": "0", "true": "1"}


@dataclass(frozen=True)
class Design:
    """A constant column, then one for each numeric covariate and each level of a categorical one.

    Numeric columns are centered. Indicators are not, so that the matrix is sparse.
    """

    # A [name, levels] pair for each covariate. `levels` is None for a numeric covariate.
    covariates: list[list[Any]]
    center: np.ndarray  # The fitted mean of each column after the constant one.
    # For each covariate and each of the source's samples: the value, or the index of the level.
    columns: list[np.ndarray]

    @classmethod
    def fit(
        cls,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        names: Sequence[str],
        types: Mapping[str, AnnotationType],
    ) -> Self:
        """Read the covariates `names`. `types` overrides their inferred types."""
        covariates: list[list[Any]] = []
        means = []
        columns = []
        for annotation in read_covariates(
            context, matrix, {name: types.get(name) for name in names}
        ):
            if isinstance(annotation, NumericAnnotation):
                covariates.append([annotation.name, None])
                means.append(annotation.values.mean(dtype=np.float64, keepdims=True))
                columns.append(annotation.values)
                continue
            if annotation.name not in types:
                _check_singleton_levels(matrix, annotation)
            covariates.append([annotation.name, annotation.levels])
            means.append(annotation.sizes / len(annotation.codes))
            columns.append(annotation.codes)
        return cls(covariates, np.concatenate(means), _expand_to_source(context, matrix, columns))

    @classmethod
    def from_fitted(
        cls,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        covariates: list[list[Any]],
        center: np.ndarray,
    ) -> Self:
        """Read fitted `covariates` for new samples, each as the type that it was fitted as."""
        types = get_covariate_types(covariates)
        annotations = dict(zip(types, read_covariates(context, matrix, types), strict=True))
        columns = [
            _encode_annotation(context, matrix, annotations[name], levels)
            for name, levels in covariates
        ]
        return cls(covariates, center, _expand_to_source(context, matrix, columns))

    @property
    def column_count(self) -> int:
        return 1 + len(self.center)

    @property
    def indicator_means(self) -> np.ndarray:
        """The mean of each indicator column, and 0 for each (already centered) numeric column."""
        widths = _count_columns(self.covariates)
        is_indicator = np.repeat([levels is not None for _, levels in self.covariates], widths)
        return self.center * is_indicator

    def select_leading(self, covariate_count: int) -> Design:
        """Return the design with only the first `covariate_count` covariates."""
        covariates = self.covariates[:covariate_count]
        column_count = sum(_count_columns(covariates))
        return Design(covariates, self.center[:column_count], self.columns[:covariate_count])

    def select_rows(self, samples: np.ndarray) -> csr_array:
        """Return the rows for the source's samples with these indices."""
        row_size = 1 + len(self.covariates)
        values = np.ones((len(samples), row_size))
        indices = np.zeros((len(samples), row_size), np.int32)
        start = 1
        for entry, (_, levels) in enumerate(self.covariates, 1):
            column = self.columns[entry - 1][samples]
            indices[:, entry] = start
            if levels is None:
                values[:, entry] = column - self.center[start - 1]
                start += 1
            else:
                indices[:, entry] += column
                start += len(levels)
        indptr = np.arange(0, values.size + 1, row_size)
        return csr_array((values.ravel(), indices.ravel(), indptr), (len(samples), start))

    def compute_scatter(self, mask: np.ndarray | None) -> np.ndarray:
        """Return CᵀC for the centered non-constant columns C, for the samples in `mask`."""
        samples = np.arange(len(self.columns[0])) if mask is None else np.flatnonzero(mask)
        gram = np.zeros((self.column_count, self.column_count))
        for start in range(0, len(samples), _CHUNK_ROWS):
            rows = self.select_rows(samples[start : start + _CHUNK_ROWS])
            gram += (rows.T @ rows).toarray()
        sums = gram[0, 1:]
        return gram[1:, 1:] - np.outer(sums, sums / len(samples))


def _count_columns(covariates: list[list[Any]]) -> list[int]:
    """Return the number of design columns of each covariate."""
    return [1 if levels is None else len(levels) for _, levels in covariates]


def get_covariate_types(covariates: list[list[Any]]) -> dict[str, AnnotationType]:
    """Return the type that each of a regression's `covariates` was fitted as."""
    return {name: "numeric" if levels is None else "categorical" for name, levels in covariates}


def _expand_to_source(
    context: ExecutionContext, matrix: TransformedMatrix, columns: list[np.ndarray]
) -> list[np.ndarray]:
    """Return `columns` with zeros inserted for the samples that a filter drops."""
    sample_mask = context.compute_sample_mask(matrix)
    if sample_mask is None:
        return columns
    expanded = [np.zeros(len(sample_mask), column.dtype) for column in columns]
    for target, column in zip(expanded, columns, strict=True):
        target[sample_mask] = column
    return expanded


def _check_singleton_levels(matrix: TransformedMatrix, groups: CategoricalAnnotation) -> None:
    """Raise `InputError` if most samples have a unique level, which leaves them no residual."""
    sample_count = len(groups.codes)
    single_count = np.count_nonzero(groups.sizes == 1)
    if len(groups.levels) > MAX_ARBITRARY_CODES and single_count > sample_count / 2:
        raise InputError(
            f"{matrix.source.name}: '{groups.name}' is text with {len(groups.levels):,} levels "
            f"for {sample_count:,} samples, such as '{groups.levels[0]}'. Pass --numeric "
            f"{groups.name} if it is a quantity, or --categorical {groups.name} if these are "
            "groups (in Python, the options numeric and categorical of regress_out)."
        )


def get_match_key(level: str) -> str:
    """Return a key that is equal for the spellings of one level, such as True, 1 and 1.0."""
    return _BOOLEAN_CODES.get(level.lower(), normalize_level(level))


def _encode_annotation(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    annotation: Annotation,
    fitted_levels: list[str] | None,
) -> np.ndarray:
    """Return each sample's value, or the index of its level among `fitted_levels`."""
    if isinstance(annotation, NumericAnnotation):
        return annotation.values
    assert fitted_levels is not None
    by_key = {get_match_key(level): index for index, level in enumerate(fitted_levels)}
    by_spelling = {level: index for index, level in enumerate(fitted_levels)}
    indices = [
        by_spelling.get(level, by_key.get(get_match_key(level), -1)) for level in annotation.levels
    ]
    codes = np.array(indices, np.int16)[annotation.codes]
    is_unseen = codes < 0
    if is_unseen.any():
        first_index = int(is_unseen.argmax())
        name = annotation.name
        examples = ", ".join(fitted_levels[:_MAX_LISTED_LEVELS])
        if len(fitted_levels) > _MAX_LISTED_LEVELS:
            examples += ", …"
        unseen_level = annotation.levels[annotation.codes[first_index]]
        sample_name = context.read_sample_names(matrix)[first_index]
        raise InputError(
            f"{matrix.source.name}: {is_unseen.sum():,} sample(s) have a level of '{name}' that "
            f"the model was not fitted on, such as '{unseen_level}' for {sample_name}, so its "
            f"effect is unknown. The fitted levels are {examples}. Exclude those samples, or fit "
            "again on inputs that have every level; a stream does that with `stream append "
            f"--refit` (refit=True in Python). If '{name}' is a quantity, fit with --numeric "
            f"{name} (in Python, the option numeric of regress_out)."
        )
    return codes
