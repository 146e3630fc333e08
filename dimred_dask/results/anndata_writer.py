"""A streaming writer of AnnData's Zarr format, with a checksum on every chunk."""

from typing import Any, Literal

import numpy as np
from zarr.codecs import BloscCodec

from ..readers.genotypes.sample_major import GENOTYPE_ATTRIBUTES
from ..storage.labels import STRING_DTYPE, CategoryColumn, Column, Labels, PlainColumn, as_text
from ..storage.locations import Location
from ..storage.result_group import ColumnRunner, GroupWriter
from ..storage.zarr_arrays import COMPLETE_ATTRIBUTES
from ..storage.zarr_nodes import CRC32C_CODEC, Metadata

_INDEX_KEY = "_index"
_CHUNK_ENTRIES = 1 << 19
_GENOTYPE_CHUNK_BYTES = 1 << 22


def _create_compressors(
    dtype: np.dtype, shuffle: Literal["shuffle", "bitshuffle"]
) -> list[Metadata]:
    blosc = BloscCodec(typesize=dtype.itemsize, cname="lz4", clevel=5, shuffle=shuffle)
    return [blosc.to_dict(), CRC32C_CODEC]


def _make_encoding_attributes(encoding_type: str, version: str = "0.2.0") -> dict[str, Any]:
    return {"encoding-type": encoding_type, "encoding-version": version}


class AnnDataWriter:
    """Create an AnnData store at `path` with `samples` as obs and `features` as var.

    The caller then creates X with one of the methods, and fills it block by block.
    """

    csr_group: GroupWriter  # The group X, which `create_csr` creates.

    def __init__(
        self,
        path: Location,
        samples: Labels,
        features: Labels,
        attributes: dict[str, Any] | None = None,
        runner: ColumnRunner | None = None,
    ) -> None:
        self._root = GroupWriter.create(
            path, (), _make_encoding_attributes("anndata", "0.1.0") | (attributes or {}), runner
        )
        self._shape = len(samples), len(features)
        with self._root.defer_writes():
            self._write_dataframe("obs", samples)
            self._write_dataframe("var", features)

    def create_dense(self, dtype: np.dtype) -> Any:
        """Create and return a dense X."""
        attributes = _make_encoding_attributes("array") | COMPLETE_ATTRIBUTES
        return self._root.create_array("X", ("obs", "var"), self._shape, dtype, **attributes)

    def create_allele_counts(self, dtype: np.dtype) -> Any:
        """Create and return a dense X for allele counts."""
        attributes = _make_encoding_attributes("array") | COMPLETE_ATTRIBUTES | GENOTYPE_ATTRIBUTES
        row_count, column_count = self._shape
        max_chunk_rows = _GENOTYPE_CHUNK_BYTES // dtype.itemsize // column_count
        chunks = max(1, min(row_count, max_chunk_rows)), column_count
        # Bit shuffling suits allele counts, which use only two bits.
        compressors = _create_compressors(dtype, "bitshuffle")
        return self._root.create_array(
            "X", ("obs", "var"), self._shape, dtype, chunks, compressors, **attributes
        )

    def create_csr(
        self, indptr: np.ndarray, index_dtype: np.dtype, value_dtype: np.dtype
    ) -> tuple[Any, Any]:
        """Create X in CSR format, and return its `indices` and `data` arrays."""
        attributes = _make_encoding_attributes("csr_matrix", "0.1.0") | {"shape": list(self._shape)}
        self.csr_group = group = self._root.create_subgroup("X", attributes)
        nnz = int(indptr[-1])
        group.write_array("indptr", ("pointer",), indptr)
        chunks = (max(1, min(nnz, _CHUNK_ENTRIES)),)
        indices, values = (
            group.create_array(
                name,
                ("entry",),
                (nnz,),
                dtype,
                chunks,
                # 16-bit integers stay uncompressed: decompression would cost more than it saves.
                [CRC32C_CODEC] if dtype.itemsize <= 2 else _create_compressors(dtype, "shuffle"),
                **COMPLETE_ATTRIBUTES,
            )
            for name, dtype in (("indices", index_dtype), ("data", value_dtype))
        )
        return indices, values

    def _write_dataframe(self, dim: str, labels: Labels) -> None:
        group = self._root.create_subgroup(dim, reserved=[_INDEX_KEY])
        keys = {name: group.reserve_key(name, dim) for name in labels.annotations}
        layout_attributes = {"_index": _INDEX_KEY, "column-order": list(keys.values())}
        # AnnData requires an index, so `named` records whether it holds identifiers or positions.
        group.update_attributes(
            _make_encoding_attributes("dataframe")
            | layout_attributes
            | {"named": labels.identifiers is not None}
        )
        _write_column(group, _INDEX_KEY, dim, labels, PlainColumn(labels.coordinate, is_text=True))
        for name, column in labels.annotations.items():
            _write_column(group, keys[name], dim, labels, column, long_name=name)


def _write_column(
    group: GroupWriter, key: str, dim: str, labels: Labels, column: Column, **attrs: Any
) -> None:
    if isinstance(column, CategoryColumn):
        column_group = group.create_subgroup(
            key, _make_encoding_attributes("categorical") | {"ordered": False} | attrs
        )
        _write_column(column_group, "codes", dim, labels, column.codes)
        categories = as_text(column.categories)
        column_group.write_array(
            "categories", ("category",), categories, **_make_encoding_attributes("string-array")
        )
    else:
        encoding_type = "string-array" if column[:0].dtype == STRING_DTYPE else "array"
        group.write_column(
            key, dim, labels, column, **_make_encoding_attributes(encoding_type), **attrs
        )
