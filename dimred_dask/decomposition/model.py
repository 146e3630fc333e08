"""A fitted model, and a result: a model with the scores of some samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ..errors import InputError
from ..genetics.sample_identity import FittedSamples
from ..matrix.standardization import FeatureStatistics
from ..matrix.transforms import ReindexFeatures, Transform
from ..preprocessing import Recipe
from ..preprocessing.genotypes import FillMissing, FilterByCallRate
from ..preprocessing.selection import SelectSamples
from ..readers.feature_alignment import read_feature_aliases
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import Scaling
from ..solvers.solver import Solver, SVDResult
from ..storage.compressed_text import CompressedText
from ..storage.labels import Column, Labels
from ..storage.locations import Location
from .options import DecompositionOptions
from .significance import PERMUTATION_COUNT_KEY, count_significant_components

AccuracyStatus = Literal["exact", "converged", "approximate"]

FITTED = "fitted"  # The annotation that marks the fitted samples under `project_rest`.
# The keys of a report that describe one run on one input, and may name its samples.
_RUN_KEYS = (
    "dropped_samples",
    "input",
    "input_details",
    "input_shape",
    "memory_budget",
    "passes",
    "projection",
    "ran_on",
    "related_pairs",
    "resumed",
    "seconds",
    "stages",
    "warnings",
)


@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """The input features of a fit, its transforms, and the features that they keep."""

    input_feature_count: int
    input_names: Column | None  # Many names stay compressed.
    input_ids: np.ndarray | None  # Gene identifiers if `input_names` are symbols, or the reverse.
    transforms: tuple[Transform, ...]
    features: Labels

    @staticmethod
    def from_fit(
        data: LabeledMatrix, transforms: tuple[Transform, ...], kept_indices: np.ndarray
    ) -> FeaturePipeline:
        """Return the pipeline of `transforms`, which keep the features `kept_indices` of `data`."""
        features = data.features.make_unique().load()
        mask = np.zeros(data.shape[1], bool)
        mask[kept_indices] = True
        is_compressed = isinstance(features.identifiers, CompressedText)
        return FeaturePipeline(
            data.shape[1],
            features.identifiers if is_compressed else features.read_names(),
            read_feature_aliases(features),
            transforms,
            features.with_mask(mask),
        )

    def get_pipeline_fields(self) -> dict[str, Any]:
        """Return the `FeaturePipeline` fields, as keyword arguments for a subclass."""
        return {name: getattr(self, name) for name in FeaturePipeline.__dataclass_fields__}


@dataclass(frozen=True, eq=False)
class InputLoadings:
    """The loadings of all input features. Those that a quality filter dropped have NaN."""

    values: np.ndarray  # Of shape (components, input features).
    features: Labels
    is_fitted: np.ndarray  # The features that the components span.


@dataclass(frozen=True, eq=False)
class Model(FeaturePipeline):
    """scores = ((transforms(x) − center) · scale) · componentsᵀ, optionally whitened."""

    scaling: Scaling
    offset: np.ndarray  # Subtracted from each feature by the transforms, to preserve sparsity.
    components: np.ndarray
    singular_values: np.ndarray
    explained_variance: np.ndarray
    explained_variance_ratio: np.ndarray
    recipe: Recipe
    whiten: bool
    score_precision: np.dtype
    sample_count: int  # The number of fitted samples, after filtering.
    solver_name: str
    status: AccuracyStatus
    max_error: float  # The largest error bound of any component.
    report: dict[str, Any]  # JSON data for users. No computation reads it.
    layer: str = "X"  # The layer of the fitted input, which is the default layer for new data.
    is_complete: bool = True  # False if a sketch holds fewer components than were requested.
    # Set only for a genotype model. It is restored from the `sample` and `scores` arrays of a
    # result.
    fitted_samples: FittedSamples | None = None
    input_loadings: InputLoadings | None = None  # Set only with the option `all_loadings`.
    # These two are None in a result that an earlier release wrote.
    significant_count: int | None = None  # The number of leading components above the noise.
    score_means: np.ndarray | None = None  # The mean of each unwhitened score in the fit.

    @property
    def fill_values(self) -> np.ndarray:
        """The value of a missing call at each kept variant: its mean allele count in the fit."""
        fill_values = None
        for transform in self.transforms:
            if isinstance(transform, FillMissing):
                fill_values = transform.values
            elif isinstance(transform, ReindexFeatures) and fill_values is not None:
                fill_values = fill_values[transform.new_indices >= 0]
        return self.mean if fill_values is None else fill_values

    @property
    def residual_variance(self) -> float:
        """The mean variance of a scaled feature that the components do not explain."""
        total = self.explained_variance.sum() / self.explained_variance_ratio.sum()
        return max(float(total - self.explained_variance.sum()), 0) / len(self.features)

    @property
    def mean(self) -> np.ndarray:
        """The center of each feature, in its units before scaling."""
        return self.scaling.to_vectors(len(self.offset))[0] + self.offset

    @property
    def scale(self) -> np.ndarray:
        """The divisor of each feature after centering."""
        return 1 / self.scaling.to_vectors(len(self.offset))[1]

    @property
    def permutation_count(self) -> int:
        """The number of components that pass the permutation test, noisy samples included."""
        return self.report.get(PERMUTATION_COUNT_KEY, self.significant_count or 0)

    @property
    def score_factors(self) -> np.ndarray:
        """The multiplier of each score: 1 / std with `whiten` (0 if std is 0), and else 1."""
        if not self.whiten:
            return np.ones(len(self.singular_values))
        has_variance = (self.singular_values > 0) & (self.explained_variance > 0)
        return has_variance / np.sqrt(np.where(has_variance, self.explained_variance, 1))

    def without_samples(self) -> Model:
        """Return the model without the fitted samples, and without any list that names them."""
        steps = tuple(step for step in self.recipe.steps if not isinstance(step, SelectSamples))
        recipe = replace(self.recipe, steps=steps)
        report = {key: value for key, value in self.report.items() if key not in _RUN_KEYS}
        # The other config keys are paths, which reveal sample names if each sample is one file.
        config = {
            key: value
            for key, value in report["config"].items()
            if key in DecompositionOptions.model_fields and key != "compute"
        }
        report["config"] = config | {"recipe": recipe.to_config(), "project_rest": False}
        if "steps" in report:
            report["steps"] = [
                entry | {"options": {}} if entry["name"] == SelectSamples.name else entry
                for entry in report["steps"]
            ]
        return replace(self, recipe=recipe, report=report, fitted_samples=None)

    def with_max_missing(self, max_missing: float) -> Model:
        """Return the model with `max_missing` replacing the fitted limit on missing calls."""
        other_transforms = (
            transform
            for transform in self.transforms
            if not isinstance(transform, FilterByCallRate)
        )
        return replace(self, transforms=(*other_transforms, FilterByCallRate(max_missing)))

    def inverse_transform(self, scores: Any) -> Any:
        """Map `scores` back to the kept features, undoing whitening, scaling and centering."""
        if scores.ndim != 2 or scores.shape[1] != len(self.components):
            raise InputError(
                f"Scores have shape {scores.shape}, but the model has {len(self.components)} "
                "components. Pass one row for each sample and one column for each component."
            )
        if hasattr(scores, "dask"):
            from ..readers.dask_arrays import to_graph_array  # dask.array is slow to import.

            scores = to_graph_array(scores)
        factors = self.score_factors
        inverse_factors = np.divide(1, factors, out=np.zeros_like(factors), where=factors > 0)
        dtype = np.float32 if scores.dtype == np.float32 else np.float64
        weights = inverse_factors[:, None] * self.components * self.scale
        return scores @ weights.astype(dtype) + self.mean.astype(dtype)

    def unwhiten(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores` divided by the nonzero `score_factors`."""
        factors = self.score_factors
        return scores / np.where(factors > 0, factors, 1)


def create_model(
    pipeline: FeaturePipeline,
    options: DecompositionOptions,
    statistics: FeatureStatistics,
    svd: SVDResult,
    *,
    components: np.ndarray,
    variances: np.ndarray,
    solver: Solver | type[Solver],
    reason: str,
    status: AccuracyStatus,
    score_precision: np.dtype,
    details: dict[str, Any],
    significant_count: int | None = None,
) -> Model:
    """Return the model of a batch or an incremental fit. `details` are added to its report.

    `significant_count` is computed if it is None.
    """
    moments = statistics.scaled_moments
    if significant_count is None:
        significant_count = count_significant_components(svd.values, components, moments)
    config = options.model_dump(mode="json")
    accuracy = {
        "status": status,
        "error": float(svd.errors.max()),
        "measure": solver.error_measure,
        "tol": options.tol,
        "history": svd.history,
    }
    sample_count = statistics.sample_count
    report = {
        "config": config,
        "method": solver.name,
        "reason": reason,
        "accuracy": accuracy,
        **svd.report,
        **details,
        "score_precision": score_precision.name,
        "n_significant_components": significant_count,
        "fitted_shape": [sample_count, len(pipeline.features)],
    }
    return Model(
        **pipeline.get_pipeline_fields(),
        scaling=statistics.scaling,
        offset=statistics.standardization.offset + np.zeros(len(pipeline.features)),
        components=components,
        singular_values=svd.values,
        explained_variance=variances,
        explained_variance_ratio=variances / (statistics.total_variance or np.inf),
        # Parsing the config drops `frozen_transforms`, so the recipe equals that of a saved and
        # reloaded model.
        recipe=Recipe.parse(config["recipe"]),
        whiten=options.whiten,
        score_precision=score_precision,
        sample_count=sample_count,
        solver_name=solver.name,
        status=status,
        max_error=float(svd.errors.max()),
        report=report,
        significant_count=significant_count,
        score_means=components @ moments.mean,
    )


@dataclass(frozen=True, eq=False)
class Result:
    """A model, with the scores and the labels of the samples that were fitted or projected."""

    model: Model
    samples: Labels
    scores: Any  # A NumPy, Dask or Zarr array; None if they were only written to a store.
    report: dict[str, Any]  # The model's report, merged with the entries of this run.
    input_paths: tuple[Location, ...] = ()
    incremental_state: dict[str, Any] | None = None  # The stored state of an incremental fit.
    # The dropped samples and the related pairs; see `preprocessing.sample_tables`.
    sample_tables: Mapping[str, Labels] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Model) -> Result:
        """Return a result without samples."""
        return cls(model, Labels(0), np.empty((0, len(model.components))), model.report)

    def load_into_memory(self) -> Result:
        """Return the result with its scores and labels in memory, independent of any store."""
        scores = np.asarray(self.scores[:])
        tables = {name: table.load() for name, table in self.sample_tables.items()}
        return replace(
            self, scores=scores, samples=self.samples.load(), input_paths=(), sample_tables=tables
        )
