"""One module for each job. All implement `Job`, and `run_job` runs any of them.

The subclasses of `MatrixJob` are not exported here, so that a PCA does not import their modules.
"""

from .decomposition import DecompositionJob, ProjectionJob
from .matrix_job import JobOutput, MatrixJob
from .runtime import Job, create_context, run_job

__all__ = [
    "DecompositionJob",
    "Job",
    "JobOutput",
    "MatrixJob",
    "ProjectionJob",
    "create_context",
    "run_job",
]
