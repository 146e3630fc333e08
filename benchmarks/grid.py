"""Times pairwise combinations of format, recipe, method, shape and interface, in seconds."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import scipy.sparse as sp
from sklearn.decomposition import PCA

import dimred_dask as dr
from dimred_dask import examples

from . import peers, shapes, transcriptomics
from .arguments import parse_case_arguments
from .dimred_runners import (
    METHODS,
    run_config,
    run_estimator,
    run_on_cluster,
    run_on_lazy_container,
)
from .metrics import format_max_relative_error
from .tables import print_header, print_row
from .workloads import WARM_UP_SCALE, GeneratedDataset

CELL_COUNT = 12_000
GENE_COUNT = 9_000
INPUT_SUFFIXES = {
    "mtx": ".10x",
    "10x-h5": ".h5",
    "h5ad": ".h5ad",
    "zip": ".zip",
    "npz": ".npz",
    "loom": ".loom",
    "npy": ".npy",
}
DATASETS = {"zarr": GeneratedDataset(examples.write_counts, CELL_COUNT, GENE_COUNT)} | {
    name: GeneratedDataset(transcriptomics.write_converted_counts, CELL_COUNT, GENE_COUNT, suffix)
    for name, suffix in INPUT_SUFFIXES.items()
}
INTERFACES = {
    "shell": partial(run_config, new_process=True),
    "config": run_config,
    "estimator": run_estimator,
    "AnnData or xarray": run_on_lazy_container,
    "two workers": run_on_cluster,
}


def run_arpack_pca(adata, _scratch):
    return PCA(peers.COMPONENT_COUNT, svd_solver="arpack").fit(adata.X).explained_variance_


# Each peer receives an in-memory AnnData.
PEERS_BY_RECIPE = {
    "none": run_arpack_pca,
    "scanpy": peers.run_scanpy_on_dask,
    "seurat": transcriptomics.run_scanpy_seurat,
    "pearson": transcriptomics.run_scanpy_pearson,
    "lsi": transcriptomics.run_sklearn_lsi,
}


def time_job(function, *arguments):
    """Return the formatted time and the variances, which are None if the budget is too small."""
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(output), redirect_stderr(output):
        try:
            seconds, variances = shapes.measure_min_time(function, *arguments, Path(scratch))
        except dr.BudgetError:
            return "over budget", None
    return f"{seconds:.2f}", variances


def run_peer(recipe, path, scratch):
    X = sp.csr_matrix(transcriptomics.read_with_peer(path), dtype=np.float32)
    return PEERS_BY_RECIPE[recipe](anndata.AnnData(X), scratch)


def format_difference(results, expected):
    """Return the maximum relative error of those `results` that are not None."""
    return format_max_relative_error([result for result in results if result is not None], expected)


def print_formats_by_recipe(directory):
    recipe_titles = (f"`{recipe}` (peer)" for recipe in PEERS_BY_RECIPE)
    print_header("Format", "Reading", *recipe_titles, "Difference")
    for name, dataset in DATASETS.items():
        path = dataset.prepare_file(directory)
        runs = [time_job(run_config, {"recipe": recipe}, path) for recipe in PEERS_BY_RECIPE]
        peer_runs = [time_job(run_peer, recipe, path) for recipe in PEERS_BY_RECIPE]
        times, results = zip(*runs, strict=True)
        peer_times, peer_results = zip(*peer_runs, strict=True)
        reading_time, _ = time_job(transcriptomics.run_dimred_reader, path)
        cells = map("{} ({})".format, times, peer_times, strict=True)
        print_row(name, reading_time, *cells, format_difference(results, peer_results))


def print_methods_by_recipe(directory):
    print_header("Method", *(f"`{recipe}` (error)" for recipe in PEERS_BY_RECIPE))
    path = DATASETS["zarr"].prepare_file(directory)
    expected_by_recipe = {}  # The results of the first method.
    for name, method in METHODS.items():
        cells = []
        for recipe in PEERS_BY_RECIPE:
            cell, variances = time_job(run_config, {"recipe": recipe, "method": method}, path)
            expected = expected_by_recipe.setdefault(recipe, variances)
            if variances is not None:
                cell += f" ({format_max_relative_error(variances, expected)})"
            cells.append(cell)
        print_row(name, *cells)


def print_interface_table(title, jobs):
    """Time each of `jobs`, which are tuples (name, options, path), through every interface."""
    print_header(title, *INTERFACES, "Difference")
    for name, options, path in jobs:
        runs = []
        for function in INTERFACES.values():
            # Only Zarr stores and .h5ad files can be opened as a lazy container.
            if function is run_on_lazy_container and path.suffix not in (".zarr", ".h5ad"):
                runs.append(("", None))
            else:
                runs.append(time_job(function, options, path))
        times, results = zip(*runs, strict=True)
        print_row(name, *times, format_difference(results, results[0]))


def print_formats_by_interface(directory):
    jobs = (
        (name, {"recipe": "scanpy"}, dataset.prepare_file(directory))
        for name, dataset in DATASETS.items()
    )
    print_interface_table("Format", jobs)


def print_recipes_by_interface(directory):
    path = DATASETS["zarr"].prepare_file(directory)
    print_interface_table("Recipe", ((name, {"recipe": name}, path) for name in PEERS_BY_RECIPE))


def print_methods_by_interface(directory):
    path = DATASETS["zarr"].prepare_file(directory)
    jobs = (
        (name, {"recipe": "scanpy", "method": method}, path) for name, method in METHODS.items()
    )
    print_interface_table("Method", jobs)


def print_shapes_by_interface(directory):
    jobs = (
        (name, {"k": case.component_count}, shapes.prepare_file(name, directory))
        for name, case in shapes.CASES.items()
    )
    print_interface_table("Case", jobs)


def run_warm_up(directory):
    """Import, compile and start the workers before timing. Only "shell" includes start-up time."""
    path = DATASETS["zarr"].prepare_file(directory, WARM_UP_SCALE)
    time_job(run_peer, "scanpy", path)
    time_job(run_on_cluster, {"recipe": "scanpy"}, path)


TABLES = {
    "formats_by_recipe": print_formats_by_recipe,
    "methods_by_recipe": print_methods_by_recipe,
    "formats_by_interface": print_formats_by_interface,
    "recipes_by_interface": print_recipes_by_interface,
    "methods_by_interface": print_methods_by_interface,
    "shapes_by_interface": print_shapes_by_interface,
}


def main():
    with parse_case_arguments("benchmarks.grid", __doc__, TABLES) as (table_names, directory):
        run_warm_up(directory)
        for table_name in table_names:
            TABLES[table_name](directory)
            print()


if __name__ == "__main__":
    main()
