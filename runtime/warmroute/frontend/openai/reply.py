"""Writes an exchange to its client, whole or as server-sent events, and cancels it when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmroute.frontend.exchange import Exchange
from warmroute.frontend.offload import sized_call
from warmroute.frontend.openai.formats import Format
from warmroute.frontend.openai.responses import (
    REQUEST_ID_HEADER,
    WORKER_HEADER,
    encode,
    error_reply,
    json_response,
    request_id,
)
from warmroute.frontend.outlet import OUTLET_KEY, Outlet, Tap
from warmroute.frontend.stream import Piece
from warmroute.protocol.deltas import Details
from warmroute.protocol.errors import RequestError

# About what a token with its logprobs takes in an answer.
_SCORED_TOKEN_BYTES = 64
_MARK = "\0"


class Endpoint:
    """An ASGI app that runs `answer` while the client is there. That returns a response, or None if it sent its own."""

    def __init__(self, answer: Callable[[Request, Send], Awaitable[Response | None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outlet, task = scope[OUTLET_KEY], asyncio.current_task()
        assert task
        outlet.on_close = task.cancel
        try:
            if not outlet.is_closed and (response := await self._answer(Request(scope, receive), send)):
                await response(scope, receive, send)
        except asyncio.CancelledError:
            if not outlet.is_closed or task.uncancel():
                raise
        finally:
            outlet.on_close = None


async def whole_answer(request: Request, exchange: Exchange, answer_format: Format[Any]) -> Response:
    with closing(exchange):
        worker_id = await exchange.start()
    pieces = exchange.whole()
    answer = await sized_call(_scored_bytes(pieces), lambda: answer_format.whole(pieces))
    return json_response(request, answer, headers={WORKER_HEADER: worker_id})


async def streamed_answer(request: Request, exchange: Exchange, answer_format: Format[Any], send: Send) -> None:
    with closing(exchange):
        worker_id = await exchange.start()
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            # nginx would otherwise hold the events back.
            (b"x-accel-buffering", b"no"),
            (WORKER_HEADER.encode(), worker_id.encode()),
            (REQUEST_ID_HEADER.encode(), request_id(request).encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        opening = _events(answer_format.opening_chunks())
        try:
            async for pieces in exchange.pieces():
                chunks = map(answer_format.chunk, pieces)
                if any(piece.details for piece in pieces):
                    events = opening + await sized_call(_scored_bytes(pieces), partial(_events, chunks))
                else:
                    events = opening + _events(chunks)
                opening = b""
                await send({"type": "http.response.body", "body": events, "more_body": True})
                if answer_format.has_plain_chunks:
                    _open_taps(request.scope[OUTLET_KEY], exchange, answer_format, pieces)
        except RequestError as error:
            # No [DONE] follows, so that a client that skips this event still cannot take the stream for complete.
            ending = b"event: error\n" + _events([error_reply(error)])
        else:
            ending = _events(answer_format.closing_chunks()) + b"data: [DONE]\n\n"
    await send({"type": "http.response.body", "body": ending})


def _open_taps(outlet: Outlet, exchange: Exchange, answer_format: Format[Any], sent: Iterable[Piece]) -> None:
    """For more of what each stream has just sent, if that was plain text or plain reasoning."""
    for piece in sent:
        stream, details = exchange.streams[piece.index], piece.details
        if piece.token_ids and not (stream.has_news or piece.finish_reason or (details and not details.is_reasoning)):
            sample = Piece(piece.index, [], "" if details else _MARK, None, Details(_MARK) if details else None)
            # From the right: the id and the model's name, which come before the text, can be anything.
            head, _, tail = _events([answer_format.chunk(sample)]).rpartition(encode(_MARK))
            stream.tap = Tap(outlet, head, tail, is_for_reasoning=details is not None)


def _scored_bytes(pieces: Iterable[Piece]) -> int:
    details = [piece.details for piece in pieces if piece.details]
    return _SCORED_TOKEN_BYTES * sum(len(each.scores) + len(each.prompt_scores or ()) for each in details)


def _events(chunks: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(chunk) for chunk in chunks])
