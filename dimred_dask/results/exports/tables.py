"""Export of scores, loadings and variances to CSV files."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...decomposition.model import Result
from ...storage.labels import Labels
from ...storage.locations import Location

_BATCH_ROWS = 1 << 14
# Text that a spreadsheet evaluates, except a number, a strand, or a genotype such as +/-.
_FORMULA_START = re.compile(r"(?![-+]([0-9]*\.?[0-9]*|/[-+])\Z)\s*[-+=@\t\r]")
# Besides the delimiters: text that, without quotes, stands for a number, a date or a missing value.
_NEEDS_QUOTES = re.compile(
    r'[",\r\n]|\A\s|\s\Z|\A[-+.]*\d[-+./:\de]*\Z|\A[-+]?(na|n/a|nan|inf|null|none|true|false)\Z',
    re.IGNORECASE,
)


def list_table_files(output: Location) -> list[Location]:
    """Return the paths of the scores, loadings and variance tables.

    An `output` that ends in ".csv" is the scores file. Any other is a directory for all three.
    """
    if output.suffix.lower() == ".csv":
        return [
            output,
            *(
                output.with_stem(f"{output.stem}_{table_name}")
                for table_name in ("loadings", "variance")
            ),
        ]
    return [output / f"{table_name}.csv" for table_name in ("scores", "loadings", "variance")]


def write_tables(result: Result, _name: str, files: list[Path]) -> None:
    """Write `result` to the paths of `list_table_files`."""
    model = result.model
    titles = [f"PC{number}" for number in range(1, len(model.components) + 1)]
    write_table(files[0], "sample", result.samples, titles, result.scores.__getitem__)
    features, loadings = model.features, model.components
    if model.input_loadings is not None:
        features, loadings = model.input_loadings.features, model.input_loadings.values
        annotations = {**features.annotations, "in_components": model.input_loadings.is_fitted}
        features = replace(features, annotations=annotations)
    write_table(files[1], "feature", features, titles, loadings.T.__getitem__)
    measures = ["explained_variance", "explained_variance_ratio", "singular_values"]
    table = np.column_stack([getattr(model, name) for name in measures])
    write_table(
        files[2], "component", Labels(len(titles), np.array(titles)), measures, table.__getitem__
    )


def write_table(
    file: Path,
    axis_name: str,
    labels: Labels,
    titles: list[str],
    read_values: Callable[[slice], np.ndarray],
) -> None:
    """Write the names in `labels`, the columns `titles` from `read_values`, and the annotations."""
    header = [axis_name, *titles]
    for name in labels.annotations:
        title = name
        while title in header or (title != name and title in labels.annotations):
            title = f"{axis_name}_{title}"
        header.append(title)
    with file.open("w", encoding="utf-8", newline="") as handle:
        # The csv module cannot quote only some of the text cells, so it is not used.
        handle.write(",".join(map(_format_text, header)) + "\n")
        for start in range(0, labels.size, _BATCH_ROWS):
            rows = slice(start, start + _BATCH_ROWS)
            annotations = (column[rows] for column in labels.annotations.values())
            columns = labels.coordinate[rows], *read_values(rows).T, *annotations
            cells = zip(*map(_format_cells, columns), strict=True)
            handle.writelines(",".join(row) + "\n" for row in cells)


def _format_cells(values: np.ndarray) -> Iterable[str]:
    if values.dtype.kind == "f":  # `astype(str)` gives the shortest digits for the dtype.
        return np.where(np.isnan(values), "", values.astype(str)).tolist()
    if values.dtype.kind in "biu":
        return map(str, values.tolist())
    return map(_format_text, values.tolist())


def _format_text(text: str) -> str:
    if _FORMULA_START.match(text):  # A spreadsheet would evaluate it.
        text = f"'{text}"
    if _NEEDS_QUOTES.search(text):
        return '"{}"'.format(text.replace('"', '""'))
    return text
