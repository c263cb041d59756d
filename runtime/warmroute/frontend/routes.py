"""The OpenAI-compatible routes."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.bodies import Body, ChatBody, CompletionBody
from warmroute.frontend.demand import demand_report
from warmroute.frontend.exchange import Exchange
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.formats import ChatFormat, CompletionFormat, Format, error_json
from warmroute.frontend.offload import sized_call
from warmroute.frontend.reply import Reply, error_response, json_response
from warmroute.protocol.demand import DEMAND_PATH
from warmroute.protocol.errors import Fault, RequestError


def add_routes(app: FastAPI, fleet: Fleet, api_keys: ApiKeys) -> None:
    async def complete(request: Request, body_type: type[Body], format_type: type[Format]) -> Response:
        api_keys.check(request.headers.get("authorization", ""))
        raw = await _read_body(request, fleet.limits.body_bytes)
        body = await sized_call(len(raw), lambda: body_type.parse(raw))
        model = fleet.find_model(body.model)
        return Reply(Exchange(model, body, len(raw)), body, format_type(model.name))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody, ChatFormat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody, CompletionFormat)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        api_keys.check(request.headers.get("authorization", ""))
        cards = [
            {
                "id": model.name,
                "object": "model",
                "created": model.created,
                "owned_by": "warmroute",
                "max_model_len": min((r.encoder.context_tokens for r in model.revisions.values()), default=None),
            }
            for model in fleet.models.values()
        ]
        return json_response({"object": "list", "data": cards})

    @app.get(DEMAND_PATH)
    async def demand() -> Response:
        return json_response(demand_report(fleet))

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(Exception)
    async def apologise(request: Request, error: Exception) -> Response:
        return error_response(RequestError("the frontend failed: see its log", fault=Fault.INTERNAL))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.url.path} is not served: "
            "use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        )
        return json_response(error_json(RequestError(message)), error.status_code, error.headers)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise RequestError(f"the body is over {max_bytes} bytes: shorten it", fault=Fault.TOO_LARGE)
    except ClientDisconnect:
        raise RequestError("the connection closed before the body was complete") from None
    return bytes(body)
