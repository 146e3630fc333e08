"""The lazy matrix with sample and feature labels that `dimred_dask.open` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..blocks import PackedGenotypeBlock
from ..display import SummaryTable
from ..errors import InputError
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels
from ..storage.locations import Location
from .source import Source

_EXAMPLE_NAME_COUNT = 3


@dataclass(frozen=True, repr=False)
class LabeledMatrix:
    """A lazy matrix of samples × features, with the labels of both axes.

    Instances are returned by :func:`dimred_dask.open`, and are not constructed directly. Every
    estimator and function that takes a matrix accepts one.

    Attributes
    ----------
    name : str
        The name of the input in messages: its path, or "X" for an object in memory.
    shape : tuple of (int, int)
        ``(n_samples, n_features)``, regardless of the orientation of the file.
    dtype : numpy.dtype
        The type of the stored values.
    sample_names : ndarray of str of shape (n_samples,), or None
        The sample identifiers, or None if the input has none.
    feature_names : ndarray of str of shape (n_features,), or None
        The feature identifiers, or None if the input has none. Repeated identifiers get the
        suffixes -1, -2 and so on, as in AnnData.

    See Also
    --------
    dimred_dask.open : Open a file, a list of files or an array.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import dimred_dask as dr
    >>> values = np.random.default_rng(0).normal(size=(2, 3))
    >>> X = dr.open(pd.DataFrame(values, index=["s1", "s2"], columns=["a", "b", "a"]))
    >>> X.shape
    (2, 3)
    >>> X.sample_names.tolist()
    ['s1', 's2']
    >>> X.feature_names.tolist()
    ['a', 'b', 'a-1']
    """

    source: Source
    samples: Labels
    features: Labels
    other_layers: tuple[str, ...] = ()
    layer: str = "X"
    paths: tuple[Location, ...] = ()  # For a downloaded file: its URL, then its local copy.
    notes: tuple[str, ...] = ()  # Messages that each job on this input issues as warnings.
    fingerprinter: Fingerprinter = field(default_factory=Fingerprinter)
    # How the input was interpreted, as {summary row label: text}. Shown in summaries and stored
    # with the result.
    details: Mapping[str, str] = field(default_factory=dict)
    # Whether the input is a DataFrame, a DataArray or a Parquet file with no explicit sample axis,
    # so that its rows were assumed to be the samples.
    is_sample_axis_assumed: bool = False
    # Whether a feature that the input lacks is zero in all its samples, rather than unmeasured.
    omits_zero_features: bool = False

    @classmethod
    def from_source(
        cls,
        source: Source,
        row_labels: Labels | None = None,
        column_labels: Labels | None = None,
        other_layers: tuple[str, ...] = (),
        layer: str = "X",
    ) -> LabeledMatrix:
        """Create a matrix from `source` and the labels of the file's rows and columns."""
        row_count, column_count = source.file_shape
        rows = _validate_labels(source.name, "row", row_labels, row_count)
        columns = _validate_labels(source.name, "column", column_labels, column_count)
        samples, features = (columns, rows) if source.is_transposed else (rows, columns)
        return cls(source, samples, features, other_layers, layer)

    def with_fingerprinter(self, fingerprinter: Fingerprinter) -> LabeledMatrix:
        """Return a copy that detects changes to its storage with `fingerprinter`."""
        return replace(self, fingerprinter=fingerprinter)

    @property
    def locations(self) -> tuple[Location, ...]:
        """The storage locations, also of an input that is an open Zarr or HDF5 object."""
        return self.paths or self.fingerprinter.locations

    @property
    def name(self) -> str:
        """The name of the input in messages."""
        return self.source.name

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of samples and of features."""
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored values."""
        return self.source.dtype

    @property
    def sample_names(self) -> np.ndarray | None:
        """The sample identifiers, or None."""
        return self.samples.read_names()

    @property
    def feature_names(self) -> np.ndarray | None:
        """The feature identifiers, made unique, or None."""
        return self.features.make_unique().read_names()

    def describe(self) -> SummaryTable:
        """Summarize the input without reading its values.

        Returns
        -------
        summary : dict of str to str
            The shape and type, the density of a sparse matrix, the first identifiers and the
            annotations of each axis, the other layers, and any warnings. It prints as a table.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> dr.open(np.eye(4, 3)).describe()["Input"]
        'X: 4 samples × 3 features, dense float64'
        """
        summary = SummaryTable(Input=str(self))
        if self.source.is_sparse:
            density = self.source.nnz / max(self.shape[0] * self.shape[1], 1)
            summary["Stored"] = f"{self.source.nnz:,} values ({density:.1%})"
        summary["Samples"] = _describe_labels(self.samples)
        summary["Features"] = _describe_labels(self.features)
        if self.other_layers:
            summary["Layers"] = ", ".join(self.other_layers)
        summary.update(self.details)
        if self.notes:
            summary["Notes"] = "\n".join(self.notes)
        return summary

    def _repr_html_(self) -> str:
        return self.describe()._repr_html_()

    def __repr__(self) -> str:
        sample_count, feature_count = self.shape
        prefix = f"{self.name}: {sample_count:,} samples × {feature_count:,}"
        if self.source.encoding:
            call_type = "hard calls" if self.source.encoding is PackedGenotypeBlock else "dosages"
            return f"{prefix} variants, {call_type}"
        return f"{prefix} features, {'sparse' if self.source.is_sparse else 'dense'} {self.dtype}"


def _validate_labels(name: str, axis_name: str, labels: Labels | None, size: int) -> Labels:
    """Return `labels`, or empty labels for None. Raise `InputError` unless `size` matches."""
    if labels is None:
        return Labels(size)
    if labels.size != size:
        raise InputError(
            f"{name} has {size} {axis_name}s but {labels.size} {axis_name} labels. "
            "The file is corrupt."
        )
    return labels


def _describe_labels(labels: Labels) -> str:
    names = [] if labels.identifiers is None else labels.identifiers[:_EXAMPLE_NAME_COUNT].tolist()
    description = ", ".join(names) if names else "no identifiers"
    if names and labels.size > len(names):
        description += ", …"
    if labels.annotations:
        description += f"; annotated with {', '.join(labels.annotations)}"
    return description


def format_combined_name(inputs: Sequence[LabeledMatrix]) -> str:
    """Return one name for all `inputs`, such as "a.h5ad and 2 more"."""
    if len(inputs) == 1:
        return inputs[0].name
    return f"{inputs[0].name} and {len(inputs) - 1} more"
