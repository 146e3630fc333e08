"""Peak memory stays within the budget when a covariate or batch key has many levels."""

import numpy as np
import pytest
import scipy.sparse as sp

from helpers.common import make_anndata, write_adata
from helpers.memory import measure_peak_memory, requires_linux

BUDGET_BYTES = 600_000_000
LEVEL_COUNT = 500

pytestmark = requires_linux


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param(
            (1_000_000, 40),
            ["--recipe", "standardize", "--regress-out", "donor"],
            marks=pytest.mark.long,
        ),
        # Not marked `long`, so that `make test` checks a memory budget.
        ((3000, 4000), ["--recipe", "scanpy", "--n-top-genes", "200", "--batch-key", "donor"]),
    ],
    ids=["regress_out", "batch_key"],
)
def test_many_levels_stay_within_budget(rng, tmp_path, shape, options):
    tile = sp.csr_array(rng.poisson(0.15, (1000, shape[1])).astype(np.float32))
    adata = make_anndata(sp.vstack([tile] * (shape[0] // 1000), format="csr"))
    adata.obs["donor"] = rng.permutation(shape[0]) % LEVEL_COUNT
    path = write_adata(adata, tmp_path / "x.h5ad")
    arguments = "pca", path, *options, "-k", 5, "-o", tmp_path / "out.zarr"
    assert measure_peak_memory(BUDGET_BYTES, *arguments) < BUDGET_BYTES
