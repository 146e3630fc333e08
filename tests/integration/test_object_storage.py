"""Reading from and writing to object storage, against an S3 server on the loopback interface."""

import copy
import itertools
import json
import logging
import pickle
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from urllib.parse import quote

import numpy as np
import pytest
import xarray
import zarr
from distributed import Client, LocalCluster
from scipy.sparse import csr_matrix
from typer.testing import CliRunner

import dimred_dask as dr
from dimred_dask.errors import DimredError, InputError
from dimred_dask.examples import WRITERS
from dimred_dask.pipeline.cli import app
from dimred_dask.storage.atomic_writes import check_output, stage_store
from dimred_dask.storage.locations import parse_location
from dimred_dask.storage.ownership import CONVERTED_ATTRIBUTES, StoreType
from dimred_dask.storage.remote_zarr import to_zarr_store
from helpers.common import make_anndata, simulate_counts, write_adata
from helpers.object_storage import (
    ACCESS_KEY_ID,
    SECRET_ACCESS_KEY,
    MockS3Server,
    clear_aws_environment,
)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server():
    server = MockS3Server()
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def s3(server, monkeypatch):
    server.set_environment(monkeypatch)
    server.reset()
    return server


@pytest.fixture(scope="module")
def remote_input(server, tmp_path_factory):
    """Return the URL of an uploaded AnnData store, and the fit of its local copy."""
    path = tmp_path_factory.mktemp("cells") / "cells.zarr"
    write_adata(
        make_anndata(csr_matrix(np.log1p(simulate_counts(np.random.default_rng(0), 200, 60)))), path
    )
    return server.upload(path, "cells.zarr"), dr.PCA(3).fit(path)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def publish_store(url, version, overwrite=False):
    """Publish a minimal store at `url` with one node, named after `version`."""
    with stage_store(parse_location(url), overwrite, StoreType.CONVERSION) as store:
        root = zarr.create_group(
            to_zarr_store(store),
            attributes=CONVERTED_ATTRIBUTES | {"converted_arrays": [f"part{version}"]},
        )
        (store / f"part{version}/zarr.json").write(json.dumps(root.metadata.to_dict()).encode())


def list_keys(url):
    return set(parse_location(url).list_objects())


def get_expected_keys(version):
    return {"zarr.json", f"part{version}/zarr.json"}


def assert_no_secrets(*texts):
    for text, secret in itertools.product(
        texts, (ACCESS_KEY_ID, SECRET_ACCESS_KEY, quote(SECRET_ACCESS_KEY, safe=""))
    ):
        assert secret not in str(text)


def test_s3_job_retries_failed_requests(s3, remote_input, tmp_path, monkeypatch, caplog):
    url, local_model = remote_input
    faults = itertools.cycle([500, "drop", 503, "truncate"])
    failed_requests = []

    def fail_first_attempt(request, attempt):
        is_chunk = "/X/data/c" in request or "/scores/c" in request or "indices" in request
        is_listing = "list-type" in request
        if attempt == 1 and (is_chunk or is_listing) and len(failed_requests) < 24:
            method = request.split()[0]
            failed_requests.append(f"{method} list" if is_listing else method)
            return next(faults)
        return None

    caplog.set_level(logging.INFO)
    clear_aws_environment(monkeypatch)
    options = {
        "endpoint_url": s3.endpoint,
        "region": "us-east-1",
        "key": ACCESS_KEY_ID,
        "secret": SECRET_ACCESS_KEY,
    }
    config = {"input": url, "output": "s3://data/pca.zarr", "k": 3, "storage_options": options}
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    s3.fault_injector = fail_first_attempt
    output = run_command("run", tmp_path / "job.yaml")
    s3.reset()
    assert {"GET", "GET list", "PUT"} <= set(failed_requests)

    result = parse_location("s3://data/pca.zarr", options)
    dataset = xarray.open_zarr(to_zarr_store(result, read_only=True))
    np.testing.assert_allclose(dataset["scores"], np.asarray(local_model.scores_), atol=1e-4)
    assert dataset.attrs["config"]["input"]["path"] == url
    assert not any(key.startswith(".") for key in result.list_objects())
    dr.report(str(result), tmp_path / "report.html", storage_options=options)
    page = (tmp_path / "report.html").read_text()
    assert_no_secrets(output, caplog.text, dataset.attrs, page, repr(result), repr(result.bucket))


def test_workers_receive_explicit_credentials(s3, remote_input, monkeypatch):
    url, local_model = remote_input
    options = s3.options
    clear_aws_environment(monkeypatch)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        model = dr.PCA(3).fit(dr.open(url, storage_options=options))
        model.save("s3://data/cluster.zarr", storage_options=options)
    loaded = dr.load("s3://data/cluster.zarr", storage_options=options)
    np.testing.assert_allclose(loaded.components_, local_model.components_, atol=1e-5)
    np.testing.assert_allclose(loaded.scores_, np.asarray(local_model.scores_), atol=1e-4)


def test_pickled_estimator_has_scores_but_no_credentials(
    s3, remote_input, lazy_loading, monkeypatch
):
    url, local_model = remote_input
    monkeypatch.setattr("dimred_dask.decomposition.planner.limit_single_use_cache", lambda *_: 0)
    model = dr.PCA(3).fit(dr.open(url, storage_options=s3.options))
    model.save("s3://data/pickled.zarr", storage_options=s3.options)
    for fitted in model, dr.load("s3://data/pickled.zarr", storage_options=s3.options):
        assert_no_secrets(pickle.dumps(fitted.scores_))
        pickled = pickle.dumps(fitted)
        assert_no_secrets(pickled)
        unpickled = pickle.loads(pickled)
        np.testing.assert_allclose(unpickled.scores_, np.asarray(local_model.scores_), atol=1e-4)
        np.testing.assert_array_equal(unpickled.sample_names_, local_model.sample_names_)


def test_commands_accept_credentials_in_urls(s3, tmp_path, monkeypatch):
    WRITERS["genotypes"](tmp_path / "g.bed", 30, 80)
    s3.upload(tmp_path, "a set+1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    bucket = f"s3://{ACCESS_KEY_ID}:{SECRET_ACCESS_KEY}@data"
    output = run_command("pca", f"{bucket}/a set+1/g", "-o", f"{bucket}/g.zarr", "-k", 2)
    output += run_command("export", f"{bucket}/g.zarr", "--to", "plink", "-o", f"{bucket}/out/g")
    assert "s3://data/out/g.eigenvec" in output
    assert parse_location(f"{bucket}/out/g.eigenvec").is_file()
    loaded = dr.load(f"{bucket}/g.zarr")
    np.testing.assert_allclose(loaded.components_, dr.PCA(2).fit(tmp_path / "g").components_)
    assert loaded.report_["input"] == "s3://data/a set+1/g.bed"
    assert_no_secrets(output, loaded.report_)


def test_file_is_downloaded_once_and_fingerprinted_remotely(s3, tmp_path, rng):
    file = tmp_path / "a.npy"
    values = rng.random((20, 4))
    np.save(file, values)
    url = s3.upload(file, "a.npy")
    data = dr.open(url)
    assert dr.open(url).fingerprinter() == data.fingerprinter()
    assert s3.request_counts["GET /data/a.npy "] == 1
    assert all(path.exists() for path in pickle.loads(pickle.dumps(data.paths)))
    signed = dr.open(f"{s3.endpoint}/data/a.npy?signer={ACCESS_KEY_ID}")
    np.testing.assert_allclose(dr.gram(signed), values.T @ values)
    assert_no_secrets(signed, signed.paths, signed.fingerprinter)
    before = data.fingerprinter()
    np.save(file, values + 1)
    s3.upload(file, "a.npy")
    assert data.fingerprinter() != before
    np.testing.assert_allclose(dr.gram(url), (values + 1).T @ (values + 1))


def test_chunks_are_read_once_and_read_failures_raise(s3, tmp_path, rng):
    values = rng.random((40, 4))
    zarr.create_array(tmp_path / "a", data=values, chunks=(10, 4))
    data = dr.open(s3.upload(tmp_path / "a", "dense.zarr"))
    before = data.fingerprinter()
    np.testing.assert_allclose(dr.gram(data), values.T @ values)
    assert [s3.request_counts[f"GET /data/dense.zarr/c/{row}/0 "] for row in range(4)] == [1] * 4
    s3.fault_injector = lambda request, _: 403 if "c/2/0" in request else None
    with pytest.raises(InputError, match="c/2/0: access was refused"):
        dr.gram(data)
    s3.reset()
    parse_location("s3://data/dense.zarr/c/2/0").delete()
    assert data.fingerprinter() != before


@pytest.mark.parametrize("is_sparse", [True, False])
def test_missing_chunk_is_an_error(s3, tmp_path, rng, is_sparse):
    matrix = simulate_counts(rng, 20, 10)
    source = write_adata(
        make_anndata(csr_matrix(matrix) if is_sparse else matrix), tmp_path / "a.zarr"
    )
    if is_sparse:
        url = s3.upload(source, "sparse.zarr")
    else:
        url = "s3://data/converted.zarr"
        run_command("convert", source, "-o", url)
    values = parse_location(url) / ("X/data" if is_sparse else "X")
    (values / min(key for key in values.list_objects() if "z" not in key)).delete()
    with pytest.raises(InputError, match=f"{url}/X/.* is missing"):
        dr.gram(url)


def test_errors_name_the_cause_without_secrets(s3):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        unreachable_endpoint = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        for url, options, message in [
            ("s3://absent/a.zarr", {}, "the bucket absent does not exist"),
            ("s3://data/absent.zarr", {}, "absent.zarr does not exist"),
            ("s3://data/a.zarr", {"key": ACCESS_KEY_ID[:-1]}, "access was refused"),
            ("s3://data/a.zarr", {"endpoint": unreachable_endpoint}, "could not be reached"),
            ("s3://data/a.zarr", {"sekret": SECRET_ACCESS_KEY}, "has no option sekret"),
            ("s3://data/a.zarr", {"endpoint": "127.0.0.1:1"}, "endpoint should be a URL"),
        ]:
            with pytest.raises(DimredError, match=message) as caught:
                dr.open(url, storage_options=options)
            assert_no_secrets(traceback.format_exception(caught.value))
            assert ACCESS_KEY_ID[:-1] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "command", ["stream init {} a.zarr", "run {}", "pca a.zarr -o b.zarr --keep {}"]
)
def test_local_only_arguments_reject_urls(command):
    with pytest.raises(InputError, match="must be on a file system, and s3://data/a is a URL"):
        run_command(*command.format(f"s3://{ACCESS_KEY_ID}:{SECRET_ACCESS_KEY}@data/a").split())


def test_missing_obstore_error_names_the_cloud_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    with pytest.raises(DimredError, match=r"dimred-dask\[cloud\]"):
        dr.open("s3://data/a.zarr")


def test_overwrite_replaces_only_stores_of_this_package(remote_input):
    url = "s3://data/output.zarr"
    publish_store(url, 1)
    with pytest.raises(InputError, match="already exists"):
        publish_store(url, 2)
    for name in "output.zarr/notes.txt", "output.zarr2/a", "foreign.zarr/a":
        parse_location(f"s3://data/{name}").write(b"user data")
    publish_store(url, 2, overwrite=True)
    assert list_keys(url) == get_expected_keys(2) | {"notes.txt"}
    assert list_keys(f"{url}2") == {"a"}
    for foreign_url in remote_input[0], "s3://data/foreign.zarr", "s3://data/foreign.zarr/a":
        with pytest.raises(InputError, match="is not a converted store"):
            publish_store(foreign_url, 2, overwrite=True)
    with pytest.raises(InputError, match="overlaps the input"):
        check_output(parse_location(url), True, parse_location(f"{url}/part2"))


def test_first_of_two_concurrent_runs_to_finish_is_published():
    url = "s3://data/both.zarr"
    with (
        pytest.raises(DimredError, match="Another run"),
        stage_store(parse_location(url), True, StoreType.CONVERSION) as store,
    ):
        (store / "early").write(b"deleted by the other run")
        publish_store(url, 1)
        zarr.create_group(to_zarr_store(store))
    assert list_keys(url) == get_expected_keys(1)


def test_failed_overwrite_restores_the_old_store(s3):
    url = "s3://data/failed.zarr"
    publish_store(url, 1)
    s3.fault_injector = lambda request, _: 400 if "PUT /data/failed.zarr/part2" in request else None
    with pytest.raises(DimredError, match="returned 400"):
        publish_store(url, 2, overwrite=True)
    assert list_keys(url) == get_expected_keys(1)


@pytest.mark.parametrize("is_overwrite", [False, True])
def test_interrupted_publish_keeps_a_backup_and_allows_a_retry(s3, is_overwrite):
    url = f"s3://data/interrupted{is_overwrite}.zarr"
    if is_overwrite:
        publish_store(url, 1)
    s3.reset()
    last_request = f"PUT /data/interrupted{is_overwrite}.zarr/zarr.json "
    # Simulate a killed run: every request fails, starting with `last_request`.
    s3.fault_injector = lambda *_: 400 if s3.request_counts[last_request] else None
    with suppress(DimredError):
        publish_store(url, 2, overwrite=True)
    s3.reset()
    assert {key for key in list_keys(url) if key[0] != "."} == {"part2/zarr.json"}
    if is_overwrite:
        with pytest.raises(InputError, match="an interrupted run left it in") as caught:
            publish_store(url, 3)
        assert list_keys(
            str(caught.value).split("left it in ")[1].split(")")[0]
        ) == get_expected_keys(1)
    publish_store(url, 3, overwrite=is_overwrite)
    assert list_keys(url) == get_expected_keys(3)


def test_local_run_killed_between_renames_keeps_the_old_store(tmp_path):
    publish_code = """
import os, pathlib, sys, zarr
from dimred_dask.storage.ownership import StoreType
from dimred_dask.storage.atomic_writes import stage_store
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, to: os._exit(9) if path.name == "new" else rename(path, to)
with stage_store(pathlib.Path(sys.argv[1]), True, StoreType.CONVERSION) as store:
    zarr.create_group(store)
"""
    old_store = tmp_path / "old.zarr"
    zarr.create_group(old_store, attributes=CONVERTED_ATTRIBUTES | {"old": True})
    assert subprocess.run([sys.executable, "-c", publish_code, old_store]).returncode == 9
    with stage_store(tmp_path / "other.zarr", False) as store:
        store.mkdir()
    with pytest.raises(InputError, match="already exists"):
        check_output(old_store, False)
    assert zarr.open(old_store, mode="r").attrs["old"]
    assert {path.name for path in tmp_path.iterdir()} == {"old.zarr", "other.zarr"}


def test_sending_credentials_unencrypted_requires_opt_in(s3, remote_input, monkeypatch):
    url, local_model = remote_input
    data = dr.open(url, storage_options=s3.options)
    assert_no_secrets(pickle.dumps(data))
    # The loopback cluster stands in for a remote one.
    monkeypatch.setattr("dimred_dask.execution.credential_transfer._is_private", lambda _: False)
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        address = cluster.scheduler_address
        with pytest.raises(InputError, match="allow_unencrypted_credentials"):
            dr.PCA(3, scheduler=address).fit(data)
        with pytest.raises(InputError, match="allow_unencrypted_credentials"):
            copy.copy(local_model).set_params(scheduler=address).save(
                "s3://data/refused.zarr", storage_options=s3.options
            )
        from_environment = dr.PCA(3, scheduler=address).fit(url)
        permission = {"address": address, "allow_unencrypted_credentials": True}
        permitted = dr.PCA(3, scheduler=permission).fit(data)
        assert not any("credentials" in name for name in cluster.scheduler.worker_plugins)
    for model in from_environment, permitted:
        np.testing.assert_allclose(model.components_, local_model.components_, atol=1e-5)
