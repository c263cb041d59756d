"""The entry point: runs a command, and turns what the user can fix into one line."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from warmroute.cli.arguments import parse_arguments
from warmroute.cli.parser import UsageError
from warmroute.cli.streams import guarding_streams
from warmroute.observability.logs import ERROR_PREFIX, configure_logging, leave_termination_message, say

# The commands that have a package, and not one module.
_PACKAGES = ("bench", "plan", "simulate", "status", "up", "verify")


def main(argv: Sequence[str] | None = None) -> None:
    # A container's first process ignores SIGTERM unless it has a handler. A command may replace this one.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with guarding_streams():
        try:
            _run(parse_arguments(sys.argv[1:] if argv is None else argv))
        except UsageError as error:
            say(f"{ERROR_PREFIX}{error}")
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def _run(arguments: argparse.Namespace) -> None:
    from warmroute.protocol.errors import SetupError
    from warmroute.spec.validation import SpecError

    level = getattr(arguments, "log_level", "info")
    configure_logging(level, as_json=getattr(arguments, "log_format", "text") == "json")
    # We follow W3C's headers alone. OpenTelemetry's API, which FastAPI imports, fails on a format that it lacks.
    if "tracecontext" not in (os.environ.pop("OTEL_PROPAGATORS", "") or "tracecontext"):
        say("Ignoring OTEL_PROPAGATORS: only W3C's traceparent continues a trace")
    module = f"{arguments.command}.command" if arguments.command in _PACKAGES else arguments.command
    try:
        importlib.import_module(f"warmroute.cli.{module}").main(arguments)
    except (SetupError, SpecError) as error:
        if isinstance(error, SetupError) and error.reason:
            leave_termination_message(error.reason, str(error))
        if level == "debug":
            raise
        say(f"{ERROR_PREFIX}{error}")
        sys.exit(1)
