"""Times the component count, outlier scores, sample weights and all loadings against references.

dimred-dask reads and preprocesses each input from disk. The references get a matrix that is already
preprocessed and in memory.
"""

from functools import partial
from unittest.mock import patch

import anndata
import numpy as np
import scipy.sparse as sp
import zarr
from scipy.sparse.linalg import svds
from scipy.stats import zscore

import dimred_dask as dr
from dimred_dask import examples
from dimred_dask.decomposition.outliers import OutlierScorer
from dimred_dask.decomposition.significance import ComponentCounts

from .arguments import parse_case_arguments
from .metrics import format_max_relative_error
from .shapes import measure_min_time
from .tables import print_header, print_row
from .timing import measure_median_times
from .workloads import GeneratedDataset

COMPONENT_COUNT = 50
SELECTED_COUNT = 500
TARGET_SUM = 10_000
CASES = {
    "small dense": GeneratedDataset(examples.write_dense, 1_000, 1_000),
    "large dense": GeneratedDataset(examples.write_dense, 100_000, 1_000),
    "small counts": GeneratedDataset(examples.write_counts, 3_000, 20_000),
    "large counts": GeneratedDataset(examples.write_counts, 50_000, 20_000),
    "small genotypes": GeneratedDataset(examples.write_genotypes, 300, 10_000, ".bed"),
    "large genotypes": GeneratedDataset(examples.write_genotypes, 1_000, 50_000, ".bed"),
}
LD_PRUNE_R2 = 0.01  # The generated variants are unlinked, so only a low limit drops many of them.
SELECTION_STEP = {"variable_features": {"n_top": SELECTED_COUNT, "flavor": "variance"}}
COUNT_STEPS = [{"normalize_total": {"target_sum": TARGET_SUM}}, "log1p"]


def load_preprocessed(path, write):
    """Return a recipe that selects features, and all features after the other steps."""
    if write is examples.write_dense:
        return [SELECTION_STEP], zarr.open_array(path)[:]
    if write is examples.write_counts:
        counts = sp.csr_array(anndata.read_zarr(path).X)
        values = (sp.diags_array(TARGET_SUM / counts.sum(1)) @ counts).log1p()
        return [*COUNT_STEPS, SELECTION_STEP], values
    sample_count, variant_count = dr.open(path).shape
    encoded = np.fromfile(path, np.uint8, offset=3).reshape(variant_count, -1, 1)
    codes = (encoded >> np.uint8([0, 2, 4, 6]) & 3).reshape(variant_count, -1)[:, :sample_count]
    calls = np.float32([2, np.nan, 1, 0])[codes.T]
    means = np.nanmean(calls, 0)
    values = np.nan_to_num((calls - means) / np.sqrt(means * (1 - means / 2)))
    return {"ld_prune": LD_PRUNE_R2}, values


def measure_count_seconds(path, recipe):
    """Return the time that counting the significant components adds to a fit with its scores."""

    def count_all_components(_context, solution, _precision, _components, scores, _norms):
        count = len(solution.variances)
        return ComponentCounts(count, count), scores

    def create_zero_norms(_scaling, indexed_block):
        return np.zeros(len(indexed_block.samples))

    fit_with_count = partial(fit_eagerly, path, recipe)

    @patch("dimred_dask.decomposition.fit.count_components", count_all_components)
    @patch("dimred_dask.decomposition.sample_noise.compute_squared_norms", create_zero_norms)
    def fit_without_count():
        return fit_with_count()

    # The calls alternate, because the machine's speed can drift by more than the difference.
    (seconds, baseline_seconds), _ = measure_median_times(fit_with_count, fit_without_count)
    return seconds - baseline_seconds


def fit_eagerly(path, recipe, sample_weight=None, **options):
    model = dr.PCA(COMPONENT_COUNT, recipe=recipe, **options).fit(path, sample_weight=sample_weight)
    return model, np.asarray(model.scores_)


def compute_permuted_singular_value(centered):
    """Return the largest singular value after one permutation of each column.

    A full permutation test needs about 20 permutations.
    """
    permuted = np.random.default_rng(0).permuted(centered, axis=0)
    return svds(permuted, 1, tol=1e-2, return_singular_vectors=False, rng=0)[0]


def compute_weighted_ratios(selected, weights):
    covariance = np.cov(selected.T, aweights=weights)
    eigenvalues, vectors = np.linalg.eigh(covariance)
    components = vectors[:, : -COMPONENT_COUNT - 1 : -1]
    scores = (selected - np.average(selected, 0, weights)) @ components
    return eigenvalues[: -COMPONENT_COUNT - 1 : -1] / covariance.trace(), scores


def regress_on_scores(values, scores):
    centered = scores - scores.mean(0, np.float64)
    return (values.T @ centered / np.sum(centered**2, 0)).T


def run_case(name, path):
    recipe, values = load_preprocessed(path, CASES[name].write)
    fit_eagerly(path, recipe)  # Loads the kernels.
    fit_seconds, (model, scores) = measure_min_time(fit_eagerly, path, recipe)
    is_dense = CASES[name].write is examples.write_dense
    feature_names = range(values.shape[1]) if is_dense else dr.open(path).feature_names
    selected = values[:, np.isin(feature_names, model.feature_names_)]
    selected = selected.toarray() if sp.issparse(selected) else selected
    centered = selected - selected.mean(0, np.float64)

    def print_result(feature, seconds, reference_name, reference_seconds, agreement):
        times = f"{1e3 * seconds:,.1f}", f"{seconds / fit_seconds:.1%}"
        print_row(
            name, feature, *times, reference_name, f"{1e3 * reference_seconds:,.1f}", agreement
        )

    seconds, count = measure_count_seconds(path, recipe), model.n_significant_components_
    reference_seconds, noise_value = measure_min_time(compute_permuted_singular_value, centered)
    counts = f"{count} against {np.count_nonzero(model.singular_values_ > noise_value)}"
    print_result("component count", seconds, "one permutation", reference_seconds, counts)

    scorer = OutlierScorer(np.zeros(COMPONENT_COUNT), model.explained_variance_**-0.5)
    seconds, outlier_scores = measure_min_time(scorer, scores)
    reference_seconds, expected = measure_min_time(lambda: np.abs(zscore(scores, ddof=1)).max(1))
    error = format_max_relative_error(outlier_scores, expected)
    print_result("outlier scores", seconds, "`scipy.stats.zscore`", reference_seconds, error)

    if path.suffix != ".bed":  # Weights also change the allele frequencies that scale genotypes.
        weights = np.random.default_rng(0).uniform(0.1, 10, len(scores))
        seconds, (weighted, _) = measure_min_time(fit_eagerly, path, recipe, weights)
        reference_seconds, (expected, _) = measure_min_time(
            compute_weighted_ratios, selected, weights
        )
        error = format_max_relative_error(weighted.explained_variance_ratio_, expected)
        print_result("weighted fit", seconds, "`numpy.cov`, `eigh`", reference_seconds, error)

    fit_eagerly(path, recipe, all_loadings=True)  # Loads the kernels.
    seconds, (extended, _) = measure_min_time(lambda: fit_eagerly(path, recipe, all_loadings=True))
    reference_seconds, expected = measure_min_time(regress_on_scores, values, scores)
    error = f"{np.abs(extended.all_loadings_ - expected).max() / np.abs(expected).max():.0e}"
    print_result("fit with all loadings", seconds, "the product alone", reference_seconds, error)


def main():
    with parse_case_arguments("benchmarks.diagnostics", __doc__, CASES) as (names, directory):
        print_header("Input", "Task", "ms", "Of a plain fit", "Reference", "ms", "Agreement")
        for name in names:
            run_case(name, CASES[name].prepare_file(directory))


if __name__ == "__main__":
    main()
