"""Runs dimred-dask through each of its interfaces, from the stored input to the scores.

The last two parameters of each `run_*` function are those of `Contender.run`: the input and a
scratch directory. The parameter `options` is a partial job config.
"""

import atexit
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

import dimred_dask as dr

from .peers import (
    COMPONENT_COUNT,
    PROJECTION_DIMENSION,
    SINGLE_PASS_COMPONENT_COUNT,
    fit_in_batches,
    read_anndata_lazily,
)

MEMORY_BUDGET = "1GB"
CLUSTER_MEMORY_BYTES = 2 * 10**9  # Summed over the workers.
METHODS = {name: name for name in ("auto", "gram", "tsqr", "block_qr", "krylov", "randomized")} | {
    "single_pass": "single_pass",
    "single_pass, fixed": {"name": "single_pass", "test_matrix": "fixed"},
    "sampled_gram": "sampled_gram",
}


def _is_svd(options):
    return options.get("task") == "svd"


def _run_command(*arguments):
    executable = Path(sys.executable).with_name("dimred")
    subprocess.run([executable, *arguments], check=True, capture_output=True)


def run_config(options, path, scratch, new_process=False, **compute):
    """Run `dimred run`, and return the explained variances or the squared singular values."""
    import zarr

    from dimred_dask.pipeline.cli import app

    config = {"k": COMPONENT_COUNT, "output": "out.zarr", **options}
    config["input"] = {"path": str(path), **config.get("input", {})}
    config["compute"] = {"memory": MEMORY_BUDGET, **compute}
    config_file = scratch / "job.yaml"
    config_file.write_text(json.dumps(config))
    arguments = ["run", str(config_file), "--overwrite"]
    if new_process:
        _run_command(*arguments)
    else:
        app(arguments, standalone_mode=False)
    result = zarr.open_group(scratch / "out.zarr", mode="r")
    print(f"passes={result.attrs['passes']}", file=sys.stderr)
    if _is_svd(options):
        return result["singular_values"][:] ** 2
    return result["explained_variance"][:]


def convert_to_store(path):
    """Return the output of `dimred convert` for `path`, cached in the same directory."""
    store_path = path.with_suffix(".converted.zarr")
    if not store_path.exists():
        _run_command("convert", path, "-o", store_path, "--memory", MEMORY_BUDGET)
    return store_path


def run_estimator(options, data, _scratch):
    """Run `fit_transform`, and return the same values as `run_config`."""
    estimator_class = dr.TruncatedSVD if _is_svd(options) else dr.PCA
    parameters = {name: options[name] for name in ("recipe", "method") if name in options}
    model = estimator_class(options.get("k", COMPONENT_COUNT), memory=MEMORY_BUDGET, **parameters)
    np.asarray(model.fit_transform(data))
    return model.singular_values_**2 if _is_svd(options) else model.explained_variance_


def run_on_lazy_container(options, path, scratch):
    """Run the estimator on a backed AnnData, a Dask-backed AnnData or an xarray DataArray."""
    import anndata
    import dask.array
    import xarray

    if path.suffix == ".h5ad":
        data = anndata.read_h5ad(path, backed="r")
    elif (path / "X").exists():
        data = read_anndata_lazily(path)
    else:
        data = xarray.DataArray(dask.array.from_zarr(path))
    return run_estimator(options, data, scratch)


@cache
def get_cluster(worker_count=2, worker_memory_limit="1GB"):
    """Return a cluster of single-threaded workers, which starts on the first call.

    The workers run `dask worker`, because LocalCluster workers would also import the peer tools.
    """
    from distributed import Client, SubprocessCluster

    cluster = SubprocessCluster(
        host="127.0.0.1",
        n_workers=worker_count,
        threads_per_worker=1,
        dashboard_address="127.0.0.1:0",
        worker_kwargs={"memory_limit": worker_memory_limit, "dashboard_address": "127.0.0.1:0"},
    )
    atexit.register(cluster.close)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(worker_count)
    return cluster


def run_on_cluster(options, path, scratch, worker_count=2):
    """Run a config on a cluster that the warm-up starts. The peak memory is that of the client."""
    cluster = get_cluster(worker_count, CLUSTER_MEMORY_BYTES // worker_count)
    return run_config(options, path, scratch, scheduler=cluster.scheduler_address, memory=None)


INTERFACES = {
    "estimator": run_estimator,
    "dask-backed": run_on_lazy_container,
    "two workers": run_on_cluster,
    "one worker": partial(run_on_cluster, worker_count=1),
}


def run_tsqr(path, _scratch):
    return dr.qr(path, "tsqr", "r", memory=MEMORY_BUDGET)


def run_block_qr(path, _scratch):
    return dr.qr(path, "block", "r", memory="700MB")


def run_cosine_similarity(threshold, path, _scratch):
    return dr.column_similarities(path, threshold, memory=MEMORY_BUDGET)


def run_random_projection(matrix, _scratch):
    return dr.RandomProjection(PROJECTION_DIMENSION).fit_transform(matrix)


def run_single_pass(matrix, _scratch):
    return dr.PCA(SINGLE_PASS_COMPONENT_COUNT, method="single_pass").fit(matrix).components_


def run_partial_fit(array, _scratch):
    return fit_in_batches(dr.PCA(COMPONENT_COUNT, memory=MEMORY_BUDGET), array)


def run_ld_pruning(path, _scratch):
    """Open the files and run only the step `ld_prune`. Return the number of kept variants."""
    from dimred_dask import api
    from dimred_dask.decomposition.planner import create_fit_problem

    data = dr.open(path)
    options = api.DecompositionOptions.parse(
        {"recipe": ["ld_prune"], "compute": {"memory": MEMORY_BUDGET}}
    )
    with api.create_context(data, options.compute) as context:
        matrix = create_fit_problem(context, data, options).matrix
        return [options.recipe.fit_pre_cache_steps(context, matrix).feature_count]


def run_decoding(path, _scratch):
    """Read and validate every block without computing on it, as a lower bound for one pass."""
    from dask.system import CPU_COUNT

    from dimred_dask.readers.source import ReadRequest

    def count_blocks(partition):
        return sum(1 for _ in partition)

    request = ReadRequest(
        np.dtype("f4"), CPU_COUNT, worker_bytes=160_000_000, max_partition_rows=40_000
    )
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(count_blocks, dr.open(path).source.create_layout(request).partitions))
    return []
