"""Renders a model's chat template in a sandbox, with the helpers that transformers gives to templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmroute.protocol.errors import RequestError, first_line


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """A missing or broken template fails chat requests only: plain completions do not need one."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self._template = None
        self._problem = "this model has no chat template"
        if source is not None:
            try:
                self._template = _ENVIRONMENT.from_string(source)
            except TemplateError as error:
                self._problem = f"this model's chat template does not compile ({first_line(error)})"

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise RequestError(f"{self._problem}: use /v1/completions", param="messages")
        try:
            return self._template.render(
                {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": messages}
            )
        except Exception as error:
            # A template is a program, and can fail in any way on messages that it does not expect.
            message = f"the model's chat template refused these messages: {first_line(error)}"
            raise RequestError(message, param="messages") from None
