"""`warmroute connect`: prints the settings that point a client at a running endpoint.

The settings refer to the key by its variable, so that they can be shared or committed.
"""

import argparse
import asyncio
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct

from warmroute.cli.status.url import get_json, new_session, without_password
from warmroute.observability.logs import printable, say
from warmroute.protocol.errors import SetupError
from warmroute.spec.models import CLIENT_KEY_VARIABLE

# Claude Code keeps this much of the context free for an answer. By default that is 32,000 tokens, whatever the context.
_OUTPUT_SHARE = 4
_MAX_OUTPUT_TOKENS = 32_000


class _Model(Struct):
    """One entry of /v1/models."""

    id: str
    # None until the model has had a worker.
    max_model_len: int | None = None


class _Models(Struct):
    """The answer of /v1/models."""

    data: list[_Model]


def main(arguments: argparse.Namespace) -> None:
    model = asyncio.run(find_model(arguments.url, arguments.model))
    url, has_key = without_password(arguments.url), bool(os.environ.get(CLIENT_KEY_VARIABLE, "").strip())
    if printable(model.id + url) != model.id + url:
        raise SetupError(f"the name {model.id!r} or the URL has a control character, which settings cannot hold")
    if model.max_model_len is None and arguments.client != "openai":
        say(f"{model.id} has had no worker, so its context length is left out: send it a request, and run this again")
    settings = {"codex": _codex, "claude": _claude, "openai": _openai}[arguments.client]
    print("\n".join(settings(url, model, has_key)))


async def find_model(url: str, name: str | None) -> _Model:
    async with new_session(url) as http:
        return _choose((await get_json(http, url, "/v1/models", _Models)).data, name)


def _choose(models: Sequence[_Model], name: str | None) -> _Model:
    if not models:
        raise SetupError("the endpoint has no model yet: start a worker")
    found = [model for model in models if name in (None, model.id)]
    if len(found) != 1:
        problem = f"there is no model {name!r}" if name else "the endpoint has several models"
        raise SetupError(f"{problem}: give --model one of {', '.join(model.id for model in models)}")
    return found[0]


def _codex(url: str, model: _Model, has_key: bool) -> Iterator[str]:
    # Without ASCII escapes, a JSON string is a TOML string too.
    quoted = partial(json.dumps, ensure_ascii=False)
    yield "# For ~/.codex/config.toml. The lines before the table must come before any other table."
    yield f"model = {quoted(model.id)}"
    yield 'model_provider = "warmroute"'
    if model.max_model_len:
        yield f"model_context_window = {model.max_model_len}"
    yield 'web_search = "disabled"'
    yield ""
    yield "[model_providers.warmroute]"
    yield 'name = "warmroute"'
    yield f"base_url = {quoted(f'{url}/v1')}"
    if has_key:
        yield f'env_key = "{CLIENT_KEY_VARIABLE}"'


def _claude(url: str, model: _Model, has_key: bool) -> Iterator[str]:
    yield _export("ANTHROPIC_BASE_URL", url)
    yield _export_key("ANTHROPIC_AUTH_TOKEN", has_key)
    for role in ("", "DEFAULT_OPUS_", "DEFAULT_SONNET_", "DEFAULT_HAIKU_"):
        yield _export(f"ANTHROPIC_{role}MODEL", model.id)
    if tokens := model.max_model_len:
        yield _export("CLAUDE_CODE_MAX_CONTEXT_TOKENS", str(tokens))
        yield _export("CLAUDE_CODE_MAX_OUTPUT_TOKENS", str(min(tokens // _OUTPUT_SHARE, _MAX_OUTPUT_TOKENS)))


def _openai(url: str, model: _Model, has_key: bool) -> Iterator[str]:
    yield _export("OPENAI_BASE_URL", f"{url}/v1")
    yield _export_key("OPENAI_API_KEY", has_key)
    # openai-agents reads this. With the openai package, pass it as `model`.
    yield _export("OPENAI_DEFAULT_MODEL", model.id)
    # openai-agents would otherwise send its traces, with the prompts, to OpenAI.
    yield _export("OPENAI_AGENTS_DISABLE_TRACING", "1")


def _export(variable: str, value: str) -> str:
    return f"export {variable}={shlex.quote(value)}"


def _export_key(variable: str, has_key: bool) -> str:
    """The clients insist on some key, even for an endpoint that needs none."""
    return f'export {variable}="${CLIENT_KEY_VARIABLE}"' if has_key else _export(variable, "none")
