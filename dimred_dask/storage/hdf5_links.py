"""HDF5 objects whose values are in other files. HDF5 reads some absent ones as the fill value."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from ..errors import InputError

_MAX_NESTING_DEPTH = 8  # The nesting limit of virtual datasets, which also detects cycles.


def check_link(name: str, group: Any, key: str) -> None:
    """Raise `InputError` if `key` in `group` is an external link with a missing target."""
    link = group.get(key, getlink=True) if isinstance(group, h5py.Group) else None
    if isinstance(link, h5py.ExternalLink) and group.get(key) is None:
        raise _make_missing_error(f"{name}/{key}", f"{link.path} in {link.filename}")


def find_source_files(name: str, dataset: Any, depth: int = 0) -> Iterator[Path]:
    """Yield the other files that hold values of `dataset`. Raise `InputError` if one is absent."""
    if dataset.external:
        yield from _find_raw_files(name, dataset)
    if not dataset.is_virtual:
        return
    if depth > _MAX_NESTING_DEPTH:
        raise InputError(
            f"{name} has virtual datasets nested more than {_MAX_NESTING_DEPTH} deep. Write it as "
            "an ordinary dataset."
        )
    for mapping in dataset.virtual_sources():
        key = mapping.dset_name.replace("%%", "%")
        path = _resolve_virtual_path(mapping.file_name, Path(dataset.file.filename))
        if path is None:
            raise _make_missing_error(name, mapping.file_name)
        # Read-only, as HDF5 opens it. A second handle of an open file must have the same mode.
        is_same_file = path == Path(dataset.file.filename)
        with h5py.File(path, dataset.file.mode if is_same_file else "r") as file:
            source = file.get(key)
            if not isinstance(source, h5py.Dataset):
                raise _make_missing_error(name, f"{key} in {path}")
            if not _covers_mapping(source, mapping):
                raise InputError(
                    f"{name} is a virtual dataset that maps more values than {key} in {path} "
                    f"has, with its shape {source.shape}. Restore that file."
                )
            yield path
            yield from find_source_files(name, source, depth + 1)


def count_mapped_values(dataset: Any) -> int:
    """Return the number of values that the mappings of a virtual dataset select."""
    return sum(_count_selected(mapping.vspace) for mapping in dataset.virtual_sources())


def _count_selected(space: Any) -> int:
    """Return the size of the selection in `space`, or of the whole extent if it is unlimited."""
    return space.get_simple_extent_npoints() if _is_unlimited(space) else space.get_select_npoints()


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*count, *block)


def _covers_mapping(source: Any, mapping: Any) -> bool:
    if _is_unlimited(mapping.vspace):
        return True
    if mapping.src_space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return source.size >= mapping.vspace.get_select_npoints()
    _, last_index = mapping.src_space.get_select_bounds()
    return all(index < length for index, length in zip(last_index, source.shape, strict=False))


def _resolve_virtual_path(file_name: str, parent_file: Path) -> Path | None:
    """Find a source file, in the search order that the documentation of H5Pset_virtual gives."""
    if file_name == ".":
        return parent_file
    path = Path(file_name.replace("%%", "%"))
    if path.is_absolute():
        if path.is_file():
            return path
        path = Path(path.name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(parent_file.parent))
    directories = [Path(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    candidates = (directory / path for directory in (*directories, parent_file.parent, Path.cwd()))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _find_raw_files(name: str, dataset: Any) -> Iterator[Path]:
    """Yield the files of external storage. HDF5 reads zeros past the end of a truncated one."""
    directory = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()))
    remaining_bytes = dataset.nbytes
    for file_name, offset, reserved_bytes in dataset.external:
        path = directory / file_name
        used_bytes = min(reserved_bytes, remaining_bytes)
        remaining_bytes -= used_bytes
        if used_bytes and (not path.is_file() or path.stat().st_size < offset + used_bytes):
            raise _make_missing_error(name, f"bytes {offset} to {offset + used_bytes} of {path}")
        yield path


def _make_missing_error(name: str, source: str) -> InputError:
    return InputError(
        f"{name} takes its values from {source}, which is missing. Copy that source along with "
        "the file."
    )
