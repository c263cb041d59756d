"""One client request: its wait for a worker, its streams, and what they have produced."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from warmroute.frontend.bodies import Body
from warmroute.frontend.dispatcher import Dispatcher
from warmroute.frontend.offload import sized_call
from warmroute.frontend.served_model import ServedModel
from warmroute.frontend.stream import Stream
from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import FinishReason
from warmroute.routing.workers import Prefix


@dataclass(frozen=True, slots=True)
class Piece:
    """New text of one choice."""

    index: int
    text: str
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None


class Exchange:
    def __init__(self, model: ServedModel, body: Body, body_bytes: int) -> None:
        self._model = model
        self._body = body
        self._body_bytes = body_bytes
        self._arrived_at = time.monotonic()
        self._dispatcher: Dispatcher | None = None
        self._streams: list[Stream] = []
        self._news = asyncio.Event()

    def admit(self) -> None:
        self._model.admit(self._body.choices, self._body_bytes)

    async def start(self) -> str:
        """Returns a worker's id at the first output. Calling it again starts the request over."""
        self.close()
        self._news.clear()
        self._model.waiting_bytes += self._body_bytes
        try:
            await self._submit()
            await self._news.wait()
        finally:
            self._model.waiting_bytes -= self._body_bytes
        if error := self._error():
            raise error
        return next(stream.first_worker_id for stream in self._streams if stream.first_worker_id)

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """Whatever is new, until every choice has finished. The text that precedes a failure comes before it."""
        unfinished = len(self._streams)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            pieces = [
                Piece(index, stream.take_text(), stream.finish_reason)
                for index, stream in enumerate(self._streams)
                if stream.has_news
            ]
            finished = sum(piece.finish_reason is not None for piece in pieces)
            unfinished -= finished
            self._model.completed += finished
            error = self._error()
            if pieces:
                yield pieces
            if error:
                raise error

    def usage(self) -> Usage:
        # A prompt counts once, however many choices it has.
        prompts = self._streams[:: self._body.n]
        counts = [stream.cached_tokens for stream in prompts if stream.cached_tokens is not None]
        return Usage(
            prompt_tokens=sum(len(stream.request.token_ids) for stream in prompts),
            completion_tokens=sum(len(stream.output_ids) for stream in self._streams),
            cached_tokens=sum(counts) if counts else None,
        )

    def close(self) -> None:
        """Cancels whatever is still queued or running."""
        if self._dispatcher:
            for stream in self._streams:
                self._dispatcher.cancel(stream)

    async def _submit(self) -> None:
        self._model.untokenized += self._body.choices
        try:
            revision = await self._model.choose_revision()
            requests = await sized_call(self._body_bytes, lambda: self._body.token_requests(revision.encoder))
        finally:
            self._model.untokenized -= self._body.choices
        self._dispatcher = revision.dispatcher
        self._streams = [Stream(request, self._arrived_at, self._news.set) for request in requests]
        n = self._body.n
        # A prompt is hashed once, however many choices it has.
        prefixes = [Prefix(request.token_ids, request.cache_salt) for request in requests[::n]]
        for index, stream in enumerate(self._streams):
            revision.dispatcher.submit(stream, prefixes[index // n], self._body.priority)

    def _error(self) -> RequestError | None:
        return next((stream.error for stream in self._streams if stream.error), None)
