"""Discovery on one machine: a file for each worker in a private folder, with a file lock in place of a lease."""

import asyncio
import fcntl
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

import msgspec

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
                await asyncio.Future()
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
                return msgspec.msgpack.decode(file.read(), type=dict[str, bytes])
    except FileNotFoundError:
        pass
    return {}
