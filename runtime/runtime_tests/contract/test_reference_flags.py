"""The manual's tables name exactly the flags and variables that exist, with their defaults."""

import argparse
import os
import re
import runpy
import sys
from unittest.mock import Mock

import pytest

from runtime_tests.support.manual import PAGES, ROOT, literals, rows_by_name, table
from warmroute import __version__
from warmroute.cli import wiring
from warmroute.cli.arguments import build_parser
from warmroute.engines.chat_flags import read_chat_flags
from warmroute.engines.engine import EngineSettings
from warmroute.engines.flags import FlagParser
from warmroute.engines.server import engine as existing_server
from warmroute.engines.sim.engine import SimEngine
from warmroute.frontend.settings import FrontendSettings
from warmroute.spec.commands import DRAIN_TIMEOUT_S, STUCK_TIMEOUT_S
from warmroute.spec.pools import HTTP_PORT

SECTIONS = {
    **dict.fromkeys(
        ("up", "run", "gateway", "operator", "render", "wait", "connect"), ("reference.md", "Command line")
    ),
    **dict.fromkeys(("sweep", "replay", "show"), ("bench.md", "Flags")),
    "simulate": ("simulator.md", "Flags"),
    "plan": ("sizing.md", "Flags"),
    "status": ("observing.md", "Status"),
    "verify": ("verify.md", "Flags"),
}
# `run` settles these after parsing, since it must know whether they were given, or what kind of process it is.
LATE_DEFAULTS = {
    "--http-port": [HTTP_PORT],
    "--concurrency": [wiring._DEFAULT_CONCURRENCY],
    "--drain-timeout": [DRAIN_TIMEOUT_S["worker"], DRAIN_TIMEOUT_S["frontend"]],
    "--max-queued-requests": [FrontendSettings.queue_depth],
    "--request-memory": [FrontendSettings.memory_bytes >> 20],
    "--stuck-timeout": [STUCK_TIMEOUT_S],
}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WARMROUTE_")]:
        monkeypatch.delenv(name)


def commands(parser=None):
    """The parser of each command that has no commands under it, by its last word."""
    found = {}
    for action in (parser or build_parser()[0])._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= commands(command) or {name: command}
    return found


def flags(parser):
    """Those that the help shows, which fmwork's spellings are not among."""
    shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    return [action for action in shown if action.option_strings and action.dest != "help"]


def variable(flag):
    return "WARMROUTE_" + flag.option_strings[0].removeprefix("--").replace("-", "_").upper()


def assert_documented(parser, rows, late_defaults=None):
    """A row's Default cell has in code font the defaults of its flags, in their order."""
    names = [name for row in rows for name in literals(row["Flag"])]
    assert sorted(names) == sorted(name for flag in flags(parser) for name in flag.option_strings)

    defaults = {flag.option_strings[0]: [flag.default] for flag in flags(parser) if flag.default} | (
        late_defaults or {}
    )
    for row in (row for row in rows if "Default" in row):
        values = [value for name in literals(row["Flag"]) for value in defaults.get(name, [])]
        words = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        assert literals(row["Default"].replace("VERSION", __version__)) == words, row["Flag"]


def test_these_are_the_commands():
    rows = rows_by_name("reference.md", "Command line", "Command")

    assert {usage.split()[1] for usage in rows} == set(build_parser()[1])
    assert set(SECTIONS) == set(commands())


@pytest.mark.parametrize("command", SECTIONS)
def test_a_command_has_these_flags_and_defaults(command):
    rows = table(*SECTIONS[command], "Flag")
    for row in rows:
        row.setdefault("Commands", command)
        assert {SECTIONS.get(name) for name in row["Commands"].split(", ")} == {SECTIONS[command]}, row["Flag"]

    own = [row for row in rows if command in row["Commands"].split(", ")]
    assert_documented(commands()[command], own, LATE_DEFAULTS if command in ("run", "gateway") else None)


def test_every_flag_with_a_value_has_its_variable(monkeypatch):
    def valued():
        return [flag for command in commands().values() for flag in flags(command) if flag.nargs != 0]

    for name in map(variable, valued()):
        monkeypatch.setenv(name, name)

    assert [flag.option_strings for flag in valued() if flag.default != variable(flag)] == []


def test_these_are_the_other_variables():
    def read_in(*folders):
        source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
        return set(re.findall(r'(?:VARIABLE = |environ\.get\(|environ\[|getenv\()"(WARMROUTE_\w+)"', source))

    of_flags = {variable(flag) for command in commands().values() for flag in flags(command) if flag.nargs != 0}
    others = read_in("runtime/warmroute", "operator/warmroute_operator") - of_flags
    mentioned = {name for page in PAGES for name in re.findall(r"WARMROUTE_\w+", page.read_text())}

    assert set(rows_by_name("reference.md", "Variables", "Variable")) == others
    assert mentioned - of_flags - others == read_in("scripts")


def start_transformers():
    # The base install has neither library, and the flags are read before either is used.
    with pytest.MonkeyPatch.context() as patch:
        for library in ("torch", "transformers"):
            patch.setitem(sys.modules, library, Mock())
        runpy.run_module("warmroute.engines.transformers")["TransformersEngine"]("m", EngineSettings("m", "m", []))


ENGINES = {
    ("engines.md", "Chat flags"): lambda: read_chat_flags("sim", []),
    ("engines.md", "transformers"): start_transformers,
    ("engines.md", "sim"): lambda: SimEngine(EngineSettings(None, "m", [])),
    ("existing-server.md", "Flags after `--`"): lambda: existing_server._read_flags([]),
}


@pytest.mark.parametrize(("page", "title"), ENGINES)
def test_an_engine_has_these_flags_and_defaults(page, title, monkeypatch):
    class ParserIsCompleteError(Exception):
        pass

    def give_up(parser, _):
        raise ParserIsCompleteError(parser)

    monkeypatch.setattr(FlagParser, "split", give_up)
    with pytest.raises(ParserIsCompleteError) as raised:
        ENGINES[page, title]()

    assert_documented(raised.value.args[0], table(page, title, "Flag"))
