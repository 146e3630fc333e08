"""Secrets are in no message, repr or pickle. Every URL here has a loopback endpoint."""

import copy
import pickle
import traceback
from pathlib import Path
from unittest import mock

import pytest
import typer
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import dimred_dask as dr
from dimred_dask.execution import ExecutionConfig
from dimred_dask.execution.credential_transfer import check_encrypted
from dimred_dask.pipeline.config_files import load_job
from dimred_dask.pipeline.usage_errors import RedactingGroup
from dimred_dask.storage import credentials
from dimred_dask.storage.locations import parse_location
from helpers.object_storage import clear_aws_environment

SECRET = "Dummy/Secret9"
ENDPOINT = "http://127.0.0.1:1"
OPTIONS = f"{{access_key_id: DUMMY, secret_access_key: {SECRET}, endpoint: '{ENDPOINT}'}}"
SCHEDULER = {"cluster": "LocalCluster", "options": {"n_workers": 1, "env": {"ANY": SECRET}}}


def format_exception_chain(error):
    """Include the context that `raise ... from None` hides from the traceback."""
    messages = traceback.format_exception(error)
    while error.__context__:
        error = error.__context__
        messages.append(str(error))
    return "".join(messages)


@pytest.mark.parametrize(
    ("config_text", "override"),
    [
        (f"input:\n- path: s3://bucket/x.zarr\n  storage_options: {OPTIONS}", "k=2"),
        (f"k:\n  storage_options: {OPTIONS}", "seed=2"),
        (f"task: {OPTIONS}", "k=2"),
        (f"method: [{OPTIONS}]", "k=2"),
        (f"recipe: [[{OPTIONS}]]", "k=2"),
        (f"compute: {{secret_access_key:{SECRET}}}", "k=2"),
        (f"compute: {{scheduler: {{cluster: LocalCluster, options: {SECRET}}}}}", "k=2"),
        (f"compute: {{memory: 'http://user:{SECRET}@127.0.0.1:1/x'}}", "k=2"),
        (f"tol: 'http://127.0.0.1:1/x?signature={SECRET}'", "k=2"),
        (f"storage_options: {{secret: *{SECRET} }}", "k=2"),
        (f"storage_options: {{secret: !{SECRET} }}", "k=2"),
        (f"storage_options: {{secret: !!int {SECRET}}}", "k=2"),
        (f"storage_options: {{secret: !!bool {SECRET}}}", "k=2"),
        (f"storage_options: {{secret: {SECRET}, secret: {SECRET}}}", "k=2"),
        ("k: 2", f"storage_option.secret=[{SECRET}"),
        ("k: 2", f"compute.scheduler.options.env={{ANY: {SECRET}"),
        ("k: 2", f"storage_options.secret:{SECRET}"),
    ],
)
def test_config_error_has_no_secret(tmp_path, config_text, override):
    (tmp_path / "job.yaml").write_text(f"output: out.zarr\n{config_text}\n")
    with pytest.raises(dr.InputError) as caught:
        load_job(tmp_path / "job.yaml", [override])
    assert "secret9" not in format_exception_chain(caught.value).lower()


@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.RandomProjection])
def test_cluster_options_are_cloned_but_not_printed_or_pickled(estimator_class):
    estimator = estimator_class(2, scheduler=SCHEDULER)
    pipeline = make_pipeline(estimator)
    compute = ExecutionConfig.parse({"scheduler": SCHEDULER})
    for container in estimator, pipeline, compute, estimator.get_params():
        assert SECRET not in repr(container)
        assert SECRET.encode() not in pickle.dumps(container)
    assert SECRET not in pipeline._repr_html_()
    assert clone(estimator).scheduler == copy.deepcopy(estimator).scheduler == SCHEDULER
    assert pickle.loads(pickle.dumps(estimator)).scheduler["options"] == {"n_workers": 1}


def test_url_unpickled_in_another_process_requires_environment_credentials(monkeypatch):
    clear_aws_environment(monkeypatch)
    url = parse_location(f"s3://DUMMY:{SECRET}@bucket/x.zarr", {"endpoint": ENDPOINT})
    pickled_url = pickle.dumps(url)
    assert SECRET.encode() not in pickled_url
    assert dict(pickle.loads(pickled_url).bucket.options)["secret_access_key"] == SECRET

    with mock.patch.dict(credentials._options_by_token, clear=True):  # As in another process.
        with pytest.raises(dr.InputError, match="a pickle omits them"):
            pickle.loads(pickled_url).exists()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        assert dict(pickle.loads(pickled_url).bucket.options) == {"endpoint": ENDPOINT}


def test_only_encrypted_or_loopback_addresses_get_credentials():
    """The addresses are only parsed: no connection is made."""
    private_addresses = ["tcp://127.0.0.1:1", "tcp://[::1]:1", "tcp://localhost:1"]
    private_addresses += ["tls://node.invalid:1", "inproc://192.0.2.1/1/1"]
    check_encrypted(private_addresses)
    for address in "tcp://192.0.2.1:1", "tcp://127.0.0.1.invalid:1", "ws://node.invalid:1":
        with pytest.raises(dr.InputError, match="allow_unencrypted_credentials"):
            check_encrypted([*private_addresses, address])


def test_usage_error_is_redacted(capsys):
    app = typer.Typer(cls=RedactingGroup, callback=lambda: None, rich_markup_mode=None)
    app.command("run")(lambda: None)
    with pytest.raises(SystemExit):
        app(["run", f"http://user:{SECRET}@127.0.0.1:1/x"])
    assert "(http://***@127.0.0.1:1/x)" in capsys.readouterr().err


def test_scratch_url_is_not_echoed(invoke_cli):
    Path("job.yaml").write_text("{input: x.npy, output: out.zarr}")
    completed = invoke_cli("run", "job.yaml", "--scratch", f"http://user:{SECRET}@127.0.0.1:1/x")
    assert completed.returncode == 2
    assert SECRET not in completed.stderr
