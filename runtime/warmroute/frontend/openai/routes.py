"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Send

from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.caller import Caller
from warmroute.frontend.exchange import Exchange
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.limits import Limits
from warmroute.frontend.offload import JSON_BYTES, sized_call
from warmroute.frontend.openai import replies
from warmroute.frontend.openai.bodies import Body
from warmroute.frontend.openai.chat_body import ChatBody
from warmroute.frontend.openai.chat_format import ChatFormat
from warmroute.frontend.openai.completion_body import CompletionBody
from warmroute.frontend.openai.completion_format import CompletionFormat
from warmroute.frontend.openai.formats import Format
from warmroute.frontend.openai.generation_body import GenerationBody
from warmroute.frontend.openai.reply import Endpoint, streamed_answer, whole_answer
from warmroute.frontend.openai.responses import (
    REQUEST_ID_HEADER,
    WORKER_HEADER,
    error_reply,
    error_response,
    header,
    json_response,
    request_id,
)
from warmroute.frontend.openai.schema import Operation, openapi_document
from warmroute.frontend.openai.tokenization import DetokenizeBody, TokenizeBody
from warmroute.protocol.errors import Fault, RequestError

_Body = TypeVar("_Body", bound=Body)
_OPERATIONS = {
    "/v1/chat/completions": Operation("Answer a chat", ChatBody, replies.ChatCompletion),
    "/v1/completions": Operation("Continue a text", CompletionBody, replies.Completion),
    "/v1/models": Operation("List the models", None, replies.ModelList),
    "/tokenize": Operation("Turn a text or a chat into token ids", TokenizeBody, replies.Tokenized),
    "/detokenize": Operation("Turn token ids into text", DetokenizeBody, replies.Detokenized),
}


def add_routes(app: FastAPI, fleet: Fleet, api_keys: ApiKeys, allowed_origins: Sequence[str] = ()) -> None:
    async def read(request: Request, body_type: type[_Body]) -> tuple[_Body, int, Caller]:
        caller = api_keys.check(header(request, "authorization"), request.client.host if request.client else "")
        raw = await _read_body(request, fleet.limits)
        return await sized_call(len(raw), lambda: body_type.parse(raw), JSON_BYTES), len(raw), caller

    async def generate(
        body_type: type[GenerationBody], format_type: type[Format[Any]], request: Request, send: Send
    ) -> Response | None:
        body, body_bytes, caller = await read(request, body_type)
        identity = request_id(request, body.request_id)
        model = fleet.find_model(body.model)
        exchange = Exchange(model, body, body_bytes, identity, caller)
        answer_format = format_type(body, exchange, model.name, identity)
        if not body.stream:
            return await whole_answer(request, exchange, answer_format)
        await streamed_answer(request, exchange, answer_format, send)
        return None

    async def convert(body_type: type[TokenizeBody | DetokenizeBody], request: Request, send: Send) -> Response:
        body, body_bytes, caller = await read(request, body_type)
        model = fleet.find_model(body.model)
        return json_response(request, await body.answer(model, body_bytes, request_id(request), caller))

    answers: dict[str, Callable[[Request, Send], Awaitable[Response | None]]] = {
        "/v1/chat/completions": partial(generate, ChatBody, ChatFormat),
        "/v1/completions": partial(generate, CompletionBody, CompletionFormat),
        "/tokenize": partial(convert, TokenizeBody),
        "/detokenize": partial(convert, DetokenizeBody),
    }
    # Routes are tried in order. These are plain ones, which spares each request FastAPI's search for dependencies.
    app.router.routes[:0] = [Route(path, Endpoint(answer), methods=["POST"]) for path, answer in answers.items()]

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        api_keys.check(header(request, "authorization"))
        listed = [
            replies.Model(name, "model", model.created, "warmroute", model.context_tokens())
            for name, model in fleet.names.items()
        ]
        return json_response(request, replies.ModelList("list", listed))

    document = cache(partial(openapi_document, _OPERATIONS, needs_key=api_keys.are_needed))

    @app.get("/openapi.json")
    async def openapi(request: Request) -> Response:
        return json_response(request, await asyncio.to_thread(document))

    @app.get("/docs")
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="warmroute")

    _add_error_handlers(app)
    if allowed_origins:
        exposed = [REQUEST_ID_HEADER, WORKER_HEADER, "retry-after"]
        app.add_middleware(
            CORSMiddleware, allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=exposed
        )


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @app.exception_handler(Exception)
    async def apologise(request: Request, error: Exception) -> Response:
        return error_response(request, RequestError("the frontend failed: see its log", fault=Fault.INTERNAL))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        served = ", ".join(f"{'POST' if each.body else 'GET'} {path}" for path, each in _OPERATIONS.items())
        refusal = RequestError(f"{request.method} {request.scope['path'][:200]} is not served: use one of {served}")
        return json_response(request, error_reply(refusal), error.status_code, error.headers)


async def _read_body(request: Request, limits: Limits) -> bytes:
    def check(size: int) -> None:
        if size > limits.body_bytes:
            raise RequestError(f"the body is over {limits.body_bytes} bytes: shorten it", fault=Fault.TOO_LARGE)

    check(int(header(request, "content-length") or 0))
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.body_wait_s):
            while (part := await request.receive())["type"] == "http.request":
                check(size := size + len(part["body"]))
                chunks.append(part["body"])
                if not part["more_body"]:
                    return b"".join(chunks)
    except TimeoutError:
        message = f"the body did not arrive within {limits.body_wait_s:g} s: send it again"
        raise RequestError(message, fault=Fault.TOO_SLOW) from None
    raise RequestError("the connection closed before the body was complete")
