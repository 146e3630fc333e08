"""Tests of the orthonormalization of the components, against NumPy's QR factorization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dimred_dask.decomposition.components import normalize_signs


@pytest.mark.parametrize("scale", [1e-160, 1, 1e160])
@pytest.mark.parametrize("overlap", [1e-2, 1e6])
def test_components_match_householder_qr(rng, scale, overlap):
    rows = np.linalg.qr(rng.standard_normal((50, 4))).Q.T.copy()
    rows[1:] += overlap * rows[0]
    rows *= scale * np.logspace(0, -9, 4)[:, None]
    basis, r_factor = np.linalg.qr(rows.T)
    components, signs = normalize_signs(rows, np.zeros(4, bool), 0, orthonormalize=True)
    assert_allclose(
        components * signs[:, None], (basis * np.sign(r_factor.diagonal())).T, atol=1e-8
    )
    assert_allclose(components @ components.T, np.eye(4), atol=1e-14)
