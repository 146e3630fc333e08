"""A Zarr store for object storage.

Zarr's `ObjectStore` is unsuitable: its repr contains credentials, it treats a missing bucket as a
missing chunk, and it would send the client's environment to the workers.
"""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from ..errors import InputError
from .directory_store import METADATA_NAMES, DirectoryStore
from .locations import Location, Url


def to_zarr_store(location: Location, read_only: bool = False) -> Any:
    """Return the `store` argument of Zarr's functions for `location`."""
    if isinstance(location, Url):
        return RemoteStore(location, read_only)
    # A result that is converted to a Dataset is written to a `MemoryStore`.
    return DirectoryStore(location, read_only=read_only) if isinstance(location, Path) else location


def create_missing_chunk_error(name: object) -> InputError:
    """Return the error to raise for the absent chunk `name`."""
    return InputError(f"{name} is missing. Restore the store from a copy.")


class RemoteStore(Store):
    """The Zarr store at `root`. With `is_complete`, reading an absent key raises `InputError`."""

    supports_writes = supports_deletes = True

    def __init__(self, root: Url, read_only: bool = False, is_complete: bool = False) -> None:
        super().__init__(read_only=read_only)
        self.root = root
        self._is_complete = is_complete

    @property
    def supports_listing(self) -> bool:
        return not self.root.bucket.is_http

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self.root == other.root

    def __repr__(self) -> str:
        return str(self.root)

    def with_read_only(self, read_only: bool = False) -> RemoteStore:
        return RemoteStore(self.root, read_only, self._is_complete)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        url = self.root / key

        def fetch_bytes(client: Any) -> Any:
            options = {"range": _convert_byte_range(client, url, byte_range)} if byte_range else {}
            return client.get(url.key, options=options).bytes()

        try:
            content = await asyncio.to_thread(url.send_request, fetch_bytes)
        except InputError:
            # Zarr requests the metadata files of both formats. A server that forbids listing
            # answers "forbidden" for the absent ones.
            if self.supports_listing or url.name not in METADATA_NAMES:
                raise
            content = None
        if content is None and self._is_complete:
            raise create_missing_chunk_error(url)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return await asyncio.gather(
            *(self.get(key, prototype, byte_range) for key, byte_range in key_ranges)
        )

    async def exists(self, key: str) -> bool:
        url = self.root / key
        metadata = await asyncio.to_thread(url.send_request, lambda client: client.head(url.key))
        return metadata is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        await asyncio.to_thread((self.root / key).write, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        await asyncio.to_thread((self.root / key).delete)

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await asyncio.to_thread((self.root / prefix).list_objects):
            yield f"{prefix.rstrip('/')}/{key}".lstrip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for child in await asyncio.to_thread((self.root / prefix).iterdir):
            yield child.name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _convert_byte_range(client: Any, url: Url, byte_range: ByteRequest) -> object:
    """Return `byte_range` as the `range` option of obstore's `get`."""
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.start, byte_range.end
    if isinstance(byte_range, OffsetByteRequest):
        return {"offset": byte_range.offset}
    if url.bucket.scheme in ("s3", "gs"):
        return {"suffix": byte_range.suffix}
    # Azure and some web servers do not support suffix ranges.
    return {"offset": max(client.head(url.key)["size"] - byte_range.suffix, 0)}
