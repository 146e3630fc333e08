"""Preprocessing steps, the transforms that they fit, and recipes (sequences of steps)."""

from .recipe import Recipe

__all__ = ["Recipe"]
