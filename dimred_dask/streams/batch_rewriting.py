"""Writes new copies of the batches that a removal changes. Stored files are never modified."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..matrix import ExecutionContext
from ..matrix.inputs import create_matrix
from ..matrix.memory import limit_concurrency
from ..readers.feature_alignment import mark_matched_features
from ..readers.genotypes.variants import AUTOSOME_COUNT, POSITION
from ..readers.stacked_source import Alignment
from ..results.anndata_writer import AnnDataWriter
from ..storage.checksums import write_checksums
from ..storage.labels import Labels
from ..storage.stream_layout import FEATURES_DIRECTORY
from .batches import PendingBatch
from .manifest import Batch, Manifest
from .reader import ROWS_STORE, open_batch_rows, open_rows, read_alignment, read_features
from .row_selection import RowSelection
from .row_subsets import select_rows
from .transaction import remove_directory


def rewrite_batches(
    manifest: Manifest, selection: RowSelection, context: ExecutionContext
) -> Manifest:
    """Write the batches without the rows in `selection`, and return a manifest that lists them."""
    new_alignments = _recompute_alignments(manifest, selection, context)
    next_batch = manifest.next_batch
    replacements: dict[int, Batch | None] = {}
    for batch in (*manifest.batches, *manifest.rolled_back):
        if batch.number not in selection and batch.number not in new_alignments:
            continue
        replacements[batch.number] = None
        kept_indices = _get_kept_indices(batch, selection)
        if not len(kept_indices):
            continue
        rows = select_rows(open_batch_rows(manifest, batch), kept_indices)
        if batch.number in selection:
            rows = replace(rows, features=drop_feature_statistics(rows.features))
        alignment = new_alignments.get(batch.number) or _read_alignment(manifest, batch)
        # The copy takes the name of the original, so no other batch must appear to have it.
        target = replace(manifest, batches=(), rolled_back=(), next_batch=next_batch)
        copy = PendingBatch.from_input(rows, alignment, context).write_batch(target, batch.name)
        replacements[batch.number] = replace(copy, file_digests=batch.file_digests)
        next_batch += 1

    def substitute(batches: Sequence[Batch]) -> tuple[Batch, ...]:
        return tuple(filter(None, (replacements.get(batch.number, batch) for batch in batches)))

    return replace(
        manifest,
        batches=substitute(manifest.batches),
        rolled_back=substitute(manifest.rolled_back),
        next_batch=next_batch,
        deleted_batches=[*manifest.deleted_batches, *replacements],
    )


def _get_kept_indices(batch: Batch, selection: RowSelection) -> np.ndarray:
    return np.delete(np.arange(batch.sample_count), selection.get(batch.number, []))


def _read_alignment(manifest: Manifest, batch: Batch) -> Alignment | None:
    return read_alignment(manifest.get_batch_directory(batch.number))


def _recompute_alignments(
    manifest: Manifest, selection: RowSelection, context: ExecutionContext
) -> dict[int, Alignment]:
    """Return new alignments for the batches whose fill values may be means of removed rows."""
    changes_stream = any(batch.number in selection for batch in manifest.batches)
    first_number = min(selection)
    stale_alignments = {}
    for batch in (*(manifest.batches if changes_stream else ()), *manifest.rolled_back):
        # An append computes the fill values from earlier batches, and a removal from all batches.
        may_be_stale = batch.number > first_number or manifest.deleted_batches
        if may_be_stale and len(_get_kept_indices(batch, selection)):
            alignment = _read_alignment(manifest, batch)
            if alignment is not None and alignment.fill_values.any():
                stale_alignments[batch.number] = alignment
    if not stale_alignments:
        return {}
    means = _compute_observed_means(manifest, selection, context)
    return {
        number: replace(alignment, fill_values=np.where(_mark_present(alignment), 0, means))
        for number, alignment in stale_alignments.items()
    }


def _mark_present(alignment: Alignment) -> np.ndarray:
    return mark_matched_features(alignment.new_indices[:], len(alignment.fill_values))


def _compute_observed_means(
    manifest: Manifest, selection: RowSelection, context: ExecutionContext
) -> np.ndarray:
    """Return the mean of each feature over the remaining rows that have it, or 0 if none has."""
    sums, counts = np.zeros((2, read_features(manifest).size))
    for batch in manifest.batches:
        kept_indices = _get_kept_indices(batch, selection)
        if not len(kept_indices):
            continue
        matrix = create_matrix(context, select_rows(open_rows(manifest, [batch]), kept_indices))
        moments = context.compute_moments(limit_concurrency(context, matrix, "reading it")[0])
        alignment = _read_alignment(manifest, batch)
        batch_counts = moments.count * (1 if alignment is None else _mark_present(alignment))
        sums += batch_counts * moments.mean
        counts += batch_counts
    return sums / np.maximum(counts, 1)


def drop_feature_statistics(features: Labels) -> Labels:
    """Return `features` without the numeric annotations, except those that locate a variant.

    Columns such as scanpy's ``total_counts`` are sums over the rows. Subtracting the remaining rows
    from them would reconstruct a removed row.
    """
    annotations = {
        name: column
        for name, column in features.annotations.items()
        if column[:0].dtype.kind not in "iuf" or name in (POSITION, AUTOSOME_COUNT)
    }
    return replace(features, annotations=annotations)


def write_features(manifest: Manifest) -> str:
    """Store the feature labels of the stream outside any batch, and return their checksum."""
    directory = manifest.path / FEATURES_DIRECTORY
    remove_directory(directory)  # An interrupted writer may have left one.
    features = drop_feature_statistics(read_features(manifest))
    AnnDataWriter(directory / ROWS_STORE, Labels(0), features)
    return write_checksums(directory)
