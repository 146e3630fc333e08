"""The quantile in the randomized error bounds."""

import pytest
import scipy.stats

from dimred_dask.solvers.error_bounds import compute_chi_quantile


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 7, 32, 513, 10_000])
@pytest.mark.parametrize("probability", [1e-6, 1e-10, 1e-15])
def test_chi_quantile_matches_scipy(degrees_of_freedom, probability):
    expected = scipy.stats.chi.ppf(probability, degrees_of_freedom)
    actual = compute_chi_quantile(degrees_of_freedom, probability)
    assert actual == pytest.approx(expected, rel=1e-12, abs=0)
