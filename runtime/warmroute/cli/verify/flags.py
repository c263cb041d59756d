"""The flags of `warmroute verify`."""

from typing import Any

from warmroute.cli import parser as values
from warmroute.cli.parser import DEFAULT_URL, Parser
from warmroute.engines.flags import count


def add_verify(command: Parser) -> None:
    where = f"a frontend or a gateway (default: {DEFAULT_URL})"
    command.add_argument("url", nargs="?", default=DEFAULT_URL, type=values.frontend_url, metavar="URL", help=where)
    command.flag("--model", help="the served name to check, where there are several", metavar="NAME")
    command.flag(
        "--admin-url",
        help="the admin port of each of the model's frontends, with commas between (default: read /metrics at URL)",
        type=_urls,
        metavar="URLS",
    )
    whole: dict[str, Any] = {"type": count, "metavar": "N"}
    command.flag("--requests", help="the requests of the load", default="32", **whole)
    command.flag("--concurrency", help="how many of them run at once", default="8", **whole)
    command.flag("--input-size", help="the tokens of each one's prompt", default="512", **whole)
    command.flag("--output-size", help="the tokens of each one's answer", default="128", **whole)
    command.flag("--timeout", help="for one whole answer", default="300", type=values.positive, metavar="SECONDS")


def _urls(text: str) -> list[str]:
    return list(dict.fromkeys(map(values.frontend_url, values.names(text))))
