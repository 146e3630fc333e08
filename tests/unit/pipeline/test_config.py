"""Parsing of config files, and overrides with `--set`."""

import pytest

import dimred_dask as dr
from dimred_dask.pipeline.config import parse_job
from dimred_dask.pipeline.config_files import load_job

FULL_CONFIG = """\
task: pca
input: {path: cells.h5ad, layer: counts}
recipe:
  - filter_samples: {min_features: 200}
  - normalize_total: {target_sum: 1e4}
  - log1p
  - variable_features: {n_top: 500, flavor: seurat}
  - scale: {max_value: 10}
n_components: 20
method: auto
tol: 1e-3
compute: {scheduler: threads, memory: 2GB}
output: out/cells_pca.zarr
"""


@pytest.fixture
def load_config(tmp_path):
    """A function that writes `text` to a config file and loads it."""

    def write_and_load(text, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.yaml", overrides)

    return write_and_load


def test_flags_and_config_file_give_the_same_job(load_config, tmp_path):
    raw_config = {
        "input": {"path": [tmp_path / "cells.h5ad"], "layer": "counts"},
        "recipe": "scanpy",
        "min_genes": 200,
        "n_top_genes": 500,
        "k": "20",
        "compute": {"scheduler": "threads", "memory": "2 gb"},
        "output": tmp_path / "out/cells_pca.zarr",
    }
    assert parse_job(raw_config).model_dump() == load_config(FULL_CONFIG).model_dump()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(load_config, encoding):
    windows_text = FULL_CONFIG.replace("\n", "\r\n")
    assert load_config(windows_text, encoding=encoding) == load_config(FULL_CONFIG)


def test_overrides_expand_shorthands(load_config):
    shorthand_config = "input: x.zarr\noutput: y.zarr\nrecipe: scanpy\nmethod: krylov\nk: 5"
    overrides = (
        "input.layer=raw",
        "recipe.scale.max_value=4",
        "method.max_passes=9",
        "n_components=0.5",
    )
    job = load_config(shorthand_config, *overrides, "compute.memory=1GiB")
    assert (job.input.path[0].name, job.input.layer, job.n_components) == ("x.zarr", "raw", 0.5)
    assert (job.recipe.steps[-1].max_value, job.method.max_passes) == (4, 9)
    assert job.compute.memory == 2**30


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("n_components", "n_componets", "unknown key 'n_componets'. Did you mean 'n_components'"),
        ("output", "Output", "Did you mean 'output'"),
        ("memory", "memroy", "compute: unknown key 'memroy'. Did you mean 'memory'"),
        (
            "n_top",
            "ntop",
            "recipe: step 4: variable_features: unknown key 'ntop'. Did you mean 'n_top'",
        ),
        ("layer", "layers", "input: unknown key 'layers'"),
        ("2GB", "1,5GB", "compute: unknown key '5GB'"),
        ("2GB", "2", "memory: 2 bytes .* 2GB"),
        ("task: pca", "task: tsne", "unknown task 'tsne'"),
        ("output: out/cells_pca.zarr", "", "output: this key is required"),
        ("tol: 1e-3", "n_components: 5", "line 11, column 1: not valid YAML: found duplicate key"),
        ("tol: 1e-3", "k: 5", "set only one"),
        ("  - log1p", "\t- log1p", "line 6"),
        ("tol: 1e-3", "tol: !!python/name:os.getcwd ''", "not valid YAML"),
        (FULL_CONFIG, "", "must contain a YAML mapping"),
    ],
)
def test_invalid_config_error_names_the_file_and_the_cause(
    load_config, old_text, new_text, message
):
    with pytest.raises(dr.InputError, match=f"job.yaml.*{message}"):
        load_config(FULL_CONFIG.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "expected key=value"),
        ("sed=1", "Did you mean 'seed'"),
        ("recipe.clip.x=1", "no step"),
    ],
)
def test_invalid_override_is_rejected(load_config, override, message):
    with pytest.raises(dr.InputError, match=message):
        load_config(FULL_CONFIG, override)
