"""Self-contained HTML reports of results."""

from .page import report

__all__ = ["report"]
