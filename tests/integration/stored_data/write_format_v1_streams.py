"""Write `format_v1_streams.zip`: streams with rows that later releases refuse to append.

The archive in the repository was written by commit da2da2b (release 0.1.0). Do not regenerate it
with a later commit. All inputs are generated.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix
from helpers.genotypes import make_sample_ids, make_variant_table, simulate_genotypes, write_bed


def write_streams(rng):
    adata = make_anndata(make_low_rank_matrix(rng, 80, 8))
    adata.obs["run"] = np.repeat(list("abacddee"), 10)
    adata.obs["plate"] = np.repeat([1, 2, 1, 3, 4, 4, 5, 5], 10)
    expected = {"X": adata.X}
    for covariate in "run", "plate":
        recipe = [{"regress_out": {"covariates": [covariate]}}]
        stream = dr.Stream.init(covariate, adata[:20].copy(), n_components=3, recipe=recipe)
        stream.append(adata[20:40].copy())
        expected[f"{covariate}_version_2"] = dr.load(covariate).components_
        stream.append(adata[40:60].copy())
        stream.append(adata[60:].copy())
        expected[f"{covariate}_frozen"] = np.asarray(stream.snapshot(frozen=True).scores_)
    # Chromosome 27 can be an autosome, or the X of female sheep.
    genotypes = simulate_genotypes(rng, 40, 135, missing_rate=0)
    variants = make_variant_table(135, chrom=np.repeat(np.arange(1, 28), 5))
    stream = dr.Stream.init("sheep", write_bed(Path("a"), genotypes[:20], variants), n_components=2)
    stream.append(write_bed(Path("b"), genotypes[20:], variants, make_sample_ids(20, "t")))
    expected["sheep_snapshot"] = np.asarray(stream.snapshot().scores_)
    np.savez_compressed("expected.npz", **expected)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve().with_suffix("")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_streams(np.random.default_rng(0))
        shutil.make_archive(str(archive), "zip", directory)
