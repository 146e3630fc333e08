"""A workaround for a CPython bug by which one closed TLS connection breaks the others.

When a peer disconnects, `ssl` can leave a broken-pipe error in OpenSSL's per-thread error queue.
The next read on any connection of that thread then fails, and Dask runs all connections on one
thread. See https://github.com/python/cpython/issues/148594.

The patch affects the whole process, so callers apply it only where `uses_tls` is true.
"""

from functools import cache

_TLS_PREFIXES = "tls://", "wss://", "gateway://"


def uses_tls(address: str) -> bool:
    """Return whether the Dask `address` has a protocol that runs over TLS."""
    return address.startswith(_TLS_PREFIXES)


@cache
def patch_tls_close() -> None:
    """Patch Tornado to clear OpenSSL's error queue whenever it closes a TLS connection."""
    import ssl

    from tornado.iostream import SSLIOStream

    original_close = SSLIOStream.close_fd
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def close_fd(self: SSLIOStream) -> None:
        # `ssl` has no function that clears the queue, but clears it for each new connection.
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
        original_close(self)

    SSLIOStream.close_fd = close_fd  # type: ignore[assignment, method-assign]
