"""Reads the flags of `vllm serve` that other engines can honour too, so that one file runs on any engine."""

import argparse
import logging
import re
from collections.abc import Sequence
from typing import NoReturn

from warmroute.protocol.errors import SetupError

_log = logging.getLogger(__name__)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def count(text: str) -> int:
    """A positive number, with vLLM's suffixes: 8k is 8,000 and 8K is 8,192."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text)
    if not found or (value := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return value


def context_length(text: str) -> int | None:
    """None stands for the model's own."""
    return None if text in ("auto", "-1") else count(text)


class EngineFlags(argparse.ArgumentParser):
    def __init__(self, engine: str) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self._engine = engine
        self.add_argument("--revision")
        self.add_argument("--max-model-len", type=context_length)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"the {self._engine} engine cannot use {message}")

    def read(self, args: Sequence[str], *, warn_of_others: bool = True) -> argparse.Namespace:
        # vLLM takes --max_model_len for --max-model-len.
        spelled = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), arg) for arg in args]
        flags, others = self.parse_known_args(spelled)
        # Names only: a value can be a token.
        names = [arg.partition("=")[0] for arg in others if arg.startswith("-")]
        if names and warn_of_others:
            _log.warning("the %s engine ignores flags that it does not have: %s", self._engine, " ".join(names))
        return flags
