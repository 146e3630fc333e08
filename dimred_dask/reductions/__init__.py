"""The computations of a pass. Each reduction supports every encoding and both major axes."""

from ..blocks import Moments, Totals
from .axis_statistics import AxisReduction
from .backend import Backend, CpuBackend
from .column_statistics import ColumnStatistics
from .combinators import CollectReduction, FusedReduction, MappedReduction
from .data_profile import DataProfile, ProfileReduction
from .gram import GramReduction, GramState, ScatterReduction, estimate_gram_task_bytes
from .products import BlockProduct, NormalProduct, SumByFeature, SumBySample, compute_partial_scores
from .r_factor import RFactorReduction
from .scaling import Scaling
from .sketch import Sketch, SketchReduction

__all__ = [
    "CHECKPOINT_TYPES",
    "AxisReduction",
    "Backend",
    "BlockProduct",
    "CollectReduction",
    "CpuBackend",
    "DataProfile",
    "FusedReduction",
    "GramReduction",
    "MappedReduction",
    "NormalProduct",
    "ProfileReduction",
    "RFactorReduction",
    "Scaling",
    "ScatterReduction",
    "Sketch",
    "SketchReduction",
    "SumByFeature",
    "SumBySample",
    "compute_partial_scores",
    "estimate_gram_task_bytes",
]

# The dataclasses that the result of a reduction may contain, which a checkpoint must restore.
CHECKPOINT_TYPES = ColumnStatistics, DataProfile, GramState, Moments, Sketch, Totals
