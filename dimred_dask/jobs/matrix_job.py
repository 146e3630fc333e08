"""The base class of the jobs that fit no model: QR, Gram matrix, similarity, random projection."""

from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from ..display import SummaryTable
from ..execution import ExecutionConfig
from ..matrix import SAMPLES, ExecutionContext, TransformedMatrix
from ..readers.labeled_matrix import LabeledMatrix
from ..settings import ConfigModel
from ..storage.atomic_writes import stage_store
from ..storage.locations import Location
from ..storage.result_group import GroupWriter
from .runtime import create_run_report, summarize_plan


@dataclass(frozen=True)
class MatrixJobPlan:
    """The plan of a `MatrixJob`, which is known to fit the budget."""

    matrix: TransformedMatrix
    method: str
    reason: str
    pass_count: int  # The number of passes over a sample-major input.
    available_bytes: int  # The memory that remains for a cache.


@dataclass(frozen=True)
class JobOutput:
    """The output of a `MatrixJob`."""

    # What the public function, such as `qr`, returns. It may be None if the output was written to a
    # store.
    value: Any
    report: dict[str, Any] = field(default_factory=dict)


class MatrixJob(ConfigModel):
    """A `Job` whose fields are its options, and which computes on sample-major blocks."""

    stored_names: ClassVar[tuple[str, ...]]  # The variables and dimensions of its result.
    method_aliases: ClassVar[dict[str, str]]

    compute: ExecutionConfig = Field(default_factory=ExecutionConfig)

    @model_validator(mode="before")
    @classmethod
    def _flatten_method_options(cls, config: Any) -> Any:
        """Accept {name: block, tile_size: 500} as `method`, as the options of PCA do."""
        if not isinstance(config, dict) or "method" not in config:
            return config
        method = config["method"]
        options = dict(method) if isinstance(method, dict) else {"name": method}
        name = str(options.pop("name", None)).lower()
        return config | options | {"method": cls.method_aliases.get(name, name)}

    @property
    def checkpoint_config(self) -> Self:
        return self

    @abstractmethod
    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> MatrixJobPlan: ...

    @abstractmethod
    def _compute_output(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        available_bytes: int,
        writer: GroupWriter | None,
    ) -> JobOutput:
        """Compute on the sample-major `matrix`, and write the arrays to `writer`, if any."""

    def describe_plan(self, context: ExecutionContext, data: LabeledMatrix) -> SummaryTable:
        """Return the summary of a dry run."""
        plan = self.create_plan(context, data)
        passes = "1, to transpose it" if plan.matrix.feature_major else str(plan.pass_count)
        return summarize_plan(
            context,
            data,
            method=f"{plan.method}; {plan.reason}",
            passes=f"{passes} over the input",
            max_concurrency=plan.matrix.max_concurrency,
            memory_bytes=context.budget.available_bytes - plan.available_bytes,
        )

    def run(
        self,
        context: ExecutionContext,
        plan: MatrixJobPlan,
        output: Location | None,
        overwrite: bool,
    ) -> JobOutput:
        with ExitStack() as stack:
            writer = None
            if output is not None:
                store = stack.enter_context(stage_store(output, overwrite))
                writer = GroupWriter.create(store, self.stored_names)
            matrix = context.ensure_major_axis(plan.matrix, SAMPLES, plan.available_bytes)
            job_output = self._compute_output(context, matrix, plan.available_bytes, writer)
            report = {
                "config": self.model_dump(mode="json"),
                "method": plan.method,
                "reason": plan.reason,
                **job_output.report,
                **create_run_report(context, matrix.data),
            }
            if writer:
                writer.finalize(report)
        return JobOutput(job_output.value, report)
