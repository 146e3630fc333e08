"""The steps and the transforms by name."""

from ..matrix.transforms import ReindexFeatures, Transform
from . import bulk, counts, filters, genotypes, log_ratio, normalization, scaling, selection
from .low_rank_imputation import ImputeLowRank
from .pearson import PearsonResiduals, PearsonTransform
from .regression import RegressionTransform, RegressOut
from .relatives import FilterRelatives
from .step import Step
from .variable_features import VariableFeatures

STEPS: dict[str, type[Step]] = {
    step_type.name: step_type
    for step_type in (
        selection.SelectSamples,
        selection.SelectFeatures,
        selection.FeatureType,
        filters.FilterSamples,
        filters.FilterMito,
        filters.FilterFeatures,
        normalization.NormalizeTotal,
        normalization.Log1p,
        normalization.TfIdf,
        log_ratio.ShiftedClr,
        bulk.VarianceStabilize,
        VariableFeatures,
        PearsonResiduals,
        RegressOut,
        scaling.Scale,
        scaling.Clip,
        scaling.NoCentering,
        genotypes.Autosomes,
        genotypes.FilterMissing,
        genotypes.FilterVariants,
        FilterRelatives,
        genotypes.LdPrune,
        genotypes.Impute,
        genotypes.ScaleGenotypes,
    )
}

# These names, and the stored keys of the fields of these classes, are part of the stored format.
STORED_TRANSFORMS: dict[str, type[Transform]] = {
    "renumber": ReindexFeatures,
    "log1p": normalization.Log1pTransform,
    "clip": scaling.ClipFeatures,
    "keep_samples": filters.FilterByCounts,
    "normalize": normalization.NormalizeSamples,
    "keep_called": genotypes.FilterByCallRate,
    "fill": genotypes.FillMissing,
    "impute_low_rank": ImputeLowRank,
    "keep_low_share": filters.FilterBySubsetFraction,
    "check_counts": counts.CheckCounts,
    "size_factors": bulk.DivideBySizeFactors,
    "stabilize": bulk.VarianceStabilizingTransform,
    "weigh": normalization.ScaleFeatures,
    "shifted_log": log_ratio.ShiftedLogTransform,
    "center_samples": log_ratio.CenterSamples,
    "pearson": PearsonTransform,
    "regress": RegressionTransform,
}
