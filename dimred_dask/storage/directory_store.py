"""A local Zarr store that reads and writes small files without a thread pool."""

from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

METADATA_NAMES = "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"
_MAX_SYNCHRONOUS_BYTES = 1 << 16


class DirectoryStore(LocalStore):
    """A `LocalStore` that accesses metadata and writes small chunks on the event loop's thread.

    The base class dispatches each access to a thread pool, which takes longer than accessing a
    small file. Writing a result takes hundreds of such accesses.
    """

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        if key.endswith(METADATA_NAMES):
            return self.get_sync(key, prototype=prototype, byte_range=byte_range)
        return await super().get(key, prototype, byte_range)

    async def set(self, key: str, value: Buffer) -> None:
        if len(value) <= _MAX_SYNCHRONOUS_BYTES:
            self.set_sync(key, value)
        else:
            await super().set(key, value)

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        # Zarr calls this for each parent of a new array, and the base class always writes a file.
        if not (self.root / key).exists():
            await super().set_if_not_exists(key, value)
