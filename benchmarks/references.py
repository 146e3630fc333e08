"""Reference results in float64, computed without any code of dimred-dask."""

import math

import numpy as np

from .peers import (
    COMPONENT_COUNT,
    SINGLE_PASS_COMPONENT_COUNT,
    annotate_variable_genes,
    count_lines,
    get_counts_store,
    read_anndata_lazily,
    select_brisc_genes,
)

_BED_HEADER_BYTES = 3
_ALLELE_COUNT_BY_BED_CODE = np.array([2, -1, 1, 0], np.int8)  # -1 is a missing call.
_GENOTYPE_BLOCK_LENGTH = 2000


def _compute_leading_variances(iterate_blocks):
    """Return the explained variances of the dense float64 row blocks from `iterate_blocks()`."""
    row_count = 0
    column_sums = 0
    for block in iterate_blocks():
        row_count += len(block)
        column_sums += block.sum(0)
    centered_blocks = (block - column_sums / row_count for block in iterate_blocks())
    scatter = sum(block.T @ block for block in centered_blocks)
    return np.linalg.eigvalsh(scatter)[::-1][:COMPONENT_COUNT] / (row_count - 1)


def _iterate_row_blocks(path):
    import zarr

    array = zarr.open_array(path, mode="r")
    for index in range(array.cdata_shape[0]):
        yield array.blocks[index].astype(np.float64)


def compute_dense_pca(path, _scratch):
    return _compute_leading_variances(lambda: _iterate_row_blocks(path))


def _compute_scaled_pca(store_path, is_variable, max_value):
    """Return the explained variances of the log-normalized, scaled and clipped variable genes."""
    import scipy.sparse as sp

    log_blocks = []
    for lazy_block in read_anndata_lazily(store_path).X.blocks:
        counts = sp.csr_array(lazy_block.compute(), dtype=np.float64)
        normalized = counts[:, is_variable] * (1e4 / counts.sum(1)[:, None])
        log_blocks.append(normalized.tocsr().log1p())
    row_count = sum(block.shape[0] for block in log_blocks)
    mean = sum(block.sum(0) for block in log_blocks) / row_count
    squared_deviations = sum(((block.toarray() - mean) ** 2).sum(0) for block in log_blocks)
    std = np.sqrt(squared_deviations / (row_count - 1))
    return _compute_leading_variances(
        lambda: (
            ((block.toarray() - mean) / std).clip(-max_value, max_value) for block in log_blocks
        )
    )


def compute_scanpy_pca(path, _scratch):
    store_path = get_counts_store(path)
    is_variable = annotate_variable_genes(store_path).var.highly_variable.to_numpy()
    return _compute_scaled_pca(store_path, is_variable, max_value=10)


def compute_brisc_pca(path, _scratch):
    is_variable = select_brisc_genes(path).var["highly_variable"].to_numpy()
    return _compute_scaled_pca(get_counts_store(path), is_variable, max_value=np.inf)


def compute_sparse_svd(path, _scratch):
    """Return the squared singular values of the uncentered matrix."""
    import anndata
    from scipy.sparse.linalg import svds

    matrix = anndata.read_zarr(path).X.astype(np.float64)
    return np.sort(svds(matrix, COMPONENT_COUNT, return_singular_vectors=False, rng=0))[::-1] ** 2


def compute_r_factor(path, _scratch):
    """Return R by Cholesky factorization, which is accurate for these well-conditioned inputs."""
    return np.linalg.cholesky(sum(block.T @ block for block in _iterate_row_blocks(path))).T


def compute_sparse_components(matrix, _scratch):
    from sklearn.decomposition import PCA

    model = PCA(SINGLE_PASS_COMPONENT_COUNT, svd_solver="arpack")
    return model.fit(matrix.astype(np.float64)).components_


def compute_genotype_pca(component_count, path, _scratch):
    """Return the explained variances from the smaller Gram matrix. This takes several minutes."""
    from scipy.linalg.blas import dsyrk
    from scipy.sparse.linalg import LinearOperator, eigsh

    sample_count = count_lines(path.with_suffix(".fam"))
    packed = np.fromfile(path, np.uint8, offset=_BED_HEADER_BYTES)
    packed = packed.reshape(-1, math.ceil(sample_count / 4))
    calls_by_byte = _ALLELE_COUNT_BY_BED_CODE[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]
    calls = calls_by_byte[packed].reshape(len(packed), -1)[:, :sample_count]  # Variants × samples.
    mean = np.array([row[row >= 0].mean() for row in calls])[:, None]
    std = np.sqrt(mean * (1 - mean / 2))
    std[std == 0] = 1

    gram_size = min(calls.shape)
    is_sample_gram = gram_size == sample_count
    gram = np.zeros((gram_size, gram_size), order="F")
    for start in range(0, max(calls.shape), _GENOTYPE_BLOCK_LENGTH):
        block_slice = slice(start, start + _GENOTYPE_BLOCK_LENGTH)
        variants = block_slice if is_sample_gram else slice(None)
        samples = slice(None) if is_sample_gram else block_slice
        block = calls[variants, samples]
        scaled = np.where(block < 0, 0, (block - mean[variants]) / std[variants])
        gram = dsyrk(1, scaled.T, 1, gram, trans=not is_sample_gram, overwrite_c=True)
    gram += np.triu(gram, 1).T
    eigenvalues = eigsh(
        LinearOperator(gram.shape, gram.dot),
        component_count,
        return_eigenvectors=False,
        ncv=4 * component_count,
    )
    return np.sort(eigenvalues)[::-1] / (sample_count - 1)
