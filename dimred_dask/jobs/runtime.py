"""The `Job` protocol, and the context, checkpoints and reports that all jobs share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from ..display import SummaryTable
from ..errors import InputError, NotCountsError, TransformError
from ..execution import ExecutionConfig
from ..execution.blas import limit_blas_threads
from ..execution.checkpoints import Checkpoints, compute_digest
from ..execution.memory import format_bytes
from ..matrix import ExecutionContext
from ..matrix.count_checks import find_count_layers
from ..matrix.inputs import log_input
from ..notices import get_recorded_warnings, record_warnings
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import CHECKPOINT_TYPES
from ..settings import ConfigModel
from ..storage.atomic_writes import check_output
from ..storage.locations import Location
from ..storage.ownership import StoreType
from ..version import __version__

# Below this many multiplications, the overhead of BLAS threads exceeds the time of the job.
_MIN_THREADED_PRODUCTS = 10**9
# A checkpoint is written in the background from a copy, which the memory plan does not include.
# The copy may therefore take only the available memory divided by this.
_CHECKPOINT_COPY_DIVISOR = 16


class Job[Plan, Output](Protocol):
    """A computation on one input: PCA, projection, QR, a Gram matrix, a conversion and so on."""

    @property
    def checkpoint_config(self) -> ConfigModel | None:
        """The options that its checkpoints depend on, or None if it writes none."""

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> Plan:
        """Validate the job for `data`, and decide how to read it. No value is read."""

    def run(
        self, context: ExecutionContext, plan: Plan, output: Location | None, overwrite: bool
    ) -> Output:
        """Run `plan`. With `output`, large arrays are published there instead of returned."""


def run_job[Plan, Output](
    job: Job[Plan, Output],
    data: LabeledMatrix,
    execution_config: ExecutionConfig,
    output: Location | None = None,
    overwrite: bool = False,
    store_type: StoreType = StoreType.RESULT,
) -> Output:
    """Plan and run `job` on `data`. With `overwrite`, `output` may be a store of `store_type`."""
    if output is not None:
        check_output(output, overwrite, *data.locations, store_type=store_type)
    with (
        create_context(data, execution_config, output) as context,
        _enable_checkpoints(context, job.checkpoint_config, output),
    ):
        return job.run(context, job.create_plan(context, data), output, overwrite)


@contextmanager
def create_context(
    data: LabeledMatrix, execution_config: ExecutionConfig, output: Location | None = None
) -> Iterator[ExecutionContext]:
    """Yield the context of one job, whose errors name `data` and whose warnings are recorded."""
    is_small = data.source.nnz * min(data.shape) < _MIN_THREADED_PRODUCTS
    with (
        record_warnings(),
        add_input_context(data),
        limit_blas_threads(1) if is_small else nullcontext(),
        ExecutionContext.start(execution_config) as context,
    ):
        log_input(data)
        context.watch_input(data)
        if output is not None:
            context.scheduler.check_output(output)
        yield context


def _enable_checkpoints(
    context: ExecutionContext, config: ConfigModel | None, output: Location | None
) -> AbstractContextManager[None]:
    fingerprint = context.input_guard and context.input_guard.fingerprint
    if config is None or not fingerprint:
        return nullcontext()
    options = config.model_dump(mode="json", exclude={"compute", "overwrite", "input", "output"})
    key = compute_digest(fingerprint, options, __version__)
    if isinstance(output, Path):  # Every node can access checkpoints next to the output.
        directory = output.resolve().with_name(f".{output.resolve().name}.checkpoint")
    else:
        directory = context.scratch_parent / f"dimred-checkpoint-{key}"
    max_copy_bytes = context.budget.available_bytes // _CHECKPOINT_COPY_DIVISOR
    return context.use_checkpoints(Checkpoints(directory, key, CHECKPOINT_TYPES, max_copy_bytes))


@contextmanager
def add_input_context(data: LabeledMatrix) -> Iterator[None]:
    """Add the name of `data` to the errors of transforms, which see only a block."""
    try:
        yield
    except TransformError as error:
        message = f"{data.name}: {error}"
        if isinstance(error, NotCountsError):
            flags = " or ".join(f"--layer {layer}" for layer in find_count_layers(data))
            hint = ""
            if flags:
                hint = f", with {flags}"
            elif data.other_layers:
                hint = " (none of its layers has them)"
            message += (
                f" Pass the raw counts{hint}; or use recipe none, standardize or expression, with "
                "no logarithm."
            )
        raise InputError(message) from None


def create_run_report(context: ExecutionContext, data: LabeledMatrix) -> dict[str, Any]:
    """Return the entries of a result's report that describe the run."""
    return {
        "input": data.name,
        "input_details": dict(data.details),
        "input_shape": list(data.shape),
        "passes": context.input_passes,
        "stages": [vars(record) for record in context.passes],
        "resumed": context.resumed_passes,
        "seconds": context.elapsed_seconds,
        "ran_on": context.scheduler.description,
        "memory_budget": context.budget.total_bytes,
        "warnings": get_recorded_warnings(),
    }


def summarize_plan(
    context: ExecutionContext,
    data: LabeledMatrix,
    *,
    method: str,
    passes: str,
    max_concurrency: int,
    memory_bytes: int,
    scratch_bytes: int = 0,
    recipe: str = "",
) -> SummaryTable:
    """Return the table that a dry run prints."""
    budget = context.budget
    peak_bytes = (
        min(memory_bytes, budget.available_bytes) + budget.runtime_bytes + budget.reserved_bytes
    )
    memory = f"about {format_bytes(peak_bytes)} of a budget of {format_bytes(budget.total_bytes)}"
    if scratch_bytes:
        memory += f", and {format_bytes(scratch_bytes)} of scratch files"
    rows = {
        "Input": str(data),
        "Recipe": recipe,
        "Method": method,
        "Passes": passes,
        "Memory": memory,
        "Runs on": f"{context.scheduler.description}, with {max_concurrency} task(s) at once",
    }
    return SummaryTable({title: text for title, text in rows.items() if text})
