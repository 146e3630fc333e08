"""Lenient variants of two preprocessing steps, for rows that a stream has already stored.

Stored rows must stay usable even if they fail an input check that was added after their append.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import PrivateAttr

from ..decomposition.model import Model
from ..decomposition.options import DecompositionOptions
from ..errors import InputError
from ..genetics.loci import Loci
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.annotations import CategoricalAnnotation
from ..matrix.transforms import Transform
from ..notices import issue_warning
from ..preprocessing.covariates import read_covariates
from ..preprocessing.design import Design, get_covariate_types, get_match_key
from ..preprocessing.genotypes import Autosomes
from ..preprocessing.regression import RegressionTransform


def allow_unseen_levels(transforms: tuple[Transform, ...]) -> tuple[Transform, ...]:
    """Return `transforms` with regressions that accept levels that they were not fitted on.

    Release 0.1.0 stored rows with such levels.
    """
    return tuple(
        _LenientRegression(**vars(transform))
        if type(transform) is RegressionTransform
        else transform
        for transform in transforms
    )


def adapt_to_unseen_levels(model: Model) -> Model:
    """Return `model` with `allow_unseen_levels` applied to its transforms."""
    return replace(model, transforms=allow_unseen_levels(model.transforms))


class _LenientRegression(RegressionTransform):
    """A regression that assigns the mean effect of the fitted levels to an unseen level."""

    def bind_samples(self, context: ExecutionContext, matrix: TransformedMatrix) -> Transform:
        covariates = []
        centers = []
        coefficients = [self.coefficients[:1]]  # The intercept.
        start = 0
        annotations = read_covariates(context, matrix, get_covariate_types(self.covariates))
        for (name, levels), annotation in zip(self.covariates, annotations, strict=True):
            stop = start + (1 if levels is None else len(levels))
            center = self.center[start:stop]
            effects = self.coefficients[1:][start:stop]
            unseen_levels = []
            if isinstance(annotation, CategoricalAnnotation):
                fitted_keys = set(map(get_match_key, levels))
                unseen_levels = [
                    level for level in annotation.levels if get_match_key(level) not in fitted_keys
                ]
            if unseen_levels:
                issue_warning(
                    f"The stream contains {len(unseen_levels):,} level(s) of '{name}' that its "
                    f"frozen regression was not fitted on, such as '{unseen_levels[0]}', so their "
                    "effect remains in the running model. Run `dimred stream refit` to remove it."
                )
            covariates.append([name, None if levels is None else levels + unseen_levels])
            centers += [center, np.zeros(len(unseen_levels))]
            coefficients += [effects, np.tile(center @ effects, (len(unseen_levels), 1))]
            start = stop
        extended = RegressionTransform(
            covariates, np.concatenate(centers), np.vstack(coefficients), self.has_residuals
        )
        design = Design.from_fitted(context, matrix, extended.covariates, extended.center)
        return replace(extended.bind_design(design), regression=RegressionTransform(**vars(self)))


def allow_ambiguous_chromosomes(
    options: DecompositionOptions, read_model: Callable[[], Model]
) -> DecompositionOptions:
    """Return `options` with an `autosomes` step that falls back to the chromosomes of a model.

    `read_model` returns the running model of the stream. It is called only for the fallback.
    """
    steps = tuple(
        _LenientAutosomes.with_fallback(read_model)
        if isinstance(step, Autosomes) and step.count is None
        else step
        for step in options.recipe.steps
    )
    return options.model_copy(update={"recipe": replace(options.recipe, steps=steps)})


class _LenientAutosomes(Autosomes):
    """An `autosomes` step that resolves ambiguous chromosome numbers with the running model.

    The recipe of a stream is immutable, so `--autosomes` cannot resolve them after `init`.
    """

    _read_model: Callable[[], Model] = PrivateAttr()

    @classmethod
    def with_fallback(cls, read_model: Callable[[], Model]) -> Self:
        step = cls()
        step._read_model = read_model
        return step

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        try:
            return super().fit(context, matrix)
        except InputError as error:
            if type(error) is not InputError:  # Such as `BudgetError` or `CorruptionError`.
                raise
            fitted_chromosomes = Loci.from_labels(self._read_model().features).list_names()
        loci = Loci.from_labels(matrix.data.features)[matrix.feature_indices]
        is_kept = np.isin(loci.names, list(fitted_chromosomes))[loci.chromosome]
        excluded_chromosomes = ", ".join(sorted(loci[~is_kept].list_names())) or "none"
        issue_warning(
            "Cannot infer the autosomes from the rows of the stream, so the chromosomes of its "
            f"running model are used (excluded: {excluded_chromosomes}). To set them, create a "
            "new stream with `dimred stream init NEW_STREAM STREAM --autosomes N`."
        )
        return self._keep_features(context, matrix, is_kept)
