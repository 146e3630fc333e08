"""Human-readable summaries of the status of a stream and of its changes."""

from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

from ..decomposition.incremental.baseline import DRIFTED, INCONCLUSIVE
from ..display import SummaryTable
from ..preprocessing import Recipe
from ..results.summary import format_accuracy, format_selected_count, format_variance
from .commits import Change

_MAX_LISTED_VERSIONS = 5
_MAX_LISTED_BATCHES = 4
_STATE_DESCRIPTIONS = {"exact": "the exact state", "sketch": "a sketch"}


def describe_change(change: Change) -> SummaryTable:
    """Return a summary of the batches, the version and the drift in `change`."""
    lines = {}
    if change.added:
        lines["Added"] = _format_batches(change.added)
    if change.repeated:
        lines["Skipped"] = "\n".join(
            f"{input_name} is already in the stream, as batch {batch_name}"
            for input_name, batch_name in change.repeated.items()
        )
    if change.removed:
        lines["Removed"] = "\n".join(
            f"batch {name}, whose rows remain in {path}" for name, path in change.removed.items()
        )
    if change.deleted:
        lines["Deleted"] = f"{_format_batches(change.deleted, 'of')}; a rollback cannot undo this"
        lines["Model"] = "updated without reading the other batches"
    if change.refit_reason:
        lines["Model"] = f"refitted on the remaining rows, because {change.refit_reason}"
    if change.deleted_copies:
        lines["Rolled back"] = f"deleted {_format_batches(change.deleted_copies, 'of')}"
    lines["Version"] = f"{change.version}, with {change.samples:,} samples"
    if change.repeated and not change.added:
        lines["Version"] += "; nothing has changed"
    return SummaryTable(lines | _format_drift(change.drift))


def describe_status(status: Mapping[str, Any], brief: bool = False) -> SummaryTable:
    """Return a summary of the `status` of a stream.

    With `brief`, it describes only the model, to follow the output of `describe_change`.
    """
    sample_count, feature_count = status["fitted_shape"]
    model_lines = {
        "Features": format_selected_count(feature_count, status["features"]),
        "Recipe": str(Recipe.parse(status["config"]["recipe"])),
        "Variance": format_variance(status["explained_variance_ratio"]),
        "Model": (
            f"from {_STATE_DESCRIPTIONS[status['state']]}, {format_accuracy(status['accuracy'])}"
        ),
    }
    if not status["complete"]:
        model_lines["Variance"] += (
            "\nthe sketch has fewer components than requested; snapshots have all components"
        )
    if status["frozen"]:
        parameters = " and ".join(status["frozen"])
        model_lines["Recipe"] += f"; its {parameters} are frozen on {status['frozen_on']:,} samples"
    if brief:
        return SummaryTable(model_lines)

    batch_count = len(status["batches"])
    samples_text = format_selected_count(sample_count, status["samples"])
    lines = {
        "Stream": f"{status['path']}, version {status['version']}",
        "Samples": f"{samples_text}, in {batch_count:,} batch(es)",
        **model_lines,
        "History": "\n".join(map(_format_version, status["history"][-_MAX_LISTED_VERSIONS:])),
    }
    if "refit_features" in status:
        template = "would keep {kept:,} features, drop {dropped:,} and add {added:,}"
        lines["Refit"] = template.format_map(status["refit_features"])
    if status["warnings"]:
        lines["Warnings"] = "\n".join(status["warnings"])
    if status["set_aside"]:
        lines["Rejected"] = "\n".join(
            f"{Path(file).name}: {reason}" for file, reason in status["set_aside"].items()
        )
    return SummaryTable(lines)


def _format_drift(drift: Mapping[str, Any]) -> dict[str, str]:
    lines = {}
    if "batches" in drift:
        lines["Drift"] = "\n".join(starmap(_format_verdict, drift["batches"].items()))
    if "turn" in drift:
        angles = ", ".join(
            f"PC{number} {angle:.1f}°" for number, angle in enumerate(drift["angles"], start=1)
        )
        lines["Rotation"] = f"{drift['turn']:.1f}° overall; {angles}"
    if drift.get("explained") is not None:
        lines["Fit"] = (
            f"the old model explained {drift['explained']:.1%} of the variance in the new rows, "
            f"and {drift['explained_before']:.1%} is expected without drift"
        )
    if "features" in drift:
        template = "kept {kept:,} features, dropped {dropped:,} and added {added:,}"
        lines["Refit"] = template.format_map(drift["features"])
    return lines


def _format_verdict(batch_name: str, result: Mapping[str, Any]) -> str:
    if result["verdict"] == INCONCLUSIVE:
        return f"inconclusive for {batch_name}: too few new or held-out rows to compare"
    figures = (
        "{statistic} differs most, with distance {distance:.2f} (limit {limit:.2f}) and median "
        "{median:,.4g} (held out: {held_out_median:,.4g})"
    ).format_map(result)
    if result["verdict"] == DRIFTED:
        return f"{batch_name} has drifted from the held-out rows: the {figures}"
    return f"{batch_name} is consistent with the held-out rows: the {figures}"


def _format_batches(sample_counts: Mapping[str, int], preposition: str = "as") -> str:
    names = list(sample_counts)[:_MAX_LISTED_BATCHES]
    if len(sample_counts) > _MAX_LISTED_BATCHES:
        names.append("…")
    return f"{sum(sample_counts.values()):,} sample(s) {preposition} {', '.join(names)}"


def _format_version(version: Mapping[str, Any]) -> str:
    text = "{version} {time} {action}".format_map(version)
    if version["added"]:
        text += f" {_format_batches(version['added'])}"
    if "deleted" in version:
        text += f" {version['deleted']:,} sample(s)"
    if "verdict" in version:
        text += f"; {version['verdict']}"
    if "turn" in version:
        text += f"; rotated {version['turn']:.1f}°"
    return text
