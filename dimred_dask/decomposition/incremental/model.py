"""A running model: frozen transforms, the moments of all rows, and the solver state."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ...blocks import FLOAT32, FLOAT64, Moments
from ...errors import InputError, NoSamplesError
from ...matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ...matrix.inputs import create_matrix, is_large, select_block_dtype
from ...matrix.memory import limit_concurrency
from ...matrix.standardization import FeatureStatistics, Standardization
from ...matrix.transforms import AlignFeatures
from ...preprocessing.scaling import ClipFeatures
from ...readers.feature_alignment import create_reference_labels
from ...readers.labeled_matrix import LabeledMatrix
from ...readers.stacked_source import Alignment
from ...readers.tenx import get_gene_ids
from ...solvers.score_variances import derive_score_sum_squares
from ...solvers.solver import SolverOptions, SVDResult
from ...storage.labels import Labels
from ..certification import count_components_for_fraction
from ..components import normalize_signs
from ..fit import warn_about_raw_counts
from ..model import FeaturePipeline, Model, create_model
from ..options import DecompositionOptions
from ..planner import check_component_count
from .alignment import align_features
from .state import BatchUpdate, State
from .state_selection import EXACT_SOLVERS, create_empty_state, may_select_sketch

# Stored keys of `IncrementalModel.moments`.
INPUT_STAGE = "input"  # The moments before any transform.
FACTORED_STAGE = "factored"  # The moments after all transforms.
_MAX_WARNING_COUNT = 50
_MAX_WARNING_LENGTH = 2000
# The relative tolerances of `matches_moments`, for the variance and for the squared difference of
# the means.
_VARIANCE_RTOL = 1e-6
_MEAN_SHIFT_RTOL = 1e-12
_CACHE_BUDGET_DIVISOR = 4  # A cache or a transpose uses at most a quarter of the available memory.


@dataclass(frozen=True, eq=False)
class IncrementalModel(FeaturePipeline):
    """The running model of an incremental fit. It is immutable: each update returns a new one."""

    options: DecompositionOptions
    has_counts: bool  # Whether a feature that a batch lacks is zero there, as opposed to unknown.
    state: State
    # The moments of all rows: before any transform, before each clip, and after all transforms.
    moments: dict[str, Moments]
    warnings: tuple[str, ...] = ()  # From `partial_fit`. A stream stores warnings in its manifest.

    @classmethod
    def from_first_batch(
        cls,
        context: ExecutionContext,
        data: LabeledMatrix,
        options: DecompositionOptions,
        state_kind: str | None = None,
    ) -> IncrementalModel:
        """Freeze the recipe on `data`, and add it to a new state, optionally of `state_kind`."""
        options.check_incremental()
        options = options.resolve_defaults(data)
        recipe = options.recipe
        if options.project_rest or recipe.selects_fitted_samples:
            raise InputError(
                "A running model includes all rows, so it cannot have select_samples "
                "(--keep, --remove), filter_relatives (--king-cutoff) or project_rest. Run "
                "`dimred pca` on the stream with that option instead."
            )
        raw_matrix = _create_batch_matrix(context, data, options, state_kind)
        if data.source.encoding:  # Genotype steps are fitted on feature-major blocks.
            variants = recipe.fit_pre_cache_steps(
                context, context.ensure_major_axis(raw_matrix, FEATURES)
            )
            frozen = recipe.fit_post_cache_steps(context, variants).serializable_transforms
            recipe = replace(recipe, frozen_transforms=frozen)
            del variants
        matrix = recipe.fit_pre_cache_steps(context, raw_matrix)
        check_component_count(data, options.requested_count, None, matrix.feature_count)
        state = create_empty_state(
            data.name, matrix.feature_count, options, context.budget, state_kind
        )
        matrix = _prepare_update(context, matrix, state, bool(recipe.post_cache_steps))
        transforms = (
            recipe.frozen_transforms
            or recipe.fit_post_cache_steps(context, matrix).serializable_transforms
        )
        pipeline = FeaturePipeline.from_fit(data, transforms, matrix.feature_indices)
        empty_model = cls(
            **pipeline.get_pipeline_fields(),
            options=options.without_execution_config(),
            has_counts=holds_counts(data, options),
            state=state,
            moments={},
        )
        model = empty_model._add_rows(context, raw_matrix, matrix)
        warn_about_raw_counts(context, matrix, options)
        return model

    def add_batch(
        self, context: ExecutionContext, data: LabeledMatrix, alignment: Alignment | None = None
    ) -> IncrementalModel:
        """Return the model with the rows of `data`, whose features `alignment` reorders."""
        raw_matrix = _create_batch_matrix(context, data, self.options, self.state.kind)
        if alignment is not None:
            raw_matrix = context.append_transform(raw_matrix, AlignFeatures(alignment))
            raw_matrix = replace(raw_matrix, feature_indices=np.arange(self.input_feature_count))
        recipe = replace(self.options.recipe, frozen_transforms=self.transforms)
        try:
            matrix = recipe.fit_pre_cache_steps(context, raw_matrix)
            matrix = _prepare_update(context, matrix, self.state, bool(self._clips))
            return self._add_rows(context, raw_matrix, matrix)
        except NoSamplesError:  # The filters dropped every sample of this batch, as `fit` would.
            return self

    @property
    def sample_count(self) -> int:
        """The number of rows so far, after the filters."""
        return self.moments[FACTORED_STAGE].count

    def matches_moments(self, model: Model) -> bool:
        """Return whether `model` has the same shape, means and total variance."""
        feature_count = len(self.features)
        if (self.sample_count, feature_count) != (model.sample_count, len(model.features)):
            return False
        statistics = self.compute_statistics()
        center, scale = statistics.scaling.to_vectors(feature_count)
        mean_shift = (center + statistics.standardization.offset - model.mean) * scale
        variances = model.explained_variance_ratio * statistics.total_variance
        has_same_total = np.allclose(
            variances, model.explained_variance, rtol=_VARIANCE_RTOL, atol=0
        )
        max_squared_shift = _MEAN_SHIFT_RTOL * statistics.scaled_moments.sum_of_squares
        has_same_mean = mean_shift @ mean_shift <= max_squared_shift
        return has_same_total and bool(has_same_mean)

    def align_features(
        self, data: LabeledMatrix, model_name: str, variants: Labels | None = None
    ) -> Alignment | None:
        """Match the features of `data` to the model's, or for genotypes to `variants`."""
        get_means = None if self.has_counts else lambda: self.moments[INPUT_STAGE].mean
        features = variants or create_reference_labels(
            self.input_feature_count, self.input_names, self.input_ids
        )
        return align_features(data, features, self.transforms, model_name, get_means)

    def with_feature_names(self, data: LabeledMatrix) -> IncrementalModel:
        """Return a copy with the feature names of `data`, if the model has none yet."""
        if self.input_names is not None or data.shape[1] != self.input_feature_count:
            return self
        return replace(self, input_names=data.feature_names, input_ids=get_gene_ids(data.features))

    @property
    def _clips(self) -> list[ClipFeatures]:
        return [transform for transform in self.transforms if isinstance(transform, ClipFeatures)]

    def _add_rows(
        self, context: ExecutionContext, raw_matrix: TransformedMatrix, matrix: TransformedMatrix
    ) -> IncrementalModel:
        """Add `matrix`, which is `raw_matrix` after the pre-cache transforms."""
        new_moments: dict[str, Moments] = {}
        for transform in self.transforms:
            if isinstance(transform, ClipFeatures):
                new_moments[f"clip{len(new_moments)}"] = context.compute_moments(matrix)
            if transform.runs_after_cache:
                matrix = context.append_transform(matrix, transform)
        context.compute_sample_mask(matrix)  # The state needs the exact number of rows.
        previous_moments = self.moments.get(FACTORED_STAGE)
        row_count = context.get_shape(matrix)[0] + (self.sample_count if previous_moments else 0)
        # With a variance fraction, a later solve may need more components than the error check of
        # this batch covers.
        use_float32 = matrix.dtype == FLOAT32 and self.options.variance_fraction is None
        use_float32 &= is_large((row_count, len(self.features)), row_count * len(self.features))
        solver = self.options.method
        if self.state.is_exact and type(solver) not in EXACT_SOLVERS:
            solver = None

        def pool_statistics(moments: Moments) -> FeatureStatistics:
            return self._pool_moments(new_moments | {FACTORED_STAGE: moments}).compute_statistics()

        options = self.create_solver_options(FLOAT32 if use_float32 else FLOAT64)
        state = self.state.add_batch(
            BatchUpdate(context, matrix, previous_moments, pool_statistics, options, solver)
        )
        new_moments[FACTORED_STAGE] = context.compute_moments(matrix)
        if not self.has_counts:
            raw_matrix = raw_matrix.with_max_concurrency(matrix.max_concurrency)
            new_moments[INPUT_STAGE] = context.compute_moments(raw_matrix)
        return replace(self._pool_moments(new_moments), state=state)

    def _pool_moments(self, new_moments: dict[str, Moments]) -> IncrementalModel:
        if self.moments:
            new_moments = {key: self.moments[key] + value for key, value in new_moments.items()}
        return replace(self, moments=new_moments)

    def create_solver_options(self, precision: np.dtype) -> SolverOptions:
        """Return the options with which the state is updated and solved."""
        component_count = min(self.options.initial_component_count, len(self.features))
        return SolverOptions(component_count, self.options.tol, precision, self.options.seed)

    def compute_statistics(self) -> FeatureStatistics:
        """Return the statistics of all rows, as the post-cache steps would standardize them."""
        standardization = Standardization()
        clips = enumerate(self._clips)
        for step in self.options.recipe.post_cache_steps:
            standardization = step.extend_standardization(standardization)
            if step.clip_limits:
                index, clip = next(clips)
                scaling = standardization.compute_scaling(self.moments[f"clip{index}"])
                standardization = standardization.freeze(scaling, clip.low, clip.high)
        standardization = standardization.extend(center=self.options.centers)
        return FeatureStatistics(self.moments[FACTORED_STAGE], standardization)

    def solve(self) -> Model:
        """Return the model of all rows. With few rows, it has fewer components than requested."""
        statistics = self.compute_statistics()
        svd, variances, is_complete = self._compute_svd(statistics)
        is_null = svd.values == 0
        components, _ = normalize_signs(
            svd.vectors.T.copy(), is_null, self.options.seed, is_null.any()
        )
        is_exact = self.state.is_exact
        model = create_model(
            self,
            self.options,
            statistics,
            svd,
            components=components,
            variances=variances,
            solver=self.state.solver_type,
            reason=f"the running state is {'exact' if is_exact else 'a sketch'}",
            status="exact" if is_exact and svd.errors.max() <= self.options.tol else "approximate",
            score_precision=svd.precision if is_exact else FLOAT64,
            details={"complete": is_complete, "warnings": list(self.warnings)},
        )
        return replace(model, is_complete=is_complete)

    def _compute_svd(self, statistics: FeatureStatistics) -> tuple[SVDResult, np.ndarray, bool]:
        """Return the SVD, the variances, and whether the state holds all requested components."""
        max_count = min(self.sample_count, len(self.features))
        options = self.create_solver_options(FLOAT64)
        required_count = min(options.component_count, max_count)
        fraction = self.options.variance_fraction
        while True:
            options = replace(options, component_count=required_count)
            svd = self.state.compute_svd(statistics, options).limit_rank(statistics.max_rank)
            means = statistics.scaled_moments.mean @ svd.vectors
            score_sum_squares = derive_score_sum_squares(svd, means, self.sample_count)
            variances = score_sum_squares / max(self.sample_count - 1, 1)
            if fraction is not None:
                required_count = count_components_for_fraction(
                    fraction, variances, statistics.total_variance, max_count
                )
            is_complete = required_count <= len(variances)
            if is_complete or len(variances) < options.component_count:
                return svd.truncate(required_count), variances[:required_count], is_complete


def limit_warnings(messages: Iterable[str]) -> list[str]:
    """Return a bounded number of distinct `messages`, because each batch can add more.

    Above `_MAX_WARNING_COUNT`, the first (which concern the frozen recipe) and the latest are kept.
    """
    distinct = list(dict.fromkeys(message[:_MAX_WARNING_LENGTH] for message in messages))
    if len(distinct) <= _MAX_WARNING_COUNT:
        return distinct
    half = _MAX_WARNING_COUNT // 2
    return [*distinct[: half - 1], "Further warnings are omitted here.", *distinct[-half:]]


def holds_counts(data: LabeledMatrix, options: DecompositionOptions) -> bool:
    """Return whether `data` holds counts or genotypes, whose absent features need no mean fill."""
    if data.source.is_sparse or data.source.encoding:
        return True
    return any(step.uses_sample_totals and step.changes_values for step in options.recipe.steps)


def _create_batch_matrix(
    context: ExecutionContext,
    data: LabeledMatrix,
    options: DecompositionOptions,
    state_kind: str | None,
) -> TransformedMatrix:
    matrix = create_matrix(
        context,
        data,
        select_block_dtype(data.source, options.recipe.changes_values, allow_float32=False),
        keep_packed=not options.recipe.unpacks_genotypes,
        # A sketch depends on the block boundaries.
        fixed_blocks=may_select_sketch(data.shape[1], options, context.budget, state_kind),
    )
    matrix, available_bytes = limit_concurrency(context, matrix, "reading it")
    return context.ensure_major_axis(matrix, SAMPLES, available_bytes // _CACHE_BUDGET_DIVISOR)


def _prepare_update(
    context: ExecutionContext, matrix: TransformedMatrix, state: State, has_later_passes: bool
) -> TransformedMatrix:
    """Limit the concurrency, and cache `matrix` if several passes would repeat its transforms."""
    purpose = f"a running model's {state.kind} state"
    matrix, available_bytes = limit_concurrency(
        context, matrix, purpose, *state.estimate_bytes(matrix.feature_count)
    )
    if not matrix.transforms or (state.is_exact and not has_later_passes):
        return matrix
    context.compute_sample_mask(matrix)  # Raises if no sample is left.
    return context.cache(matrix, available_bytes // _CACHE_BUDGET_DIVISOR)
