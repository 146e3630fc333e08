"""Decoding of all files of a stream, without the readers of the package."""

import json

import numpy as np
import pandas as pd
import zarr
from numpy.testing import assert_allclose, assert_array_equal

# These keys change with the time of a commit and with rounding errors. "seal" is the stored key of
# `checksum`, "way" of `min_strategy`, and "way_until" of `retry_row_count`.
VOLATILE_KEYS = {"time", "seal", "crc32", "baseline_checksum", "accuracy", "way", "way_until"}
# The stored `rounding_bounds` and `eigenvalue_bounds` depend on the sequence of operations.
VOLATILE_ARRAYS = "state_rounding", "state_weakest"


def make_frame(values, first_index=0):
    """Return `values` with the sample names donor_0000x, donor_0001x, ... and feature names."""
    row_count, column_count = values.shape
    names = [f"donor_{index:04}x" for index in range(first_index, first_index + row_count)]
    return pd.DataFrame(values, names, [f"gene{index}" for index in range(column_count)])


def decode_stream(path):
    """Return the decoded contents of every file below `path`, keyed by relative path."""
    contents = {}
    chunk_files = set()
    for file in sorted(filter(lambda entry: entry.is_file(), path.rglob("*")), key=_sort_key):
        key = file.relative_to(path).as_posix()
        if file in chunk_files or file.name == "checksums.json":
            continue
        if file.suffix == ".json":
            document = json.loads(file.read_bytes())
            contents[key] = _drop_volatile_keys(document)
            if document.get("node_type") == "array":
                contents[key.removesuffix("/zarr.json")] = zarr.open_array(file.parent)[...]
                chunk_files.update(file.parent.glob("c/**/*"))
        elif file.suffix == ".npz":
            with np.load(file) as archive:
                contents |= {f"{key}/{name}": array for name, array in archive.items()}
        else:
            contents[key] = np.frombuffer(file.read_bytes(), np.uint8)
    return contents


def _sort_key(file):
    return file.name != "zarr.json", file  # An array's metadata precedes its chunks.


def _drop_volatile_keys(value):
    if isinstance(value, list):
        return list(map(_drop_volatile_keys, value))
    if isinstance(value, dict):
        kept_keys = value.keys() - VOLATILE_KEYS
        return {key: _drop_volatile_keys(value[key]) for key in sorted(kept_keys)}
    return value


def find_names(path, names):
    """Return those of `names` that occur in any file name or decoded file below `path`."""
    texts = []
    for key, value in decode_stream(path).items():
        if isinstance(value, np.ndarray):
            value = value.tobytes() if value.dtype == np.uint8 else value.tolist()
        texts += [key, str(value)]
    text = "\n".join(texts)
    return [name for name in names if name in text]


def assert_streams_equal(first_path, second_path):
    """Assert that two streams have the same files, whose contents differ only by rounding."""
    first, second = decode_stream(first_path), decode_stream(second_path)
    assert first.keys() == second.keys()
    for key, value in first.items():
        if not isinstance(value, np.ndarray):
            assert value == second[key], key
        elif value.dtype.kind != "f":
            assert_array_equal(value, second[key], err_msg=key)
        elif not key.endswith(VOLATILE_ARRAYS):
            max_abs = np.abs(value[np.isfinite(value)]).max(initial=0)
            assert_allclose(second[key], value, rtol=0, atol=1e-9 * max_abs, err_msg=key)
