"""Files and Zarr stores on a plain web server."""

import gzip
import logging
import os
import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose
from obstore.store import HTTPStore
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

import dimred_dask as dr
from dimred_dask.storage import http_client
from helpers.common import allow_warning, make_anndata, override_block_size, write_adata
from helpers.formats import CELL_NAMES, COUNTS, GENE_NAMES, assert_matches_counts
from helpers.web_server import WebServer

pytestmark = allow_warning("raw counts")
SERVER_BEHAVIORS = [{}, {"is_chunked": True}, {"absent_status": 403}]


@pytest.fixture(autouse=True)
def isolate_network(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(http_client, "_RETRY", http_client._RETRY.new(backoff_factor=0))


@pytest.mark.parametrize("behavior", SERVER_BEHAVIORS)
@pytest.mark.parametrize("target", ["a/x%20y.h5ad", "a%2Fx%20y.h5ad?token=a%2Bb", "123"])
def test_file_is_downloaded(tmp_path, behavior, target):
    (tmp_path / "a").mkdir()
    (tmp_path / "123").hardlink_to(write_adata(make_anndata(COUNTS), tmp_path / "a/x y.h5ad"))
    with WebServer(tmp_path, **behavior) as server:
        assert_matches_counts(dr.open(f"{server.url}/{target}"))
    assert set(server.requests) == {f"GET /{target}"}


def test_companion_files_keep_the_encoded_directory(tmp_path):
    directory = tmp_path / "a"
    directory.mkdir()
    scipy.io.mmwrite(directory / "quants_mat.mtx", sp.coo_array(COUNTS))
    (directory / "quants_mat_rows.txt").write_text("\n".join(CELL_NAMES))
    (directory / "quants_mat_cols.txt").write_text("\n".join(GENE_NAMES))
    with WebServer(tmp_path) as server:
        assert_matches_counts(dr.open(f"{server.url}/a%2Fquants_mat.mtx"))
    assert "GET /a%2Fquants_mat_rows.txt" in server.requests


def test_file_without_validators_is_downloaded_again(tmp_path):
    with WebServer(tmp_path, is_chunked=True) as server:
        fingerprints = set()
        for values in COUNTS, COUNTS + 1:
            np.save(tmp_path / "x.npy", values)
            data = dr.open(f"{server.url}/x.npy")
            assert_allclose(dr.gram(data), values.T @ values)
            fingerprints.add(data.fingerprinter())
    assert len(fingerprints) == 2


def test_redirect_to_another_server_omits_the_login(tmp_path):
    np.save(tmp_path / "x.npy", COUNTS)

    def reject_login(request):
        return Response(status=400) if request.authorization else None

    def redirect_login(request):
        is_valid = request.authorization and request.authorization.password == "secret"
        return redirect(f"{target.url}/x.npy") if is_valid else Response(status=401)

    with (
        WebServer(tmp_path, intercept=reject_login) as target,
        WebServer(tmp_path, intercept=redirect_login) as server,
    ):
        data = dr.open(server.url.replace("//", "//user:secret@") + "/files/1")
        assert_matches_counts(data, None, None)
        with pytest.raises(dr.InputError, match=r"files/1: access was refused \(401\)") as error:
            dr.open(server.url.replace("//", "//user:incorrect@") + "/files/1")
    assert "incorrect" not in str(error.value)


def test_logs_and_redirects_omit_the_query(tmp_path, caplog):
    np.save(tmp_path / "x.npy", COUNTS)
    caplog.set_level(logging.DEBUG, "urllib3")
    with (
        WebServer(tmp_path) as target,
        WebServer(tmp_path, intercept=lambda _: redirect(f"{target.url}/x.npy?b=beta7")) as server,
    ):
        assert dr.open(f"{server.url}/x.npy?a=alpha7").shape == COUNTS.shape
    assert set(target.requests) == {"GET /x.npy?b=beta7"}
    assert "Redirecting" in caplog.text
    assert "alpha7" not in caplog.text
    assert "beta7" not in caplog.text


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_unsupported_file_is_rejected_from_its_prefix(tmp_path, rng, encode):
    content = encode(b"BAM\1" + rng.bytes(3 << 20))
    # A complete download would fail, because the body is shorter than its declared length.
    headers = {"Content-Length": str(2 * len(content))}
    with (
        WebServer(tmp_path, intercept=lambda _: Response(iter([content]), 200, headers)) as server,
        pytest.raises(dr.InputError, match=f"^{server.url}/reads is a file of sequencing reads"),
    ):
        dr.open(f"{server.url}/reads")


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_supported_file_passes_the_prefix_check(tmp_path, rng, name, save):
    values = rng.standard_normal((80_000, 4))
    save(tmp_path / name, values)
    with WebServer(tmp_path) as server:
        assert_allclose(dr.gram(dr.open(f"{server.url}/{name}")), values.T @ values)


def test_proxy_from_environment_is_used(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", COUNTS)
    response = Response((tmp_path / "x.npy").read_bytes())
    with WebServer(tmp_path) as server, WebServer(tmp_path, intercept=lambda _: response) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert dr.open(f"{server.url}/proxied.npy").shape == COUNTS.shape
    assert not server.requests


@pytest.mark.parametrize(
    ("create_response", "error_type", "message"),
    [
        (lambda: Response(status=404), dr.InputError, "does not exist"),
        (lambda: Response(status=400), dr.InputError, "returned 400"),
        (lambda: Response(status=503), dr.DimredError, "returned 503, and retries failed"),
        (
            lambda: Response(iter([b"a,b\n1,2\n"]), headers={"Content-Length": "99"}),
            dr.DimredError,
            "closed the connection",
        ),
    ],
)
def test_failed_download_is_reported(tmp_path, create_response, error_type, message):
    with (
        WebServer(tmp_path, intercept=lambda _: create_response()) as server,
        pytest.raises(error_type, match=f"x.csv.*{message}") as error,
    ):
        dr.open(f"{server.url}/x.csv?signature=secret")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("behavior", SERVER_BEHAVIORS)
@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (20, 12)}])
def test_zarr_array_is_read_in_place(tmp_path, behavior, options):
    zarr.create_array(tmp_path / "x.zarr", data=COUNTS, chunks=(10, 12), **options)
    with WebServer(tmp_path, **behavior) as server:
        data = pickle.loads(pickle.dumps(dr.open(f"{server.url}/x.zarr/")))
        assert_matches_counts(data, None, None)
    assert data.fingerprinter() is None


@pytest.mark.parametrize("is_consolidated", [True, False])
def test_anndata_store_is_read_in_place(tmp_path, is_consolidated):
    adata = make_anndata(COUNTS + 1, layers={"counts": sp.csr_matrix(COUNTS)})
    write_adata(adata, tmp_path / "x.zarr", consolidate_metadata=is_consolidated)
    with WebServer(tmp_path) as server:
        assert_matches_counts(dr.open(f"{server.url}/x.zarr", layer="counts"))
        other_layers = dr.open(f"{server.url}/x.zarr").other_layers
    assert other_layers == (("counts",) if is_consolidated else ())


def test_zarr_tiles_may_be_absent_but_not_corrupt(tmp_path):
    values = np.arange(40.0 * 12).reshape(40, 12)
    values[7:14, :5] = 0
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(7, 5))
    with WebServer(tmp_path) as server, override_block_size(100):
        with pytest.warns(dr.DimredWarning, match="chunk"):
            assert_allclose(dr.gram(f"{server.url}/x.zarr"), values.T @ values)
        (tmp_path / "x.zarr/c/1/0").write_bytes(b"not a chunk")
        with pytest.raises(dr.InputError, match="x.zarr.*cannot be read"):
            dr.gram(f"{server.url}/x.zarr")


def test_result_is_loaded(tmp_path):
    model = dr.PCA(2).fit(COUNTS)
    model.save(tmp_path / "model.zarr")
    with WebServer(tmp_path) as server:
        assert_allclose(dr.load(f"{server.url}/model.zarr").transform(COUNTS), model.scores_)
        (tmp_path / "model.zarr/components/c/0/0").unlink()
        with pytest.raises(dr.InputError, match="components.*missing"):
            dr.load(f"{server.url}/model.zarr")


def test_missing_chunk_is_detected_without_listing(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=COUNTS, chunks=(10, 12))
    with WebServer(tmp_path) as server:
        url = f"{server.url}/x.zarr"
        store = HTTPStore.from_url(url, client_options={"allow_http": True})
        array = zarr.open(zarr.storage.ObjectStore(store, read_only=True), mode="r")
        assert_matches_counts(dr.open(array), None, None)
        (tmp_path / "x.zarr/c/2/0").unlink()
        for data in url, array:
            with pytest.warns(dr.DimredWarning, match="chunk"):
                dr.gram(data)
