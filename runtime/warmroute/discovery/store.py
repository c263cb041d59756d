"""The little that discovery needs of a key-value store."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Protocol

# How long the entries of a frozen or cut-off process last.
LEASE_TTL_S = 10


class Store(Protocol):
    async def hold(self, entries: Mapping[str, bytes], on_stored: Callable[[], None]) -> None:
        """Keeps the entries stored until it is cancelled or the process dies.

        It calls back once they are stored, and writes them again if something else deletes or changes them.
        """

    def watch(self, prefix: str) -> AsyncIterator[Mapping[str, bytes]]:
        """All entries under the prefix: at once, and again after each change."""
