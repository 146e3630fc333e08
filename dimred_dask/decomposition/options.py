"""The options of a fit. Estimator parameters, flags and configs share this pydantic model."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, field_validator

from ..errors import InputError
from ..execution import ExecutionConfig
from ..preprocessing import Recipe
from ..preprocessing.genotypes import Impute
from ..preprocessing.scaling import NoCentering
from ..readers.labeled_matrix import LabeledMatrix
from ..settings import ConfigModel
from ..solvers.registry import parse_solver, serialize_solver
from ..solvers.solver import Solver

_DEFAULT_COMPONENT_COUNT = 50  # As in scanpy.
_GENOTYPE_COMPONENT_COUNT = 10  # As in PLINK 2.


class DecompositionOptions(ConfigModel):
    """The options of a PCA or a truncated SVD. The fields are config keys."""

    needs_variance: ClassVar[bool] = True

    task: Literal["pca", "svd"] = "pca"  # svd does not center.
    recipe: Annotated[Recipe, PlainValidator(Recipe.parse), PlainSerializer(Recipe.to_config)] = (
        Recipe(is_explicit=False)
    )
    n_components: int | float | Literal["auto"] | None = None
    method: Annotated[
        Solver | None, PlainValidator(parse_solver), PlainSerializer(serialize_solver)
    ] = None
    tol: float = Field(default=1e-3, gt=0, lt=1)
    seed: int = Field(default=0, ge=0)
    whiten: bool = False
    missing: Literal["error", "mean", "em"] | None = None  # None is error, or mean for genotypes.
    balance_by: str | None = None  # A sample annotation whose groups get equal total weights.
    sample_weight: str | None = None  # A sample annotation with the weight of each sample.
    all_loadings: bool = False
    project_rest: bool = False  # Also score the samples that select_samples excludes.
    shrinkage_correction: bool = True  # Applies to the samples that `project_rest` adds.
    compute: ExecutionConfig = Field(default_factory=ExecutionConfig)

    def resolve_defaults(self, data: LabeledMatrix) -> Self:
        """Return the options with the defaults that depend on the type of `data`."""
        self.check_project_rest()
        # For an input without genotypes, the default recipe keeps `is_explicit=False`, which
        # enables the warning about raw counts.
        is_explicit = self.recipe.is_explicit or data.source.encoding is not None
        recipe = replace(self.recipe.add_required_steps(data), is_explicit=is_explicit)
        return self.model_copy(update={"recipe": recipe})

    @property
    def centers(self) -> bool:
        return self.task == "pca" and not self.recipe.has_step(NoCentering)

    @property
    def allows_missing(self) -> bool:
        """Whether NaN in a dense input is a missing value, instead of an error."""
        return self.recipe.has_step(Impute) if self.missing is None else self.missing != "error"

    @property
    def is_weighted(self) -> bool:
        return self.balance_by is not None or self.sample_weight is not None

    @property
    def requested_count(self) -> int | None:
        """`n_components` if it is an integer, and otherwise None."""
        return self.n_components if isinstance(self.n_components, int) else None

    def check_project_rest(self) -> None:
        """Raise `InputError` if `project_rest` is set, but the recipe fits all samples."""
        if self.project_rest and not self.recipe.selects_fitted_samples:
            raise InputError(
                "project_rest requires a subset of the samples to fit on: set --keep, --remove, "
                "--where or --king-cutoff"
            )

    def check_incremental(self) -> None:
        """Raise `InputError` for an option that a stream or `partial_fit` cannot honor."""
        is_set = {
            "n_components='auto' (-k auto)": self.n_components == "auto",
            "balance_by": self.balance_by is not None,
            "sample_weight": self.sample_weight is not None,
            "all_loadings": self.all_loadings,
            f"missing={self.missing!r}": self.missing in ("mean", "em"),
        }
        for name in filter(is_set.get, is_set):
            raise InputError(
                f"An incremental fit does not support {name}, which requires all rows at once. "
                "Use `fit`, or run `dimred pca` on the stream with that option."
            )

    @property
    def variance_fraction(self) -> float | None:
        """The fraction of the variance to explain, if `n_components` is a fraction."""
        return self.n_components if isinstance(self.n_components, float) else None

    @property
    def initial_component_count(self) -> int:
        """The number of components to compute first. A fraction or 'auto' may need more."""
        if isinstance(self.n_components, int):
            return self.n_components
        return (
            _GENOTYPE_COMPONENT_COUNT if self.recipe.is_for_genotypes else _DEFAULT_COMPONENT_COUNT
        )

    def without_execution_config(self) -> DecompositionOptions:
        """Return the options without `compute`, and without the fields of a subclass."""
        names = set(DecompositionOptions.model_fields) - {"compute"}
        return DecompositionOptions(**{name: getattr(self, name) for name in names})

    @field_validator("n_components", mode="before")
    @classmethod
    def _parse_count_or_fraction(cls, value: Any) -> int | float | str | None:
        if value is None or (isinstance(value, str) and value == "auto"):
            return value
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError:
            number = math.nan
        if 0 < number < 1:
            return number
        # 1.0 is ambiguous: as a count it is one component, and as a fraction it is all of them.
        if number >= 1 and number.is_integer() and str(value) != "1.0":
            return int(number)
        raise ValueError(
            "should be a positive integer, or a fraction of the variance below 1, or 'auto', "
            f"not {value!r}"
        )
