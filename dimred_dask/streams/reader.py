"""Opens the stored batches of a stream as one matrix."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..decomposition.model import Model
from ..errors import InputError
from ..preprocessing.regression import RegressOut
from ..readers import anndata
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.options import OpenOptions
from ..readers.stacked_source import (
    Alignment,
    StackMember,
    restrict_to_shared_features,
    stack_members,
)
from ..storage.checksums import check_integrity
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels
from ..storage.result_group import GroupWriter
from ..storage.stored_array import translate_read_errors
from ..storage.stream_layout import FEATURES_DIRECTORY
from ..storage.zarr_arrays import ZarrArray, open_zarr
from ..stored_fields import decode_fields, encode_fields
from .manifest import Batch, Manifest

# The Zarr stores in a batch directory.
ROWS_STORE = "rows.zarr"
_ALIGNMENT_STORE = "alignment.zarr"

_BATCH_ANNOTATION = "stream_batch"


def open_rows(
    manifest: Manifest,
    batches: Sequence[Batch] | None = None,
    *,
    shared_features_only: bool = False,
    name: str | None = None,
) -> LabeledMatrix:
    """Open stored batches as one matrix, aligned to the features of the stream.

    Parameters
    ----------
    manifest
        The stream version to read.
    batches
        The batches to concatenate. The default is all of them.
    shared_features_only
        Whether to drop the features that some batch lacks, instead of filling them in. Genotypes
        keep all variants, because an absent variant is a missing call and needs no fill value.
    name
        The name of the matrix in messages. The default is the path of the stream.
    """
    if batches is None:
        batches = manifest.batches
    members = [_open_batch(manifest, batch, with_labels=True) for batch in batches]
    features = read_features(manifest)
    notes = []
    if shared_features_only and not manifest.genotypes:
        total_count = features.size
        members, features = restrict_to_shared_features(members, features)
        dropped_count = total_count - features.size
        if dropped_count:
            notes.append(f"{dropped_count:,} features are not in every batch, and are excluded.")
    rows = stack_members(name or str(manifest.path), members, features, _BATCH_ANNOTATION)
    # The first batch defines the features, so it is part of the fingerprint of every subset.
    directories = dict.fromkeys(
        manifest.get_batch_directory(batch.number) for batch in (manifest.batches[0], *batches)
    )
    return replace(
        rows,
        paths=(manifest.path.resolve(),),
        notes=tuple(notes),
        fingerprinter=Fingerprinter.from_locations(*directories).with_context(
            *batches, features.size
        ),
    )


def open_update_rows(
    manifest: Manifest, batches: Sequence[Batch], model: Model, name: str
) -> LabeledMatrix:
    """Open `batches` like `open_rows`, but faster, without labels unless `model` needs them."""
    if model.recipe.has_step(RegressOut):  # It reads its covariates from the sample annotations.
        return open_rows(manifest, batches, name=name)
    members = [_open_batch(manifest, batch, with_labels=False) for batch in batches]
    return stack_members(name, members, Labels(model.input_feature_count), _BATCH_ANNOTATION)


def open_batch_rows(manifest: Manifest, batch: Batch) -> LabeledMatrix:
    """Open one batch with the features that it was stored with."""
    data = _open_batch(manifest, batch, with_labels=True).data
    return replace(data, features=read_labels(manifest.get_batch_directory(batch.number), "var"))


def read_labels(directory: Path, axis_key: str) -> Labels:
    """Return the lazy "obs" or "var" labels of the store in `directory`."""
    store_path = directory / ROWS_STORE
    with translate_read_errors(store_path):
        group = open_zarr(store_path)[axis_key]
        return anndata.open_stored_labels(f"{store_path}/{axis_key}", group)


def read_stored_dtype(directory: Path) -> np.dtype:
    """Return the type in which the values of the batch in `directory` are stored."""
    store_path = directory / ROWS_STORE
    with translate_read_errors(store_path):
        node = open_zarr(store_path)["X"]
        return anndata.open_stored_source(f"{store_path}/X", node, is_transposed=False).dtype


def has_absent_features(manifest: Manifest) -> bool:
    """Return whether `shared_features_only` drops any feature. Only the alignments are read."""
    if manifest.genotypes:
        return False
    alignments = (
        read_alignment(manifest.get_batch_directory(batch.number)) for batch in manifest.batches
    )
    return any(
        np.count_nonzero(alignment.new_indices[:] >= 0) < len(alignment.fill_values)
        for alignment in alignments
        if alignment is not None
    )


def read_features(manifest: Manifest) -> Labels:
    """Return the feature labels of the stream: those of its first batch that had feature names."""
    if manifest.features_checksum is not None:
        directory = manifest.path / FEATURES_DIRECTORY
        check_integrity(directory, manifest.features_checksum, "Restore it from a backup.")
        return read_labels(directory, "var")
    batch = find_feature_batch(manifest) or manifest.batches[-1]
    return read_labels(manifest.get_batch_directory(batch.number), "var")


def find_feature_batch(manifest: Manifest) -> Batch | None:
    """Return the first batch that has feature names, or None."""
    for batch in manifest.batches:
        if read_labels(manifest.get_batch_directory(batch.number), "var").identifiers is not None:
            return batch
    return None


def _open_batch(manifest: Manifest, batch: Batch, with_labels: bool) -> StackMember:
    directory = manifest.get_batch_directory(batch.number)
    remedy = (
        f"Batch {batch.name} is corrupt. Restore its directory from a backup, or delete it with "
        "`dimred stream remove --batch` and append the rows again."
    )
    check_integrity(directory, batch.checksum, remedy)
    store_path = directory / ROWS_STORE
    group = open_zarr(store_path)
    source = anndata.open_stored_source(f"{store_path}/X", group["X"], is_transposed=False)
    source = source.with_dtype(np.dtype(batch.dtype))
    samples = anndata.open_stored_labels(f"{store_path}/obs", group["obs"]) if with_labels else None
    return StackMember(
        batch.name, LabeledMatrix.from_source(source, samples), read_alignment(directory)
    )


def write_alignment(batch_directory: Path, alignment: Alignment) -> None:
    """Store each field of `alignment` that is not None as an array."""
    group = GroupWriter.create(batch_directory / _ALIGNMENT_STORE, ())
    for name, values in encode_fields(alignment).items():
        if values is not None:
            group.write_array(name, (f"{name}_entry",), values)


def read_alignment(batch_directory: Path) -> Alignment | None:
    """Return the stored alignment of a batch, or None if it has the features of the stream."""
    store_path = batch_directory / _ALIGNMENT_STORE
    if not store_path.exists():
        return None
    arrays = open_zarr(store_path).arrays()
    return decode_fields(
        Alignment, {key: ZarrArray(f"{store_path}/{key}", array)[:] for key, array in arrays}
    )


def open_stream(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open the stream at `path` as an input."""
    options.check_no_layer(path)
    if options.is_transposed:
        raise InputError(
            f"{path} is a stream, whose samples are its rows. Omit --samples (samples=)."
        )
    return open_rows(Manifest.read(path), shared_features_only=True)
