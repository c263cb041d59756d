"""`in=batch:FILE`: each line of a JSON Lines file is a question. The answers go to a file, in the same order."""

import asyncio
import fcntl
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from warmroute.cli.terminal import say
from warmroute.frontend.local_client import Json, LocalClient
from warmroute.protocol.errors import RequestError, SetupError, first_line
from warmroute.text.lines import decode_text, numbered_lines

_SHAPE = 'a JSON object such as {"text": "Hello"}'
_TERMINAL_PROGRESS_S, _LOG_PROGRESS_S = 0.25, 10
# How far answers may run ahead of a slow line, as a multiple of the concurrency. A killed process loses these.
_AHEAD_FACTOR = 16
# Of an earlier run, whose output is the input now.
_RESULT_KEYS = {
    "response",
    "reasoning",
    "tool_calls",
    "tokens_in",
    "tokens_out",
    "elapsed_ms",
    "finish_reason",
    "error",
}


class BatchJob:
    def __init__(self, path: Path, output: Path | None, concurrency: int) -> None:
        self._lines = _read_lines(path)
        self._output = output or path.with_name("output.jsonl")
        self._concurrency = concurrency
        # Results that wait for an earlier line's.
        self._waiting: dict[int, Json] = {}
        self._written = self._failed = self._tokens_out = 0
        # Creating it now would leave an empty file behind a model that fails to load.
        self._check_output()
        if not os.access(self._output if self._output.exists() else self._output.parent, os.W_OK):
            raise SetupError(f"cannot write {self._output}: name a file in a folder that exists with --output")

    async def run(self, client: LocalClient) -> None:
        file, started, places = self._open_output(), time.monotonic(), iter(range(len(self._lines)))
        try:
            with file:
                await self._answer_all(client, places, file, started)
        except* OSError as errors:
            raise SetupError(f"cannot write {self._output}: {first_line(errors.exceptions[0])}") from None
        finally:
            print("\r\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr)
            say(f"{self._progress(started)}. The results are in {self._output}")
        if self._failed:
            raise SetupError(f"{self._failed} of {len(self._lines)} lines failed: each has an error in {self._output}")

    def take_interrupt(self) -> bool:
        return False

    def _check_output(self) -> None:
        if self._output.is_dir() or (self._output.is_file() and self._output.stat().st_size):
            raise SetupError(f"{self._output} already exists: move it away, or name another file with --output")

    def _open_output(self) -> TextIO:
        self._check_output()
        try:
            file = self._output.open("a", encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise SetupError(f"cannot write {self._output} ({error.strerror}): name another with --output") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another batch is writing {self._output}: name another file with --output") from None
        except OSError:
            pass  # Some network file systems have no locks.
        return file

    async def _answer_all(self, client: LocalClient, places: Iterator[int], file: TextIO, started: float) -> None:
        async def keep_answering() -> None:
            for place in places:
                while place - self._written >= _AHEAD_FACTOR * self._concurrency:
                    await has_written.wait()
                self._waiting[place] = result = await _answer(client, *self._lines[place])
                self._failed += "error" in result
                self._tokens_out += result["tokens_out"]
                while self._written in self._waiting:
                    self._write(file, self._written)
                has_written.set()
                has_written.clear()

        has_written = asyncio.Event()
        reporting = asyncio.create_task(self._keep_reporting(started))
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(self._concurrency, len(self._lines))):
                    tasks.create_task(keep_answering())
        finally:
            reporting.cancel()
            # After an interrupt, what has been paid for is kept, though lines before it are missing.
            for place in sorted(self._waiting):
                self._write(file, place)

    def _write(self, file: TextIO, place: int) -> None:
        print(json.dumps(self._waiting.pop(place), ensure_ascii=False), file=file, flush=True)
        self._written += 1

    async def _keep_reporting(self, started: float) -> None:
        while True:
            await asyncio.sleep(_TERMINAL_PROGRESS_S if sys.stderr.isatty() else _LOG_PROGRESS_S)
            if sys.stderr.isatty():
                print(f"\r\x1b[K{self._progress(started)}", end="", file=sys.stderr, flush=True)
            else:
                say(self._progress(started))

    def _progress(self, started: float) -> str:
        seconds, done = time.monotonic() - started, self._written + len(self._waiting)
        failed = f", {self._failed} failed" if self._failed else ""
        pace = f"{seconds:.0f} s at {self._tokens_out / seconds:.0f} tokens/s"
        return f"{done} of {len(self._lines)} lines{failed}, in {pace}"


def _read_lines(path: Path) -> list[tuple[int, str]]:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path} ({error.strerror}): give a JSON Lines file after batch:") from None
    lines = numbered_lines(text)
    if "\0" in text[:1000] or not any(line.startswith("{") and line.endswith("}") for _, line in lines):
        raise SetupError(f"{path} has no line that is {_SHAPE}: give JSON Lines, unpacked, with one object a line")
    return lines


async def _answer(client: LocalClient, number: int, line: str) -> Json:
    started, kept = time.monotonic(), {"text": line}
    result: Json = {"response": None, "tokens_in": 0, "tokens_out": 0, "finish_reason": "error"}
    try:
        kept = {key: value for key, value in _parse(line).items() if key not in _RESULT_KEYS}
        if not isinstance(kept.get("text"), str):
            raise RequestError(f"the line has no text: it must be {_SHAPE}")
        answer = await client.whole({"messages": [{"role": "user", "content": kept["text"]}]})
    except RequestError as error:
        result["error"] = f"line {number}: {error}"
    else:
        (choice,), usage = answer["choices"], answer["usage"]
        result = {
            "response": choice["message"]["content"] or "",
            **{key: value for key in ("reasoning", "tool_calls") if (value := choice["message"].get(key))},
            "tokens_in": usage["prompt_tokens"],
            "tokens_out": usage["completion_tokens"],
            "finish_reason": choice["finish_reason"],
        }
    return kept | result | {"elapsed_ms": round((time.monotonic() - started) * 1000)}


def _parse(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"it is not JSON ({getattr(error, 'msg', 'too large')}): it must be {_SHAPE}") from None
    if not isinstance(fields, dict):
        raise RequestError(f"it is no object: it must be {_SHAPE}")
    return fields
