"""`warmroute bench`: measures an engine or a server, or shows an earlier measurement."""

import argparse
import resource
from contextlib import suppress

from msgspec.structs import replace

from warmroute.bench.live.fit import fit_rates
from warmroute.bench.live.reports import SweepReport, read_report
from warmroute.cli.bench.output import check_output, deliver
from warmroute.cli.bench.replay import replay
from warmroute.cli.bench.sweep import sweep
from warmroute.cli.grammar import UsageError


def main(arguments: argparse.Namespace) -> None:
    if arguments.engine_args and (arguments.action != "sweep" or arguments.url):
        raise UsageError("no engine starts here to take the arguments after --: leave them out")
    check_output(arguments)
    _allow_many_connections()
    {"sweep": sweep, "replay": replay, "show": _show}[arguments.action](arguments)


def _show(arguments: argparse.Namespace) -> None:
    report = read_report(arguments.file)
    if arguments.fit:
        if not isinstance(report, SweepReport):
            raise UsageError(f"{arguments.file} is a replay: give --fit a sweep")
        report = replace(report, fit=fit_rates(report.cells, report.capacity))
    deliver(report, arguments)


def _allow_many_connections() -> None:
    """Each request in flight is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
