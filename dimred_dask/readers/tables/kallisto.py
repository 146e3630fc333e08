"""The reader for kallisto's abundance.h5, which holds the transcript counts of one sample."""

from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...storage.hdf5_arrays import Hdf5Array
from ...storage.labels import STRING_DTYPE, Labels
from ...storage.spooled_arrays import SpooledArray
from ...storage.stored_array import translate_read_errors
from ..dense import DenseSource
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from ..single_samples import create_single_sample_labels

_DATASET_KEYS = "est_counts", "aux/ids", "aux/lengths", "aux/eff_lengths"
_LAYERS = "est_counts", "tpm"  # The value columns of abundance.tsv.
_TPM_TOTAL = 1e6


def is_kallisto(root: Any) -> bool:
    """Return whether the HDF5 group `root` has the structure of kallisto's abundance.h5."""
    return "est_counts" in root and "aux" in root


def open_kallisto(name: str, root: Any, options: OpenOptions) -> LabeledMatrix:
    """Open the file whose top-level group is `root`, with the same layers as its abundance.tsv."""
    layer, other_layers = options.select_layer(name, _LAYERS, "est_counts")
    with translate_read_errors(name):
        datasets = [root[key] for key in _DATASET_KEYS]
        shapes = {Hdf5Array(name, dataset).shape for dataset in datasets}
        if shapes != {(datasets[0].size,)}:
            raise InputError(
                f"{name} is corrupt: {', '.join(_DATASET_KEYS)} must be vectors of one length."
            )
        values, identifiers, lengths, effective_lengths = (dataset[:] for dataset in datasets)
        transcripts = Labels(
            len(values),
            identifiers.astype(STRING_DTYPE),
            {"length": lengths, "eff_length": effective_lengths},
        )
    if layer == "tpm" and values.any():  # The file stores no TPM.
        rates = values / effective_lengths
        values = rates * (_TPM_TOTAL / rates.sum())
    array = SpooledArray(name, options.scratch, np.float64)
    array.append(values[:, None])
    source = DenseSource(array.to_stored_array(), is_transposed=True)
    sample = create_single_sample_labels(Path(name))
    return LabeledMatrix.from_source(source, transcripts, sample, other_layers, layer)
