"""The options with which an input is opened."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import InputError, NoLayersError, format_suggestion

Axis = Literal["rows", "columns"]
NameCounter = Callable[[np.ndarray], int]  # Returns how many of the names it recognizes.

TABLE_OPTION_NAMES = "separator", "decimal", "index_column", "value_columns"
MUDATA_OPTION_NAMES = ("modality",)
# The options that only some formats implement, and the kind of input to which each applies.
_FORMAT_OPTION_TARGETS = {
    "value_columns": "a table",
    "index_column": "a table",
    "separator": "a text table",
    "decimal": "a text table",
    "modality": "MuData",
}


@dataclass(frozen=True)
class OpenOptions:
    """The arguments of `dimred_dask.open`, as they are passed to the reader of a format.

    Attributes
    ----------
    layer
        The layer, array or genome to read.
    samples
        The axis that holds the samples, or None if it was not specified.
    scratch
        The directory for the parsed copy of a format that cannot be read in place.
    count_known_samples, count_known_features
        Count the names that a sample sheet or a fitted model contains. They are used to infer the
        sample axis of a plain table.
    value_columns
        Selects the value columns of a table by their titles.
    separator, decimal
        The field separator and the decimal mark of a table, or None to detect them.
    index_column
        The title of the column of row names in a table, or None to detect it.
    modality
        The modality of a MuData file to read.
    """

    layer: str | None = None
    samples: Axis | None = None
    scratch: Path | None = None
    count_known_samples: NameCounter | None = None
    count_known_features: NameCounter | None = None
    value_columns: re.Pattern[str] | None = None
    separator: str | None = None
    decimal: str | None = None
    index_column: str | None = None
    modality: str | None = None

    @property
    def is_transposed(self) -> bool:
        """Whether the samples were specified to be the columns."""
        return self.samples == "columns"

    def check_no_layer(self, name: object) -> None:
        """Raise `NoLayersError` if a layer was requested from the single matrix `name`."""
        if self.layer not in (None, "X"):
            raise NoLayersError(
                f"{name} is a single matrix, so it has no layer '{self.layer}'. Omit --layer "
                "(layer=)."
            )

    def get_format_options(self) -> dict[str, object]:
        """Return the names and values of the format-specific options that are set."""
        values = {name: getattr(self, name) for name in _FORMAT_OPTION_TARGETS}
        return {name: value for name, value in values.items() if value is not None}

    def check_format_options(self, name: object, supported_names: Collection[str] = ()) -> None:
        """Raise `InputError` if a format-specific option outside `supported_names` is set."""
        if self.count_known_samples:  # The decimal mark also applies to the sample sheet.
            supported_names = *supported_names, "decimal"
        for option_name in self.get_format_options():
            if option_name not in supported_names:
                raise InputError(
                    f"{name} is not {_FORMAT_OPTION_TARGETS[option_name]}, so "
                    f"--{option_name.replace('_', '-')} ({option_name}=) does not apply to it."
                )

    def select_layer(
        self, name: object, layers: Collection[str], default: str | None = "X", kind: str = "layer"
    ) -> tuple[str, tuple[str, ...]]:
        """Return the requested one of `layers`, and the others.

        If none was requested and `default` is None, there must be exactly one. `kind` is the
        format's term for a layer, for messages.
        """
        layer = self.layer or default
        if layer is None and len(layers) != 1:
            parameter = "genome" if kind == "genome" else "layer"
            raise InputError(
                f"{name} holds several {kind}s: {', '.join(layers)}. Select one with "
                f"--{parameter} ({parameter}=)."
            )
        layer = layer or next(iter(layers))
        if layer not in layers:
            raise InputError(f"{name} has no {kind} '{layer}'. {format_suggestion(layer, layers)}")
        return layer, tuple(other for other in layers if other != layer)

    @property
    def can_match_names(self) -> bool:
        """Whether there is a sample sheet or a fitted model for `find_sample_axis` to use."""
        return bool(self.count_known_samples or self.count_known_features)

    def find_sample_axis(
        self, row_names: np.ndarray | None, column_names: np.ndarray | None
    ) -> Axis | None:
        """Return the sample axis that the known sample or feature names indicate, or None."""
        sample_axis = _find_matching_axis(self.count_known_samples, row_names, column_names)
        return sample_axis or _find_matching_axis(
            self.count_known_features, column_names, row_names
        )

    def infer_is_transposed(
        self,
        name: object,
        shape: tuple[int, int],
        row_names: np.ndarray | None,
        column_names: np.ndarray | None,
        rows_are_genes: bool = False,
    ) -> bool:
        """Return whether the samples are the columns, for a format that does not define this.

        The evidence is, in order: `samples`, the known sample names, the known feature names and
        `rows_are_genes`. The axis is never guessed from the values or the shape.
        """
        axis = self.samples or self.find_sample_axis(row_names, column_names)
        if axis is not None or rows_are_genes:
            return axis != "rows"

        remedy = "Pass --sample-sheet (sample_sheet=), or set one of these (samples=)"
        if self.count_known_samples:
            remedy = (
                "The sample sheet does not determine it. Check the sheet, set its key column with "
                "--sample-key (sample_key=), or set one of these (samples=)"
            )
        row_count, column_count = shape
        row_examples = _format_examples(row_names)
        column_examples = _format_examples(column_names)
        raise InputError(
            f"Cannot infer the sample axis of {name}. {remedy}:\n"
            f"  --samples columns  for {column_count:,} samples{column_examples} × "
            f"{row_count:,} features{row_examples}\n"
            f"  --samples rows     for {row_count:,} samples{row_examples} × "
            f"{column_count:,} features{column_examples}"
        )


def _find_matching_axis(
    count_known: NameCounter | None, row_names: np.ndarray | None, column_names: np.ndarray | None
) -> Axis | None:
    """Return the axis that has more than twice as many known names as the other, or None."""
    if count_known is None:
        return None
    row_matches = 0 if row_names is None else count_known(row_names)
    column_matches = 0 if column_names is None else count_known(column_names)
    if row_matches > 2 * column_matches:
        return "rows"
    if column_matches > 2 * row_matches:
        return "columns"
    return None


def _format_examples(names: np.ndarray | None) -> str:
    return "" if names is None else f" ({', '.join(names[:2].tolist())}, …)"
