"""The commit of a new version of a stream, and the `Change` that reports it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..decomposition.incremental import IncrementalModel
from ..decomposition.incremental.baseline import Baseline
from ..decomposition.incremental.model import limit_warnings
from ..decomposition.model import Model
from .baselines import write_baseline
from .manifest import Manifest, Version
from .states import write_state


@dataclass(frozen=True)
class Change:
    """The outcome of an operation on a stream.

    Attributes
    ----------
    version : int
        The version of the stream after the operation.
    samples : int
        The number of stored samples, including those that the recipe filters out.
    added : dict of str to int
        The number of samples in each new batch, by batch name.
    repeated : dict of str to str
        For each input that was skipped as a duplicate, the name of the batch that it duplicates.
    removed : dict of str to Path
        For each batch that was rolled back, the Zarr store that still contains its rows.
    drift : dict
        After an append: ``verdict``, ``batches``, ``turn``, ``angles``, ``explained`` and
        ``explained_before``. After a refit: ``features``.
    deleted : dict of str to int
        The number of samples that a removal deleted from each batch, by batch name.
    deleted_copies : dict of str to int
        The same for the batches that had been rolled back.
    refit_reason : str or None
        Why a removal had to read all remaining rows, or None if it did not.
    """

    version: int
    samples: int
    added: dict[str, int] = field(default_factory=dict)
    repeated: dict[str, str] = field(default_factory=dict)
    removed: dict[str, Path] = field(default_factory=dict)
    drift: dict[str, Any] = field(default_factory=dict)
    deleted: dict[str, int] = field(default_factory=dict)
    deleted_copies: dict[str, int] = field(default_factory=dict)
    refit_reason: str | None = None

    @classmethod
    def from_manifest(cls, manifest: Manifest, **fields: Any) -> Change:
        """Return a change with the version and the sample count of `manifest`."""
        return cls(manifest.current_version.number, manifest.sample_count, **fields)


@dataclass(frozen=True)
class PendingVersion:
    """The contents of a version that is not yet stored.

    Attributes
    ----------
    action, frozen_batch_count, report
        As in `Version`.
    incremental_model, model
        The running model, and the `Model` that is computed from it.
    baseline
        The new drift baseline, if there is one.
    keeps_baseline
        Whether the previous baseline remains in use if there is no new one.
    """

    action: str
    frozen_batch_count: int
    incremental_model: IncrementalModel
    model: Model
    report: dict[str, Any]
    baseline: Baseline | None
    keeps_baseline: bool = False

    def write(self, manifest: Manifest, warnings: list[str]) -> Manifest:
        """Write the files of the version, and return an uncommitted manifest that lists it."""
        baseline_checksum = None if self.keeps_baseline else ""
        if self.baseline is not None:
            baseline_checksum = write_baseline(manifest, self.baseline)
        number = manifest.next_version
        version = Version(
            number=number,
            action=self.action,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            batch_count=len(manifest.batches),
            frozen_batch_count=self.frozen_batch_count,
            checksum=write_state(manifest, number, self.incremental_model, self.model),
            report=self.report | ({"warnings": limit_warnings(warnings)} if warnings else {}),
            baseline_checksum=baseline_checksum,
        )
        return manifest.with_version(version)
