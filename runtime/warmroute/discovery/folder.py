"""Discovery on one machine: a file for each worker in a private folder, held by a lock and kept fresh like a lease."""

import asyncio
import fcntl
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

import msgspec

from warmroute.discovery.store import LEASE_TTL_S

_POLL_S = 0.1


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def hold(self, entries: Mapping[str, bytes], on_stored: Callable[[], None]) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            # The kernel drops the lock when the process dies, however it dies.
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.msgpack.encode(entries))
            file.flush()
            published = Path(file.name).rename(f"{file.name}.held")
            try:
                on_stored()
                while True:
                    await asyncio.sleep(LEASE_TTL_S / 4)
                    os.utime(file.fileno())
            finally:
                published.unlink(missing_ok=True)

    async def watch(self, prefix: str) -> AsyncIterator[Mapping[str, bytes]]:
        last = None
        while True:
            entries = {
                key: value
                for path in self._folder.glob("*.held")
                for key, value in _read_if_held(path).items()
                if key.startswith(prefix)
            }
            if entries != last:
                yield (last := entries)
            await asyncio.sleep(_POLL_S)


def _read_if_held(path: Path) -> dict[str, bytes]:
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.time() - os.fstat(file.fileno()).st_mtime < LEASE_TTL_S:
                    return msgspec.msgpack.decode(file.read(), type=dict[str, bytes])
    except FileNotFoundError:
        pass
    return {}
