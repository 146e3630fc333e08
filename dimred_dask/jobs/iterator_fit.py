"""The fit of an iterator without a copy of its rows, and the plan for any iterator."""

from collections.abc import Iterator
from typing import Any

from ..decomposition.incremental import IncrementalModel
from ..decomposition.iterator_fit import fit_iterator
from ..decomposition.iterator_plan import find_copy_reason
from ..decomposition.model import Result
from ..decomposition.options import DecompositionOptions
from ..display import SummaryTable
from ..execution.memory import format_bytes
from ..matrix import ExecutionContext
from ..matrix.iterator_source import IteratorReader
from ..notices import record_warnings
from .decomposition import create_result
from .runtime import add_input_context


def can_fit_without_copy(data: Any, options: DecompositionOptions) -> bool:
    """Return whether `data` is an iterator that `run_iterator_fit` accepts with `options`."""
    return isinstance(data, Iterator) and find_copy_reason(options) is None


def run_iterator_fit(
    blocks: Iterator[Any], options: DecompositionOptions
) -> tuple[Result, IncrementalModel]:
    """Fit and score `blocks`. Also return a running model, which `partial_fit` can continue."""
    with record_warnings(), ExecutionContext.start(options.compute) as context:
        reader = IteratorReader(blocks)
        with add_input_context(reader.describe_unread()):
            fit = fit_iterator(context, reader, options)
        result = create_result(context, fit.pending, None, overwrite=False)
    return result, fit.incremental_model


def describe_iterator_plan(options: DecompositionOptions) -> SummaryTable:
    """Return the summary of a dry run. No block is requested, so the shape is unknown."""
    copy_reason = find_copy_reason(options)
    passes = "1 over the iterator, scores included"
    scratch = "the rows are not copied; only the sketch Y, for the scores, may be written to files"
    if copy_reason:
        passes = "1 over the iterator; the others read its copy"
        scratch = f"all rows are copied to scratch files, because {copy_reason}"
    method = "selected once the shape is known"
    if options.method:
        method = f"{options.method.name}, because it was requested"
    with ExecutionContext.start(options.compute) as context:
        rows = {
            "Input": "An iterator of row blocks, whose shape is unknown until it is consumed",
            "Recipe": str(options.recipe),
            "Method": method,
            "Passes": passes,
            "Scratch": scratch,
            "Memory": f"a budget of {format_bytes(context.budget.total_bytes)}",
            "Runs on": context.scheduler.description,
        }
    return SummaryTable(rows)
