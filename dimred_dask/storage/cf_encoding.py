"""Packed and masked values, by sections 2.5.1 and 8.1 of the CF conventions.

xarray and netCDF write them to Zarr and HDF5, whose own libraries return the stored numbers.
"""

import base64
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from .stored_array import Region, RegionReader, StoredArray

# NC_FILL_DOUBLE in netcdf.h. It marks unwritten floats of a variable that has no _FillValue.
_NETCDF_FLOAT_FILL = 9.9692099683868690e36


@dataclass(frozen=True)
class CfEncoding:
    """The packing and missing values of a variable. The default leaves values unchanged."""

    scale_factor: float = 1.0
    add_offset: float = 0.0
    # The missing-value sentinels before unpacking. NaN needs no decoding, and is omitted.
    missing_values: tuple[float, ...] = ()
    integer_kind: str | None = None  # "u" or "i", if _Unsigned overrides the stored type.

    @classmethod
    def from_attributes(
        cls, name: str, attributes: Mapping[str, Any], dtype: np.dtype, sentinels: tuple = ()
    ) -> CfEncoding:
        """Parse the CF `attributes` of the array `name`.

        `sentinels` are missing values that the format declares outside the attributes.
        """
        if dtype.kind not in "iuf":
            return cls()
        scale_factor = _parse_scalar(name, attributes, "scale_factor", 1.0)
        add_offset = _parse_scalar(name, attributes, "add_offset", 0.0)
        for key in "_FillValue", "missing_value":
            sentinels += _parse_numbers(name, attributes, key)
        unsigned = str(np.asarray(attributes.get("_Unsigned", "")).astype(str)).lower()
        integer_kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, unsigned))
        missing_values = tuple(sentinel for sentinel in sentinels if not math.isnan(sentinel))
        return cls(scale_factor, add_offset, missing_values, integer_kind)

    @classmethod
    def from_node(cls, name: str, node: Any) -> CfEncoding:
        """Return the encoding of a Zarr array or an HDF5 dataset."""
        dtype = np.dtype(node.dtype)
        is_sentinel = False
        if dtype.kind in "iuf" and hasattr(node, "fillvalue"):
            fill_value = node.fillvalue
            is_sentinel = math.isclose(fill_value, _NETCDF_FLOAT_FILL, rel_tol=1e-6)
        elif dtype.kind in "iuf":
            # In Zarr format 2, xarray stores _FillValue as the array's fill value.
            fill_value = node.fill_value
            is_xarray = node.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in node.attrs
            is_sentinel = is_xarray and fill_value is not None
        sentinels = (fill_value.item(),) if is_sentinel else ()
        return cls.from_attributes(name, node.attrs, dtype, sentinels)

    @property
    def is_identity(self) -> bool:
        return self == CfEncoding()

    @property
    def is_packed(self) -> bool:
        return self.scale_factor != 1 or self.add_offset != 0 or self.integer_kind is not None

    def find_missing(self, stored: np.ndarray) -> np.ndarray:
        """Return the mask of the `stored` values that are marked as missing."""
        is_missing = np.zeros(stored.shape, bool)
        with np.errstate(over="ignore"):  # A sentinel may be beyond the range of float32.
            for sentinel in self.missing_values:
                is_missing |= stored == sentinel
        return is_missing

    def unpack(self, stored: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write `stored * scale_factor + add_offset` to `out`, and return `out`."""
        if self.integer_kind and stored.dtype.kind in "iu":
            stored = stored.astype(f"{self.integer_kind}{stored.itemsize}")
        np.multiply(stored, self.scale_factor, out=out, dtype=np.float64)
        out += self.add_offset
        return out

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return the values as a new float64 array, with NaN where they are missing."""
        values = self.unpack(stored, np.empty(stored.shape))
        values[self.find_missing(stored)] = np.nan
        return values


def _parse_numbers(name: str, attributes: Mapping[str, Any], key: str) -> tuple[float, ...]:
    """Return the numbers in the attribute `key`, or an empty tuple if it is absent.

    netCDF stores a scalar as a vector, and xarray encodes a float _FillValue in Zarr 3 as base64.
    """
    value = attributes.get(key)
    if value is None:
        return ()
    try:
        if isinstance(value, str) and value.endswith("="):
            value = np.frombuffer(base64.b64decode(value), "<f8")
        numbers = np.ravel(value)
        return tuple((numbers if numbers.dtype.kind in "iu" else numbers.astype(float)).tolist())
    except TypeError, ValueError:
        raise InputError(
            f"{name} has the attribute {key}={value!r}, which is not a number. "
            "Correct or remove it."
        ) from None


def _parse_scalar(name: str, attributes: Mapping[str, Any], key: str, default: float) -> float:
    numbers = _parse_numbers(name, attributes, key) or (default,)
    if len(numbers) > 1 or not math.isfinite(numbers[0]):
        raise InputError(
            f"{name} has the attribute {key}={attributes[key]!r}, which is not one finite number. "
            "Correct or remove it."
        )
    return numbers[0]


class DecodedArray(StoredArray):
    """The values that `array` encodes. Reading a missing one raises `InputError`."""

    def __init__(self, array: StoredArray, encoding: CfEncoding) -> None:
        self.name = array.name
        self.shape = array.shape
        self.chunks = array.chunks
        self.dtype = np.dtype(np.float64) if encoding.is_packed else array.dtype
        self._array = array
        self._encoding = encoding

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._encoding.decode(self._array[rows]).astype(self.dtype, copy=False)

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        is_packed = self._encoding.is_packed
        with self._array.open_reader() as read_stored:

            def read_decoded(region: Region, out: np.ndarray) -> np.ndarray:
                buffer = np.empty(out.shape, self._array.dtype) if is_packed else out
                stored = read_stored(region, buffer)
                self._check_no_missing(region, stored)
                return self._encoding.unpack(stored, out) if is_packed else stored

            yield read_decoded

    def _check_no_missing(self, region: Region, stored: np.ndarray) -> None:
        is_missing = self._encoding.find_missing(stored)
        if is_missing.any():
            offsets = np.unravel_index(is_missing.argmax(), stored.shape)
            location = ", ".join(
                f"{axis} {axis_slice.start + offset}"
                for axis, axis_slice, offset in zip(
                    ("row", "column"), region, offsets, strict=False
                )
            )
            raise InputError(
                f"{self.name} contains a missing value (NaN) at {location} (counting from 0): "
                f"{stored[offsets]} is its _FillValue or missing_value. Remove or fill in such "
                "values."
            )

    def count_unwritten_chunks(self) -> int:
        return self._array.count_unwritten_chunks()
