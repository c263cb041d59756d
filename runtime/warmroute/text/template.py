"""Renders a chat with the model's own template, in a sandbox, exactly as `vllm serve` would.

That takes the helpers that transformers gives to templates, and the same normal form of the messages.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from warmroute.protocol.card import ContentFormat
from warmroute.protocol.errors import RequestError, first_line

Message = dict[str, Any]

# Shows where the text of a message that is to be continued ends. A client's own copy of it comes earlier.
_END_MARK = "WARMROUTE_OPEN_END"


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


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a short cut for the attributes that templates read most."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The checks are most of the cost of `loop.first` or `message.role`, which templates read for every message."""
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """One model's chat template. A missing or broken one fails only chats, since completions do not need it."""

    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], content_format: ContentFormat = "auto"
    ) -> None:
        self._special_tokens = special_tokens
        self._template = None
        self.knows_developer = False
        self.problem: str | None = "this model has no chat template"
        if source is None:
            return
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except TemplateError as error:
            self.problem = f"this model's chat template does not compile ({first_line(error)})"
            return
        self.problem = None
        # Jinja copies them for each render, which its own chain of dictionaries makes slow.
        self._template.globals = dict(self._template.globals)
        self.knows_developer = re.search("([\"'])developer\\1", source) is not None
        self.takes_parts = content_format == "openai" or (
            content_format == "auto" and _loops_over_content(_ENVIRONMENT.parse(source))
        )

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Returns the prompt's text, from messages as a client sends them."""
        if self._template is None:
            remedy = "use /v1/completions, or give its workers --chat-template"
            raise RequestError(f"{self.problem}: {remedy}", param="messages")
        chat = for_template(messages, as_parts=self.takes_parts, knows_developer=self.knows_developer)
        variables = {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": chat}
        if is_open := variables.pop("continue_final_message", False):
            _mark_end(chat[-1])
        try:
            text = self._template.render(variables)
        except Exception as error:
            # A template is a program, and can fail in any way on messages that it does not expect.
            message = f"the model's chat template refused these messages: {first_line(error)}"
            raise RequestError(message, param="messages") from None
        return _up_to_mark(text) if is_open else text


def effort_variables(effort: str, renamed_efforts: Mapping[str, str]) -> dict[str, Any]:
    """Returns what a template is given for a client's `reasoning_effort`."""
    effort = renamed_efforts.get(effort, effort)
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _mark_end(message: Message) -> None:
    if isinstance(message["content"], str):
        message["content"] += f"{_END_MARK} "
    elif message["content"] and "text" in message["content"][-1]:
        message["content"][-1]["text"] += f"{_END_MARK} "


def _up_to_mark(text: str) -> str:
    """Leaves out what the template closes the last message with."""
    opening, mark, closing = text.rpartition(_END_MARK)
    if not mark:
        message = "the model's chat template leaves out the final message's text, so there is nothing to continue"
        raise RequestError(message, param="continue_final_message")
    # A template that trims the space after the mark would have trimmed the message too.
    return opening if closing.startswith(" ") else opening.rstrip()


def _loops_over_content(template: nodes.Template) -> bool:
    """Whether it goes through the content of the messages that it loops over, itself or in a macro."""
    loops = list(template.find_all(nodes.For))
    message_names = {loop.target.name for loop in loops if isinstance(loop.target, nodes.Name)}

    def is_content(node: nodes.Node) -> bool:
        node = _whole(node)
        if isinstance(node, nodes.Getattr):
            key = node.attr
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            key = node.arg.value
        else:
            return False
        return key == "content" and isinstance(node.node, nodes.Name) and node.node.name in message_names

    # What each loop's list would be called if it were the content.
    content_names = {id(loop): {"content"} for loop in loops}
    for macro in template.find_all(nodes.Macro):
        names = set()
        for call in template.find_all(nodes.Call):
            if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
                names |= {name.name for name, value in zip(macro.args, call.args, strict=False) if is_content(value)}
                names |= {keyword.key for keyword in call.kwargs if is_content(keyword.value)}
        content_names |= {id(loop): names for loop in macro.find_all(nodes.For)}
    return any(
        loop.iter.name in content_names[id(loop)] if isinstance(loop.iter, nodes.Name) else is_content(loop.iter)
        for loop in loops
    )


def _whole(node: nodes.Node) -> nodes.Node:
    """The list of which this is a filtered or sliced form."""
    is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    inner = getattr(node, "node", None)
    return _whole(inner) if inner and (is_slice or isinstance(node, nodes.Filter)) else node


# The types of part that hold text, and the key under which each holds it.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# The keys that some type of part has in vLLM. Any other is for the template, as TranslateGemma's source_lang_code is.
_KNOWN_PART_KEYS = frozenset(
    (  # noqa: SIM905
        "audio_embeds audio_url closed data file image_embeds image_pil image_url input_audio name "
        "prompt_cache_breakpoint refusal text thinking type uuid video_embeds video_url"
    ).split()
)
# Claude Code opens its system prompt with this line, which differs in every request and so defeats the cache.
_BILLING_LINE = "x-anthropic-billing-header"


def media_type(part: str | Mapping[str, Any]) -> str | None:
    """Returns the type of a content part that is not text, and None for text."""
    if isinstance(part, str) or part.get("type") in _TEXT_KEYS:
        return None
    return str(part.get("type") or next(filter(None, part), "none"))


def content_parts(message: Mapping[str, Any]) -> Sequence[str | Mapping[str, Any]]:
    content = message.get("content")
    if not content and message["role"] == "assistant" and message.get("refusal"):
        content = message["refusal"]
    return [content] if isinstance(content, str) else content or []


def message_texts(message: Mapping[str, Any]) -> list[str]:
    return [part["text"] if part["type"] == "text" else part["name"] for part in _text_parts(message)]


def _text_parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the message's text in the form that a template gets."""
    parts = []
    for part in content_parts(message):
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif not media_type(part) and isinstance(text := part.get(_TEXT_KEYS[part["type"]]), str):
            if part["type"] == "tool_reference":
                parts.append({"type": "tool_reference", "name": text})
            else:
                extras = {key: value for key, value in part.items() if key not in _KNOWN_PART_KEYS}
                parts.append({"type": "text", "text": text, **extras})
    return parts


def for_template(messages: Sequence[Mapping[str, Any]], *, as_parts: bool, knows_developer: bool) -> list[Message]:
    """Returns the messages in the form that a template gets. They must hold nothing but text."""
    result = [_normalise(message, as_parts) for message in messages]
    if knows_developer or all(message["role"] != "developer" for message in result):
        return result
    for message in result:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    return with_system_joined(result)


def with_system_joined(messages: list[Message]) -> list[Message]:
    """Returns the chat with all its system messages joined into one at its start."""
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    instructions = ["\n".join(message_texts(message)) for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others]


def _normalise(message: Mapping[str, Any], as_parts: bool) -> Message:
    role, content = message["role"], message.get("content")
    if len(message) == 2 and isinstance(content, str) and not as_parts and role in ("user", "assistant"):
        # Most messages, and a long chat has many.
        return {"role": role, "content": content}
    parts = _text_parts(message)
    if role == "system":
        parts = [rest for part in parts for rest in without_billing_line(part)]
    result: Message = {"role": role}
    if as_parts and (role != "tool" or any(part["type"] != "text" for part in parts)):
        result["content"] = parts
    else:
        result["content"] = "\n".join(filter(None, message_texts({"role": role, "content": parts})))
    if role == "assistant":
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [_with_decoded_arguments(call) for call in calls]
        reasoning = message.get("reasoning")
        if (reasoning := message.get("reasoning_content") if reasoning is None else reasoning) is not None:
            result["reasoning"] = result["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in message:
        result["tool_call_id"] = message["tool_call_id"]
    result |= {name: message[name] for name in ("name", "task") if isinstance(message.get(name), str)}
    if role == "developer":
        result["tools"] = message.get("tools")
    return result


def without_billing_line(part: dict[str, Any]) -> list[dict[str, Any]]:
    if not part.get("text", "").startswith(_BILLING_LINE):
        return [part]
    rest = part["text"].partition("\n")[2]
    return [part | {"text": rest}] if rest else []


def _with_decoded_arguments(call: Mapping[str, Any]) -> Message:
    """Templates encode the arguments themselves. Ones that are no JSON object count as none, so the chat can go on."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments)
        except ValueError:
            arguments = None
    return {**call, "function": {**call["function"], "arguments": arguments if isinstance(arguments, dict) else {}}}
