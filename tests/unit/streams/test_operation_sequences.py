"""Random sequences of appends, removals, rollbacks and refits, compared with NumPy.

The environment variable DIMRED_SEQUENCES sets the number of sequences for each type of state.
"""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import (
    allow_approximation,
    assert_models_close,
    compute_reference_pca,
    make_low_rank_matrix,
)
from helpers.streams import find_names, make_frame

COMPONENT_COUNT = 3
FEATURE_COUNT = 40
# Its 13 rows are fewer than the rank of the first version. It discards only noise, whose variance
# is below the tolerance of the test.
TRUNCATING_SKETCH = {"name": "single_pass", "oversampling": 10}
MIN_ROW_COUNT = 8
# Each sequence is a permutation of these, so that even one sequence has every operation.
OPERATIONS = 3 * ["append"] + 2 * ["remove_samples", "rollback"] + ["remove_batch", "refit"]


@dataclass
class StreamMachine:
    """A stream, and the rows that each of its restorable versions must have."""

    stream: dr.Stream
    rng: np.random.Generator
    unused_rows: pd.DataFrame
    versions: dict[int, dict[str, pd.DataFrame]]
    removed_names: list[str]
    variance_tolerance: float

    @property
    def batches(self):
        return self.versions[max(self.versions)]

    @property
    def rows(self):
        return pd.concat(self.batches.values())

    def append(self):
        row_count = self.rng.integers(1, 16)
        rows, self.unused_rows = self.unused_rows[:row_count], self.unused_rows[row_count:]
        change = self.stream.append(rows)
        self.versions[change.version] = self.batches | dict.fromkeys(change.added, rows)

    def refit(self):
        self.versions[self.stream.refit().version] = self.batches

    def rollback(self):
        current_version = max(self.versions)
        target = int(self.rng.integers(1, current_version + 1))
        if target not in self.versions:
            with pytest.raises(dr.InputError, match="cannot restore|no earlier|nothing to roll"):
                self.stream.rollback(target)
            return
        assert self.stream.rollback(target).version == target
        self.versions = {key: value for key, value in self.versions.items() if key <= target}

    def remove_batch(self):
        name = str(self.rng.choice(list(self.batches)))
        if len(self.rows) - len(self.batches[name]) >= MIN_ROW_COUNT:
            self._record_removal(self.stream.remove_batch(name), self.batches[name].index)

    def remove_samples(self):
        names = self.rng.choice(self.rows.index, self.rng.integers(1, 4), replace=False)
        if len(self.rows) - len(names) >= MIN_ROW_COUNT:
            self._record_removal(self.stream.remove_samples(names), names)

    def _record_removal(self, change, names):
        assert sum(change.deleted.values()) == len(names)
        remaining = {key: rows.drop(names, errors="ignore") for key, rows in self.batches.items()}
        self.versions = {
            number: batches
            for number, batches in self.versions.items()
            if not any(rows.index.isin(names).any() for rows in batches.values())
        }
        self.versions[change.version] = {key: rows for key, rows in remaining.items() if len(rows)}
        self.removed_names += list(names)

    def compute_expected_model(self):
        return compute_reference_pca(self.rows / self.rows.std(), COMPONENT_COUNT)

    def check_status(self):
        status = self.stream.status()
        assert [entry["version"] for entry in status["history"]] == list(self.versions)
        expected_counts = [(name, len(rows)) for name, rows in self.batches.items()]
        assert list(status["batches"].items()) == expected_counts
        expected = self.compute_expected_model().explained_variance_
        assert_allclose(status["explained_variance"], expected, self.variance_tolerance)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("DIMRED_SEQUENCES", 1))))
@pytest.mark.parametrize(
    ("method", "state", "tolerance"),
    [("auto", "exact", 1e-9), (TRUNCATING_SKETCH, "sketch", 1e-3)],
    ids=["exact", "sketch"],
)
@allow_approximation
def test_model_is_the_fit_of_the_current_rows(tmp_path, method, state, tolerance, seed):
    rng = np.random.default_rng([seed, len(state)])
    rows = make_frame(make_low_rank_matrix(rng, 100, FEATURE_COUNT) + 100)
    options = {"n_components": COMPONENT_COUNT, "recipe": "standardize", "method": method}
    stream = dr.Stream.init(tmp_path, rows[:12], rows[12:24], **options)
    versions = {1: {"batch1": rows[:12], "batch2": rows[12:24]}}
    machine = StreamMachine(stream, rng, rows[24:], versions, [], tolerance)
    for operation in rng.permutation(OPERATIONS):
        getattr(machine, operation)()
        machine.check_status()
    assert stream.status()["state"] == state
    stream.verify()
    assert not find_names(tmp_path, machine.removed_names)
    snapshot = stream.snapshot()
    assert_models_close(snapshot, machine.compute_expected_model(), 10 * tolerance)
    assert snapshot.sample_names_.tolist() == machine.rows.index.tolist()
