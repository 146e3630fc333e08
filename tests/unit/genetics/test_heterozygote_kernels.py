"""Tests of the kernels that count heterozygous calls, against NumPy."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from dimred_dask.blocks import ROWS, PackedGenotypeBlock
from dimred_dask.kernels import heterozygotes


def test_counts_of_every_third_sample(rng):
    all_calls = rng.integers(-1, 3, (20, 70), np.int8)
    calls = np.empty((20, 24), np.int8)
    packed = PackedGenotypeBlock.from_allele_counts(all_calls, ROWS).encoded
    heterozygotes.unpack_strided_calls(packed, 3, calls)
    assert_array_equal(calls, all_calls[:, ::3])

    observed, expected = np.zeros((2, 24))
    heterozygotes.add_heterozygote_counts(calls, observed, expected)
    frequencies = calls.mean(axis=1, where=calls >= 0) / 2
    assert_array_equal(observed, np.sum(calls == 1, axis=0))
    assert_allclose(expected, 2 * frequencies * (1 - frequencies) @ (calls >= 0))
