"""Listing of the members and chunks of Zarr nodes, also in stores that cannot list their keys."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, ObjectStore

_MAX_CONCURRENT_REQUESTS = 32


def can_list_keys(store: Any) -> bool:
    """Return whether `store` can list its keys. `supports_listing` is wrongly True for HTTP."""
    if isinstance(store, ObjectStore):
        return type(store.store).__name__ != "HTTPStore"
    if isinstance(store, FsspecStore):
        return not store.path.startswith(("http://", "https://"))
    return store.supports_listing


def list_zarr_members(group: Any) -> list[str]:
    """Return the sorted names of the members of a Zarr `group`.

    In a store that cannot list its keys, they come from the root's consolidated metadata. If there
    is none, the list is empty.
    """
    if not isinstance(group, zarr.Group) or can_list_keys(group.store):
        return sorted(group)
    root = zarr.open_group(group.store, mode="r", zarr_format=group.metadata.zarr_format)
    if root.metadata.consolidated_metadata is None:
        return []
    consolidated_group = root.get(group.path) if group.path else root
    return sorted(consolidated_group) if isinstance(consolidated_group, zarr.Group) else []


def find_absent_keys(array: Any, keys: Iterable[str]) -> Iterator[str]:
    """Yield those of the chunk `keys` that `array` lacks, with one request for each."""

    async def check_keys(batch: tuple[str, ...]) -> list[bool]:
        return await asyncio.gather(*((array.store_path / key).exists() for key in batch))

    for batch in batched(keys, _MAX_CONCURRENT_REQUESTS, strict=False):
        is_present = sync(check_keys(batch))
        yield from (key for key, exists in zip(batch, is_present, strict=True) if not exists)
