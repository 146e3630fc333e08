"""Conversion of a solver's singular vectors to feature loadings with deterministic signs."""

import numpy as np
from scipy.linalg import qr

from ..matrix import ExecutionContext, TransformedMatrix
from ..reductions import BlockProduct, CollectReduction, FusedReduction
from ..solvers.solver import SVDResult
from ..solvers.tall_products import TallProducts
from .sample_noise import create_norm_reduction

_TIE_TOLERANCE = 1e-9
# The Frobenius distance of the rows' cosines from the identity, up to which Cholesky QR is used.
_MAX_CHOLESKY_DISTANCE = 0.1
_MIN_CHOLESKY_NORM = 1e-100  # The products of smaller rows can underflow.
_SERIAL_PRODUCTS = TallProducts()


def compute_components(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    svd: SVDResult,
    precision: np.dtype,
    seed: int,
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return the components, the scores, and a column of the samples' squared norms.

    The scores and the norms are None unless `matrix` is feature-major.
    """
    is_null = svd.values == 0
    if not matrix.feature_major:
        components, _ = normalize_signs(svd.vectors.T.copy(), is_null, seed, bool(is_null.any()))
        return components, None, None

    # V = AᵀU/σ, and the scores A·V are AAᵀU/σ, which the solver has computed already.
    operand = svd.vectors.astype(precision, order="C")
    scaling = context.compute_scaling(matrix)
    reduction = FusedReduction(
        CollectReduction(BlockProduct(operand, scaling, precision)),
        create_norm_reduction(scaling, len(operand)),
    )
    block_products, squared_norms = context.reduce(matrix, "components", reduction)
    components = np.empty((len(is_null), matrix.feature_count))
    np.concatenate([block_product.T for block_product in block_products], axis=1, out=components)
    del block_products
    if svd.operator_products is None:
        scores = svd.vectors * svd.values
    else:
        scores = svd.operator_products / np.where(is_null, np.inf, svd.values)
    products = TallProducts(context.map_on_client)
    components, signs = normalize_signs(components, is_null, seed, True, products)
    return components, scores * signs, squared_norms


def normalize_signs(
    components: np.ndarray,
    is_null: np.ndarray,
    seed: int,
    orthonormalize: bool,
    products: TallProducts = _SERIAL_PRODUCTS,
) -> tuple[np.ndarray, np.ndarray]:
    """Make the largest loading of each component positive, in place. Also return the signs."""
    signs = np.ones(len(is_null))
    if orthonormalize:
        # A component with a zero singular value has an arbitrary direction. Draw it from `seed`, so
        # that it does not depend on rounding error.
        shape = int(is_null.sum()), components.shape[1]
        components[is_null] = np.random.default_rng(seed).standard_normal(shape)
        # The QR factorization also removes the rounding error that each small component has in the
        # directions of the larger ones.
        components, signs = _orthonormalize_rows(components, products)
    return components, signs * [_make_largest_positive(component) for component in components]


def _orthonormalize_rows(rows: np.ndarray, products: TallProducts) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite `rows` with Qᵀ of the QR factorization of their transpose.

    Return that basis, and the signs of the diagonal of R.
    """
    with np.errstate(all="ignore"):
        gram = products.compute_inner_products(rows.T, rows.T)
        norms = np.sqrt(gram.diagonal())
        cosines = gram / norms / norms[:, None]
        distance = np.linalg.norm(cosines - np.eye(len(rows)))
    if distance < _MAX_CHOLESKY_DISTANCE and norms.min() > _MIN_CHOLESKY_NORM:
        # For nearly orthogonal rows, Cholesky QR is as accurate, and several times faster.
        inverse_r = np.linalg.inv(np.linalg.cholesky(cosines)).T / norms[:, None]
        products.multiply(rows.T, inverse_r, out=rows.T)
        return rows, np.ones(len(rows))
    basis, r_factor = qr(rows.T, overwrite_a=True, mode="economic", check_finite=False)
    return basis.T, np.sign(r_factor.diagonal())


def _make_largest_positive(component: np.ndarray) -> float:
    """Negate `component` in place if necessary, and return the sign that was applied."""
    max_magnitude = max(component.max(), -component.min())
    # Among loadings that tie, the first counts as the largest, so rounding cannot flip the sign.
    threshold = max_magnitude * (1 - _TIE_TOLERANCE)
    index = int(np.argmax((component >= threshold) | (component <= -threshold)))
    sign = float(np.sign(component[index]))
    if sign < 0:
        np.negative(component, out=component)
    component[index] = max_magnitude
    return sign
