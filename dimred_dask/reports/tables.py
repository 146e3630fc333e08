"""Rows of the report's tables of recipe steps and stages."""

from collections.abc import Mapping
from typing import Any

from ..plot.style import shorten_label

_MAX_OPTION_LENGTH = 80


def build_step_rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one row per recipe step, with the samples and features it removed, if recorded."""
    if not report.get("steps"):
        recipe = report.get("config", {}).get("recipe", ())
        steps = (step if isinstance(step, Mapping) else {step: None} for step in recipe)
        return [
            {"name": name, "options": _format_options(options)}
            for step in steps
            for name, options in step.items()
        ]
    rows = []
    sample_count, feature_count = report.get("steps_from") or report["input_shape"]
    for step in report["steps"]:
        # A filter that was fused with the next step has no sample count. The row of the next step
        # includes the samples that it removed.
        remaining_samples = sample_count if step["samples"] is None else step["samples"]
        row = dict(step)
        row["options"] = _format_options(step["options"])
        row["removed_samples"] = sample_count - remaining_samples
        row["removed_features"] = feature_count - step["features"]
        rows.append(row)
        sample_count = remaining_samples
        feature_count = step["features"]
    return rows


def _format_options(options: Mapping[str, Any] | None) -> str:
    return ", ".join(
        f"{name}: {shorten_label(_format_value(value), _MAX_OPTION_LENGTH)}"
        for name, value in (options or {}).items()
        if value not in (None, [])
    )


def _format_value(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def build_stage_rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one row per stage. Consecutive repeats, as from an iterative solver, are merged."""
    rows: list[dict[str, Any]] = []
    for stage in report.get("stages", ()):
        key = {"name": stage["name"], "reads_input": stage["reads_input"]}
        is_repeat = bool(rows) and key.items() <= rows[-1].items()
        if not is_repeat:
            rows.append(key | {"passes": 0, "seconds": 0.0, "memory": 0})
        row = rows[-1]
        row["passes"] += 1
        row["seconds"] += stage["seconds"]
        row["memory"] = max(row["memory"], stage.get("memory") or 0)
    return rows
