"""A failure on one TLS connection does not affect the others."""

import asyncio
import struct
from contextlib import suppress
from socket import SO_LINGER, SOL_SOCKET

from distributed import Security
from distributed.comm import CommClosedError, connect, listen

from dimred_dask.execution.tls import patch_tls_close


def test_connection_reset_does_not_break_other_connections():
    security = Security.temporary()
    handler_finished = asyncio.Event()

    async def echo(comm):
        with suppress(CommClosedError):
            while True:
                await comm.write(await comm.read())
        handler_finished.set()

    async def exchange_messages():
        listen_options = security.get_listen_args("scheduler")
        async with listen("tls://127.0.0.1:0", echo, **listen_options) as listener:
            options = security.get_connection_args("client")
            open_comm, closing_comm = [
                await connect(listener.contact_address, **options) for _ in range(2)
            ]
            await closing_comm.write("hello")
            await closing_comm.read()
            # With a zero linger time, closing resets the connection, so the server cannot reply.
            closing_comm.stream.socket.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
            await closing_comm.close()
            await handler_finished.wait()
            await open_comm.write("still here")
            reply = await open_comm.read()
            open_comm.abort()
            return reply

    patch_tls_close()
    assert asyncio.run(asyncio.wait_for(exchange_messages(), 30)) == "still here"
