"""A TCP relay on loopback that can stop passing anything on, as a network that drops packets does."""

import asyncio
import threading
from contextlib import closing, suppress

# Another address of loopback, so that a valve can have the port number of the server behind it.
HOST = "127.0.0.2"


class Valve:
    def __init__(self, *ports):
        self.is_open = True
        self._ports = ports
        self._is_done = False
        self._is_listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        assert self._is_listening.wait(10)
        return self

    def __exit__(self, *_):
        self._is_done = True
        self._thread.join()

    async def _serve(self):
        servers = [await asyncio.start_server(self._forward, HOST, port) for port in self._ports]
        self._is_listening.set()
        while not self._is_done:
            await asyncio.sleep(0.05)
        for server in servers:
            server.close()

    async def _forward(self, reader, writer):
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            await self._opened()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", writer.get_extra_info("sockname")[1])
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with closing(writer):
            with suppress(OSError):
                while data := await reader.read(65536):
                    await self._opened()
                    writer.write(data)
                    await writer.drain()
            await self._opened()

    async def _opened(self):
        while not self.is_open:
            await asyncio.sleep(0.02)
