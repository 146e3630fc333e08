"""Run each notebook in a Jupyter kernel, and verify the claims in its text."""

import os
from pathlib import Path
from textwrap import dedent

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))

# %reset also deletes `__spec__`, which multiprocessing needs to start a worker.
RESET_CODE = "%reset -f\n__spec__ = None"

# Code that runs after the last cell of each notebook, in the notebook's namespace.
NOTEBOOK_ASSERTIONS = {
    "bulk": """
        import numpy as np

        assert abs(np.corrcoef(np.asarray(raw_model.scores_)[:, 0], depth)[0, 1]) > 0.5
        assert np.sort(raw_model.components_[0] ** 2)[-5:].sum() > 0.8
        pc1_groups = result.scores.sel(component=1).to_pandas().groupby(result.condition.values)
        assert pc1_groups.min().max() > pc1_groups.max().min()
        assert model.explained_variance_[0] > 5 * model.explained_variance_[1]
        assert (mean_cpm.max(axis=1) > 4 * mean_cpm.min(axis=1)).all()
    """,
    "cluster": """
        assert model.report_["ran_on"] == "2 Dask workers" != threaded_model.report_["ran_on"]
        assert result.scores.shape == (20_000, 10)
        assert difference < 1e-5
        assert not cluster.workers
    """,
    "genotypes": """
        assert model.n_samples_ == 300
        variant_counts = {step["name"]: step["features"] for step in model.report_["steps"]}
        assert variant_counts["ld_prune"] < variant_counts["filter_variants"]
        assert variant_counts["filter_variants"] < variant_counts["autosomes"]
        assert not model.report_.get("regions")
        assert std_ratios.plain.mean() < 0.7
        assert abs(1 - std_ratios.corrected.mean()) < (1 - std_ratios.plain.mean()) / 2
        assert np.allclose(scores["corrected"][in_panel], scores["plain"][in_panel], atol=0.5)
    """,
    "low_rank": """
        discarded_values = np.linalg.svd(image, compute_uv=False)[20:]
        assert np.isclose(errors[20], np.linalg.norm(discarded_values) / np.linalg.norm(image))
        assert errors[5] > errors[20] > errors[60]
        assert rating_model.singular_values_[2] > 2 * rating_model.singular_values_[3]
        assert rmse["rank 3"] < 0.6 * rmse["film mean"]
        assert no_shared_word[same_topic].mean() > 0.3
        assert mean_similarity["same topic"] > 0.8
        assert mean_similarity["different topics"] < 0.3
    """,
    "methods": """
        assert relative_errors.gram[relative_errors.index < 1e-9].min() > 0.1
        assert relative_errors[["tsqr", "auto"]].max(axis=None) < 1e-4
        assert models["auto"].report_["method"] == "tsqr"

        classical, modified, givens, householder = orthogonality_loss.loc[1e8]
        assert classical > 1e4 * modified > 1e8 * max(givens, householder)
        assert orthogonality_loss.iloc[:, 2:].max(axis=None) < 1e-13

        assert randomized_errors.is_monotonic_decreasing
        assert randomized_errors[1] > 0.1
        stage_names = [stage["name"].lower() for stage in krylov.report_["stages"]]
        assert sum("krylov" in name for name in stage_names) == krylov_pass_count, stage_names
        assert compute_max_error(krylov) < randomized_errors[krylov_pass_count] / 10

        stage0_times = [time for step, time in start_times.items() if step.stage == 0]
        stage1_times = [time for step, time in start_times.items() if step.stage == 1]
        assert min(stage1_times) < max(stage0_times)

        sampling_errors = sampling_results.error.values
        assert np.allclose(sampling_errors[:-1] / sampling_errors[1:], 2, rtol=0.3)
        assert sampling_results["fraction of products"].is_monotonic_increasing

        assert abs(ratios[required_dimension] - 1).max() < 0.3
        assert (abs(ratios[required_dimension // 10] - 1) > 0.3).mean() > 0.05
    """,
    "single_cell": """
        from sklearn.metrics import adjusted_rand_score

        assert adjusted_rand_score(cell_type, clusters) > 0.99
        is_rare_type = cell_type == 5
        assert adjusted_rand_score(is_rare_type, clusters == clusters[is_rare_type][0]) > 0.95
        assert np.array_equal(component_indices, np.flatnonzero(associations.loc["type"] > 0.5))
        assert len(component_indices) == 5
        assert "marker" in adata.var_names[abs(adata.varm["PCs"][:, 0]).argmax()]
        assert (adata.X.toarray() == counts).all()
    """,
    "streaming": """
        assert max(drift, key=lambda week: drift[week]["turn"]) == 5
        assert min(drift, key=lambda week: drift[week]["explained"]) == 5
        assert difference < 1e-10
        assert restored_model.n_samples_ == 1200
        assert np.allclose(incremental_model.components_, restored_model.components_)
    """,
}


@pytest.fixture(scope="module")
def kernel_directory(tmp_path_factory):
    """The working directory and the temporary directory of the kernel."""
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="module")
def notebook_client(kernel_directory):
    """A client with one kernel for all notebooks, so that libraries are imported only once."""
    client = NotebookClient(new_notebook(), timeout=300)
    environment = os.environ | {
        "TMPDIR": str(kernel_directory),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    with client.setup_kernel(cwd=kernel_directory, env=environment):
        yield client


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.long
def test_notebook_results_match_its_text(notebook_client, kernel_directory, path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    has_saved_output = any(cell.outputs or cell.execution_count for cell in code_cells)
    assert not has_saved_output, f"Clear the outputs of {path.name}."

    assertion_cell = new_code_cell(dedent(NOTEBOOK_ASSERTIONS[path.stem]))
    reset_cell = new_code_cell(RESET_CODE)
    notebook.cells = [*code_cells, assertion_cell, reset_cell]
    notebook_client.nb = notebook
    try:
        for index, cell in enumerate(notebook.cells[:-1]):
            notebook_client.execute_cell(cell, index)
    finally:
        # An open table keeps its parsed copy on disk until it is garbage collected.
        notebook_client.execute_cell(reset_cell, len(notebook.cells) - 1)

    outputs = [output for cell in code_cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if "DimredWarning" in output.get("text", "")]
    assert not [file for file in kernel_directory.rglob("*") if file.is_file()]


def test_every_notebook_has_assertions():
    assert sorted(NOTEBOOK_ASSERTIONS) == [path.stem for path in NOTEBOOKS]
