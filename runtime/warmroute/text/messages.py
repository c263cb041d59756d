"""Brings a chat's messages into the form in which `vllm serve` gives them to a template."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

Message = dict[str, Any]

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
    """None for text."""
    if isinstance(part, str) or part.get("type") in _TEXT_KEYS:
        return None
    return str(part.get("type") or next(iter(part), "none"))


def content_parts(message: Mapping[str, Any]) -> Sequence[str | Mapping[str, Any]]:
    content = message.get("content")
    if not content and message["role"] == "assistant" and message.get("refusal"):
        content = message["refusal"]
    return [content] if isinstance(content, str) else content or []


def message_texts(message: Mapping[str, Any]) -> list[str]:
    return [part["text"] if part["type"] == "text" else part["name"] for part in _text_parts(message)]


def _text_parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """In the form that a template gets."""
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
    """The messages must hold nothing but text."""
    result = [_normalise(message, as_parts) for message in messages]
    if knows_developer or all(message["role"] != "developer" for message in result):
        return result
    for message in result:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if all(message["role"] != "system" for message in result[1:]):
        return result
    instructions = ["\n".join(message_texts(message)) for message in result if message["role"] == "system"]
    others = [message for message in result if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others]


def _normalise(message: Mapping[str, Any], as_parts: bool) -> Message:
    role, content = message["role"], message.get("content")
    if len(message) == 2 and isinstance(content, str) and not as_parts and role in ("user", "assistant"):
        # Most messages, and a long chat has many.
        return {"role": role, "content": content}
    parts = _text_parts(message)
    if role == "system":
        parts = [rest for part in parts for rest in _without_billing_line(part)]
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


def _without_billing_line(part: dict[str, Any]) -> list[dict[str, Any]]:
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
