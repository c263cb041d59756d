"""Reads the flags of `vllm serve` that other engines can honour too, so that one file runs on any engine."""

import argparse
import json
import logging
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from warmroute.protocol.errors import SetupError

_log = logging.getLogger(__name__)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def count(text: str) -> int:
    """A positive number, with vLLM's suffixes: 8k is 8,000 and 8K is 8,192."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text)
    value = float(found[1]) * _UNITS[found[2]] if found else 0.0
    # A suffix may leave a fraction, as in 1.1K.
    if not (found and 1 <= value < math.inf and (found[2] or value.is_integer())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(value)


def context_length(text: str) -> int | None:
    """None stands for the model's own."""
    return None if text in ("auto", "-1") else count(text)


def duration(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a decimal number of 0 or more")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("it takes a JSON object, in single quotes for a shell")


def refuse_joined_flags(args: Sequence[str]) -> None:
    for arg in args:
        if joined := re.match(r"(--[\w.-]+)\s", arg):
            raise SetupError(f"{joined[1]} and its value are one argument: write {joined[1]}=VALUE, or two items")


class FlagParser(argparse.ArgumentParser):
    def __init__(self, engine: str) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self._engine = engine

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"the {self._engine} engine cannot use {message}")

    def split(self, args: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """Its own flags, and the other arguments."""
        # vLLM takes --max_model_len for --max-model-len.
        return self.parse_known_args(
            [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), arg) for arg in args]
        )


class EngineFlags(FlagParser):
    def __init__(self, engine: str) -> None:
        super().__init__(engine)
        self.add_argument("--revision")
        self.add_argument("--max-model-len", type=context_length)

    def read(self, args: Sequence[str], *, is_complete: bool = True) -> argparse.Namespace:
        """Without `is_complete`, someone else reads the other arguments."""
        if is_complete:
            refuse_joined_flags(args)
        flags, others = self.split(args)
        if is_complete and args and not args[0].startswith("-"):
            raise SetupError("the engine's first argument is not a flag: start it with --")
        # Names only: a value can be a token.
        names = [arg.partition("=")[0] for arg in others if arg.startswith("-")]
        if names and is_complete:
            _log.warning("the %s engine ignores flags that it does not have: %s", self._engine, " ".join(names))
        return flags
