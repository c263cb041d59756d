"""Who has sent a request, and whose cached prompts that request may hit."""

import hashlib
from dataclasses import dataclass

from warmroute.frontend.memory_budget import Reservation
from warmroute.protocol.card import ModelCard


@dataclass(frozen=True)
class Caller:
    """The sender of a request, as far as the frontend can tell."""

    # It tells callers apart, and is no secret: a digest of the API key, or without keys the client's address.
    id: str = ""
    # Callers with different scopes share no cached prefix. None is the scope that everybody shares.
    cache_scope: str | None = None

    def scoped_salt(self, given: str | None) -> str | None:
        """Joins the client's own `cache_salt` with its scope, so that no salt reaches another caller's cache."""
        if self.cache_scope is None:
            return given
        return hashlib.sha256(f"{self.cache_scope}:{given or ''}".encode()).hexdigest()[:32]

    def engine_salt(self, given: str | None, card: ModelCard) -> str | None:
        """The salt for the engine. One that takes no salt gets only the client's own, which it then refuses."""
        return self.scoped_salt(given) if card.takes_cache_salt else given

    def may_see_hits(self, card: ModelCard) -> bool:
        """A count of hits in a cache that other scopes share would confirm a guess at their prompts."""
        return self.cache_scope is None or card.takes_cache_salt


ANONYMOUS = Caller()


@dataclass(frozen=True, slots=True)
class Arrival:
    """What the frontend knows of a request beside what it asks for."""

    request_id: str
    caller: Caller
    body_bytes: int
    memory: Reservation
    # It comes from whoever runs this process, who may read the text of an engine's failure.
    is_local: bool = False
