"""The step that removes related samples from a fit."""

import logging
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from ..genetics.unrelated_set import select_unrelated
from ..matrix import FEATURES, ExecutionContext, TransformedMatrix
from ..notices import issue_warning
from .filters import ExcludeSamples
from .step import Step, StepOrder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExcludeRelatives(ExcludeSamples):
    """An `ExcludeSamples` with the related pairs that determined its mask."""

    pairs: np.ndarray  # The dtype is `kinship.PAIR_DTYPE`. Sample indices refer to the source.


class FilterRelatives(Step):
    """Removes samples until no pair has a kinship above `king_cutoff`, as PLINK 2 does."""

    name = "filter_relatives"
    order = StepOrder.FILTER_RELATIVES
    requires_allele_counts = True
    filters_samples = True
    selects_fitted_samples = True

    # The default is the boundary between relatives of the second and of the third degree.
    king_cutoff: float = Field(default=0.0884, ge=0, lt=0.5)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        from ..genetics.kinship import find_related_pairs

        variants = context.ensure_major_axis(matrix, FEATURES)
        pairs, homozygous_samples = find_related_pairs(context, variants, self.king_cutoff)
        if len(homozygous_samples):
            index = int(homozygous_samples[0])
            issue_warning(
                f"{matrix.source.name}: {len(homozygous_samples):,} sample(s), such as "
                f"{matrix.data.samples.coordinate[index : index + 1][0]}, have no heterozygous "
                "calls, so their kinship is undefined and --king-cutoff (step filter_relatives) "
                "cannot detect their relatives."
            )
        context.reserve_memory(f"step {self.name}", pairs.nbytes)
        mask = select_unrelated(pairs["first"], pairs["second"], matrix.source.shape[0])
        log.info(
            "  %s finds %s related pair(s), and removes %s sample(s)",
            self.name,
            f"{len(pairs):,}",
            f"{np.count_nonzero(~mask):,}",
        )
        reason = f"kinship above {self.king_cutoff:g} with another sample"
        transform = ExcludeRelatives(mask, self.name, reason, pairs)
        if mask.all():  # The moments of the variants remain valid.
            return context.append_identity_transform(matrix, transform)
        return context.append_transform(matrix, transform)

    @property
    def pass_count(self) -> int:
        return 1
