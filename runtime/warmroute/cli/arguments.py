"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warmroute import __version__
from warmroute.cli import parser as values
from warmroute.cli.bench.flags import add_bench
from warmroute.cli.parser import DEFAULT_URL, Parser
from warmroute.cli.plan.flags import add_plan
from warmroute.cli.simulate.flags import add_simulate
from warmroute.cli.status.flags import add_status, add_wait
from warmroute.cli.verify.flags import add_verify
from warmroute.engines.flags import count, duration, json_object
from warmroute.engines.machine import ENGINES, is_engine_installed

_POLICIES = ("kv", "round-robin", "least-loaded", "random")
_LOG_LEVELS = ("debug", "info", "warning", "error")
_RUN_HELP = """\
inputs:
  in=http               serve the OpenAI API; the default with --http-port or --grpc-port
  in=text               chat in the terminal; the default on one
  in=stdin              answer what is piped in; the default otherwise
  in=batch:FILE         answer each line of a JSON Lines file
  in=dyn://NAME         be a worker of the pool NAME

outputs:
  out=auto              the default: vllm where it can run, else transformers
{engines}
  out=dyn://NAME        route to the workers of that pool

Arguments after -- go to the engine. Each flag has a variable too, such as WARMROUTE_HTTP_PORT."""


def _run_help() -> str:
    lines = [
        f"  out={engine:<18}{summary}" + ("" if is_engine_installed(engine) else " (not installed)")
        for engine, summary in ENGINES.items()
    ]
    return _RUN_HELP.format(engines="\n".join(lines))


def _whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def _add_host(command: Parser) -> None:
    command.flag("--host", help="the address to listen on", default="127.0.0.1")


def _add_access(command: Parser, *, has_keys: bool = True) -> None:
    command.flag(
        "--admin-port",
        help="serve the probes, /metrics and /internal here too, with no key (default: off)",
        type=values.port,
        metavar="N",
    )
    if has_keys:
        about = "the keys that clients must send; changes apply at once"
        command.flag("--api-keys-file", help=about, type=Path, metavar="FILE")
    command.flag(
        "--allowed-hosts",
        help="further names that clients may call the server by, with commas between",
        type=values.names,
        metavar="HOSTS",
    )


def _add_serving(command: Parser) -> None:
    """Adds what frontends and gateways have in common."""
    command.flag(
        "--request-memory", help="what all open requests may take together (default: 512)", type=count, metavar="MIB"
    )
    command.flag(
        "--allowed-origins",
        help="the web pages that may call the API, with commas between (default: none)",
        type=values.origins,
        metavar="ORIGINS",
    )
    command.flag("--gateway-key-file", help="the key by which frontends know a gateway", type=Path, metavar="FILE")
    about = "how long to go on after SIGTERM (default: 1200; for a worker, 100)"
    command.flag("--drain-timeout", help=about, type=duration, metavar="SECONDS")


def _add_grpc_port(command: Parser, default: str) -> None:
    command.flag("--grpc-port", help=f"serve TGIS's gRPC API too (default: {default})", type=values.port, metavar="N")


def _add_etcd(command: Parser, default: str) -> None:
    command.flag("--etcd", help="etcd's endpoints, with commas between", default=default, metavar="URLS")


def _add_pod_settings(command: Parser) -> None:
    _add_etcd(command, "http://warmroute-etcd.warmroute.svc:2379")
    command.flag(
        "--etcd-secret", help="a Secret, in each resource's namespace, with etcd's credentials", metavar="NAME"
    )
    command.choice("--network-policies", ("on", "off"), help="let only its frontends reach a worker", default="on")
    command.choice("--fs-group", ("on", "off"), help="off where the cluster gives pods their ids", default="on")
    for part in ("frontend", "worker"):
        image = f"localhost/warmroute-{part}:{__version__}"
        command.flag(
            f"--{part}-image", help=f"the {part} image, where a spec names none", default=image, metavar="IMAGE"
        )


def _add_up(command: Parser) -> None:
    command.add_argument("file", type=Path, metavar="FILE")
    _add_host(command)
    command.flag(
        "--http-port", help="the port of the API; 0 picks a free one", default="8080", type=values.port, metavar="N"
    )
    _add_grpc_port(command, "frontend.grpcPort, or off")
    _add_access(command)


def _add_run(command: Parser) -> None:
    command.flag("--model", "--model-path", help="a Hugging Face model id, or a folder")
    command.flag("--name", "--model-name", help="the name that clients use (default: the model)")
    command.flag("--aliases", help="further names for it, with commas between", type=values.names, metavar="NAMES")
    command.flag(
        "--adapters-file", help="LoRA adapters, as in spec.adapters; changes apply at once", type=Path, metavar="FILE"
    )
    command.switch("--single-model", help="the pool has no model but --name, so gRPC calls may have any model_id")
    command.switch("--check", help="check the engine's flags and the model as far as that needs no GPU, and exit")
    _add_host(command)
    command.flag(
        "--http-port", help="the HTTP port (default: 8080; for a worker, a free one)", type=values.port, metavar="N"
    )
    _add_grpc_port(command, "off")
    _add_access(command)
    command.choice("--cache-scope", ("key", "shared"), help="whose cached prefixes a request may hit", default="key")
    command.flag(
        "--max-queued-requests", help="the most that may wait for a model (default: 1024)", type=count, metavar="N"
    )
    _add_serving(command)
    command.switch("--gateway-only", help="refuse every request that has not come through a gateway")
    command.flag(
        "--worker-port", help="the port that frontends connect to (default: a free one)", type=values.port, metavar="N"
    )
    command.flag("--advertise-host", help="where frontends reach this worker (default: --host)", metavar="HOST")
    command.flag("--nodes", help="how many processes, one on each node, make this worker", type=count, metavar="N")
    command.flag("--leader", help="with --nodes, on each node but the first: that node's address", metavar="HOST")
    command.flag(
        "--group-port", help="with --nodes: where the first waits (default: 8084)", type=values.port, metavar="N"
    )
    command.choice("--role", ("prefill", "decode"), help="a worker's part, where there is a prefill pool", default=None)
    _add_etcd(command, "127.0.0.1:2379")
    command.flag(
        "--etcd-credentials",
        help="a folder with any of ca.crt, tls.crt, tls.key, username, password",
        type=Path,
        metavar="FOLDER",
    )
    command.flag(
        "--params",
        help='for text, stdin and batch: chat parameters, such as {"max_tokens": 100}',
        type=json_object,
        metavar="JSON",
    )
    command.flag(
        "--output",
        help="for batch: the file for the results (default: output.jsonl, beside the input)",
        type=Path,
        dest="batch_output",
        metavar="FILE",
    )
    command.flag("--concurrency", help="for batch: the requests at once (default: 64)", type=count, metavar="N")
    command.flag(
        "--stuck-timeout",
        help="exit when the engine has had work and done none for so long (default: 330)",
        type=values.positive,
        metavar="SECONDS",
    )
    command.choice("--router", _POLICIES, help="how a worker is chosen", default="kv")


def _add_gateway(command: Parser) -> None:
    command.flag("--config", help="the file that the operator or `up` has written", type=Path, metavar="FILE")
    command.flag("--tls-folder", help="serve HTTPS, with tls.crt and tls.key from here", type=Path, metavar="FOLDER")
    _add_host(command)
    command.flag("--http-port", help="the port of the API (default: 8080)", type=values.port, metavar="N")
    _add_access(command, has_keys=False)
    _add_serving(command)


def _add_operator(command: Parser) -> None:
    command.flag("--namespace", help="watch only these, with commas between (default: all)", metavar="NS")
    command.flag("--lease", help="in a pod: act only while holding this Lease", metavar="NAMESPACE/NAME")
    _add_pod_settings(command)
    command.flag("--defaults", help="the chart's defaults and gpuProfiles", type=json_object, metavar="JSON")
    command.flag(
        "--max-upgrades", help="how many resources are upgraded at a time", default="1", type=_whole, metavar="N"
    )
    command.flag("--metrics-port", help="serve /metrics here, on every address", type=values.port, metavar="N")
    command.flag("--health-port", help="serve /healthz here, on every address", type=values.port, metavar="N")


def _add_render(command: Parser) -> None:
    command.add_argument("files", nargs="+", type=Path, metavar="FILE", help="- is standard input")
    command.flag("--values", help="the chart's values, for its defaults and gpuProfiles", type=Path, metavar="FILE")
    command.switch("--strict", help="fail on a warning too")
    _add_pod_settings(command)


def _add_connect(command: Parser) -> None:
    command.add_argument("client", type=str.lower, choices=("codex", "claude", "openai"))
    where = f"the endpoint, as the client will reach it (default: {DEFAULT_URL})"
    command.add_argument("url", nargs="?", default=DEFAULT_URL, type=values.frontend_url, metavar="URL", help=where)
    command.flag("--model", help="the served name to use, where there are several", metavar="NAME")


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    installed = ", ".join(filter(is_engine_installed, ENGINES))
    parser = Parser(
        prog="warmroute",
        description="LLM serving that routes each request to its cached prefix.",
        epilog=f"engines installed: {installed}",
    )
    parser.add_argument("--version", action="version", version=f"warmroute {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=Parser)
    commands: dict[str, Parser] = {}

    def command(name: str, summary: str, **options: Any) -> Parser:
        commands[name] = subparsers.add_parser(name, help=summary, description=summary, **options)
        return commands[name]

    _add_up(
        command(
            "up", "Run a file of LLMDeployments, and their LLMGateway, on this machine, with no cluster and no etcd."
        )
    )
    usage = "warmroute run [in=IN] [out=OUT] [flags] [-- engine arguments]"
    _add_run(command("run", "Run one process that joins an input to an output.", usage=usage, epilog=_run_help()))
    _add_gateway(command("gateway", "Run one process of an LLMGateway, as the operator and `up` do."))
    _add_operator(command("operator", "Run the controller, in a cluster or with a kubeconfig."))
    _add_render(command("render", "Check the resources in files, and print the manifests that they become."))
    _add_connect(
        command("connect", "Print the settings that point Codex, Claude Code or OpenAI's SDKs at an endpoint.")
    )
    add_simulate(command("simulate", "Replay traffic in virtual time, to compare policies or to size a fleet."))
    add_plan(command("plan", "Find the cheapest GPUs that serve some traffic within a target."))
    add_status(command("status", "Show a deployment's workers and queue, or a gateway's models and its teams' usage."))
    add_wait(command("wait", "Wait until a resource's latest change is serving, and fail if it has failed."))
    add_verify(command("verify", "Check that an endpoint answers on each API, uses its cache, and how fast it is."))
    add_bench(command("bench", "Measure an engine or a server: sweep sizes, or replay traffic."))

    for name in ("up", "run", "gateway"):
        about = "a line for each request; with hashes, the log is also a trace"
        commands[name].choice("--request-log", ("on", "hashes", "off"), help=about, default="on")
    for name in ("up", "run", "gateway", "operator"):
        commands[name].choice("--log-level", _LOG_LEVELS, help="how much to log", default="info")
        commands[name].choice("--log-format", ("text", "json"), help="json gives an object a line", default="text")
    return parser, commands


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    ours, engine_args = list(argv), []
    if ours[:1] in (["run"], ["bench"]) and "--" in ours:
        cut = ours.index("--")
        ours, engine_args = ours[:cut], ours[cut + 1 :]
    parser, commands = build_parser()
    arguments, words = parser.parse_known_args(ours)
    arguments.engine_args = engine_args
    if arguments.command == "run":
        arguments.input, arguments.output = None, "auto"
    for word in words:
        name, has_value, value = word.partition("=")
        if arguments.command == "run" and has_value and name in ("in", "out"):
            setattr(arguments, f"{name}put", value)
        else:
            commands[arguments.command].refuse(word, has_engine=arguments.command == "run")
    return arguments
