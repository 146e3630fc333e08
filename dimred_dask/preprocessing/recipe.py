"""Recipes, which are lists of preprocessing steps, and the predefined named recipes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import Any

from ..errors import InputError, format_suggestion
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import ReindexFeatures, Transform
from ..readers.genotypes.variants import with_autosome_count
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.tenx import FEATURE_TYPES, GENE_EXPRESSION_TYPE, PEAK_TYPE
from ..settings import describe_value, parse_choice
from ..step_flags import STEP_FLAGS
from .counts import profile_counts
from .genotypes import Autosomes, Impute, ScaleGenotypes, require_allele_counts
from .log_ratio import ShiftedClr, SplitBlocks
from .normalization import Log1p, NormalizeTotal, TfIdf
from .pearson import PearsonResiduals
from .registry import STEPS
from .regression import RegressOut, find_covariate_types
from .scaling import Scale, ScalingStep
from .selection import FeatureType, SelectFeatures, SelectSamples
from .step import PostCacheStep, Step, StepOrder
from .variable_features import VariableFeatures

# Centering is implicit: PCA centers after the last step, unless the recipe has `no_centering`.
NAMED_RECIPES: dict[str, list[Any]] = {
    "none": [],
    "standardize": ["scale"],
    "scanpy": ["normalize_total", "log1p", "variable_features", {"scale": {"max_value": 10}}],
    "seurat": [
        "normalize_total",
        "log1p",
        {"variable_features": {"flavor": "vst"}},
        {"scale": {"max_value": 10, "clip_below": False}},
        "no_centering",
    ],
    "pearson": [{"variable_features": {"flavor": "pearson_residuals"}}, "pearson_residuals"],
    "shifted_clr": ["shifted_clr"],
    "bulk": ["variance_stabilize", {"variable_features": {"n_top": 500, "flavor": "variance"}}],
    "expression": [{"variable_features": {"n_top": 500, "flavor": "variance"}}],
    "lsi": ["tf_idf", "no_centering"],
    "genotype": ["autosomes", "impute", "scale_genotypes"],
}


@dataclass(frozen=True)
class Recipe:
    """A list of steps. Those that keep blocks sparse run before the cache, the others after it."""

    steps: tuple[Step, ...] = ()
    # Transforms from an earlier fit, to apply unchanged. Only means and scales are then fitted.
    frozen_transforms: tuple[Transform, ...] | None = field(default=None, compare=False)
    # If false, the steps of the recipe `genotype` are added for a genotype file.
    is_explicit: bool = field(default=True, compare=False)

    @classmethod
    def parse(cls, value: Any) -> Recipe:
        """Return the recipe that `value` describes.

        `value` is a name, a list of step names and {name: options} pairs, or a mapping of step
        flags whose optional key "name" holds the recipe to modify.
        """
        if isinstance(value, Recipe):
            return value
        if value is None:
            return cls(is_explicit=False)
        if isinstance(value, Mapping):
            flags = dict(value)
            return cls.parse(flags.pop("name", None)).with_flags(flags)
        is_named = isinstance(value, str)
        if is_named:
            if value.lower() not in NAMED_RECIPES:
                raise InputError(
                    f"unknown recipe '{value}'. {format_suggestion(value, NAMED_RECIPES)}"
                )
            value = NAMED_RECIPES[value.lower()]
        if not isinstance(value, list | tuple):
            raise InputError("expected a name, or a list of steps with '- ' before each")
        steps = tuple(_parse_step(position, item) for position, item in enumerate(value, 1))
        for first, second in pairwise(steps):
            may_follow = isinstance(second, PostCacheStep) and second.order >= first.order
            if isinstance(first, PostCacheStep) and not may_follow:
                raise InputError(f"{second.name} must come before {first.name}")
        _check_steps_after_log_ratio(steps)
        return cls(_move_normalization_first(steps), is_explicit=is_named or not _is_partial(steps))

    @property
    def pre_cache_steps(self) -> list[Step]:
        return [step for step in self.steps if not isinstance(step, PostCacheStep)]

    @property
    def post_cache_steps(self) -> list[PostCacheStep]:
        return [step for step in self.steps if isinstance(step, PostCacheStep)]

    def fit_selection_steps(
        self, context: ExecutionContext, matrix: TransformedMatrix
    ) -> TransformedMatrix:
        """Return `matrix` after the leading steps that select samples or features by label."""
        if self.frozen_transforms is not None:
            return matrix
        matrix = self._declare_autosome_count(matrix)
        step_types = SelectSamples, SelectFeatures, Autosomes
        for step in takewhile(lambda step: isinstance(step, step_types), self.steps):
            matrix = step.fit(context, matrix).record_step()
        return _count_filters(context, matrix)

    def fit_pre_cache_steps(
        self, context: ExecutionContext, matrix: TransformedMatrix
    ) -> TransformedMatrix:
        """Return `matrix` after the steps that keep blocks sparse.

        The steps that `fit_selection_steps` has applied to `matrix` are not repeated.
        """
        if self.frozen_transforms is not None:
            return self._apply_frozen_transforms(context, matrix, self.frozen_transforms)
        matrix = self._declare_autosome_count(matrix)
        selects_on_counts = any(
            isinstance(step, VariableFeatures) and step.uses_counts for step in self.steps
        )
        is_checked = False
        for step in self.pre_cache_steps[len(matrix.step_records) :]:
            # Allele counts are checked after the selection steps, so that excluded samples and
            # features may hold invalid values.
            if not is_checked and step.order >= StepOrder.FILTER_MISSING:
                matrix = self.add_allele_count_check(matrix)
                is_checked = True
            if isinstance(step, NormalizeTotal) and step.check_counts and selects_on_counts:
                # `normalize_total` and `variable_features` then share this pass.
                counts = profile_counts(context, matrix, step.name)[0]
                matrix = matrix.add_sample_coordinates(counts.sample_coordinates)
            matrix = step.fit(context, matrix).record_step()
        return _count_filters(
            context, matrix if is_checked else self.add_allele_count_check(matrix)
        )

    def _apply_frozen_transforms(
        self, context: ExecutionContext, matrix: TransformedMatrix, frozen: tuple[Transform, ...]
    ) -> TransformedMatrix:
        matrix = self.add_allele_count_check(matrix, frozen)
        for transform in frozen:
            if isinstance(transform, ReindexFeatures):
                matrix = context.select_features(matrix, transform.new_indices >= 0)
            elif not transform.runs_after_cache:
                matrix = context.append_transform(matrix, transform)
        return _count_filters(context, matrix)

    def _declare_autosome_count(self, matrix: TransformedMatrix) -> TransformedMatrix:
        """Apply --autosomes before any step, because region filters need it to identify chrX."""
        for step in self.steps:
            if isinstance(step, Autosomes) and step.count is not None:
                features = with_autosome_count(matrix.data.features, step.count)
                return replace(matrix, data=replace(matrix.data, features=features))
        return matrix

    def add_allele_count_check(
        self, matrix: TransformedMatrix, later_transforms: tuple[Transform, ...] = ()
    ) -> TransformedMatrix:
        """If a step requires allele counts, check that the kept features are in [0, 2]."""
        for step in self.steps:
            if step.requires_allele_counts:
                return require_allele_counts(matrix, step.name, later_transforms)
        return matrix

    def fit_post_cache_steps(
        self, context: ExecutionContext, matrix: TransformedMatrix
    ) -> TransformedMatrix:
        """Return `matrix` after the steps that scale, clip or take residuals."""
        frozen = None
        if self.frozen_transforms is not None:
            frozen = (
                transform for transform in self.frozen_transforms if transform.runs_after_cache
            )
        if self.has_step(ShiftedClr) and self.densifies:
            matrix = context.append_identity_transform(matrix, SplitBlocks())
        for step in self.post_cache_steps:
            matrix = step.fit(context, matrix, frozen)
        return matrix

    def report_steps(
        self, context: ExecutionContext, fitted: TransformedMatrix
    ) -> list[dict[str, Any]]:
        """Return `report["steps"]`: each step with its output shape, or [] if frozen."""
        if self.frozen_transforms is not None:
            return []
        shapes = context.get_step_shapes(fitted)
        shapes += [context.get_shape(fitted)] * len(self.post_cache_steps)
        entries = []
        for step, (sample_count, feature_count) in zip(self.steps, shapes, strict=False):
            entry: dict[str, Any] = {"name": step.name, "options": step.model_dump(mode="json")}
            entry |= {"samples": sample_count, "features": feature_count}
            if isinstance(step, RegressOut):
                entry["covariate_types"] = find_covariate_types(fitted.serializable_transforms)
            entries.append(entry)
        return entries

    def count_pre_cache_passes(self, feature_major: bool) -> int:
        """Return the number of passes that `fit_pre_cache_steps` takes."""
        steps = self.pre_cache_steps if self.frozen_transforms is None else []
        pass_count = sum(step.pass_count for step in steps)
        if feature_major:
            pass_count += sum(step.uses_sample_totals for step in steps)
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
            is_log_normalized = isinstance(first, NormalizeTotal) and isinstance(second, Log1p)
            if is_log_normalized and isinstance(third, VariableFeatures):
                # These flavors reuse the moments that the normalization has computed.
                reuses_moments = third.flavor not in ("cell_ranger", "variance")
                if reuses_moments and not third.batch_key:
                    pass_count -= 1
        return pass_count

    @property
    def learned_quantities(self) -> list[str]:
        """The names of the quantities that a fit estimates from its samples and then freezes."""
        quantities = [step.learned_quantity for step in self.steps]
        is_scaled = False
        for step in self.post_cache_steps:
            is_scaled |= isinstance(step, Scale)
            if is_scaled and step.clip_limits:
                quantities.append("clip limits")
        return list(dict.fromkeys(filter(None, quantities)))

    @property
    def uses_sample_totals(self) -> bool:
        return any(step.uses_sample_totals for step in self.steps)

    @property
    def changes_values(self) -> bool:
        return any(step.changes_values for step in self.steps)

    @property
    def _clips_values(self) -> bool:
        return any(step.clip_limits for step in self.post_cache_steps)

    @property
    def densifies(self) -> bool:
        """Whether sparse blocks become dense, a slice of rows at a time."""
        if self.has_step(ShiftedClr):
            return self._clips_values or self.has_step(RegressOut)
        return self.has_step(PearsonResiduals) or (self._clips_values and self.has_step(RegressOut))

    @property
    def unpacks_genotypes(self) -> bool:
        """Whether the steps convert packed genotypes to floating-point values."""
        return self.changes_values or self._clips_values

    @property
    def scales_genotypes(self) -> bool:
        return self.has_step(ScaleGenotypes)

    @property
    def is_for_genotypes(self) -> bool:
        return self.scales_genotypes or self.has_step(Impute)

    @property
    def selects_fitted_samples(self) -> bool:
        """Whether a step excludes samples only from the fit, so that `project_rest` scores them."""
        return any(step.selects_fitted_samples for step in self.steps)

    def has_step(self, step_type: type[Step]) -> bool:
        return any(isinstance(step, step_type) for step in self.steps)

    def add_required_steps(self, data: LabeledMatrix) -> Recipe:
        """Return the recipe with the steps that `data` requires, such as one feature type."""
        for step in self.steps:
            step.check_input(data)
        recipe = self.add_genotype_steps(data.source.encoding is not None)
        annotations = data.features.annotations
        if FEATURE_TYPES not in annotations or self.has_step(FeatureType):
            return recipe
        feature_types = set(annotations[FEATURE_TYPES][:].tolist())
        expected_type = PEAK_TYPE if self.has_step(TfIdf) else GENE_EXPRESSION_TYPE
        if expected_type in feature_types and len(feature_types) > 1:
            return recipe.with_step(FeatureType.name, keep=expected_type)
        return recipe

    def add_genotype_steps(self, is_genotype_file: bool) -> Recipe:
        """Return the recipe with the steps that a genotype file requires.

        A default or partial recipe gets all steps of the recipe `genotype`. Any other recipe gets
        only the step `impute`.
        """
        step_names: list[str] = []
        if is_genotype_file:
            step_names = [Impute.name] if self.is_explicit else NAMED_RECIPES["genotype"]
        return replace(reduce(Recipe.with_step, step_names, self), is_explicit=True)

    def with_step(self, name: str, **options: Any) -> Recipe:
        """Return the recipe with `options` on its first step `name`, which is added if absent."""
        step_type = STEPS[name]
        steps = list(self.steps)
        for index, step in enumerate(steps):
            if isinstance(step, step_type):
                steps[index] = step_type.parse(dict(step) | options, name)
                return replace(self, steps=tuple(steps))
        order = step_type.order
        # Select features after normalization, so that the sample totals include all genes.
        if step_type is SelectFeatures and any(step.order == StepOrder.NORMALIZE for step in steps):
            order = StepOrder.NORMALIZE
        index = next((index for index, step in enumerate(steps) if step.order > order), len(steps))
        steps.insert(index, step_type.parse(options, name))
        return replace(self, steps=tuple(steps))

    def with_flags(self, flags: Mapping[str, Any]) -> Recipe:
        """Return the recipe with `flags`, whose keys are those of `STEP_FLAGS`. None is ignored."""
        for name in flags:
            if name not in STEP_FLAGS and name in STEPS:
                raise InputError(
                    f"'{name}' is a step: expected a name, or a list of steps with '- ' before each"
                )
            if name not in STEP_FLAGS:
                hint = format_suggestion(name, ["name", *STEP_FLAGS])
                raise InputError(f"unknown recipe option '{name}'. {hint}")
        recipe = self
        # The declared order makes the recipe independent of the order of `flags`.
        for name in STEP_FLAGS:
            if flags.get(name) is not None:
                recipe = recipe._with_flag(name, flags[name])
        return recipe

    def _with_flag(self, name: str, value: Any) -> Recipe:
        flag = STEP_FLAGS[name]
        if flag.step == VariableFeatures.name and not self.has_step(VariableFeatures):
            raise InputError(f"{name} needs a recipe with the step {flag.step}, such as scanpy")
        is_regression_option = flag.step == RegressOut.name and flag.option != "covariates"
        if is_regression_option and not self.has_step(RegressOut):
            raise InputError(f"{name} needs covariates to remove: set --regress-out (regress_out)")
        if name == "log2":  # The flag is a boolean, and the step's option is the base.
            if value not in (True, False):
                raise InputError(f"log2: should be True or False, not {describe_value(value)}")
            if not value:
                return self
            if self.changes_values:
                raise InputError(
                    f"--log2 (log2) cannot be combined with the recipe {self}, which already "
                    "transforms the values"
                )
            value = 2
        if name == "where" and isinstance(value, str | list | tuple):
            value = _group_conditions([value] if isinstance(value, str) else value)
        try:
            return self.with_step(flag.step, **{flag.option: value})
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def with_paths(self, convert_path: Callable[[Path], Path]) -> Recipe:
        """Return the recipe with `convert_path` applied to every file that its steps name."""
        steps = []
        for step in self.steps:
            paths = {key: convert_path(value) for key, value in step if isinstance(value, Path)}
            steps.append(step.model_copy(update=paths))
        return replace(self, steps=tuple(steps))

    def to_config(self) -> list[Any]:
        """Return the steps as a config lists them, with every option explicit."""
        return [
            {step.name: step.model_dump(mode="json")} if dict(step) else step.name
            for step in self.steps
        ]

    def __str__(self) -> str:
        matching_names = (name for name in NAMED_RECIPES if Recipe.parse(name) == self)
        return next(matching_names, ", ".join(step.name for step in self.steps))


def _count_filters(context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
    """Return `matrix` after memoizing which samples each of its filters drops.

    A cache holds only the samples that pass all filters, so it cannot provide that later. This
    takes a pass only if there are several filters, and no step has read the values after them.
    """
    if sum(transform.filters_samples for transform in matrix.transforms) > 1:
        context.compute_sample_mask(matrix)
    return matrix


def _is_partial(steps: tuple[Step, ...]) -> bool:
    """Return whether `steps` extend the recipe `genotype` instead of replacing it.

    That is the case if they are only filters or `scale_genotypes`. Every recipe that was stored for
    a genotype file includes `impute`, so loading one adds no steps.
    """
    return bool(steps) and all(
        step.order < StepOrder.IMPUTE or isinstance(step, ScaleGenotypes) for step in steps
    )


def _check_steps_after_log_ratio(steps: tuple[Step, ...]) -> None:
    """Raise `InputError` if `shifted_clr` precedes a step that requires non-negative values."""
    for step in list(dropwhile(lambda step: not isinstance(step, ShiftedClr), steps))[1:]:
        if isinstance(step, VariableFeatures):
            if not step.uses_counts and step.flavor != "variance":
                raise InputError(
                    f"the flavor {step.flavor} of variable_features cannot follow shifted_clr. "
                    "Use the flavor vst, pearson_residuals or variance."
                )
        elif not isinstance(step, SelectFeatures | FeatureType | RegressOut | ScalingStep):
            raise InputError(f"{step.name} cannot follow shifted_clr")


def _move_normalization_first(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Move `normalize_total` before a count-based `variable_features` that directly precedes it.

    Seurat selects genes on the counts, but then normalizes by the totals of all genes.
    """
    for index, (step, following) in enumerate(pairwise(steps)):
        if (
            isinstance(step, VariableFeatures)
            and step.uses_counts
            and isinstance(following, NormalizeTotal)
        ):
            return (*steps[:index], following, step, *steps[index + 2 :])
    return steps


def _parse_step(position: int, item: Any) -> Step:
    try:
        if not isinstance(item, Mapping):
            return parse_choice("step", item, None, STEPS)
        if len(item) != 1:
            raise InputError(
                f"expected one step, not the keys {', '.join(map(str, item))}. "
                "Indent a step's options under its name."
            )
        name, options = next(iter(item.items()))
        return parse_choice("step", name, options, STEPS)
    except InputError as error:
        raise InputError(f"step {position}: {error}") from None


def _group_conditions(conditions: list[Any] | tuple[Any, ...]) -> dict[str, list[str]]:
    """Convert `COLUMN=VALUE` strings to the accepted values of each column."""
    values_by_column: dict[str, list[str]] = {}
    for condition in conditions:
        if not isinstance(condition, str) or "=" not in condition:
            raise InputError(f"where: should be COLUMN=VALUE, not {describe_value(condition)}")
        column, _, value = condition.partition("=")
        values_by_column.setdefault(column, []).append(value)
    return values_by_column
