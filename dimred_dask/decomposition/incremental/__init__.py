"""Incremental fits, which update a summary of all rows and read only the new batch."""

from .model import IncrementalModel

__all__ = ["IncrementalModel"]
