"""The running model that continues the fit of an iterator, whose rows were not kept."""

import numpy as np

from ...blocks import Moments
from ...preprocessing.scaling import ClipFeatures
from ...readers.labeled_matrix import LabeledMatrix
from ...reductions import Sketch
from ..model import FeaturePipeline
from ..options import DecompositionOptions
from .model import FACTORED_STAGE, INPUT_STAGE, IncrementalModel, holds_counts
from .sketch import SketchState


def create_incremental_model(
    pipeline: FeaturePipeline,
    data: LabeledMatrix,
    options: DecompositionOptions,
    sketch: Sketch,
    probes: np.ndarray,
    prefix_moments: dict[int, Moments],
) -> IncrementalModel:
    """Return the running model for the unscaled `sketch` of `data`.

    `prefix_moments` maps a number of leading transforms to the moments of their output.
    """
    transforms = pipeline.transforms
    clip_indices = [
        index for index, transform in enumerate(transforms) if isinstance(transform, ClipFeatures)
    ]
    moments = {f"clip{number}": prefix_moments[index] for number, index in enumerate(clip_indices)}
    moments[FACTORED_STAGE] = prefix_moments[len(transforms)]
    has_counts = holds_counts(data, options)
    if not has_counts:
        moments[INPUT_STAGE] = prefix_moments[0]
    return IncrementalModel(
        **pipeline.get_pipeline_fields(),
        options=options.without_execution_config(),
        has_counts=has_counts,
        state=SketchState(sketch.rows, sketch.probe_products, probes),
        moments=moments,
    )
