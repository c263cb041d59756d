"""Writes an exchange to its client, whole or as server-sent events, and cancels it when the client leaves."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmroute.frontend.bodies import Body
from warmroute.frontend.dispatcher import SupersededError
from warmroute.frontend.exchange import Exchange, Piece
from warmroute.frontend.formats import Format, Json, error_json, error_status
from warmroute.protocol.errors import Fault, RequestError

_WORKER_HEADER = "x-warmroute-worker"
_ERROR_HEADERS = {Fault.QUEUE_FULL: {"retry-after": "1"}, Fault.UNAUTHENTICATED: {"www-authenticate": "Bearer"}}
_encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error_json(error), error_status(error), _ERROR_HEADERS.get(error.fault))


class Reply(Response):
    def __init__(self, exchange: Exchange, body: Body, answer_format: Format) -> None:
        super().__init__()
        self._exchange = exchange
        self._request = body
        self._format = answer_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                # The body has been read, so the next message is the disconnect, which also follows a full answer.
                while (await receive())["type"] != "http.disconnect":
                    pass
                answering.cancel()
        finally:
            self._exchange.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._exchange.admit()
            while True:
                # Nothing has been sent when this is raised, so the request can be rendered again for the new revision.
                with suppress(SupersededError):
                    return await self._attempt(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)

    async def _attempt(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker_id = await self._exchange.start()
        if self._request.stream:
            await self._stream(worker_id, send)
        else:
            await json_response(await self._whole(), headers={_WORKER_HEADER: worker_id})(scope, receive, send)

    async def _whole(self) -> Json:
        texts: list[list[str]] = [[] for _ in range(self._request.choices)]
        finished = {}
        async for pieces in self._exchange.pieces():
            for piece in pieces:
                texts[piece.index].append(piece.text)
                if piece.finish_reason:
                    finished[piece.index] = Piece(piece.index, "".join(texts[piece.index]), piece.finish_reason)
        return self._format.whole([finished[index] for index in sorted(finished)], self._exchange.usage())

    async def _stream(self, worker_id: str, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            # nginx would otherwise hold the events back.
            (b"x-accel-buffering", b"no"),
            (_WORKER_HEADER.encode(), worker_id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        opening = _events(self._format.opening_chunks(self._request.choices))
        try:
            async for pieces in self._exchange.pieces():
                events = opening + _events(map(self._format.chunk, pieces))
                opening = b""
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except RequestError as error:
            # No [DONE] follows, so that a client that skips this event still cannot take the stream for complete.
            ending = b"event: error\n" + _events([error_json(error)])
        else:
            wants_usage = self._request.stream_options.include_usage
            ending = _events([self._format.usage_chunk(self._exchange.usage())] if wants_usage else [])
            ending += b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
