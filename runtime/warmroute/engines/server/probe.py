"""Learns at the start which model the server has, and how much of its work we can do exactly as it would."""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from warmroute.engines.cards import DEFAULT_CONTEXT_TOKENS, card_from_files
from warmroute.engines.chat_flags import ChatFlags
from warmroute.engines.chunks import Usage
from warmroute.engines.engine import EngineSettings
from warmroute.engines.server.bodies import CompletionChunk
from warmroute.engines.server.client import KEY_VARIABLE, ServerClient, StatusError
from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import DECODE_ERRORS, RequestError, SetupError, first_line
from warmroute.text.template import ChatTemplate
from warmroute.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_RETRY_S = 0.5
# What tokenizers of one vocabulary differ on: digits, runs of spaces, contractions, accents and rare characters.
_TEXT = "In 1987,  12345 + 67890 =   80235\n\n   42 and\t\t7. I'LL say it's cafe\u0301 in 東京 🌞\r\n  if x_1: y()"
_CHATS: list[list[dict[str, Any]]] = [
    [{"role": "user", "content": _TEXT}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": "Three"},
        {"role": "user", "content": "Four"},
    ],
]
# transformers 5 splits text in these ways for the classes GPT2Tokenizer and LlamaTokenizer, whatever the file says.
_REBUILT = [
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False},
]


# vLLM ignores a parameter that it does not know, and its older releases lack these.
_NEWER_PARAMETERS = ("allowed_token_ids", "bad_words", "cache_salt", "structured_outputs", "thinking_token_budget")


class ListedModel(msgspec.Struct, frozen=True):
    """One entry of the server's /v1/models."""

    id: str
    root: str | None = None
    # Of an adapter.
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    """The answer of /v1/models."""

    data: list[ListedModel]


class _Tokens(msgspec.Struct):
    """The answer of /tokenize."""

    tokens: list[int]


class _Answer(msgspec.Struct):
    """The usage in an answer."""

    usage: Usage


@dataclass(frozen=True)
class ServerFacts:
    """What the probe has found out about the server."""

    card: ModelCard
    # Even the plain ones.
    passes_chats: bool


async def wait_for_model(client: ServerClient, settings: EngineSettings) -> ListedModel:
    models = await _wait_for_models(client)
    if any(each.parent and each.id in (settings.model, settings.name) for each in models):
        raise SetupError("that model is one of the server's LoRA adapters, which are not served: name its base model")
    bases = [each for each in models if not each.parent]
    if not bases:
        raise SetupError(f"the server at {client.url} lists no model: give the address of a vllm serve")
    return next((each for each in bases if each.id in (settings.model, settings.name)), bases[0])


async def _wait_for_models(client: ServerClient) -> list[ListedModel]:
    has_said = False
    while True:
        try:
            return msgspec.json.decode(await client.get("/v1/models"), type=_Models).data
        except (OSError, StatusError, *DECODE_ERRORS) as error:
            status = error.status if isinstance(error, StatusError) else HTTPStatus.OK
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                message = f"the server at {client.url} refuses us (HTTP {status}): set {KEY_VARIABLE} to its API key"
                raise SetupError(message) from None
            if not isinstance(error, OSError) and status < HTTPStatus.INTERNAL_SERVER_ERROR:
                message = f"{client.url}/v1/models lists no models (HTTP {status}): give the address of a vllm serve"
                raise SetupError(message) from None
            if not has_said:
                _log.info("waiting for the server at %s (%s)", client.url, first_line(error))
                has_said = True
        await asyncio.sleep(_RETRY_S)


async def probe_server(
    client: ServerClient, model: ListedModel, files: str | None, revision: str | None, flags: ChatFlags
) -> ServerFacts:
    """Builds the card of the server's model. `files` is the user's word on where the tokenizer is."""
    probe = _Probe(client, model.id)
    try:
        card = flags.apply(card_from_files(files or model.root or model.id, revision, model.max_model_len))
        await probe.check_vocabulary(Tokenizer(card.tokenizer_json))
    except SetupError as error:
        if files:
            raise
        _log.warning("serving only chats, and their streams cannot move; --model can name the tokenizer: %s", error)
        card = ModelCard(model.root or model.id, "", None, {}, (), model.max_model_len or DEFAULT_CONTEXT_TOKENS)
        return ServerFacts(replace(flags.apply(card), takes_media=True, renders_chats=True, answers_chats=True), True)
    card = replace(card, takes_media=True, answers_chats=True)
    for pipeline in _pipelines(card.tokenizer_json):
        if await probe.tokenizes_alike(tokenizer := Tokenizer(pipeline)):
            card = replace(card, tokenizer_json=pipeline)
            break
    else:
        _log.warning("%s", _passing("splits text unlike tokenizer.json, which completions will follow"))
        return ServerFacts(replace(card, renders_chats=True), True)
    if not await probe.renders_alike(card, tokenizer):
        _log.warning("%s", _passing("renders chats in another way (if it has chat flags, repeat them after --)"))
        return ServerFacts(replace(card, renders_chats=True), True)
    if has_parser := await probe.has_reasoning_parser():
        _log.info("%s", _passing("has a reasoning parser"))
    return ServerFacts(card, has_parser)


async def ignored_parameters(client: ServerClient, model: ListedModel) -> frozenset[str]:
    """Finds the parameters that the server does not know. One that knows a parameter refuses a wrong type."""
    ignored = set()
    for name in _NEWER_PARAMETERS:
        with suppress(StatusError):
            body = {"model": model.id, "prompt": "Hi", "max_tokens": 1, name: [[]]}
            await client.post("/v1/completions", body, CompletionChunk)
            ignored.add(name)
    return frozenset(ignored)


def _pipelines(tokenizer_json: str) -> Iterator[str]:
    """Yields the tokenizer as its file has it, and then as transformers may have rebuilt it."""
    yield tokenizer_json
    fields = json.loads(tokenizer_json)
    for pre_tokenizer in _REBUILT:
        yield json.dumps(fields | {"normalizer": None, "pre_tokenizer": pre_tokenizer})


def _passing(reason: str) -> str:
    return f"the server {reason}: it gets every chat as it is, and their streams cannot move"


class _Probe:
    """Sends sample requests to the server, to compare its work with ours."""

    def __init__(self, client: ServerClient, model: str) -> None:
        self._client = client
        self._model = {"model": model}

    async def check_vocabulary(self, tokenizer: Tokenizer) -> None:
        """Raises unless token ids can go to the server and come back, and mean what they do here."""
        theirs = await self._tokenize({"prompt": _TEXT, "add_special_tokens": False})
        if not theirs:
            raise SetupError("the server does not answer /tokenize: let this worker reach that route")
        ours = tokenizer.encode(_TEXT, add_special_tokens=False)
        if max(theirs) > tokenizer.max_token_id or tokenizer.decode(theirs) != tokenizer.decode(ours):
            raise SetupError("the server's tokenizer is not that of these model files: give --model the server's own")
        body = {**self._model, "prompt": ours[:2], "max_tokens": 1, "return_token_ids": True}
        if not any(
            each.token_ids for each in (await self._client.post("/v1/completions", body, CompletionChunk)).choices
        ):
            raise SetupError("the server does not return token ids: upgrade its vLLM, or leave out --model")

    async def tokenizes_alike(self, tokenizer: Tokenizer) -> bool:
        return await self._tokenize({"prompt": _TEXT}) == tokenizer.encode(_TEXT, add_special_tokens=True)

    async def renders_alike(self, card: ModelCard, tokenizer: Tokenizer) -> bool:
        template = ChatTemplate(card.chat_template, card.special_tokens, card.content_format)
        for messages in _CHATS:
            try:
                text = template.render(messages, card.template_kwargs | {"add_generation_prompt": True})
            except RequestError:
                # As the server should refuse it too.
                text = ""
            if await self._tokenize({"messages": messages}) != tokenizer.encode(text, add_special_tokens=False):
                return False
        return True

    async def has_reasoning_parser(self) -> bool:
        """Only then does vLLM count reasoning tokens."""
        body = {**self._model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        try:
            details = (await self._client.post("/v1/chat/completions", body, _Answer)).usage.completion_tokens_details
        except StatusError as error:
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
            return False
        return details is not None and details.reasoning_tokens is not None

    async def _tokenize(self, fields: dict[str, Any]) -> list[int]:
        """Returns no tokens if the server refuses."""
        try:
            return (await self._client.post("/tokenize", self._model | fields, _Tokens)).tokens
        except StatusError:
            return []
