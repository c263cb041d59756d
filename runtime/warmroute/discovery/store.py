"""The little that discovery needs of a key-value store."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Protocol


class Store(Protocol):
    async def hold(self, entries: Mapping[str, bytes], on_stored: Callable[[], None]) -> None:
        """Keeps the entries stored until it is cancelled or the process dies. Calls back each time it writes them."""

    def watch(self, prefix: str) -> AsyncIterator[Mapping[str, bytes]]:
        """All entries under the prefix: at once, and again after each change."""
