"""Prints an answer as it comes: its text to standard output, and its reasoning to standard error."""

import json
import re
import sys
from contextlib import aclosing
from typing import Any, TextIO

from warmroute.cli.terminal import printable, say
from warmroute.frontend.local_client import LocalClient


async def print_answer(client: LocalClient, messages: list[dict[str, Any]], parts: list[str]) -> None:
    """`parts` collects the text, so that the caller has it even when the answer is cut off."""
    finish_reason, calls, last = None, [], "\n"
    try:
        async with aclosing(client.stream({"messages": messages})) as chunks:
            async for chunk in chunks:
                for choice in chunk["choices"]:
                    delta, finish_reason = choice["delta"], choice["finish_reason"]
                    calls += delta.get("tool_calls", [])
                    _write(sys.stderr, delta.get("reasoning") or "")
                    if text := delta.get("content"):
                        parts.append(last := text)
                        _write(sys.stdout, text)
    finally:
        if not last.endswith("\n"):
            _write(sys.stdout, "\n")
    if calls:
        _write(sys.stdout, json.dumps({"tool_calls": calls}, ensure_ascii=False) + "\n")
    if finish_reason == "length":
        say("The answer was cut at its limit of tokens")


def _write(stream: TextIO, text: str) -> None:
    """A model's text cannot steer a terminal. A file or a pipe gets it unchanged."""
    text = text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    stream.write(re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text) if stream.isatty() else text)
    stream.flush()
