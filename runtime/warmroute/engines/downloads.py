"""Follows a download from the Hugging Face hub, by looking at the hub's cache.

vLLM downloads in another process, with its progress bars off. And on a shared volume it may only be waiting for
another worker's download. The files that grow in the cache show both.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from warmroute.engines.start_timer import START
from warmroute.protocol.starts import Download

_LOOK_EVERY_S = 0.5


class _File(msgspec.Struct):
    """One file of a commit, as the hub's client has noted it."""

    size: int
    blob_id: str
    lfs_sha256: str | None = None

    @property
    def blob(self) -> str:
        return self.lfs_sha256 or self.blob_id


class _Tree(msgspec.Struct):
    """The files of one commit, by their paths."""

    files: dict[str, _File]


class DownloadWatch:
    """Tells how far the download into one model's folder of the cache has come."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A worker that was killed leaves its part behind. Such a part counts only if it grows.
        self._parts_at_first = self._parts()
        # The sizes of the blobs that are being fetched, or are about to be.
        self._wanted: dict[str, int] = {}

    def look(self) -> Download | None:
        """Returns None while nothing is being downloaded."""
        arrived: dict[str, int] = {}
        for name, size in self._parts().items():
            blob = name.partition(".")[0]
            if self._parts_at_first.get(name) != size and not self._has(blob):
                arrived[blob] = max(size, arrived.get(blob, 0))
        for blob in arrived.keys() - self._wanted.keys():
            self._wanted |= self._shards_beside(blob)
        if arrived.keys() - self._wanted.keys():
            return Download(sum(arrived.values()))
        whole = [size for blob, size in self._wanted.items() if blob not in arrived and self._has(blob)]
        if len(whole) == len(self._wanted):
            return None
        return Download(sum(whole) + sum(arrived.values()), sum(self._wanted.values()))

    def _has(self, blob: str) -> bool:
        with suppress(OSError):
            return (self._folder / "blobs" / blob).exists()
        return False

    def _parts(self) -> dict[str, int]:
        sizes = {}
        with suppress(OSError):
            for path in self._folder.glob("blobs/*.incomplete"):
                with suppress(FileNotFoundError):
                    sizes[path.name] = path.stat().st_size
        return sizes

    def _shards_beside(self, blob: str) -> dict[str, int]:
        """A repository can have its weights in several formats. The shards of one differ only in their number."""
        with suppress(OSError, msgspec.DecodeError):
            for tree in sorted(self._folder.glob("trees/*.json"), key=lambda path: -path.stat().st_mtime):
                files = msgspec.json.decode(tree.read_bytes(), type=_Tree).files
                if kinds := {_without_numbers(path) for path, file in files.items() if file.blob == blob}:
                    return {file.blob: file.size for path, file in files.items() if _without_numbers(path) in kinds}
        return {}


def _without_numbers(path: str) -> str:
    return re.sub(r"-\d+-of-", "-of-", path)


@contextmanager
def timing_downloads(model: str, cache: Path) -> Iterator[None]:
    """Meanwhile, the time in which files of this model arrive in the hub's `cache` counts as the phase `download`."""
    watch, is_over = DownloadWatch(cache / f"models--{model.replace('/', '--')}"), threading.Event()

    def follow() -> None:
        while not is_over.wait(_LOOK_EVERY_S):
            download = watch.look()
            START.wait_for("download" if download else None, download)
        START.wait_for(None)

    thread = threading.Thread(target=follow, name="downloads", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        # A volume that hangs must not hold up an error, or a signal.
        thread.join(_LOOK_EVERY_S)
