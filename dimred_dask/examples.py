"""Synthetic data sets with realistic structure, for the demo, the tests and the benchmarks.

Each writer works block by block, so its output can be much larger than memory.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import zarr
from scipy.sparse import csr_array

from .blocks import ROWS, PackedGenotypeBlock
from .kernels.packed import pack_mask
from .readers.genotypes.bed import BED_MAGIC
from .storage.atomic_writes import has_header, stage_files, stage_store
from .storage.locations import Location
from .storage.ownership import GENERATED_ATTRIBUTES, StoreType

_CELL_TYPE_COUNT = 30
_VIEWER_TYPE_COUNT = 60
_BATCH_COUNT = 4
_POPULATION_COUNT = 24
_MAX_FACTOR_COUNT = 200
_TOPIC_COUNT = 80
_AUTOSOME_COUNT = 22
_MITOCHONDRIAL_GENE_INTERVAL = 200
_CALLS_PER_MISSING_CALL = 200
# A topic's distribution is a lookup table of this many feature indices, sampled uniformly.
_TOPIC_TABLE_SIZE = 1 << 19
_SPARSE_BLOCK_ROWS = 5000
_CHUNK_ENTRIES = 1 << 21
_DENSE_CHUNK_ENTRIES = 10_000_000


def write_counts(
    path: Path, samples: int, features: int, seed: int = 0, overwrite: bool = False
) -> None:
    """Write raw single-cell counts of 30 cell types as a sparse AnnData Zarr store.

    ``obs["kind"]`` is the cell type, and ``obs["batch"]`` is one of four batches. The name of
    every 200th gene has the mitochondrial prefix "MT-".

    Parameters
    ----------
    path : str or path-like
        Path of the store.
    samples : int
        Number of cells.
    features : int
        Number of genes.
    seed : int, default=0
        Random seed.
    overwrite : bool, default=False
        Whether to replace existing example data at `path`.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_counts
    >>> write_counts("counts.zarr", samples=50, features=200)
    >>> dr.open("counts.zarr").shape
    (50, 200)
    """
    rng = np.random.default_rng(seed)
    cell_types = rng.choice(_CELL_TYPE_COUNT, samples, p=rng.dirichlet(np.ones(_CELL_TYPE_COUNT)))
    blocks = _generate_count_blocks(
        rng, cell_types, features, median_depth=2800, depth_sigma=0.45, abundance_sigma=2.1
    )
    feature_names = [
        f"gene{j}" if (j + 1) % _MITOCHONDRIAL_GENE_INTERVAL else f"MT-gene{j}"
        for j in range(features)
    ]
    with stage_store(Path(path), overwrite, StoreType.EXAMPLE) as directory:
        _write_anndata(directory, blocks, cell_types, "cell", feature_names)


def write_ratings(
    path: Path, samples: int, features: int, seed: int = 0, overwrite: bool = False
) -> None:
    """Write film ratings from 1 to 5 as a sparse AnnData Zarr store.

    ``obs["kind"]`` is one of 60 viewer types. The number of ratings per viewer is heavy-tailed.

    Parameters
    ----------
    path : str or path-like
        Path of the store.
    samples : int
        Number of viewers.
    features : int
        Number of films.
    seed : int, default=0
        Random seed.
    overwrite : bool, default=False
        Whether to replace existing example data at `path`.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_ratings
    >>> write_ratings("ratings.zarr", samples=50, features=200)
    >>> dr.open("ratings.zarr").shape
    (50, 200)
    """
    rng = np.random.default_rng(seed)
    viewer_types = rng.choice(_VIEWER_TYPE_COUNT, samples)

    def convert_to_ratings(block: csr_array) -> csr_array:
        block.data = np.minimum(block.data + rng.integers(4, size=block.nnz), 5)
        return block

    count_blocks = _generate_count_blocks(
        rng, viewer_types, features, median_depth=150, depth_sigma=1.0, abundance_sigma=1.6
    )
    blocks = map(convert_to_ratings, count_blocks)
    feature_names = [f"film{j}" for j in range(features)]
    with stage_store(Path(path), overwrite, StoreType.EXAMPLE) as directory:
        _write_anndata(directory, blocks, viewer_types, "viewer", feature_names)


def write_dense(
    path: Path, samples: int, features: int, seed: int = 0, overwrite: bool = False
) -> None:
    """Write a dense float32 Zarr array with a decaying spectrum.

    It is the sum of up to 200 latent factors, Gaussian noise and an offset per feature.

    Parameters
    ----------
    path : str or path-like
        Path of the array.
    samples : int
        Number of rows.
    features : int
        Number of columns.
    seed : int, default=0
        Random seed.
    overwrite : bool, default=False
        Whether to replace existing example data at `path`.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_dense
    >>> write_dense("dense.zarr", samples=50, features=10)
    >>> dr.open("dense.zarr").shape
    (50, 10)
    """
    rng = np.random.default_rng(seed)
    factor_count = min(_MAX_FACTOR_COUNT, samples, features)
    factor_scales = 30 * np.arange(1, factor_count + 1) ** -0.7
    loadings = (np.linalg.qr(rng.standard_normal((features, factor_count))).Q * factor_scales).T
    offsets = rng.uniform(2, 14, features)
    chunk_rows = max(1, min(samples, _DENSE_CHUNK_ENTRIES // features))
    with stage_store(Path(path), overwrite, StoreType.EXAMPLE) as directory:
        array = zarr.create_array(
            directory,
            shape=(samples, features),
            chunks=(chunk_rows, features),
            dtype="f4",
            attributes=dict(GENERATED_ATTRIBUTES),
        )
        for start in range(0, samples, chunk_rows):
            row_count = min(chunk_rows, samples - start)
            block = rng.standard_normal((row_count, features), np.float32)
            factors = rng.standard_normal((row_count, factor_count), np.float32)
            block += factors @ loadings.astype(np.float32)
            array[start : start + row_count] = block + offsets.astype(np.float32)


def write_genotypes(
    path: Path,
    samples: int,
    features: int,
    seed: int = 0,
    overwrite: bool = False,
    linkage: float = 0,
) -> None:
    """Write genotypes of admixed samples from 24 populations as a PLINK 1 fileset.

    The family ID of a sample is its main population. About 0.5% of the calls are missing.

    Parameters
    ----------
    path : str or path-like
        Path of the ``.bed`` file, or the prefix of the fileset.
    samples : int
        Number of samples.
    features : int
        Number of variants, which are divided evenly among 22 chromosomes.
    seed : int, default=0
        Random seed.
    overwrite : bool, default=False
        Whether to replace existing example data at `path`.
    linkage : float, default=0
        Probability that a haplotype reuses its random draw from the previous variant, which
        creates linkage disequilibrium.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_genotypes
    >>> write_genotypes("cohort.bed", samples=50, features=200)
    >>> dr.open("cohort.bed").shape
    (50, 200)
    """
    path = Path(path)
    prefix = path.name.removesuffix(".bed")
    paths = [path.with_name(prefix + suffix) for suffix in (".bed", ".bim", ".fam")]
    rng = np.random.default_rng(seed)
    populations = rng.integers(_POPULATION_COUNT, size=samples)
    ancestry = rng.gamma(0.02 + 4 * np.eye(_POPULATION_COUNT)[populations]).astype(np.float32)
    ancestry /= ancestry.sum(1, keepdims=True)
    # In the Balding-Nichols model, a population's allele frequencies follow a beta distribution.
    fst = np.geomspace(0.12, 0.002, _POPULATION_COUNT)
    concentration = 1 / fst - 1
    block_rows = max(1, _CHUNK_ENTRIES // samples)
    bytes_per_variant = math.ceil(samples / 4)
    staging = stage_files(
        paths, overwrite, description="example data", is_earlier_output=_is_genotype_example
    )
    with staging as (bed_path, bim_path, fam_path), bed_path.open("wb") as bed_file:
        bed_file.write(BED_MAGIC)
        for start in range(0, features, block_rows):
            variant_count = min(block_rows, features - start)
            ancestral_frequencies = rng.uniform(0.05, 0.5, (variant_count, 1))
            frequencies = rng.beta(
                ancestral_frequencies * concentration, (1 - ancestral_frequencies) * concentration
            ).astype(np.float32)
            draws = rng.random((variant_count, 2, samples), np.float32)
            if linkage:
                for row in range(1, variant_count):
                    np.copyto(draws[row], draws[row - 1], where=rng.random((2, samples)) < linkage)
            allele_counts = (draws < (frequencies @ ancestry.T)[:, None]).sum(1, np.int8)
            missing_count = allele_counts.size // _CALLS_PER_MISSING_CALL
            missing_indices = rng.integers(allele_counts.size, size=missing_count)
            allele_counts.flat[missing_indices] = -1
            sample_mask = pack_mask(np.ones(samples, bool))  # Clears the padding bits.
            block = PackedGenotypeBlock.from_allele_counts(allele_counts, ROWS)
            packed = block.encoded & sample_mask
            bed_file.write(packed[:, :bytes_per_variant].tobytes())
        bim_lines = (
            f"{1 + _AUTOSOME_COUNT * j // features}\tvariant{j}\t0\t{1000 + 500 * j}\tA\tG\n"
            for j in range(features)
        )
        bim_path.write_text("".join(bim_lines))
        fam_lines = (
            f"group{population} sample{i} 0 0 0 -9\n" for i, population in enumerate(populations)
        )
        fam_path.write_text("".join(fam_lines))


def write_bulk(
    path: Path, samples: int, features: int, seed: int = 0, overwrite: bool = False
) -> None:
    """Write bulk RNA-seq counts as a CSV file with one row per gene, and a sample sheet.

    The sample sheet has the name of `path` with "_samples" added to the stem. Its column
    ``condition`` alternates between "normal" and "tumour". About 10% of the genes are
    differentially expressed.

    Parameters
    ----------
    path : str or path-like
        Path of the count table.
    samples : int
        Number of samples.
    features : int
        Number of genes.
    seed : int, default=0
        Random seed.
    overwrite : bool, default=False
        Whether to replace existing example data at `path`.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_bulk
    >>> write_bulk("counts.csv", samples=6, features=200)
    >>> dr.open("counts.csv", sample_sheet="counts_samples.csv").shape
    (6, 200)
    """
    path = Path(path)
    paths = [path, path.with_stem(f"{path.stem}_samples")]
    rng = np.random.default_rng(seed)
    is_tumor = np.arange(samples) % 2
    sample_names = [f"sample{i}" for i in range(samples)]
    size_factors = rng.lognormal(0, 0.3, samples)
    staging = stage_files(
        paths, overwrite, description="example data", is_earlier_output=_is_bulk_example
    )
    with staging as (table_path, sheet_path), table_path.open("w") as table_file:
        table_file.write(",".join(["gene", *sample_names]) + "\n")
        for gene_index in range(features):
            log_fold_change = rng.normal(0, 1) * (rng.random() < 0.1)
            means = rng.lognormal(4, 2) * size_factors * np.exp(log_fold_change * is_tumor)
            dispersion = rng.lognormal(-2.5, 0.5) + 2 / means.mean()
            shape = 1 / dispersion
            counts = rng.negative_binomial(shape, shape / (shape + means))
            table_file.write(",".join([f"gene{gene_index}", *map(str, counts.tolist())]) + "\n")
        conditions = np.where(is_tumor, "tumour", "normal")
        sheet_lines = (
            f"{name},{condition}\n"
            for name, condition in zip(sample_names, conditions, strict=True)
        )
        sheet_path.write_text("sample,condition\n" + "".join(sheet_lines))


WRITERS: dict[str, Callable[..., None]] = {
    "bulk": write_bulk,
    "counts": write_counts,
    "dense": write_dense,
    "genotypes": write_genotypes,
    "ratings": write_ratings,
}


def _is_genotype_example(paths: Sequence[Location]) -> bool:
    _, bim_path, fam_path = paths
    has_variants = has_header(bim_path, r"1\tvariant0\t0\t1000\tA\tG\r?\n")
    return has_variants and has_header(fam_path, r"group\d+ sample0 0 0 0 -9\r?\n")


def _is_bulk_example(paths: Sequence[Location]) -> bool:
    table_path, sheet_path = paths
    has_samples = has_header(sheet_path, r"sample,condition\r?\nsample0,normal\r?\n")
    return has_samples and has_header(table_path, r"gene,sample0\b")


def _generate_count_blocks(
    rng: np.random.Generator,
    sample_types: np.ndarray,
    feature_count: int,
    median_depth: float,
    depth_sigma: float,
    abundance_sigma: float,
) -> Iterator[csr_array]:
    """Yield row blocks of counts from a topic model, with mixture weights that vary by type.

    The total count of a sample and the abundance of a feature are log-normal, with the standard
    deviations `depth_sigma` and `abundance_sigma` on the log scale.
    """
    abundances = rng.lognormal(0, abundance_sigma, feature_count)
    topic_tables = np.empty((_TOPIC_COUNT, _TOPIC_TABLE_SIZE), np.int32)
    for topic_table in topic_tables:
        log_fold_changes = rng.normal(0, 2, feature_count) * (rng.random(feature_count) < 0.04)
        rates = abundances * np.exp(log_fold_changes)
        repeats = rng.multinomial(_TOPIC_TABLE_SIZE, rates / rates.sum())
        topic_table[:] = np.repeat(np.arange(feature_count), repeats)
    topic_prior = 0.6 * np.arange(1, _TOPIC_COUNT + 1) ** -0.6
    type_weights = rng.dirichlet(topic_prior, sample_types.max() + 1)
    for start in range(0, len(sample_types), _SPARSE_BLOCK_ROWS):
        block_types = sample_types[start : start + _SPARSE_BLOCK_ROWS]
        row_count = len(block_types)
        weights = rng.gamma(8 * type_weights[block_types] + 0.01)
        depths = 20 + rng.lognormal(np.log(median_depth), depth_sigma, (row_count, 1))
        topic_counts = rng.poisson(weights * depths / weights.sum(1, keepdims=True))
        rows, topics = np.divmod(
            np.repeat(np.arange(topic_counts.size), topic_counts.ravel()), _TOPIC_COUNT
        )
        columns = topic_tables[
            topics, rng.integers(_TOPIC_TABLE_SIZE, size=len(rows), dtype=np.int32)
        ]
        flat_indices, counts = np.unique(rows * feature_count + columns, return_counts=True)
        indptr = np.searchsorted(flat_indices, np.arange(row_count + 1) * feature_count)
        yield csr_array((counts, flat_indices % feature_count, indptr), (row_count, feature_count))


def _write_anndata(
    directory: Path,
    blocks: Iterator[csr_array],
    sample_types: np.ndarray,
    sample_prefix: str,
    feature_names: Sequence[str],
) -> None:
    """Write `blocks` as the CSR matrix X of an AnnData Zarr store, one block at a time."""
    import anndata
    import pandas as pd

    def create_names(prefix: str, count: int) -> pd.Index:
        return pd.Index([f"{prefix}{i}" for i in range(count)], dtype=object)

    sample_count = len(sample_types)
    type_names = create_names("type", sample_types.max() + 1)
    batch_codes = _BATCH_COUNT * np.arange(sample_count) // sample_count
    annotations = {
        "kind": pd.Categorical.from_codes(sample_types, type_names),
        "batch": pd.Categorical.from_codes(batch_codes, create_names("batch", _BATCH_COUNT)),
    }
    obs = pd.DataFrame(annotations, create_names(sample_prefix, sample_count))
    var = pd.DataFrame(index=pd.Index(feature_names, dtype=object))
    root = zarr.create_group(
        directory,
        attributes={
            "encoding-type": "anndata",
            "encoding-version": "0.1.0",
            **GENERATED_ATTRIBUTES,
        },
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # anndata warns about defaults that it plans to change.
        anndata.io.write_elem(root, "obs", obs)
        anndata.io.write_elem(root, "var", var)
    attributes = {
        "encoding-type": "csr_matrix",
        "encoding-version": "0.1.0",
        "shape": [sample_count, len(feature_names)],
    }
    matrix = root.create_group("X", attributes=attributes)
    data = matrix.create_array("data", shape=(0,), chunks=(_CHUNK_ENTRIES,), dtype="f4")
    indices = matrix.create_array("indices", shape=(0,), chunks=(_CHUNK_ENTRIES,), dtype="i4")
    row_nnz = [np.zeros(1, np.int64)]
    for block in blocks:
        data.append(block.data.astype(np.float32))
        indices.append(block.indices.astype(np.int32))
        row_nnz.append(np.diff(block.indptr))
    matrix.create_array("indptr", data=np.concatenate(row_nnz).cumsum())
