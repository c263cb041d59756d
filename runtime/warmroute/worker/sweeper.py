"""Keeps a shared volume within its limit, and prints what it holds. Each worker runs this as a process of its own.

Listing a large volume takes long, and one that hangs holds its caller for ever, so the worker must do neither. Of the
workers with one identity, the first to take the lock does the work, and the next takes over when that one ends.
"""

import fcntl
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from warmroute.engines.volume import BLOCK_FILE, IDENTITY_FOLDER, SharedVolume

# The rest of the limit is room for what is written until the next sweep.
_KEPT_SHARE = 0.9
_FREE_SHARE = 0.1
# These bound the memory of this process, at about 600 MB, and of a frontend's index of the volume, at about 90 MB.
MAX_FILES = 2_000_000
MAX_REPORTED_BLOCKS = 1_000_000
_PORTION_BLOCKS = 8192
_PAUSE_S = 1
# A write is given up long before this, so a reservation of this age is a dead worker's.
_RESERVATION_S = 600


class Report(msgspec.Struct, omit_defaults=True):
    """One line of this process's output."""

    # It has begun or ceased to be the sweeper. Either way, the earlier lines no longer hold.
    is_sweeper: bool | None = None
    stored: list[int] = []
    removed: list[int] = []
    # These are the places at which a hybrid model's other layers can go on, and not blocks of full attention.
    are_checkpoints: bool = False
    problem: str | None = None


class _File(NamedTuple):
    """One block's file."""

    used_at_ns: int
    size: int
    folder: str
    name: str


def sweep(volume: SharedVolume) -> tuple[set[int], set[int]]:
    """Deletes the least recently used files of any identity. Returns this identity's blocks, and its checkpoints."""
    room_before = 0
    with suppress(OSError):
        room_before = volume.change_room(int)
    # These come first, so that a write that ends meanwhile is counted at least once.
    reserved = _reserved_bytes(volume)
    files = sorted(_list_files(volume.root))
    used, disk = sum(file.size for file in files), os.statvfs(volume.root)
    limit = used + round((disk.f_bavail - _FREE_SHARE * disk.f_blocks) * disk.f_frsize)
    if volume.limit_bytes is not None:
        limit = min(volume.limit_bytes, used + disk.f_bavail * disk.f_frsize)
    deleted = 0
    while deleted < len(files) and (used > _KEPT_SHARE * limit or len(files) - deleted > MAX_FILES):
        Path(files[deleted].folder, files[deleted].name).unlink(missing_ok=True)
        used, deleted = used - files[deleted].size, deleted + 1
    # What workers have taken meanwhile may or may not have been listed.
    volume.change_room(lambda room: limit - used - reserved - max(0, room_before - room))
    groups: dict[int, set[int]] = defaultdict(set)
    own = [file.name for file in files[deleted:] if file.folder.startswith(str(volume.folder))]
    for name in filter(None, map(BLOCK_FILE.fullmatch, own[-MAX_REPORTED_BLOCKS:])):
        if not name[3]:
            groups[int(name[2])].add(int(name[1], 16))
    others = [groups[group] for group in volume.other_groups]
    return groups[volume.full_group], set.intersection(*others) if others else set()


def _reserved_bytes(volume: SharedVolume) -> int:
    reserved = 0
    for marker in volume.reservations.glob("[0-9]*-*"):
        with suppress(FileNotFoundError, ValueError):
            size = int(marker.name.partition("-")[0])
            if time.time() - marker.stat().st_mtime < _RESERVATION_S:
                reserved += size
            else:
                marker.unlink()
    return reserved


def _list_files(root: str) -> Iterator[_File]:
    """Lists only what has one of our names, so that nothing else on the volume is ever deleted."""
    for identity in Path(root).iterdir():
        for folder in map(str, identity.glob("??") if IDENTITY_FOLDER.fullmatch(identity.name) else ()):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        if BLOCK_FILE.fullmatch(entry.name):
                            yield _File(entry.stat().st_mtime_ns, entry.stat().st_size, folder, entry.name)


def _tell(report: Report) -> None:
    try:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The worker has died, and its log should not end with a traceback of ours.
        os._exit(0)


def _tell_changes(before: set[int], after: set[int], *, are_checkpoints: bool) -> None:
    for field, hashes in (("removed", list(before - after)), ("stored", list(after - before))):
        for start in range(0, len(hashes), _PORTION_BLOCKS):
            portion = {field: hashes[start : start + _PORTION_BLOCKS], "are_checkpoints": are_checkpoints}
            _tell(msgspec.convert(portion, Report))


def _sweep_in_turn(volume: SharedVolume) -> None:
    """Waits for the lock, and sweeps until the volume fails or is emptied, lock and all."""
    volume.make_folder()
    with (path := volume.folder / "sweeper").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known: tuple[set[int], set[int]] | None = None
        while path.exists() and path.stat().st_ino == os.fstat(lock.fileno()).st_ino:
            started_at, found = time.monotonic(), sweep(volume)
            if known is None:
                _tell(Report(is_sweeper=True))
            for kind, (before, after) in enumerate(zip(known or (set(), set()), found, strict=True)):
                _tell_changes(before, after, are_checkpoints=bool(kind))
            known = found
            # It leaves the volume alone for at least half of the time.
            time.sleep(max(_PAUSE_S, time.monotonic() - started_at))


def _end_with_worker() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_worker, daemon=True).start()
    volume = msgspec.json.decode(sys.argv[1], type=SharedVolume)
    while True:
        try:
            _sweep_in_turn(volume)
            _tell(Report(is_sweeper=False))
        except OSError as error:
            _tell(Report(is_sweeper=False, problem=error.strerror))
        time.sleep(_PAUSE_S)


if __name__ == "__main__":
    main()
