"""The validated configs of the jobs that fit no model."""

from typing import Literal

from dimred_dask.jobs.gram import GramJob
from dimred_dask.jobs.qr import QrJob
from dimred_dask.jobs.random_projection import RandomProjectionJob
from dimred_dask.jobs.similarity import SimilarityJob

from .config import FileJobConfig


class QrConfig(QrJob, FileJobConfig):
    """A job with `task: qr`."""

    mode: Literal["reduced", "r"] = "reduced"


class GramConfig(GramJob, FileJobConfig):
    """A job with `task: gram`."""


class SimilarityConfig(SimilarityJob, FileJobConfig):
    """A job with `task: similarity`."""


class RandomProjectionConfig(RandomProjectionJob, FileJobConfig):
    """A job with `task: random_projection`."""
