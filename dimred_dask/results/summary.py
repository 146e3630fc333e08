"""Short summaries of results, for the command line and notebooks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..decomposition.fit import REGION_TEMPLATE
from ..decomposition.model import Model, Result
from ..display import SummaryTable
from ..preprocessing import Recipe
from ..preprocessing.regression import find_covariate_types
from ..storage.locations import Location
from .sample_tables import describe_sample_tables

_MAX_LISTED_VALUES = 5


def describe_result(result: Result, path: str = "") -> SummaryTable:
    """Summarize a fit or a projection. A non-empty `path` is listed as its location."""
    model = result.model
    report = result.report
    fitted_count = report["fitted_shape"][0]
    sample_count, feature_count = report.get(
        "input_shape", (fitted_count, model.input_feature_count)
    )
    samples_text = format_selected_count(len(result.samples) or fitted_count, sample_count)
    if "projection" in report:
        samples_text += ", projected onto a fitted model"
        if len(result.samples) < sample_count:
            samples_text += ", whose filters dropped the rest"
    lines = {
        "Input": report.get("input", "the batches of a running model"),
        **report.get("input_details", {}),
        "Recipe": Recipe.parse(report["config"]["recipe"]),
        "Samples": samples_text,
        **describe_sample_tables(report),
        "Features": format_selected_count(len(model.features), feature_count),
        "Variance": format_variance(model.explained_variance_ratio.tolist()),
        **_describe_significance(model),
        **_describe_weights(report["config"]),
        "Method": f"{report['method']}, {format_accuracy(report['accuracy'])}",
    }
    if report.get("missing"):
        lines["Missing"] = _format_missing_values(report["missing"])
    covariate_types = find_covariate_types(model.transforms)
    if covariate_types:
        lines["Covariates"] = ", ".join(
            f"{name} ({kind})" for name, kind in covariate_types.items()
        )
    if report.get("projection"):
        lines |= _describe_projection(report["projection"], len(result.samples))
    if report.get("regions"):
        lines["Regions"] = "\n".join(map(REGION_TEMPLATE.format_map, report["regions"]))
    if report.get("stream"):
        stream = report["stream"]
        lines["Stream"] = f"version {stream['version']} of {stream['path']}"
        if stream["frozen"]:
            lines["Stream"] += ", with the recipe as it was frozen on earlier rows"
    return SummaryTable(lines | _describe_run(report, path))


def _describe_significance(model: Model) -> dict[str, str]:
    count = model.significant_count
    if count is None:
        return {}
    text = f"{count} component(s) above the noise"
    max_count = min(model.sample_count - 1, len(model.features))
    is_lower_bound = model.permutation_count == len(model.components) < max_count
    if is_lower_bound and model.report["config"]["n_components"] != "auto":
        text = f"at least {text}; use -k auto to compute all of them"
    return {"Signal": text}


def _format_missing_values(missing: Mapping[str, Any]) -> str:
    text = "{fraction:.1%} of the fitted values, imputed by {method}".format(**missing)
    if "rank" in missing:
        text += " with {rank} component(s) in {iterations} iteration(s)".format(**missing)
    return text


def _describe_weights(config: Mapping[str, Any]) -> dict[str, str]:
    templates = {"sample_weight": "from {}", "balance_by": "equal totals for each {}"}
    clauses = [
        template.format(config[key]) for key, template in templates.items() if config.get(key)
    ]
    return {"Weights": ", with ".join(clauses)} if clauses else {}


def _describe_projection(projection: Mapping[str, Any], sample_count: int) -> dict[str, str]:
    if "inflation" not in projection:
        return {}
    factors = projection["inflation"]
    correction = "are corrected for missing calls"
    if max(factors) > 1:
        correction += f", and for shrinkage by {_format_first_values(factors, '.2f')}"
    descriptions = {
        "recognised": "have the calls of fitted samples, and keep their scores",
        "resembling": "are regenotyped fitted samples, and are corrected only for missing calls",
        "related": ("have fitted relatives, and are only partly corrected for shrinkage"),
        "undetermined": "have too few calls, and their scores are NaN",
    }
    counts_by_description = {
        description: projection.get(key, 0) for key, description in descriptions.items()
    }
    counts_by_description[correction] = sample_count - sum(counts_by_description.values())
    lines = (
        f"{count:,} sample(s) {description}"
        for description, count in counts_by_description.items()
        if count
    )
    return {"Scores": "\n".join(lines)}


def _format_first_values(values: list[float], format_spec: str) -> str:
    text = ", ".join(format(value, format_spec) for value in values[:_MAX_LISTED_VALUES])
    return f"{text}, …" if len(values) > _MAX_LISTED_VALUES else text


def format_variance(ratios: list[float]) -> str:
    """Format the total and the leading explained variance `ratios`."""
    return f"{sum(ratios):.1%} in {len(ratios)} component(s): {_format_first_values(ratios, '.1%')}"


def format_accuracy(accuracy: Mapping[str, Any]) -> str:
    """Format the `accuracy` entry of a report."""
    return "{status}; {measure} {error:.1e}".format(**accuracy)


def describe_task(report: Mapping[str, Any], path: str) -> SummaryTable:
    """Summarize a job that fits no model, such as a QR factorization, from its `report`."""
    lines = {
        "Input": "{}, {:,} × {:,}".format(report["input"], *report["input_shape"]),
        **report.get("input_details", {}),
        "Task": report["config"]["task"],
        "Method": f"{report['method']}; {report['reason']}",
    }
    if "pairs" in report:
        lines["Pairs"] = f"{report['pairs']:,}"
    if "distortion" in report:
        lines["Measured"] = (
            "{pairs:,} squared distances became {least:.3f} to {most:.3f} times as large; "
            "{share_outside:.1%} are outside 1 ± {eps:g}".format(**report["distortion"])
        )
    return SummaryTable(lines | _describe_run(report, path))


def _describe_run(report: Mapping[str, Any], path: str) -> dict[str, str]:
    lines = {}
    if "sampling" in report:
        template = "γ = {gamma:.4g} saved {products_saved:.1%} of the products"
        lines["Sampling"] = template.format(**report["sampling"])
    if "passes" in report:
        lines["Passes"] = f"{report['passes']} over the input, on {report['ran_on']}"
    if report.get("warnings"):
        lines["Warnings"] = "\n".join(report["warnings"])
    return lines | ({"Result": path} if path else {})


def format_selected_count(selected_count: int, total_count: int) -> str:
    """Format a count as "80 of 100", or as "100" if all are selected."""
    if selected_count >= total_count:
        return f"{selected_count:,}"
    return f"{selected_count:,} of {total_count:,}"


def format_path(path: Location) -> str:
    """Format `path` for display, without `..` components unless a symbolic link needs them."""
    if not isinstance(path, Path):
        return str(path)
    normalized_path = os.path.normpath(path)
    return normalized_path if Path(normalized_path).resolve() == path.resolve() else str(path)
