"""relay.py FD HOST PORT: forwards the connections of an inherited socket.

Run inside the test cluster, it lets a test outside reach a Service: a socket stays in the network it was made in.
"""

import asyncio
import socket
import sys
from contextlib import closing, suppress


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def _forward(client_reader, client_writer):
    with closing(client_writer):
        reader, writer = await asyncio.open_connection(sys.argv[2], int(sys.argv[3]))
        await asyncio.gather(_copy(client_reader, writer), _copy(reader, client_writer))


async def _main():
    server = await asyncio.start_server(_forward, sock=socket.socket(fileno=int(sys.argv[1])))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main())
