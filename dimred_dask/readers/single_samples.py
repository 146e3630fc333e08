"""Names for the samples of files that hold one sample each, and do not name it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..storage.labels import STRING_DTYPE, Labels
from .file_names import get_short_name
from .labeled_matrix import LabeledMatrix


def create_single_sample_labels(path: Path) -> Labels:
    """Return the labels of one sample that is named after the file at `path`."""
    return _create_labels(get_short_name(path.absolute()))


def rename_single_samples(inputs: list[LabeledMatrix]) -> list[LabeledMatrix]:
    """Name samples after the directories that distinguish their files, if their names collide.

    In SAMPLE/output/abundance.tsv, for example, each file alone yields the name "output".
    """
    if any(data.shape[0] != 1 or data.sample_names is None for data in inputs):
        return inputs
    paths = [Path(data.name).absolute() for data in inputs]
    names = [data.samples.coordinate[:].item() for data in inputs]
    if len(set(names)) == len(names) or names != list(map(get_short_name, paths)):
        return inputs
    for directory_names in zip(*(reversed(path.parent.parts) for path in paths), strict=False):
        if len(set(directory_names)) == len(inputs):
            return [
                replace(data, samples=_create_labels(name))
                for data, name in zip(inputs, directory_names, strict=True)
            ]
    return inputs


def _create_labels(name: str) -> Labels:
    return Labels(1, np.array([name], STRING_DTYPE))
