import numpy as np
import pytest

from dimred_dask.preprocessing.droplets import find_droplet_summary


def draw_gene_counts(rng, *populations):
    """Return gene counts from log-normal populations, each as (size, median, sigma)."""
    rates = [rng.lognormal(np.log(median), sigma, size) for size, median, sigma in populations]
    return rng.poisson(np.concatenate(rates))


@pytest.mark.parametrize(
    "populations",
    [
        [(4000, 90, 1.05)],
        [(300_000, 60, 0.9)],
        [(50_000, 12, 0.9)],
        [(30_000, 40, 0.8), (20_000, 160, 0.7)],
    ],
)
def test_imaging_panel_is_accepted(rng, populations):
    gene_counts = draw_gene_counts(rng, *populations)
    assert np.sort(gene_counts)[-20] > 10 * np.median(gene_counts)
    assert find_droplet_summary(gene_counts) is None


@pytest.mark.parametrize(
    "populations",
    [
        [(300_000, 0.5, 1), (3000, 80, 0.5)],
        [(50_000, 60, 0.4), (2000, 1500, 0.6)],
        [(5000, 80, 0.3), (40, 1500, 0.4)],
        [(60_000, 1, 0.5), (70_000, 60, 0.4), (5000, 1200, 0.6)],
        [(200_000, 8, 1.5)],
    ],
)
def test_unfiltered_droplets_are_detected(rng, populations):
    gene_counts = draw_gene_counts(rng, *populations)
    assert find_droplet_summary(gene_counts) == (np.median(gene_counts), np.sort(gene_counts)[-20])
