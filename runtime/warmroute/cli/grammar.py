"""The parser that every command's flags are declared on."""

import argparse
import difflib
import os
from collections.abc import Sequence
from typing import Any, NoReturn


class UsageError(Exception):
    pass


def variable_of(flag: str) -> str:
    return "WARMROUTE_" + flag.removeprefix("--").replace("-", "_").upper()


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.flags: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def refuse(self, word: str, *, has_engine: bool) -> NoReturn:
        """For a word of the command line that is none of this parser's."""
        name = word.partition("=")[0]
        if close := difflib.get_close_matches(name, self.flags, n=1, cutoff=0.8):
            self.error(f"there is no flag {name}: did you mean {close[0]}?")
        if has_engine and name.startswith("-"):
            self.error(f"there is no flag {name}: if it is the engine's, put it after --")
        self.error(f"{name} is not expected here")

    def flag(self, name: str, *aliases: str, help: str, default: str | None = None, **options: Any) -> None:
        """A flag that falls back on its WARMROUTE_* variable, whose value is checked in the same way."""
        help += f" (default: {default})" if default else ""
        self.add_argument(name, *aliases, help=help, default=os.environ.get(variable_of(name)) or default, **options)
        self.flags += [name, *aliases]

    def switch(self, name: str, *aliases: str, help: str) -> None:
        self.add_argument(name, *aliases, help=help, action="store_true")
        self.flags += [name, *aliases]

    def choice(self, name: str, choices: Sequence[str], *, help: str, default: str | None) -> None:
        def check(value: str) -> str:
            if value not in choices:
                raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(choices)}")
            return value

        self.flag(name, help=help, default=default, type=check, metavar="|".join(choices))
