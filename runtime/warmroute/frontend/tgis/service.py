"""The four calls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from typing import Any
from weakref import WeakSet

import grpc

from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.offload import sized_call
from warmroute.frontend.prompts import PromptEncoder
from warmroute.frontend.served_model import ServedModel
from warmroute.frontend.tgis.call import Call
from warmroute.frontend.tgis.generation import Generation
from warmroute.frontend.tgis.messages import (
    SERVICE,
    BatchedGenerationResponse,
    Message,
    ModelInfoResponse,
    parse_request,
)
from warmroute.frontend.tgis.order import GenerationOrder
from warmroute.frontend.tgis.tokenization import tokenize
from warmroute.protocol.errors import Fault, RequestError

_log = logging.getLogger(__name__)
# Takes the call, the model that it is for, its request, and the size of that in bytes.
_Method = Callable[[Call, ServedModel, Message, int], Awaitable[None]]


class GenerationService:
    def __init__(self, fleet: Fleet, api_keys: ApiKeys) -> None:
        # The tasks of the calls in progress. One ends when its status has been sent.
        self.open_calls: set[asyncio.Task[Any]] = set()
        self._fleet = fleet
        self._api_keys = api_keys
        self._seedless: WeakSet[PromptEncoder] = WeakSet()

    def handler(self) -> Any:
        methods: dict[str, _Method] = {
            "Generate": self._generate,
            "GenerateStream": self._generate_stream,
            "Tokenize": self._tokenize,
            "ModelInfo": self._model_info,
        }
        handlers = {name: self._method_handler(name, method) for name, method in methods.items()}
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _method_handler(self, name: str, method: _Method) -> Any:
        async def handle(_: object, context: Any) -> None:
            task = asyncio.current_task()
            assert task is not None
            self.open_calls.add(task)
            task.add_done_callback(self.open_calls.discard)
            call = Call(context, self._fleet.limits)
            try:
                call.caller = self._api_keys.check(call.authorization, call.peer)
                raw = await call.read()
                request = await sized_call(len(raw), lambda: parse_request(name, raw, self._fleet.limits.choices))
                await method(call, self._find_model(request.model_id), request, len(raw))
            except RequestError as error:
                call.fail(error)
                if error.fault is Fault.TOO_SLOW:
                    # Its status may wait for ever behind what is unread, and gRPC has no way to reset one call.
                    self.open_calls.discard(task)
            except grpc.aio.BaseError as error:
                _log.debug("the client of call %s has gone: %s", call.id, error)
            except Exception:
                _log.exception("call %s failed", call.id)
                call.fail(RequestError("the frontend failed: see its log", fault=Fault.INTERNAL))

        # The same on the wire as a unary call, but the key is checked before the message is read, and a read can end.
        return grpc.stream_stream_rpc_method_handler(handle)

    def _find_model(self, model_id: str) -> ServedModel:
        # TGIS serves one model under any id, so its clients send placeholders.
        return self._fleet.find_model(model_id if model_id and len(self._fleet.models) != 1 else None)

    async def _generate(self, call: Call, model: ServedModel, request: Message, size: int) -> None:
        order = await sized_call(size, lambda: GenerationOrder(request, self._seedless, stream=False))
        worker_id, batch = None, BatchedGenerationResponse()
        if order.choices:
            with closing(Generation(model, order, size, call.id, call.caller, self._seedless)) as generation:
                worker_id = await generation.start()
            batch = await generation.whole()
        await call.open(model.name, worker_id)
        await call.write(batch)

    async def _generate_stream(self, call: Call, model: ServedModel, request: Message, size: int) -> None:
        order = await sized_call(size, lambda: GenerationOrder(request, self._seedless, stream=True))
        with closing(Generation(model, order, size, call.id, call.caller, self._seedless)) as generation:
            await call.open(model.name, await generation.start())
            async with aclosing(generation.stream()) as responses:
                async for response in responses:
                    await call.write(response)

    async def _tokenize(self, call: Call, model: ServedModel, request: Message, size: int) -> None:
        encoder = await model.encoder(size)
        batch = await sized_call(size, lambda: tokenize(request, encoder))
        await call.open(model.name)
        await call.write(batch)

    async def _model_info(self, call: Call, model: ServedModel, request: Message, size: int) -> None:
        card = (await model.encoder(size)).card
        most = min(card.max_output_tokens or card.context_tokens, card.context_tokens - 1)
        await call.open(model.name)
        await call.write(
            ModelInfoResponse(model_kind="DECODER_ONLY", max_sequence_length=card.context_tokens, max_new_tokens=most)
        )
