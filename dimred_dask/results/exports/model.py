"""Export of a model for projection, without any per-sample data."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...decomposition.model import Model, Result
from ...errors import InputError
from ...preprocessing.regression import RegressionTransform
from ...storage.atomic_writes import check_output, stage_store
from ...storage.locations import Location
from ...storage.ownership import EXPORTED_ATTRIBUTES, StoreType
from ..store import write_loaded_result


def write_model(model: Model, output: Location, overwrite: bool, *inputs: Location) -> None:
    """Publish `model` as a result with zero samples. `output` must not overlap `inputs`."""
    check_output(output, overwrite, *inputs, store_type=StoreType.MODEL)
    _check_no_singleton_levels(model)
    with stage_store(output, overwrite, StoreType.MODEL) as store:
        write_loaded_result(Result.from_model(_remove_sample_data(model)), store)


def _remove_sample_data(model: Model) -> Model:
    exported = model.without_samples()
    warnings = model.report.get("warnings", [])
    if warnings and not EXPORTED_ATTRIBUTES.items() <= model.report.items():
        warnings = [
            f"The result that this model was exported from has {len(warnings)} warning(s). They "
            "are omitted here, because they can name samples."
        ]
    report: dict[str, Any] = exported.report | EXPORTED_ATTRIBUTES
    report |= {"input": "not recorded in an exported model", "warnings": warnings}
    if "stream" in report:
        report["stream"] = report["stream"] | {"path": "a stream"}
    return replace(exported, report=report)


def _check_no_singleton_levels(model: Model) -> None:
    """Reject a covariate level with one sample, whose values its coefficients would reveal."""
    sample_count = model.sample_count
    for regression in (step for step in model.transforms if isinstance(step, RegressionTransform)):
        # The design has one column per numeric covariate, and one per categorical level.
        columns = [
            (name, level) for name, levels in regression.covariates for level in levels or [None]
        ]
        level_sizes = np.rint(regression.center * sample_count)
        for (name, level), level_size in zip(columns, level_sizes, strict=True):
            if level is not None and level_size == 1:
                raise InputError(
                    f"The model regresses out '{name}', whose level '{level}' has one sample, so "
                    "its coefficients disclose that sample. Fit again without that sample, or "
                    "with the level merged into another, before exporting the model."
                )
