"""One choice of one request, from the queue to its last token. It outlives the worker that it runs on."""

import asyncio
from collections.abc import Callable
from itertools import count

from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import Delta, FinishReason, TokenRequest
from warmroute.routing.router import Placement

_ids = count()


class Stream:
    def __init__(self, request: TokenRequest, arrived_at: float, on_news: Callable[[], None]) -> None:
        self.id = next(_ids)
        self.request = request
        self.arrived_at = arrived_at
        self.output_ids: list[int] = []
        self.cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None
        self.has_news = False

        # Where it is: the dispatcher keeps these.
        self.placement: Placement | None = None
        self.wait_timer: asyncio.TimerHandle | None = None
        self.first_worker_id: str | None = None
        self.first_token_s: float | None = None
        self.last_output_at: float | None = None
        self.moves = 0

        self._on_news = on_news
        # Grows while the client is slow to read, so a slow client gets fewer, longer chunks.
        self._unsent_text = ""

    def add(self, delta: Delta) -> None:
        if not self.output_ids and self.cached_tokens is None:
            self.cached_tokens = delta.cached_tokens
        self.output_ids += delta.token_ids
        self.finish_reason = delta.finish_reason
        if delta.text or delta.finish_reason:
            self._unsent_text += delta.text
            self.has_news = True
            self._on_news()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._on_news()

    def take_text(self) -> str:
        text, self._unsent_text, self.has_news = self._unsent_text, "", False
        return text
