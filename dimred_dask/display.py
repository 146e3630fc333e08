"""Summaries that render as aligned text in a terminal and as an HTML table in a notebook."""

from html import escape
from typing import Any

_TITLE_WIDTH = 10
_CELL_STYLE = "text-align:left;vertical-align:top;white-space:pre-wrap"


class SummaryTable(dict[str, Any]):
    """A mapping from row titles to the values to display."""

    def __repr__(self) -> str:
        indented_newline = "\n" + " " * _TITLE_WIDTH
        return "\n".join(
            f"{title}: ".ljust(_TITLE_WIDTH) + str(value).replace("\n", indented_newline)
            for title, value in self.items()
        )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        rows = (
            f'<tr><th style="{_CELL_STYLE}">{escape(title)}</th>'
            f'<td style="{_CELL_STYLE}">{escape(str(value))}</td></tr>'
            for title, value in self.items()
        )
        # These CSS classes stop MathJax from typesetting text between two dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
