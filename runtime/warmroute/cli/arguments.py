"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

import argparse
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from warmroute import __version__
from warmroute.cli import values
from warmroute.engines.flags import count, duration
from warmroute.engines.sim.scheduler import Hardware

_POLICIES = ("kv", "round-robin", "least-loaded", "random")
_LOG_LEVELS = ("debug", "info", "warning", "error")
_RUN_HELP = """\
in=http          serve the OpenAI API (the default)
in=dyn://NAME    be a worker of the pool NAME
out=dyn://NAME   route to the workers of that pool
out=ENGINE       vllm, transformers, sim, pytok:FILE, or auto (the default): vllm where it can run, else transformers

Arguments after -- go to the engine. Each flag has a variable too, such as WARMROUTE_HTTP_PORT."""


class UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.flags: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def flag(self, name: str, *aliases: str, help: str, default: str | None = None, **options: Any) -> None:
        """A flag that falls back on its WARMROUTE_* variable, whose value is checked in the same way."""
        variable = "WARMROUTE_" + name.removeprefix("--").replace("-", "_").upper()
        help += f" (default: {default})" if default else ""
        self.add_argument(name, *aliases, help=help, default=os.environ.get(variable) or default, **options)
        self.flags += [name, *aliases]

    def switch(self, name: str, *, help: str) -> None:
        self.add_argument(name, help=help, action="store_true")
        self.flags.append(name)

    def choice(self, name: str, choices: Sequence[str], *, help: str, default: str | None) -> None:
        def check(value: str) -> str:
            if value not in choices:
                raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(choices)}")
            return value

        self.flag(name, help=help, default=default, type=check, metavar="|".join(choices))


def _add_host(command: _Parser) -> None:
    command.flag("--host", help="the address to listen on", default="127.0.0.1")


def _add_grpc_port(command: _Parser, default: str) -> None:
    command.flag("--grpc-port", help=f"serve TGIS's gRPC API too (default: {default})", type=values.port, metavar="N")


def _add_etcd(command: _Parser, default: str) -> None:
    command.flag("--etcd", help="etcd's endpoints, with commas between", default=default, metavar="URLS")


def _add_pod_settings(command: _Parser) -> None:
    _add_etcd(command, "http://warmroute-etcd.warmroute.svc:2379")
    command.flag(
        "--etcd-secret", help="a Secret, in each resource's namespace, with etcd's credentials", metavar="NAME"
    )
    command.choice("--network-policies", ("on", "off"), help="let only its frontends reach a worker", default="on")
    for part in ("frontend", "worker"):
        image = f"localhost/warmroute-{part}:{__version__}"
        command.flag(
            f"--{part}-image", help=f"the {part} image, where a spec names none", default=image, metavar="IMAGE"
        )


def _add_simulation(command: _Parser) -> None:
    command.add_argument("trace", metavar="TRACE", help="a trace in Mooncake's format, or chat, agents, rag or unique")
    whole: dict[str, Any] = {"type": count, "metavar": "N"}
    several: dict[str, Any] = {"type": values.factors, "metavar": "X,...", "default": "1"}
    command.flag("--workers", help="how many workers", default="8", **whole)
    command.flag("--speed", help="multiplies the rate of requests; several values give a curve", **several)
    command.flag("--requests", help="replay only the first N (default: a whole trace, 5 min of a workload)", **whole)
    command.flag("--policy", help="the policies to compare (default: all)", type=values.names, metavar="NAME,...")
    command.flag("--target", help="search for a limit, such as ttft_p90=2", type=values.latency_target, metavar="LIMIT")
    command.choice(
        "--search", ("load", "workers"), help="the highest load (the default) or fewest workers", default=None
    )
    command.switch("--json", help="print JSON, not a table")
    command.flag("--plot", help="draw the results in a .png, .svg or .pdf file", type=Path, metavar="FILE")
    command.flag("--seed", help="for the built-in workloads, and for ties", default="0", type=int, metavar="N")
    command.flag("--trace-block-size", help="the tokens that one of a trace's hash_ids covers", default="512", **whole)
    command.flag("--worker-speeds", help="for mixed GPUs: workers take these speeds in turn", **several)
    command.flag("--cache-tokens", help="a worker's KV cache", default=str(Hardware.cache_tokens), **whole)
    command.flag("--block-size", help="smaller blocks take longer to simulate", default="64", **whole)
    command.flag("--max-num-seqs", help="the requests in a step", default=str(Hardware.max_running), **whole)
    command.flag(
        "--max-num-batched-tokens", help="the tokens in a step", default=str(Hardware.max_batch_tokens), **whole
    )
    for name, meaning, default in (
        ("--step-ms", "a step's fixed time", Hardware.rates.step_s * 1e3),
        ("--prefill-us-per-token", "added for each prompt token computed", Hardware.rates.prefill_token_s * 1e6),
        ("--kv-ns-per-token", "added for each token attended to", Hardware.rates.held_token_s * 1e9),
    ):
        command.flag(name, help=meaning, default=f"{default:g}", type=duration, metavar="X")


def build_parser() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="warmroute", description="LLM serving that routes each request to its cached prefix.")
    parser.add_argument("--version", action="version", version=f"warmroute {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=_Parser)
    commands: dict[str, _Parser] = {}

    def command(name: str, summary: str, **options: Any) -> _Parser:
        commands[name] = subparsers.add_parser(name, help=summary, description=summary, **options)
        return commands[name]

    up = command("up", "Run an LLMDeployment file on this machine, with no cluster and no etcd.")
    up.add_argument("file", type=Path, metavar="FILE")
    _add_host(up)
    up.flag(
        "--http-port", help="the port of the API; 0 picks a free one", default="8080", type=values.port, metavar="N"
    )
    _add_grpc_port(up, "frontend.grpcPort, or off")

    usage = "warmroute run [in=IN] [out=OUT] [flags] [-- engine arguments]"
    run = command("run", "Run one process that joins an input to an output.", usage=usage, epilog=_RUN_HELP)
    run.flag("--model", "--model-path", help="a Hugging Face model id, or a folder")
    run.flag("--name", "--model-name", help="the name that clients use (default: the model)")
    _add_host(run)
    run.flag(
        "--http-port", help="the HTTP port (default: 8080; for a worker, a free one)", type=values.port, metavar="N"
    )
    _add_grpc_port(run, "off")
    run.flag(
        "--worker-port", help="the port that frontends connect to (default: a free one)", type=values.port, metavar="N"
    )
    run.flag("--advertise-host", help="where frontends reach this worker (default: --host)", metavar="HOST")
    _add_etcd(run, "http://127.0.0.1:2379")
    run.flag(
        "--etcd-credentials",
        help="a folder with any of ca.crt, tls.crt, tls.key, username, password",
        type=Path,
        metavar="FOLDER",
    )
    run.flag(
        "--allowed-origins",
        help="the web pages that may call the API, with commas between (default: none)",
        type=values.origins,
        metavar="ORIGINS",
    )
    seconds: dict[str, Any] = {"type": duration, "metavar": "SECONDS"}
    run.flag("--drain-timeout", help="how long to go on after SIGTERM (default: 100; a frontend, 1200)", **seconds)
    run.flag(
        "--stuck-timeout",
        help="exit when the engine has had work and done none for so long (default: 60)",
        type=values.factor,
        metavar="SECONDS",
    )
    run.choice("--router", _POLICIES, help="how a worker is chosen", default="kv")

    operator = command("operator", "Run the controller, in a cluster or with a kubeconfig.")
    operator.flag("--namespace", help="watch only these, with commas between (default: all)", metavar="NS")
    operator.flag("--lease", help="in a pod: act only while holding this Lease", metavar="NAMESPACE/NAME")
    _add_pod_settings(operator)
    operator.flag("--health-port", help="serve /healthz here, on every address", type=values.port, metavar="N")

    render = command("render", "Check an LLMDeployment file, and print the manifests that it becomes.")
    render.add_argument("file", type=Path, metavar="FILE")
    _add_pod_settings(render)

    _add_simulation(command("simulate", "Replay traffic in virtual time, to compare policies or to size a fleet."))

    for name in ("up", "run", "operator"):
        commands[name].choice("--log-level", _LOG_LEVELS, help="how much to log", default="info")
        commands[name].choice("--log-format", ("text", "json"), help="json gives an object a line", default="text")
    return parser, commands


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    ours, engine_args = list(argv), []
    if ours[:1] == ["run"] and "--" in ours:
        cut = ours.index("--")
        ours, engine_args = ours[:cut], ours[cut + 1 :]
    parser, commands = build_parser()
    arguments, words = parser.parse_known_args(ours)
    command = commands[arguments.command]
    if arguments.command == "run":
        arguments.input, arguments.output, arguments.engine_args = "http", "auto", engine_args
    for word in words:
        name, has_value, value = word.partition("=")
        if arguments.command == "run" and has_value and name in ("in", "out"):
            setattr(arguments, f"{name}put", value)
        elif close := difflib.get_close_matches(name, command.flags, n=1, cutoff=0.8):
            command.error(f"there is no flag {name}: did you mean {close[0]}?")
        elif arguments.command == "run" and name.startswith("-"):
            command.error(f"there is no flag {name}: if it is the engine's, put it after --")
        else:
            command.error(f"{name} is not expected here")
    return arguments
