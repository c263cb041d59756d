"""The KV usage of an engine that has a block cache but does not say how full it is."""

from collections import Counter

from warmroute.protocol.cache import EngineInfo
from warmroute.protocol.requests import TokenRequest
from warmroute.routing.hashing import block_hashes, root_hash
from warmroute.routing.load import Booking


class HeldBlocks:
    """It counts streams from their first token on. Until then, a frontend counts them as prefill to do."""

    def __init__(self, engine: EngineInfo) -> None:
        self._engine = engine
        self._prompts: dict[Booking, list[int]] = {}
        self._holders: Counter[int] = Counter()

    def add(self, booking: Booking, request: TokenRequest) -> None:
        if booking.is_decoding and booking not in self._prompts:
            hashes = block_hashes(request.token_ids, self._engine.block_size, root_hash(request.cache_salt))
            self._prompts[booking] = hashes
            self._holders.update(hashes)

    def remove(self, booking: Booking) -> None:
        for block in self._prompts.pop(booking, ()):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]

    def usage(self) -> float:
        """A block that several prompts share counts once."""
        size = self._engine.block_size
        tails = sum(booking.held_tokens / size - len(hashes) for booking, hashes in self._prompts.items())
        return min(1, (len(self._holders) + tails) / self._engine.total_blocks)
