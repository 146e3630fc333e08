"""Times reading each single-cell and array format with dimred-dask and with its usual reader.

Each contender opens the file, reads the names of the cells and genes, and sums all values.
dimred-dask reads its partitions on one thread per core, as a pass does, and checks that the values
are finite. The usual reader loads the whole matrix.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlretrieve

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr

import dimred_dask as dr
from dimred_dask.readers.source import ReadRequest

from . import input_files
from .arguments import parse_case_arguments
from .tables import print_header, print_row
from .timing import measure_median_times

CELL_COUNTS = {"small": 2_700, "large": 27_000}
_WORKER_BYTES = 1 << 27


def load_zipped_zarr(path):
    with zarr.storage.ZipStore(path) as store:
        return anndata.read_zarr(store).X


def load_h5mu(path):
    import mudata

    return mudata.read_h5ad(path, "rna").X


def load_with_scanpy(function_name, path):
    import scanpy

    return getattr(scanpy, function_name)(path).X


def load_kb_directory(path):
    pd.read_csv(path / "cells_x_genes.barcodes.txt", header=None)
    pd.read_csv(path / "cells_x_genes.genes.txt", header=None)
    return anndata.io.read_mtx(path / "cells_x_genes.mtx").X


def load_loom(path):
    import loompy

    with loompy.connect(path, "r", validate=False) as file:
        _ = file.ca.CellID, file.ra.Gene
        return file[:, :]


def load_list_parquet(path):
    """Build a CSR matrix without a loop over the cells, and drop the start token's column."""
    import pyarrow.parquet as pq

    tokens = pq.read_table(path.with_name("gene_metadata.parquet"))["token_id"].to_numpy()
    table = pq.read_table(path)
    genes, values = (table[title].combine_chunks() for title in ("genes", "expressions"))
    arrays = values.values.to_numpy(), genes.values.to_numpy(), genes.offsets.to_numpy()
    return sp.csr_array(arrays, (len(table), tokens.max() + 1))[:, tokens.min() :]


def load_web_zarr(url):
    from obstore.store import HTTPStore

    store = HTTPStore.from_url(url, client_options={"allow_http": True})
    return zarr.open_array(zarr.storage.ObjectStore(store, read_only=True), mode="r")[:]


def load_web_h5ad(url):
    path, _ = urlretrieve(url)
    try:
        return anndata.read_h5ad(path).X
    finally:
        os.remove(path)  # noqa: PTH107


@contextmanager
def use_path(path):
    yield path


@contextmanager
def open_file_object(path):
    with path.open("rb") as file, h5py.File(file) as root:
        yield root


class _QuietHandler(SimpleHTTPRequestHandler):
    def send_header(self, keyword, value):
        if keyword != "Last-Modified":  # Without it, dimred-dask cannot reuse its download.
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):  # A client that needs only the headers closes the connection.
        pass


@contextmanager
def serve_path(path):
    """Yield the URL of `path` on a loopback server, which does not share the readers' GIL."""
    with _Server(("127.0.0.1", 0), partial(_QuietHandler, directory=path.parent)) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{path.name}"
        finally:
            process.kill()
            process.join()


@dataclass(frozen=True)
class Format:
    file_name: str
    write: Callable
    peer_name: str
    load: Callable
    is_dense: bool = False
    options: dict = field(default_factory=dict)
    provide_input: Callable = use_path

    def prepare_file(self, directory, cell_count):
        path = directory / f"readers-{cell_count}" / self.file_name
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            self.write(input_files.simulate_cells(cell_count, self.is_dense), path)
        return path


def _create_h5ad_format(compression, **options):
    write = partial(input_files.write_h5ad, compression=compression)
    options = {"peer_name": "anndata", "load": lambda path: anndata.read_h5ad(path).X} | options
    return Format(f"{compression or 'plain'}.h5ad", write, **options)


def _create_array_format(file_name, write, **options):
    options = {"load": lambda path: zarr.open_array(path, mode="r")[:]} | options
    return Format(file_name, write, "zarr", is_dense=True, **options)


FORMATS = {
    "h5ad": _create_h5ad_format(None),
    "h5ad, gzip": _create_h5ad_format("gzip"),
    "h5ad, zstd": _create_h5ad_format("zstd"),
    "h5ad, file object": _create_h5ad_format(
        "gzip", load=lambda root: anndata.io.read_elem(root).X, provide_input=open_file_object
    ),
    "h5ad, HTTP": _create_h5ad_format(
        "gzip", peer_name="urllib and anndata", load=load_web_h5ad, provide_input=serve_path
    ),
    "h5mu": Format(
        "x.h5mu", input_files.write_h5mu, "mudata", load_h5mu, options={"modality": "rna"}
    ),
    "AnnData Zarr": Format(
        "x.zarr", input_files.write_anndata_zarr, "anndata", lambda path: anndata.read_zarr(path).X
    ),
    "zipped Zarr": Format("x.zip", input_files.write_zipped_zarr, "anndata", load_zipped_zarr),
    "Cell Ranger h5": Format(
        "x.h5", input_files.write_cell_ranger_h5, "scanpy", partial(load_with_scanpy, "read_10x_h5")
    ),
    "Cell Ranger mtx": Format(
        "cell_ranger",
        input_files.write_cell_ranger_directory,
        "scanpy",
        partial(load_with_scanpy, "read_10x_mtx"),
    ),
    "kb-python mtx": Format("kb", input_files.write_kb_directory, "anndata", load_kb_directory),
    "Loom": Format("x.loom", input_files.write_loom, "loompy", load_loom, is_dense=True),
    "Parquet, wide": Format(
        "wide.parquet",
        input_files.write_wide_parquet,
        "pandas",
        lambda path: pd.read_parquet(path).to_numpy(),
        is_dense=True,
    ),
    "Parquet, lists": Format(
        "lists.parquet", input_files.write_list_parquet, "pyarrow and SciPy", load_list_parquet
    ),
    "npy": Format("x.npy", input_files.write_npy, "NumPy", np.load, is_dense=True),
    "npz": Format("x.npz", input_files.write_npz, "SciPy", sp.load_npz),
    "Zarr array": _create_array_format("array.zarr", input_files.write_zarr_array),
    "Zarr, rectilinear": _create_array_format("grid.zarr", input_files.write_rectilinear_zarr),
    "Zarr, HTTP": _create_array_format(
        "array.zarr", input_files.write_zarr_array, load=load_web_zarr, provide_input=serve_path
    ),
}
CASES = {f"{name}, {size}": (name, size) for name in FORMATS for size in CELL_COUNTS}


def sum_values(values):
    return float(values.sum(dtype=np.float64))


def sum_with_peer(file_format, source):
    matrix = file_format.load(source)
    return sum_values(matrix.data if sp.issparse(matrix) else matrix)


def sum_partition(partition):
    return sum(sum_values(indexed_block.block.values) for indexed_block in partition)


def sum_with_dimred(file_format, source):
    data = dr.open(source, **file_format.options)
    data.samples.read_names()
    data.features.read_names()
    thread_count = os.process_cpu_count()
    request = ReadRequest(np.dtype(np.float32), thread_count, _WORKER_BYTES, data.shape[0])
    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(sum_partition, data.source.create_layout(request).partitions))


def main():
    zarr.config.set({"array.rectilinear_chunks": True})
    with parse_case_arguments("benchmarks.readers", __doc__, CASES) as (names, directory):
        print_header("Format", "Usual reader", "Its time", "dimred-dask", "Error", "Speed-up")
        for name in names:
            format_name, size = CASES[name]
            file_format = FORMATS[format_name]
            path = file_format.prepare_file(directory, CELL_COUNTS[size])
            with file_format.provide_input(path) as source:
                (peer_seconds, seconds), (expected_sum, actual_sum) = measure_median_times(
                    partial(sum_with_peer, file_format, source),
                    partial(sum_with_dimred, file_format, source),
                )
            times = f"{peer_seconds:.4f} s", f"{seconds:.4f} s"
            error = f"{abs(actual_sum / expected_sum - 1):.0g}"
            print_row(name, file_format.peer_name, *times, error, f"{peer_seconds / seconds:.2f}×")


if __name__ == "__main__":
    main()
