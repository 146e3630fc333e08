"""A lazily transformed matrix, and the context that runs passes over it."""

from .context import ExecutionContext
from .matrix import FEATURES, SAMPLES, TransformedMatrix

__all__ = ["FEATURES", "SAMPLES", "ExecutionContext", "TransformedMatrix"]
